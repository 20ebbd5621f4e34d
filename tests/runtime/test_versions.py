"""A library that lacks what the runtime uses is refused before anything else can fail."""

import re
import subprocess
import sys

import pytest
import torch
from meshes import simple

import epweave
from epweave._compat.versions import SUPPORTED, require, supported


def test_the_manual_and_the_short_set_have_the_same_ends(repository):
    page = (repository / "docs/install.md").read_text()
    assert all(f"| {name} | {supported(name)} |" in page for name in SUPPORTED)
    ends = re.search(r"ends=\(.*/(.*)\.0 .*/(.*)\.0\)", (repository / "run").read_text())
    assert " to ".join(ends.groups()) == supported("torch")


def test_a_private_name_that_torch_has_dropped(monkeypatch):
    parallelize = epweave.parallelize
    monkeypatch.delattr("torch._C._swap_tensor_impl")
    require.cache_clear()
    with pytest.raises(epweave.ExpertParallelError, match=r"lacks `torch._C._swap_tensor_impl`"):
        parallelize(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    "words",
    [
        ["-c", "from epweave import parallelize"],
        ["-c", "import epweave.integrations.transformers"],
        ["-m", "epweave", "verify", "model:Block"],
        ["-m", "epweave", "run", "script.py"],
    ],
    ids=["import", "integration", "verify", "run"],
)
def test_every_way_in_names_an_old_torch(tmp_path, words):
    (tmp_path / "torch/distributed").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").write_text("__version__ = '2.1.0'")
    (tmp_path / "torch/distributed/distributed_c10d.py").write_text("def init_process_group(): ...")
    (tmp_path / "script.py").write_text(
        "from torch.distributed.distributed_c10d import init_process_group\ninit_process_group()"
    )
    command = [sys.executable, *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert re.search(r"torch 2.1.0: it lacks .*from 2.10 to 2.16", done.stderr.splitlines()[-1])


def _fully_shard_on_an_old_torch(folder):
    model = epweave.parallelize(simple(folder, "stacked"))
    with pytest.MonkeyPatch.context() as patch:
        newer = "torch.distributed.fsdp.FSDPModule.set_reduce_scatter_unused_params"
        patch.delattr(newer, raising=False)
        with pytest.raises(epweave.ExpertParallelError, match=r"Upgrade to torch 2\.13"):
            epweave.fully_shard(model)


def test_fully_shard_on_an_old_torch(two_ranks, rewritten_fixtures):
    two_ranks.run(_fully_shard_on_an_old_torch, rewritten_fixtures)


def test_an_old_accelerate(monkeypatch):
    monkeypatch.delattr("accelerate.Accelerator.parallelism_config")
    monkeypatch.delitem(sys.modules, "epweave.integrations.accelerate", raising=False)
    require.cache_clear()
    with pytest.raises(epweave.ExpertParallelError, match=r"accelerate .* from 1.10 to"):
        __import__("epweave.integrations.accelerate")
