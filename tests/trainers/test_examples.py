"""The manual's examples in Python, on two ranks, with a tiny model in place of the Hub's."""

import contextlib
import importlib.util
import re
import subprocess
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hub_models import arguments, examples, load, write_model
from manual import ROOT, example
from runs import launched, sequences

import epweave

# A page, a word of the example, and what must hold afterwards.
TRAINED = "not torch.equal(model.lm_head.weight, build_model().lm_head.weight)"
SHARDED = "len(epweave.local_experts(model.model.layers[0].mlp)) == 3"
EXAMPLES = [
    ("README.md", "parallelize", SHARDED),
    ("docs/in-memory.md", "AutoModelForCausalLM", SHARDED),
    ("docs/schedule.md", "scheduled", SHARDED),
    ("docs/training.md", "this_ranks_batches", TRAINED),
    ("docs/quantization.md", "four_bits", "model.is_loaded_in_4bit"),
    ("docs/trainers.md", "merge_and_unload", "load('merged')"),
]
# What must hold after each example of docs/api.md, by its heading.
CALLS = {
    "parallelize": SHARDED,
    "describe": "slow == [] and len(epweave.describe(model)) == 2",
    "fully_shard": "sharded.lm_head.weight.to_local().shape[0] == 16",
    "initialize": "large.lm_head.weight.std() > 0.5",
    "no_sync": "model.lm_head.weight.grad is not None",
    "reduce_gradients": "_is_alike_on_all_ranks(model.lm_head.weight.grad)",
    "clip_grad_norm_": f"norm > 1 and {TRAINED}",
    "join": "epweave.expert_loads(model, False, all_rows=True).popitem()[1].sum() > 0",
    "expert_parameters": "len(experts) == 4 and len(dense) + 4 == len(list(model.parameters()))",
    "local_experts": "mine == tuple(range(3 * rank, 3 * rank + 3))",
    "save_pretrained": "torch.equal(load('saved').lm_head.weight, model.lm_head.weight)",
    "from_pretrained": "torch.equal(loaded.lm_head.weight, model.lm_head.weight.bfloat16())",
    "TrainingState": "Path('step-100/.metadata').exists()",
    "full_state_dict": "list(weights) == ([] if rank else list(model.state_dict()))",
    "full_tensors": "engine.load_weights.call_count > len(model.state_dict())",
    "expert_loads": "list(busiest) == list(epweave.describe(model))",
    "rebalance": "all(block.after < block.before for block in changed.values())",
    "record_routing": "routes['model.layers.0.mlp'].shape == (1, rollout.shape[1] - 1, 2)",
    "replay_routing": "model.model.layers[0].mlp.gate.weight.grad.any()",
    "profile": "Path('traces/rank-1.trace.json').exists()",
    "dump": "Path('good/step-0.rank-1').exists()",
    "LaunchBoundary": "y == (config, counters, x)",
    "Errors": "('error', None, epweave.ExpertParallelWarning, None, 0) == warnings.filters[0]",
    "Trainer": "not torch.equal(load('out').lm_head.weight, build_model().lm_head.weight)",
    "TrainerMixin": "issubclass(ParallelDPOTrainer, trl.DPOTrainer)",
    "Accelerator": SHARDED,
    "ExpertParallelStrategy": "module.global_step == 1 and len(epweave.describe(module)) == 2",
}


def _names(start):
    import peft
    import transformers
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from torch.utils.data import DataLoader

    def build_model():
        if torch.get_default_device().type == "meta":
            return transformers.Qwen3MoeForCausalLM(model.config)
        return load(start)

    def init_weights(module):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            torch.nn.init.normal_(tensor)

    model, rank = load(start), dist.get_rank()
    batches = [{"input_ids": ids[None], "labels": ids[None]} for ids in sequences(14)[rank::2]]
    return globals() | {
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "DataLoader": DataLoader,
        "MixedPrecisionPolicy": MixedPrecisionPolicy,
        "args": arguments("out", max_steps=1),
        "batches": batches,
        "build_model": build_model,
        "config": peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]),
        "data": examples(8),
        "device": "cpu",
        "epweave": epweave,
        "init_weights": init_weights,
        "model": model,
        "peft": peft,
        "rank": rank,
        "this_ranks_batches": batches,
        "transformers": transformers,
    }


