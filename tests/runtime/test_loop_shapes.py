"""Whatever shape a loop has, it matches one process or is refused. It is never silently wrong."""

import copy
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

import epweave

SHAPES = int(os.environ.get("EPWEAVE_LOOP_SHAPES", "240"))


def _run(model, rank):
    return model(tokens(rank, 9 + rank, 6))


def _try_each(path, names):
    module = sys.modules["shapes"] = types.ModuleType("shapes")
    vars(module).update(runpy.run_path(path, run_name="shapes"))
    verdicts = {}
    for name in names:
        torch.manual_seed(0)
        model = getattr(module, name)()
        try:
            for rank in range(dist.get_world_size()):
                loss_of(_run(copy.deepcopy(model), rank)).backward()
        except RuntimeError:  # Autograd rejects its in-place changes, so it is for inference only.
            model.requires_grad_(False)
        try:
            assert_matches_one_process(model, _run, steps=1, tolerance=1e-4)
            verdicts[name] = "matches"
        except epweave.ExpertParallelError as error:
            assert name in str(error)
            verdicts[name] = "refused at run time"
        except Exception as error:
            raise AssertionError(name) from error
    return verdicts


def test_every_shape_matches_or_is_refused(two_ranks, binary, tmp_path):
    shapes = {f"Shape{seed}": shape(f"Shape{seed}", seed) for seed in range(SHAPES)}
    verdicts = {}
    for start in range(0, SHAPES, 400):
        path = tmp_path / f"shapes{start}.py"
        path.write_text(PRELUDE + "".join(text for text, _ in [*shapes.values()][start:][:400]))
        command = [binary, "rewrite", "--output-format", "json", path]
        (report,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
            "files"
        ]
        verdicts |= {finding["class"]: finding["code"] for finding in report["findings"]}
        split = [block["class"] for block in report["blocks"] if block["state"] == "new"]
        verdicts |= two_ranks.run(_try_each, str(path), split)[0]

    assert verdicts.keys() == shapes.keys()
    for name, (text, is_safe) in shapes.items():
        assert verdicts[name] == "matches" or not is_safe, f"{verdicts[name]}: {text}"
    assert set(verdicts.values()) >= {"EP201", "EP202", "EP203", "EP211", "refused at run time"}
    assert any(verdicts[name] == "matches" for name, (_, is_safe) in shapes.items() if not is_safe)
