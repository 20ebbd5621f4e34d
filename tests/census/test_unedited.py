"""transformers as it was installed, and remote code: both are rewritten in memory."""

import contextlib
import copy
import importlib
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from meshes import assert_state
from parity import FIXTURES, assert_close, assert_matches_one_process
from safetensors.torch import save_file
from test_checkpoints import quietly
from test_checkpoints_of_models import _lora, _quiet, _round_trip, _stock_save
from test_features import _model, _run

import epweave

REMOTE = FIXTURES.parent / "remote"


def _as_installed(name):
    _quiet()
    model, reference = assert_matches_one_process(_model(name), _run)
    assert any(vars(module).get("ep_enable") for module in model.modules())
    for ours, theirs in zip(model.named_modules(), _model(name).named_modules(), strict=False):
        assert not hasattr(theirs[1], "ep_enable")
        if ours[0] == theirs[0] and "RemoteExpert" not in str(type(ours[1])):
            assert isinstance(ours[1], type(theirs[1]))
            assert str(type(ours[1])) == str(type(theirs[1]))
    assert_close(_run(copy.deepcopy(reference), 0)[0], _run(_model(name), 0)[0], "another model")


@pytest.mark.parametrize(
    "name", ["mixtral", "gpt_oss", "llama4", "jetmoe", "gemma4", "switch_transformers"]
)
def test_each_kind_of_block(unedited, name):
    unedited("5.17").run(_as_installed, name)


def _recorded():
    import tiny

    def run(model, rank):
        batch = tiny.inputs(model, rank)
        wanted = {"output_router_logits": True, "output_hidden_states": True}
        output = model(**batch, labels=batch["input_ids"], **wanted)
        assert len(output.router_logits) == 2
        return output.loss, output.aux_loss, output.router_logits, output.hidden_states

    for name in ("qwen3_moe", "gpt_oss"):
        model = _model(name).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert_matches_one_process(model, run)


def test_output_recorders(unedited):
    unedited("5.17").run(_recorded)


def test_loading_saving_and_peft(unedited, tmp_path):
    unedited("5.17").run(_round_trip, "mixtral", tmp_path)
    unedited("5.17").run(_lora, tmp_path / "lora", False)


def _auto_class(folder):
    import transformers

    reference = _model()
    assert_state(
        quietly(transformers.AutoModelForCausalLM, _stock_save(reference, folder)), reference
    )


def test_an_auto_class(unedited, tmp_path):
    unedited("5.17").run(_auto_class, tmp_path)


def remote_model(folder, seed=0):
    """Fills a folder with the code, the config and weights of a model that brings its own code."""
    shutil.copytree(REMOTE, folder, dirs_exist_ok=True)
    torch.manual_seed(seed)
    state = {"embed.weight": torch.randn(32, 8)}
    for name, rows in [("gate", 4), *((f"experts.{number}", 8) for number in range(4))]:
        state |= {f"moe.{name}.weight": torch.randn(rows, 8), f"moe.{name}.bias": torch.randn(rows)}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


@contextlib.contextmanager
def own_modules_cache(folder):
    """transformers copies remote code into a cache, and ranks that share one may race."""
    from transformers import dynamic_module_utils

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(folder / str(dist.get_rank())))
        patch.setattr(sys, "path", list(sys.path))
        yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def _remote(folder):
    import transformers

    _quiet()
    auto, ids = transformers.AutoModel, torch.arange(20)[None] + dist.get_rank()
    with own_modules_cache(folder / "cache"):
        expected = auto.from_pretrained(folder / "model", trust_remote_code=True)(ids)
        sys.path.append(str(folder))
        importlib.invalidate_caches()
        copied = importlib.import_module("toy_ep").ToyModel
        for name, cls in (("auto", auto), ("copied", copied)):
            model = quietly(cls, folder / "model", trust_remote_code=True)
            assert_close(model(ids), expected, "output")
            epweave.save_pretrained(model, folder / name)
            code = [sorted(p.name for p in place.glob("*.py")) for place in (folder / name, REMOTE)]
            assert code[0] == code[1]
            again = auto.from_pretrained(folder / name, trust_remote_code=True)
            assert torch.equal(again(ids), expected)


def test_remote_code_runs_and_is_saved(unedited, run_epweave, tmp_path):
    remote_model(tmp_path / "model")
    done = run_epweave("rewrite", "model/modeling_toy.py", "--out", "toy_ep")
    assert done.returncode == 0, done.stderr
    unedited("5.17").run(_remote, tmp_path)
    for path in REMOTE.glob("*.py"):
        for folder in ("model", "auto"):
            assert (tmp_path / folder / path.name).read_bytes() == path.read_bytes()
