"""Layouts, choices, loads, settings, and input that is wrong."""

import itertools
import json
import random
import re
import struct
import subprocess
import sys

import pytest


def test_the_plan_is_that_of_format_1(model_folder, run_epweave, repository, tmp_path):
    flags = ["--world-size", "8", "--tp", "2", "--ep", "4", "--loss-parallel", "-o", "plan.json"]
    done = run_epweave("plan", model_folder(n_layers=2), *flags, "--json")
    stored = (repository / "fixtures/formats/plan-v1.json").read_bytes()
    assert done.stdout == (tmp_path / "plan.json").read_bytes()
    assert done.stdout.partition(b'"prediction"')[0] == stored.partition(b'"prediction"')[0]
    # The prediction has gained keys since, and counts more memory.
    old, new = (json.loads(text)["prediction"] for text in (stored, done.stdout))
    (old_row,), (new_row,) = old.pop("ranking"), new.pop("ranking")
    assert old.items() <= new.items()
    assert old_row.keys() <= new_row.keys()
    for key in [
        "ep_size",
        "weights",
        "gradients",
        "exchange_sent",
        "sync_sent",
        "off_node",
        "fits",
    ]:
        assert old_row[key] == new_row[key]
    for path in ["plan.json", repository / "fixtures/formats/plan-v1.json"]:
        assert run_epweave("rewrite", "--plan", path, "model").returncode == 0


def test_sequence_parallel_tokens_arrive_split(model_folder, plan):
    planned = plan(
        model_folder(),
        "--dp",
        3,
        "--tp",
        2,
        "--cp",
        2,
        "--pp",
        2,
        "--ep",
        12,
        "--sequence-parallel",
    )
    sizes = {"dp_size": 3, "tp_size": 2, "cp_size": 2, "pp_size": 2, "ep_size": 12}
    assert planned["parallel_dims"] == sizes | {"sequence_parallel": True, "loss_parallel": False}
    split = {"dp": "S(0)", "cp": "S(1)", "tp": "S(1)"}
    assert planned["boundaries"][0]["placements"]["in_src"] == split


