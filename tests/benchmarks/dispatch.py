"""Training steps, forward and backward, that are hard on a dispatcher. Two CPU ranks.

  skewed  The wide Qwen3-MoE, with every token on one rank's experts, and on the other's next.
  lora    Rank-16 LoRA on 64 experts of width 256, top-8.
  small   One block of 256 listed MLPs of width 32, top-2, with 2,048 tokens a rank.

In brackets is the first line's time over that line's. Elapsed time needs two idle cores.
"""

import copy
import functools
import importlib
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from training_step import ALONE, OURS, own_batch, train, whole_model
from turns import RANKS, parsed, report, take_turns

SMALL = """\
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, experts, width):
        super().__init__()
        self.gate = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(experts)
        )

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for i in chosen.unique().tolist():
            rows, slot = torch.where(chosen == i)
            out.index_add_(0, rows, self.experts[i](x[rows]) * weights[rows, slot, None])
        return out
"""


def skewed(quick):
    import torch

    import epweave

    whole = whole_model("wide", quick)
    count, top_k = whole.config.num_experts, whole.config.num_experts_per_tok
    allowed = torch.arange(count)

    def route(_gate, _inputs, output):
        *others, chosen = output
        return *others, allowed[torch.rand(len(chosen), len(allowed)).topk(top_k).indices]

    def parallel():
        model = epweave.parallelize(copy.deepcopy(whole))
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(route)
        return model

    def step(model, ranks, turn):
        nonlocal allowed
        allowed = torch.arange(count).view(ranks, -1)[turn % ranks]
        train(OURS, model, own_batch(quick))

    lending = parallel()
    with mock.patch.dict(os.environ, EPWEAVE_LENDING="off"):
        waiting = parallel()
    return {
        "skewed": functools.partial(step, lending, RANKS),
        "even routing": functools.partial(step, lending, 1),
        "skewed, without lending": functools.partial(step, waiting, RANKS),
    }


def lora(quick):
    import peft

    import epweave

    def adapted(model, on_experts=("experts.gate_up_proj", "experts.down_proj")):
        targets = {"target_modules": ["q_proj", "v_proj"], "target_parameters": list(on_experts)}
        return peft.get_peft_model(model, peft.LoraConfig(r=16, **targets))

    whole = whole_model("lora", quick)
    models = {
        OURS: adapted(epweave.parallelize(copy.deepcopy(whole))),
        "no adapter on experts": adapted(epweave.parallelize(copy.deepcopy(whole)), ()),
        f"PEFT, {ALONE}": adapted(whole),
    }
    return {
        name: lambda _, model=model: train(OURS, model, own_batch(quick))
        for name, model in models.items()
    }


def small(quick):
    import torch
    import torch.distributed as dist

    import epweave

    torch.manual_seed(0)
    whole = importlib.import_module("small_experts").Block(32 if quick else 256, 32)
    models = {OURS: epweave.parallelize(copy.deepcopy(whole)), ALONE: whole}
    torch.manual_seed(dist.get_rank())
    x = torch.randn(2048, 32, requires_grad=True)

    def step(model, _):
        model.zero_grad()
        model(x).square().mean().backward()

    return {name: functools.partial(step, model) for name, model in models.items()}


CASES = {"skewed": skewed, "lora": lora, "small": small}


def measure(case, turns, quick):
    return take_turns(CASES[case](quick), turns)


def main():
    import dispatch  # The ranks find `measure` by this name, and not as `__main__`.
    from ranks import Ranks

    from epweave._binary import binary_path

    options = parsed(__doc__, CASES, turns=10)
    with tempfile.TemporaryDirectory() as folder, Ranks(RANKS, [folder]) as ranks:
        Path(folder, "small_experts.py").write_text(SMALL)
        subprocess.run([binary_path(), "rewrite", folder], check=True, capture_output=True)
        for case in options.cases:
            arguments = case, options.turns, options.quick
            report(case, ranks.run(dispatch.measure, *arguments, seconds=1800))


if __name__ == "__main__":
    main()
