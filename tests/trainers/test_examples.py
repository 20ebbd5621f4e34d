"""The manual's examples in Python, on two ranks, with a tiny model in place of the Hub's."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hub_models import arguments, examples, load, write_model
from manual import example
from runs import launched, sequences

import epweave

# A page, a word of the example, what goes before it, and what must hold afterwards.
PARALLEL = "model = epweave.parallelize(model)"
TRAINED = "not torch.equal(model.lm_head.weight, build_model().lm_head.weight)"
SHARDED = "len(epweave.local_experts(model.model.layers[0].mlp)) == 3"
SERVED = "epweave.expert_loads(model, all_rows=True).popitem()[1].sum() > 0"
EXAMPLES = [
    ("README.md", "parallelize", "", SHARDED),
    ("README.md", "Trainer", "", f"{TRAINED} and load('out')"),
    ("docs/in-memory.md", "from_pretrained", "", SHARDED),
    ("docs/schedule.md", "scheduled", "", SHARDED),
    ("docs/training.md", "this_ranks_batches", "", TRAINED),
    ("docs/training.md", "no_sync", PARALLEL, "model.lm_head.weight.grad is not None"),
    ("docs/training.md", "initialize", "", f"{SHARDED} and model.lm_head.weight.std() > 0.5"),
    ("docs/training.md", "join", PARALLEL, SERVED),
    (
        "docs/routing.md",
        "replay",
        f"{PARALLEL}; prompts = batches[0]['labels']",
        "len(routes) == 2",
    ),
    ("docs/training.md", "fully_shard", "", "model.lm_head.weight.to_local().shape[0] == 16"),
    ("docs/checkpoints.md", "max_shard_bytes", PARALLEL, "load('out')"),
    (
        "docs/checkpoints.md",
        "TrainingState",
        f"{PARALLEL}; optimizer = torch.optim.AdamW(model.parameters()); step = 100",
        "state['step'] == 100",
    ),
    ("docs/diagnostics.md", "profile(", PARALLEL, "Path('traces/rank-1.trace.json').exists()"),
    ("docs/diagnostics.md", "dump(", PARALLEL, "Path('good/step-0.rank-1').exists()"),
    ("docs/diagnostics.md", "Launch", "counters, x = 2, [3]; kernel = lambda *a: a", "y[1] == 2"),
    ("docs/trainers.md", "TrainerMixin", "import trl", f"trainer.train() and {SHARDED}"),
    (
        "docs/trainers.md",
        "Accelerator",
        "optimizer = torch.optim.AdamW(model.parameters()); loader = DataLoader(data)",
        SHARDED,
    ),
    ("docs/quantization.md", "four_bits", "", "model.is_loaded_in_4bit"),
    ("docs/trainers.md", "merge_and_unload", "", "load('merged')"),
]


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
        "train": lambda batch: model(**batch).loss.backward(),
        "transformers": transformers,
    }


@launched()
def _run(folder, code, before, after):
    start = write_model(Path(folder, "start"))
    code = re.sub(r'"(Qwen|ibm-granite)/[^"]*"', repr(start), code)
    code = code.replace("ep_size=8", "ep_size=2").replace("layers=[3]", "layers=[1]")
    with contextlib.chdir(folder):
        names = _names(start)
        exec(f"{before}\n{code}", names)
        dist.barrier()
        assert eval(after, names), after


@pytest.mark.parametrize(
    ("page", "word", "before", "after"), EXAMPLES, ids=[f"{e[0]}-{e[1]}" for e in EXAMPLES]
)
def test_example(two, tmp_path, page, word, before, after):
    two.run(_run, tmp_path, example(page, "python", word), before, after)
