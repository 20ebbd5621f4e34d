"""Builds a small random model from any folder of transformers, in any pinned release."""

import copy
import importlib
import inspect
import re

import torch
import transformers

NEW = int(transformers.__version__.split(".")[0]) >= 5
EXPERTS = 8
VOCABULARY = 128

# The first pattern that matches a config's argument gives its value.
_SHRUNK = [
    (r"hidden_size|d_model", 32),
    (r"vocab_size(_per_layer_input)?|max_(position_embeddings|seq_len)", VOCABULARY),
    (r"(moe|shared\w*|moe_shared_expert)_intermediate_size|expert_ffn_hidden_size", 16),
    (r"share_expert_dim|(q|kv|o)_lora_rank|router_hidden_size|index_head_dim", 16),
    (r"(dense_)?intermediate_size(_mlp)?|ffn_hidden_size|d_ff|(en|de)coder_ffn_dim", 48),
    (r"(global_|qk_[rn]ope_|v_|linear_(key_|value_)?)?head_dim|d_kv|kv_channels", 8),
    (r"mamba_d_state|ssm_state_size|(mamba_)?chunk_size|hidden_size_per_layer_input|index_topk", 8),
    (r"(moe_)?num_(local_)?experts|n_routed_experts", EXPERTS),
    (r"(num|(en|de)coder)_attention_heads|(linear_)?num_(key_)?(value_)?heads|n_heads", 4),
    (r"(num_(hidden_|decoder_|sparse_(en|de)coder_)?|n_|(en|de)coder_)layers", 2),
    (r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|zero_expert_num", 2),
    (r"index_n_heads|o_groups|eos_token_id", 2),
    (r"(n|topk)_group|n_shared_experts|(en|de)coder_sparse_step|bos_token_id", 1),
    (r"expert_layer_period|moe_layer_interval", 1),
    (r"first_k_dense_replace|num_dense_layers|expert_layer_offset|moe_layer_start_index", 0),
    (r"pad_token_id", 0),
]
_DEFAULT = object()


def _rotary(*sections):
    settings = {"rope_type": "default", "mrope_section": list(sections)}
    if NEW:
        return {"rope_parameters": settings | {"rope_theta": 10000.0}}
    return {"rope_scaling": settings}


def _exceptions(folder):
    """What a folder needs besides `_SHRUNK` to be valid and to have sparse layers."""
    sparse = {"mlp_layer_types": ["sparse", "sparse"]}
    match folder:
        case "dbrx":
            return {
                "attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 10000.0},
                "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": EXPERTS, "moe_top_k": 2},
            }
        case "beam" | "deepseek_ocr2":
            return sparse
        case "deepseek_v4":
            return {"mlp_layer_types": ["hash_moe", "moe"]}
        case "doge":
            return {"is_moe": True, "num_experts": 16}
        case "diffusion_gemma":
            return {"vision_config": _shrunk(transformers.Gemma4VisionConfig)}
        case "ergo":
            return {"first_dense_intermediate_size": 48}
        case "ernie4_5_vl_moe":
            return _rotary(1, 1, 2) | {"moe_intermediate_size": [16, 8]}
        case "flint":
            return {"mlp_only_layers": []}
        case "gemma4":
            return {"enable_moe_block": True}
        case "glm4v_moe":
            return _rotary(1, 1, 0) if NEW else _rotary(2, 1, 1) | {"partial_rotary_factor": 1.0}
        case "glm5_next":
            return sparse | {"index_topk": 16, "qk_rope_head_dim": _DEFAULT}
        case "gptsan_japanese":
            return {"num_switch_layers": 2, "d_ext": 16, "d_spout": 8}
        case "granitemoehybrid":
            return {"mamba_n_heads": 4, "layer_types": ["mamba", "attention"]}
        case "hy_v4_vl":
            return _rotary(2, 1, 1)
        case "inkling2" | "inkling2_loop":
            sizes = {"unpadded_vocab_size": VOCABULARY, "swa_head_dim": 8, "rel_extent": 16}
            sizes |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}
            loop = {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "loop_gate_rank": 4}
            loop |= {"n_layers_per_attn_res_block": 1, "num_hidden_layers": 3}
            return sizes | (loop if folder == "inkling2_loop" else {})
        case "jamba":
            return {"use_mamba_kernels": False, "attn_layer_period": 2, "attn_layer_offset": 1}
        case "kolibri1_1":
            return {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": []}
        case "lfm2_moe":
            return {"layer_types": ["conv", "full_attention"]}
        case "mimo_v2_flash":
            return {"num_key_value_heads": 2, "head_dim": 12}
        case "muse_spark":
            return {"moe_hidden_size": 24}
        case "nemotron_h":
            return {"moe_latent_size": 24}
        case "qwen3_omni_moe":
            return _rotary(2, 1, 1) | {"shared_expert_intermediate_size": 16}
        case "qwen3_vl_moe":
            return _rotary(2, 1, 1)
        case "step3p7":
            return sparse | {"sliding_window": 16}
        case "vitpose_backbone":
            return {"part_features": 8, "image_size": [32, 32], "num_experts": 4}
        case "zaya":
            return {"num_experts_per_tok": 1, "num_key_value_heads": 2}
    return {}


def _shrunk(config_class):
    values = {}
    for name in inspect.signature(config_class.__init__).parameters:
        value = next((value for pattern, value in _SHRUNK if re.fullmatch(pattern, name)), None)
        if value is not None:
            values[name] = value
    for name, part in getattr(config_class, "sub_configs", {}).items():
        if part is not transformers.AutoConfig:
            values[name] = _shrunk(part)
    return values


def _defined_in(module, base):
    found = (value for value in vars(module).values() if inspect.isclass(value))
    return [cls for cls in found if issubclass(cls, base) and cls.__module__ == module.__name__]


def _module(folder, kind):
    parent = "deprecated." if folder == "gptsan_japanese" else ""
    return importlib.import_module(f"transformers.models.{parent}{folder}.{kind}_{folder}")


def modeling(folder):
    return _module(folder, "modeling")


def configs(folder, **changes):
    """One config for each text tower, or for the whole model if it has none."""
    module = _module(folder, "configuration")
    classes = _defined_in(module, transformers.PretrainedConfig)
    chosen = [cls for cls in classes if cls.__name__.endswith("TextConfig")]
    chosen = [cls for cls in chosen if cls.__base__ not in chosen]  # Not the deprecated aliases.
    if folder == "diffusion_gemma":  # Only the whole model has the decoder, tied to the encoder.
        chosen = []
    for cls in chosen or [cls for cls in classes if cls.model_type == folder] or classes[:1]:
        values = _shrunk(cls) | _exceptions(folder) | changes
        config = cls(**{name: value for name, value in values.items() if value is not _DEFAULT})
        config._attn_implementation = "eager"
        yield config


def build(module, config):
    """The model of `module` that takes `config`, with experts and routers that matter."""
    classes = _defined_in(module, transformers.PreTrainedModel)
    classes = [cls for cls in classes if "PreTrained" not in cls.__name__]
    classes = [cls for cls in classes if cls.config_class is type(config)] or classes
    endings = [
        "ForCausalLM",
        "TextModel",
        "Diffusion",
        "Backbone",
        "ForConditionalGeneration",
        "Model",
        "",
    ]
    cls = min(classes, key=lambda c: [c.__name__.endswith(end) for end in endings].index(True))
    torch.manual_seed(0)
    model = cls(copy.deepcopy(config))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # A table from tokens to experts, all zeros when new.
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
        elif tensor.dim() > 1 and re.search(r"expert|rout|moe|gate\.|put_linear", name):
            tensor.normal_(0, 0.2)
    return model.eval()


def tiny_model(folder, **changes):
    return build(modeling(folder), next(configs(folder, **changes)))


def inputs(model, seed):
    """Keyword arguments for a batch whose content and length depend on the seed."""
    random = torch.Generator().manual_seed(seed)
    accepted = inspect.signature(model.forward).parameters
    if "dataset_index" in accepted:
        return {
            "pixel_values": torch.randn(2, 3, *model.config.image_size, generator=random),
            "dataset_index": torch.tensor([seed, 3]),
        }
    ids = torch.randint(3, VOCABULARY, (2, 7 + seed), generator=random)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    if type(model).__name__.endswith("TalkerModel"):  # It has no embeddings of its own.
        batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, 32, generator=random)
    if "decoder_input_ids" in accepted:
        batch["decoder_input_ids"] = ids
    if "moe_mm_token_type_ids" in accepted:
        batch["moe_mm_token_type_ids"] = (torch.arange(ids.shape[1]) % 2).expand_as(ids)
    return batch
