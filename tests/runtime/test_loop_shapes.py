"""Whatever shape a loop has, it matches one process, batched or stepwise.

Only a batched loop whose guard finds shared memory may raise instead.
"""

import copy
import functools
import itertools
import json
import os
import runpy
import subprocess
import sys
import types

import torch
import torch.distributed as dist
from loop_shapes import PRELUDE, shape
from parity import assert_matches_one_process, loss_of, tokens
from torch.utils.checkpoint import checkpoint

import epweave

SHAPES = int(os.environ.get("EPWEAVE_LOOP_SHAPES", "240"))


# A stepwise shape takes these in turn.
TRIALS = list(
    itertools.product(
        ("plain", "idle rank", "empty batch"), (False, True), ("collective", "scheduled")
    )
)


def _run(model, rank, empty=False, checkpointed=False):
    x = tokens(rank, 0 if empty and rank == 1 else 9 + rank, 6)
    return checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)


def _can_run(model, run, backward=True):
    """Whether the original can. It may need rows, or change in place what autograd needs."""
    try:
        for rank in range(dist.get_world_size()):
            loss = loss_of(run(copy.deepcopy(model), rank))
            if not loss.isfinite():
                return False
            if backward:
                loss.backward()
    except (RuntimeError, IndexError):
        return False
    return True


def _try_each(path, trials):
    module = sys.modules["shapes"] = types.ModuleType("shapes")
    vars(module).update(runpy.run_path(path, run_name="shapes"))
    verdicts = {}
    for name, (batches, checkpointed, executor) in trials.items():
        torch.manual_seed(0)
        model = getattr(module, name)()
        if batches == "idle rank":
            model.gate.bias.data[2:] = -99
        run = functools.partial(_run, empty=batches == "empty batch")
        if not _can_run(model, run, backward=False):
            run = _run
        if not _can_run(model, run):
            model.requires_grad_(False)
        elif checkpointed:
            run = functools.partial(run, checkpointed=True)
        may_gather = any(kind == "gather" for _, kind, _ in model._ep_regions)
        parallelize = functools.partial(epweave.parallelize, executor=executor, gather=may_gather)
        try:
            assert_matches_one_process(model, run, parallelize=parallelize, steps=1, tolerance=1e-4)
            verdicts[name] = "matches"
        except epweave.ExpertParallelError as error:
            assert name in str(error)
            verdicts[name] = "refused at run time"
        except Exception as error:
            raise AssertionError(name) from error
    return verdicts


def test_every_shape_matches(two_ranks, binary, tmp_path):
    shapes = {f"Shape{seed}": shape(f"Shape{seed}", seed) for seed in range(SHAPES)}
    verdicts, stepwise = {}, {}
    turns = itertools.cycle(TRIALS)
    for start in range(0, SHAPES, 400):
        path = tmp_path / f"shapes{start}.py"
        path.write_text(PRELUDE + "".join(text for text, _ in [*shapes.values()][start:][:400]))
        command = [binary, "rewrite", "--output-format", "json", path]
        (report,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
            "files"
        ]
        stepwise |= {finding["class"]: finding["code"] for finding in report["findings"]}
        names = [block["class"] for block in report["blocks"] if block["state"] == "new"]
        trials = {name: next(turns) if name in stepwise else TRIALS[0] for name in names}
        verdicts |= two_ranks.run(_try_each, str(path), trials, seconds=900)[0]

    assert verdicts.keys() == shapes.keys()
    for name, (text, is_safe) in shapes.items():
        assert not (is_safe and name in stepwise), f"{stepwise[name]}: {text}"
        assert verdicts[name] == "matches" or not (is_safe or name in stepwise), text
    assert set(stepwise.values()) >= {"EP201", "EP202", "EP203", "EP211"}
    assert "refused at run time" in verdicts.values()
    assert any(not is_safe and name not in stepwise for name, (_, is_safe) in shapes.items())
