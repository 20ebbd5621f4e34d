"""The mixture-of-experts folders of the transformers releases that the tests pin."""

_FOLDERS = {
    "5.17": """
        afmoe aria axk1 axk2 cohere2_moe dbrx deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32
        deepseek_v4 diffusion_gemma dots1 ernie4_5_moe ernie4_5_vl_moe exaone_moe flex_olmo
        gemma4 glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa gpt_oss granitemoe
        granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling
        jamba jetmoe kimi_linear laguna lfm2_moe llama4 longcat_flash mellum mimo_v2_flash
        minimax minimax_m2 minimax_m3_vl mistral4 mixtral nemotron_h nllb_moe olmoe
        openai_privacy_filter phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe
        qwen3_vl_moe qwen4_exp solar_open step3p7 switch_transformers vitpose_backbone zaya
    """,
    "4.57": """
        aria dbrx deepseek_v2 deepseek_v3 dots1 ernie4_5_moe flex_olmo glm4_moe glm4v_moe
        gpt_oss gptsan_japanese granitemoe granitemoehybrid granitemoeshared hunyuan_v1_moe
        jamba jetmoe llama4 longcat_flash minimax mixtral nllb_moe olmoe phimoe qwen2_moe
        qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe switch_transformers vitpose_backbone
    """,
}
FOLDERS = {release: names.split() for release, names in _FOLDERS.items()}
MODELS = [(release, folder) for release, folders in FOLDERS.items() for folder in folders]

# In every release, with a block that always gathers and that no config has by default.
GATHERED = {"doge"}

# What 5.27 has besides those of 5.17.
NEWEST = """
    bailing_hybrid beam dots3_note ergo flint hy_v4_vl inkling2 inkling2_loop kolibri1 kolibri1_1
    lara_mini minicpm5_moe mistral_large4 muse_spark qwen4_moe unlimited_ocr
""".split()  # noqa: SIM905