def test_every_layout_is_possible_or_offers_ones_that_are(model_folder, run_epweave):
    folder, rng = model_folder(), random.Random(0)

    def attempt(sizes):
        words = [word for flag, size in sizes.items() for word in (flag, str(size))]
        return run_epweave("plan", folder, *words, "--json")

    for _ in range(40):
        sizes = {"--world-size": rng.choice([6, 8, 12, 24])}
        sizes |= {
            f: rng.randint(1, 4) for f in rng.sample(["--ep", "--tp", "--cp", "--pp", "--dp"], 3)
        }
        world, pp = sizes["--world-size"], sizes.get("--pp", 1)
        fixed = pp * sizes.get("--tp", 1) * sizes.get("--cp", 1)
        possible = fixed * sizes.get("--dp", world // fixed) == world
        possible = possible and world // pp % sizes.get("--ep", 1) == 0
        done = attempt(sizes)
        assert done.returncode == (0 if possible else 2), sizes
        if not possible:
            offers = re.search("EP520: .*the nearest possible: (.*)", done.stderr.decode())[1]
            for words in map(str.split, offers.split(", ")):
                offered = sizes | dict(zip(words[::2], words[1::2], strict=True))
                assert attempt(offered).returncode == 0 or int(offered.get("--pp", 1)) > 4, offered


def test_it_chooses_the_least_traffic_that_fits(model_folder, plan, run_epweave, tmp_path):
    flags = [model_folder(width=4096), "--world-size", 8, "--inference", "--tokens", 16]
    flags += ["--gpus-per-node", 4]
    assert plan(*flags)["parallel_dims"]["ep_size"] == 8
    rows = {row["ep_size"]: row for row in plan(*flags)["prediction"]["ranking"]}
    assert rows[4]["off_node"] == 0
    assert rows[8]["off_node"] == pytest.approx(rows[8]["exchange_sent"] * 4 / 7, abs=1)
    for size, row in rows.items():
        assert row["gradients"] == row["optimizer"] == row["sync_sent"] == 0
        assert plan(*flags, "--memory", row["peak"])["parallel_dims"]["ep_size"] == size

    tight = ["plan", *map(str, flags), "--memory", "1MiB", "-o", "plan.json"]
    done = run_epweave(*tight)
    assert done.returncode == 2
    assert b"error EP521" in done.stderr
    assert done.stdout.count(b" no\n") == 4
    assert b"the KV cache is left out" in done.stdout
    assert not (tmp_path / "plan.json").exists()
    assert b"warning EP521" in run_epweave(*tight, "--ep", "2").stderr
    assert (tmp_path / "plan.json").exists()


def test_stages_and_shards_divide_the_weights(model_folder, plan):
    def weights(*flags):
        return plan(folder, "--ep", 1, *flags)["prediction"]["ranking"][0]["weights"]

    folder = model_folder(n_dense_layers=0)
    counts = plan(folder, "--ep", 1)["parameters"]
    experts, dense = 4 * counts["expert"], 4 * (counts["total"] - counts["expert"])
    embedding = 4 * 50 * 64
    assert weights() == experts + dense
    assert weights("--dtype", "bfloat16") == (experts + dense) // 2
    assert weights("--dp", 4, "--shard-dense") == weights("--tp", 4) == experts + dense // 4
    assert weights("--pp", 2) == embedding + (experts + dense - embedding) // 2


def test_loads_are_balanced_nearly_as_well_as_is_possible(model_folder, plan, tmp_path):
    folder, rng = model_folder(), random.Random(0)
    for _ in range(10):
        loads = [int(rng.paretovariate(2) * 100) for _ in range(8)]
        document = {"format": 1, "kind": "epweave-loads", "loads": {"layers.2": loads}}
        (tmp_path / "loads.json").write_text(json.dumps(document))
        planned = plan(folder, "--ep", 2, "--loads", "loads.json")

        def ratio(half, loads=loads):
            part = sum(loads[e] for e in half)
            return max(part, sum(loads) - part) * 2 / sum(loads)

        unmeasured, measured, _ = (entry["experts_by_rank"] for entry in planned["boundaries"])
        assert unmeasured == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert sorted(measured[0] + measured[1]) == list(range(8))
        assert len(measured[0]) == 4
        expected = {"before": ratio(range(4)), "after": ratio(measured[0])}
        assert planned["imbalance"] == pytest.approx(expected, abs=1e-4)
        assert ratio(measured[0]) <= 1.02 * min(map(ratio, itertools.combinations(range(8), 4)))


def test_flags_override_settings(model_folder, plan, refusal, tmp_path):
    folder = model_folder()
    settings = tmp_path / "pyproject.toml"
    settings.write_text("[tool.epweave.parallel]\nworld_size = 8\nep = 2\nloss_parallel = true\n")
    dims = plan(folder, "--ep", 4)["parallel_dims"]
    assert (dims["dp_size"], dims["ep_size"], dims["loss_parallel"]) == (8, 4, True)
    for line, message in [
        ("world-size = 8", "did you mean `world_size`?"),
        ("ep = 0", "`ep` must be at least 1"),
        ('memory = "much"', "`memory` must be a size"),
    ]:
        settings.write_text(f"[tool.epweave.parallel]\n{line}\n")
        assert re.search(f"pyproject.toml:2.*EP020.*{re.escape(message)}", refusal("plan", folder))


def test_a_declared_pattern_makes_a_boundary(model_folder, plan, tmp_path):
    (tmp_path / "epweave.toml").write_text(
        '[[boundary]]\nmatch = "layers.2"\nexperts = "experts"\nlocal_compute_fn = "fast:run"\n'
    )
    (boundary,) = plan(model_folder(), "--ep", 2)["boundaries"]
    assert (boundary["fqn"], boundary["form"]) == ("layers.2", "region")
    assert boundary["experts_by_rank"] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_records_give_the_same_plan_as_the_source(model_folder, plan):
    folder = model_folder(form="loop", n_layers=12)
    with (folder / "decoder.py").open("a") as file:
        file.write('\n\ndef build():\n    return Decoder(Settings("loop", n_layers=12))\n')
    command = [sys.executable, "-m", "epweave", "record", "decoder:build", "-o", "records.json"]
    subprocess.run(command, cwd=folder, check=True)
    flags = [folder, "--ep", 4, "--pp", 3]
    assert plan(*flags, "--records", folder / "records.json") == plan(*flags)


def _safetensors(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def _tensor(**changes):
    return _safetensors({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes})


def _loads(loads, version=1):
    return json.dumps({"format": version, "kind": "epweave-loads", "loads": loads}).encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b"", "EP501: this is not JSON"),
        ("config.json", b'{"dim": 64,\n "x": }', "2:7: error EP501: this is not JSON"),
        ("config.json", b"[]", "EP501: the document must be an object"),
        ("config.json", b"[" * 9999, "EP501: values nest more than 100 deep"),
        ("config.json", b'{"n_experts": "8"}', "EP501: `n_experts` must be a whole number"),
        ("config.json", b'{"n_experts": -1}', "EP501: `n_experts` must be at least 0"),
        ("config.json", b'{"width": 1.5}', "EP501: this config gives `layers.0.0.weight` a size"),
        ("config.json", b'{"width": 9000000000000000000}', "is impossibly large"),
        ("config.json", b'{"architectures": "Decoder"}', "EP501: `architectures` must be a list"),
        ("config.json", b'{"architectures": ["Other"]}', "EP510: the source defines no class"),
        ("config.json", b'{"n_dense_layers": 4}', "EP512: with this config, the model has no MoE"),
        ("model.safetensors", b"abc", "EP502: the file is too short"),
        ("model.safetensors", b"\xff" * 20, "EP502: the header claims to be"),
        ("model.safetensors", b"version 1 of a pointer", "EP502: this is a Git LFS pointer"),
        ("model.safetensors", _tensor()[:-3], "EP502: the file ends inside its header"),
        ("model.safetensors", _safetensors([]), "EP502: the document must be an object"),
        ("model.safetensors", _tensor(dtype="Q9"), "EP502: `w.dtype` is `Q9`"),
        ("model.safetensors", _tensor(shape=[-2]), "EP502: `w.shape[0]` must be at least 0"),
        ("model.safetensors", _tensor(shape=[2**40] * 2), "EP502: `w` is impossibly large"),
        ("model.safetensors", _tensor(shape=[3]), "EP502: `w.data_offsets` do not span"),
        ("model.safetensors.index.json", b"{}", "EP502: the document has no `weight_map`"),
        ("loads.json", _loads({}, version=2), "EP505: this file has format 2"),
        ("loads.json", _loads({"mlp": [1]}), "EP504: the model has no block `mlp`"),
        ("loads.json", _loads({"layers.1": [1]}), "EP504: `layers.1` has 8 experts"),
        ("loads.json", _loads({"layers.1": [-1] * 8}), "must be a count of rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_input(model_folder, refusal, name, content, message):
    (model_folder() / name).write_bytes(content)
    flags = ["--loads", "model/loads.json"] if name == "loads.json" else []
    said = refusal("plan", "model", "--ep", 2, *flags)
    assert said.startswith(f"model/{name}:")
    assert message in said


def test_a_checkpoint_that_differs_is_reported_and_believed(model_folder, run_epweave, plan):
    folder = model_folder(limit=float("inf"))
    before = plan(folder, "--ep", 2)["parameters"]["total"]
    entry = {"dtype": "F32", "shape": [64, 64], "data_offsets": [0, 4 * 64 * 64]}
    (folder / "model.safetensors").write_bytes(_safetensors({"embed.weight": entry}))
    done = run_epweave("plan", folder, "--ep", "2", "--json")
    assert b"warning EP514: `embed.weight` has 4096 elements" in done.stderr
    assert json.loads(done.stdout)["parameters"]["total"] == before + 14 * 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "say how many ranks there are"),
        (["--ep", "0"], "ep must be from 1"),
        (["--ep", "2", "--pp", "5"], "the model has only 4 layers"),
        (["--ep", "2", "--memory", "80G"], "--memory takes a size"),
        (["--ep", "2", "--tokens", "0"], "--tokens must be from 1"),
        (["--ep", "2", "--source", "nowhere"], "EP001"),
        (["--ep", "2", "-o", "model/decoder.py"], "it is not overwritten"),
    ],
)
def test_mistaken_flags(model_folder, refusal, flags, message):
    assert message in refusal("plan", model_folder(), *flags)


def test_a_plan_needs_the_source(refusal, tmp_path):
    text = {"num_experts": 8, "hidden_size": 8, "num_layers": 2, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    assert "error EP510: a plan names the model's" in refusal("plan", ".", "--ep", 2, "--json")