def _names_of_the_calls(start):
    import lightning
    import trl

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = load(start)

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    names = _names(start)
    return names | {
        "batch": names["batches"][0],
        "counters": 2,
        "engine": mock.Mock(),
        "kernel": lambda *given: given,
        "lightning": lightning,
        "loader": names["DataLoader"](names["data"]),
        "module": Module(),
        "trl": trl,
        "warnings": warnings,
        "x": [3],
    }


def _is_alike_on_all_ranks(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    return torch.equal(first, tensor)


@launched()
def _run(folder, make_names, steps):
    start = write_model(Path(folder, "start"))
    with contextlib.chdir(folder):
        names = make_names(start)
        for code, after in steps:
            exec(re.sub(r'"ibm-granite/[^"]*"', repr(start), code), names)
            dist.barrier()
            assert eval(after, names), after


@pytest.mark.parametrize(
    ("page", "word", "after"), EXAMPLES, ids=[f"{e[0]}-{e[1]}" for e in EXAMPLES]
)
def test_example(two, tmp_path, page, word, after):
    two.run(_run, tmp_path, _names, [(example(page, "python", word), after)])


def test_a_mesh(two, tmp_path):
    code = example("docs/training.md", "python", "mesh_dim_names")
    code = code.replace('"cuda", (2, 4, 2)', '"cpu", (1, 1, 2)').replace("ep_size=4", "ep_size=2")
    before = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
stage, styles = model, {"lm_head": ColwiseParallel()}
"""
    after = f"{SHARDED} and len(model.lm_head.weight.to_local()) == 16"
    two.run(_run, tmp_path, _names, [(before + code, after)])


def test_a_published_copy(two, binary, tmp_path):
    installed = Path(importlib.util.find_spec("transformers").origin).parents[1]
    words = (
        example("docs/in-memory.md", "sh", "--out").replace("site-packages", str(installed)).split()
    )
    subprocess.run([binary, *words[1:]], cwd=tmp_path, check=True)
    code = example("docs/in-memory.md", "python", "qwen_ep").replace("checkpoint", "start")
    code = f"import sys; sys.path.append({str(tmp_path)!r})\n{code}"
    after = f"{SHARDED} and type(model).__module__.startswith('qwen_ep')"
    two.run(_run, tmp_path, _names, [(code, after)])


def test_a_declared_boundary(two, repository, tmp_path):
    source = (repository / "fixtures/declared/declared_blocks.py").read_text()
    (tmp_path / "indexed.py").write_text(re.sub(r", \*, scale=1.0| \* scale", "", source))
    (tmp_path / "pyproject.toml").write_text(example("docs/boundaries.md", "toml", "Indexed"))
    (tmp_path / "my_package").mkdir()
    function = example("docs/boundaries.md", "python", "own_share")
    (tmp_path / "my_package/compute.py").write_text(f"import epweave, torch\n{function}")
    code = f"""
import copy, sys; sys.path.append({str(tmp_path)!r})
import indexed
torch.manual_seed(0)
plain = indexed.Indexed()
block = epweave.parallelize(copy.deepcopy(plain))
x = torch.randn(2, 5, plain.gate.in_features)[rank]
"""
    after = "epweave.local_experts(block) and torch.allclose(block(x), plain(x), atol=1e-5)"
    two.run(_run, tmp_path, _names, [(code, after)])


def test_the_python_calls_in_order(two, tmp_path):
    page = (ROOT / "docs/api.md").read_text()
    found = re.findall(r"\n### (\w+).*?```python\n(.*?)```", page, re.DOTALL)
    assert [name for name, _ in found] == list(CALLS)
    assert len(found) == page.count("```python")
    two.run(_run, tmp_path, _names_of_the_calls, [(code, CALLS[name]) for name, code in found])
