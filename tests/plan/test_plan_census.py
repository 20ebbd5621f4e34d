"""Plans from source and config alone, against full-size models on the meta device."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CENSUS = HERE.parent / "census"
FOLDERS = runpy.run_path(str(CENSUS / "catalogue.py"))["FOLDERS"]
COMMON = ["deepseek_v3", "glm4_moe", "gpt_oss", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"]

# Default configs that do not build, or that have no experts.
_EXPERTS = {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}
_COMPLETED = {
    "dbrx": {"attn_config": {"rope_theta": 10000.0}},
    "deepseek_ocr2": {
        "text_config": {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]}
    },
    "diffusion_gemma": {"text_config": _EXPERTS, "vision_config": {"model_type": "gemma4_vision"}},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "gemma4": _EXPERTS | {"enable_moe_block": True},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention", "conv", "conv"]},
    "qwen3_omni_moe": {
        "talker_config": {
            "text_config": {"shared_expert_intermediate_size": 768},
            "spatial_merge_size": 2,
        }
    },
    "qwen4_exp": {f"indexer_{key}": value for key, value in _INDEXER.items()},
    "vitpose_backbone": {"num_experts": 6},
}
# Release 4 builds a module for each expert, which is slow, so it has fewer and shallower models.
_OLD = [*COMMON, "aria", "dbrx", "granitemoe", "jetmoe", "llama4", "switch_transformers"]
_SHALLOW = {
    "deepseek_v3": {"num_hidden_layers": 5},
    "glm4_moe": {"num_hidden_layers": 4},
    "qwen3_moe": {"num_hidden_layers": 7, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen2_moe": {"num_hidden_layers": 4, "tie_word_embeddings": True},
}
CASES = {
    "5.17": {folder: _COMPLETED.get(folder, {}) for folder in FOLDERS["5.17"]},
    "4.57": {folder: _SHALLOW.get(folder, {}) for folder in _OLD},
}


@pytest.fixture(scope="module")
def built(binary, transformers_4, tmp_path_factory):
    """Holds RELEASE/FOLDER/config.json, and beside it truth.json."""
    out = tmp_path_factory.mktemp("meta")
    children = []
    for release, cases in CASES.items():
        path = [*[transformers_4][: release < "5"], CENSUS, os.environ["PYTHONPATH"]]
        command = [
            sys.executable,
            HERE / "meta_models.py",
            binary,
            out / release,
            json.dumps(cases),
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        children.append(subprocess.Popen(command, env=environment))
    assert [child.wait() for child in children] == [0, 0]
    return out


@pytest.mark.parametrize(
    ("release", "folder"), [(release, folder) for release in CASES for folder in CASES[release]]
)
def test_the_plan_is_that_of_the_real_model(built, plan, release, folder):
    truth = json.loads((built / release / folder / "truth.json").read_text())
    package = Path(truth["source"]).parents[2]
    planned = plan(built / release / folder, "--source", package, "--ep", 2)

    assert truth["boundaries"]
    assert [
        [entry["fqn"], entry["class"], entry["form"], sum(map(len, entry["experts_by_rank"]))]
        for entry in planned["boundaries"]
    ] == truth["boundaries"]
    # No model may become an estimate.
    counts = {"expert": truth["expert"], "total": truth["total"], "exact": True}
    assert planned["parameters"] == counts


@pytest.mark.parametrize("release", CASES)
@pytest.mark.parametrize("folder", COMMON)
def test_the_config_alone_gives_a_close_estimate(built, run_epweave, release, folder):
    truth = json.loads((built / release / folder / "truth.json").read_text())
    done = run_epweave(
        "plan", built / release / folder, "--ep", "2", env={"PATH": ""}
    )  # No Python.
    assert done.returncode == 0
    assert b"warning EP510" in done.stderr
    blocks, parameters = done.stdout.decode().replace(",", "").splitlines()[:2]
    assert blocks.endswith("(estimate)")
    assert parameters.endswith("(estimate)")
    assert int(blocks.split()[1]) == len(truth["boundaries"])
    assert int(parameters.split()[1]) == pytest.approx(truth["total"], rel=0.01)
    assert int(parameters.split()[5]) == pytest.approx(truth["expert"], rel=0.01)
