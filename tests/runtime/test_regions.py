"""Every kind of region, and every declared form, on two ranks against one process."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from parity import (
    assert_close,
    assert_matches_one_process,
    assert_same_gradients,
    assert_same_state,
    loss_of,
    tokens,
    ways_of,
)
from torch.distributed.device_mesh import init_device_mesh

import epweave

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"


@pytest.fixture(scope="module")
def rewritten(binary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("regions")
    for name in ("blocks", "declared"):
        shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    subprocess.run([binary, "rewrite", "--strict", folder], check=True)
    return folder


def _load(folder, name):
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    torch.manual_seed(0)
    return importlib.import_module(name)


def _block_matches(folder, name):
    original = {}
    exec((FIXTURES / "blocks" / f"{name}.py").read_text(), original)
    for training in (True, False):
        for lengths in ((9, 14), (5, 0)):
            model = _load(folder, name).Block().train(training)
            torch.manual_seed(0)
            x = tokens(0, 7, 8)
            assert torch.equal(model(x), original["Block"]().train(training)(x))
            pair = assert_matches_one_process(model, lambda m, r, n=lengths: m(tokens(r, n[r], 8)))
            assert_same_state(*pair)
            assert ways_of(model) == {"dispatch"}


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("blocks/*.py")))
def test_block(two_ranks, rewritten, name):
    two_ranks.run(_block_matches, rewritten, name)


def _autocast_reaches_the_experts(folder):
    model, x = _load(folder, "scoped_call").Block(mixed=True), tokens(dist.get_rank(), 9, 8)
    expected = model(x)
    torch.testing.assert_close(epweave.parallelize(model, gather=False)(x), expected)


def test_autocast_around_a_batched_call(two_ranks, rewritten):
    two_ranks.run(_autocast_reaches_the_experts, rewritten)


def _own_parallelism_is_refused(folder):
    blocks = _load(folder, "two_modes")
    with pytest.raises(epweave.ExpertParallelError, match="ep_size=2"):
        epweave.parallelize(blocks.Block(ep_size=2))
    model = epweave.parallelize(blocks.Block().eval())
    model.ep_size = 2
    with pytest.raises(RuntimeError, match="Block: turn off its own EP"):
        model(tokens(0, 5, 8))


def test_active_parallelism_of_its_own(two_ranks, rewritten):
    two_ranks.run(_own_parallelism_is_refused, rewritten)


def _matches_joined_batch(model, reference, **options):
    """A declared boundary may mix ranks' rows, so one process takes them all at once."""
    rank, world = dist.get_rank(), dist.get_world_size()
    reference.load_state_dict(model.state_dict())
    batches = [tokens(other, 6, 8) for other in range(world)]
    expected = reference(torch.cat(batches)).chunk(world)
    (sum(map(loss_of, expected)) / world).backward()
    output = epweave.parallelize(model, **options)(batches[rank])
    assert_close(output, expected[rank], "output")
    loss_of(output).backward()
    epweave.reduce_gradients(model)
    assert_same_gradients(model, reference)
    assert_same_state(model, reference)


def _declared_forms(folder):
    blocks = _load(folder, "declared_blocks")
    model = blocks.whole()
    _matches_joined_batch(model, blocks.whole())
    assert len(model[1].table.weight.to_local()) == 4 // dist.get_world_size()
    with pytest.raises(epweave.ExpertParallelError, match=r"Indexed \(1\).*pad the batches"):
        model(tokens(0, 4 + dist.get_rank(), 8))


def test_region_and_generic_forms(any_ranks, rewritten):
    any_ranks.run(_declared_forms, rewritten)


def _moves_once(folder):
    blocks = _load(folder, "inherited_blocks")
    _matches_joined_batch(blocks.inherited(), blocks.inherited())


def test_a_declared_class_that_calls_its_declared_parent(two_ranks, binary, tmp_path):
    shutil.copy(FIXTURES / "declared/declared_blocks.py", tmp_path / "inherited_blocks.py")
    moves = 'in_src = "S(0)"\nin_dst = "R"\nout_src = "R"\nout_dst = "S(0)"\n'
    entries = (f'[[boundary]]\nclass = "{name}"\n{moves}' for name in ("Centre", "Squared"))
    (tmp_path / "epweave.toml").write_text("".join(entries))
    subprocess.run([binary, "rewrite", tmp_path], check=True)
    two_ranks.run(_moves_once, tmp_path)


TWO_AXES = """
[[boundary]]
match = "0"
in_src = { cp = "S(0)", dp = "S(0)" }
in_dst = { cp = "R", dp = "R" }
out_src = { cp = "P(sum)", dp = "R" }
out_dst = { cp = "S(0)", dp = "S(0)" }
"""


def _recorded_function(folder):
    blocks = _load(folder, "recorded_blocks")
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("dp", "cp"))
    model = blocks.with_compute_fn()
    _matches_joined_batch(model, blocks.two_odd(), mesh=mesh, ep_size=dist.get_world_size() // 2)


def test_a_recorded_compute_function_on_two_mesh_axes(two_ranks, four_ranks, binary, tmp_path):
    shutil.copy(FIXTURES / "declared/declared_blocks.py", tmp_path / "recorded_blocks.py")
    shutil.copy(FIXTURES / "declared/declared_compute.py", tmp_path)
    record = [
        sys.executable,
        "-m",
        "epweave",
        "record",
        "recorded_blocks:with_compute_fn",
        "-o",
        "r.json",
    ]
    subprocess.run(record, cwd=tmp_path, check=True)
    first, _ = json.loads((tmp_path / "r.json").read_text())["blocks"]
    assert first["forward"] == {
        "function": "OddName.forward",
        "source_file": "recorded_blocks.py",
        "bound": "class",
    }
    assert (first["experts"], first["expert_count"]) == (["bank"], 4)
    assert first["local_compute_fn"] == "declared_compute:listed_share"
    assert first["parameters"]["bank.3.weight"]["shape"] == [8, 8]

    rewrite = [binary, "rewrite", "--records", "r.json"]
    (tmp_path / "epweave.toml").write_text(TWO_AXES)
    assert (
        b"EP401" in subprocess.run(rewrite, cwd=tmp_path, capture_output=True, check=False).stderr
    )
    (tmp_path / "epweave.toml").write_text(TWO_AXES.replace('"0"', '"[01]"'))
    subprocess.run(rewrite, cwd=tmp_path, check=True)
    two_ranks.run(_recorded_function, tmp_path)
    four_ranks.run(_recorded_function, tmp_path)


def test_torchscript_with_the_toggle_off(binary, tmp_path):
    source = (FIXTURES / "blocks/routed_call.py").read_text().replace("TOP)", "2)")
    source = source.replace(
        'experts."""\n\n    def __init__',
        'experts."""\n    __constants__ = ["size"]\n    size = 3\n\n    def __init__',
    )
    (tmp_path / "scripted.py").write_text(
        source + "\n\ndef script():\n    return torch.jit.script(Block())\n"
    )
    subprocess.run([binary, "rewrite", tmp_path], check=True)
    module = _load(tmp_path, "scripted")
    scripted, x = module.script(), tokens(0, 5, 8)
    torch.manual_seed(0)
    assert module.Block.__constants__ == ("size", "ep_enable")
    assert torch.allclose(scripted(x), module.Block()(x))
