"""`epweave.dump` and `compare`, across EP sizes and executors."""

import json
import re
import shutil

import pytest
import test_contract
import torch
import torch.distributed as dist
from parity import Unnoticed, loss_of
from safetensors.torch import load_file, save_file
from test_training import build, ids

import epweave


def entries(folder):
    for path in folder.glob("*/manifest.json"):
        manifest = json.loads(path.read_text())
        for entry in manifest["tensors"]:
            yield entry | {"rank": manifest["rank"], "file": path.parent / entry["file"]}


def _dump(source, kind, folder, fault=None, ep_size=2, executor="collective", **options):
    model = build(source, kind)
    experts = model.layers[1].moe.experts
    if fault == "weight":
        (experts.down[4] if kind == "stacked" else experts[4][2].weight).data[5, 7] += 0.5
    elif fault == "gradient":
        experts[4][1].register_full_backward_hook(Unnoticed(lambda _, grads, __: (2 * grads[0],)))
    epweave.parallelize(model, ep_size, executor=executor)
    with epweave.dump(folder, **options) as dump:
        for step in range(2):
            loss_of(model(ids(2 * step + dist.get_rank(), rows=8))).backward()
            dump.step()


@pytest.mark.parametrize(
    ("kind", "fault", "place"),
    [
        ("stacked", "weight", "forward, compute, expert 4: output"),
        ("listed", "weight", "forward, compute, expert 4: output"),
        ("listed", "gradient", "backward, compute, expert 4: gradient of input"),
    ],
)
def test_compare_finds_a_corrupted_expert(pair, command, source, kind, fault, place, tmp_path):
    pair.run(_dump, source, kind, tmp_path / "good", ep_size=1)
    for executor in ("collective", "scheduled"):
        pair.run(_dump, source, kind, tmp_path / executor, fault, executor=executor)
        code, text = command("compare", tmp_path / "good", tmp_path / executor)
        assert code == 1
        assert f"step 0, layers.1.moe, {place}, for the batch of rank 0\n" in text
        assert "saved by rank 0 in A\n  saved by rank 1 in B" in text
        if fault == "weight":  # One column of the output.
            assert re.search(rf"at \[\d+, {7 if kind == 'stacked' else 5}\]", text)


def _three_ways(case, folder):
    for name, ep_size, executor in (
        ("a", 1, "collective"),
        ("b", 2, "collective"),
        ("c", 2, "scheduled"),
    ):
        model = epweave.parallelize(test_contract.build(case), ep_size, executor=executor)
        with epweave.dump(folder / name):
            for run in (test_contract.different_batches, test_contract.first_batch_empty):
                loss_of(run(model, dist.get_rank())).backward()


@pytest.mark.parametrize(
    "case",
    [
        *("Plain", "AllBatched", "TopOne", "Sentinels", "Unsummed", "NeedsTwoChoices", "Offsets"),
        *("ExpertMajor3D", "SoftMixture", "Loop", "DiscardsOutputs", "TwoRoundsAndEarlyReturn"),
    ],
)
def test_dumps_match_across_ep_sizes_and_executors(pair, command, case, tmp_path):
    pair.run(_three_ways, case, tmp_path)
    saved = list(entries(tmp_path / "a"))
    stages = {"dispatch", "combine"} | (set() if case == "SoftMixture" else {"compute"})
    for direction in ("forward", "backward"):
        assert {entry["stage"] for entry in saved if entry["direction"] == direction} == stages
    for other in "bc":
        code, text = command("compare", tmp_path / "a", tmp_path / other)
        assert (code, text.startswith("All ")) == (0, True), text


def _against_hooks(source, folder):
    model, seen = build(source, "listed", layers=1), {}
    expert = model.layers[0].moe.experts[4]
    expert.register_forward_hook(Unnoticed(lambda _, args, y: seen.update(input=args[0], output=y)))
    model(ids(0, rows=8))
    expected = dict(seen)
    with epweave.dump(folder, experts=[4], stages="compute", directions="forward"):
        epweave.parallelize(model)(ids(dist.get_rank(), rows=8))
    return {name: tensor.detach() for name, tensor in expected.items()}


def test_a_dump_holds_what_the_expert_saw_in_one_process(pair, source, tmp_path):
    expected = pair.run(_against_hooks, source, tmp_path)[0]
    saved = [entry for entry in entries(tmp_path) if entry["source"] == 0]
    torch.testing.assert_close({e["name"]: load_file(e["file"])[e["key"]] for e in saved}, expected)


@pytest.mark.parametrize(
    ("options", "key", "values"),
    [
        ({"level": "boundary"}, "stage", {"dispatch", "combine"}),
        ({"layers": [1]}, "layer", {"layers.1.moe"}),
        ({"layers": "*.0.*"}, "layer", {"layers.0.moe"}),
        ({"experts": [1, 4]}, "expert", {1, 4}),
        ({"stages": ["combine"]}, "stage", {"combine"}),
        ({"directions": ["backward"]}, "direction", {"backward"}),
        ({"ranks": [1]}, "rank", {1}),
    ],
)
def test_filters(pair, command, source, options, key, values, tmp_path):
    pair.run(_dump, source, "stacked", tmp_path / "all", ep_size=1)
    pair.run(_dump, source, "stacked", tmp_path / "some", **options)
    assert {entry[key] for entry in entries(tmp_path / "some")} == values
    code, text = command("compare", tmp_path / "all", tmp_path / "some")
    assert (code, "more are in only one dump" in text) == (0, True)


@pytest.fixture
def stored(repository, tmp_path):
    """A dump of format 1, and a copy to change."""
    original = repository / "fixtures/formats/dump-v1"
    return original, shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "options", "found"),
    [
        (0.0, ["--tolerance", "0"], None),
        (1e-5, [], None),
        (1e-5, ["--tolerance", "0"], "2 of 6 elements"),
        (0.5, [], "the largest error is 1, at [1, 2]: 5 in A, 6 in B"),
        (float("nan"), [], "2 of 6 elements"),
    ],
)
def test_the_count_the_error_and_its_position(command, stored, change, options, found):
    entry = next(entries(stored[1]))
    tensor = load_file(entry["file"])["0"].clone()
    tensor[0, 1] += change
    tensor[1, 2] += 2 * change
    save_file({"0": tensor}, entry["file"])
    code, text = command("compare", *stored, *options)
    assert (code, (found or "All 1 tensors match") in text) == (int(bool(found)), True), text


def test_compare_explains_dumps_that_it_cannot_use(command, stored, tmp_path):
    assert "there is no dump here" in command("compare", stored[0], tmp_path / "nothing")[1]
    next(entries(stored[1]))["file"].write_bytes(b"short")
    assert "damaged" in command("compare", *stored)[1]
    path = stored[1] / "step-0.rank-0/manifest.json"
    text = path.read_text()
    for old, new, complaint in (
        ('"format": 1', '"format": 2', "Upgrade epweave"),
        ('"step": 0', '"step": 1', "no tensor in common"),
        ('"turn"', '"order"', "malformed"),
    ):
        path.write_text(text.replace(old, new))
        code, printed = command("compare", *stored)
        assert (code, complaint in printed) == (2, True), printed
