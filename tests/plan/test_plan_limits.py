"""Files that are too large or too deep, and numbers that no model can have."""

import json
import resource
import struct

import pytest

MEGABYTE = 1_000_000
COMMANDS = {
    "config.json": ("EP501", ["plan", "model", "--ep", "2"]),
    "loads.json": ("EP504", ["plan", "model", "--ep", "2", "--loads", "model/loads.json"]),
    "plan.json": ("EP503", ["rewrite", "model", "--plan", "model/plan.json"]),
}
CONTENTS = {
    "larger than the limit of 16 MiB": lambda: b"[" + b"0," * (25 * MEGABYTE) + b"0]",
    "more than 2000000 keys and values": lambda: b"[" + b"{}," * (5 * MEGABYTE) + b"0]",
    "nest more than 100 deep": lambda: b'{"a":' * MEGABYTE,
}


def _cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("cause", CONTENTS)
def test_a_file_past_a_limit(model_folder, run_epweave, name, cause):
    (model_folder() / name).write_bytes(CONTENTS[cause]())
    code, arguments = COMMANDS[name]
    done = run_epweave(*arguments, preexec_fn=_cap_memory)
    assert done.returncode == 2
    assert done.stderr.decode().startswith(f"model/{name}:1:1: error {code}: ")
    assert cause in done.stderr.decode()


def test_a_config_with_many_labels_and_a_long_key(model_folder, plan):
    expected = plan(model_folder(), "--ep", 2)
    labels = {str(number): f"label {number}" for number in range(200_000)}
    folder = model_folder(id2label=labels, **{"k" * MEGABYTE: [0] * 200_000})
    assert plan(folder, "--ep", 2) == expected


def test_the_last_of_a_repeated_key_counts(model_folder, plan):
    (model_folder() / "config.json").write_text('{"n_experts": 4, "dim": 64, "n_experts": 6}')
    assert plan("model", "--ep", 2)["model"]["experts"] == 6


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"top_k": 99}, "`layers.1` chooses 99 of only 8 experts"),
        ({"top_k": 9, "form": "loop"}, "`layers.1` chooses 9 of only 8 experts"),
        ({"n_group": 16, "topk_group": 2}, "`layers.1` makes 16 groups of only 8 experts"),
        ({"n_group": 2, "topk_group": 3}, "`layers.1` chooses 3 of only 2 groups"),
    ],
)
def test_a_router_that_asks_for_more_than_there_is(model_folder, refusal, config, message):
    said = refusal("plan", model_folder(**config), "--ep", 2)
    assert f"config.json:1:1: error EP501: with this config, {message}" in said


def test_a_plan_that_could_not_be_read_is_not_written(model_folder, plan, refusal, run_epweave):
    assert "would list more than 1000000" in refusal("plan", model_folder(), "--ep", 2**19)
    plan(model_folder(n_experts=330_000), "--ep", 2, "-o", "plan.json")
    assert run_epweave("rewrite", "--plan", "plan.json", "model").returncode == 0


def test_a_single_file_wins_over_an_index_as_in_transformers(model_folder, plan):
    folder = model_folder()
    for name, dtype, width in [("model", "BF16", 2), ("shard", "F64", 8)]:
        entry = {"dtype": dtype, "shape": [50, 64], "data_offsets": [0, width * 50 * 64]}
        header = json.dumps({"embed.weight": entry}).encode()
        (folder / f"{name}.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    index = {"weight_map": {"embed.weight": "shard.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def bytes_of_a_weight():
        planned = plan(folder, "--ep", 1)
        return planned["prediction"]["weights_by_rank"][0] / planned["parameters"]["total"]

    assert bytes_of_a_weight() == 2
    (folder / "model.safetensors").unlink()
    assert bytes_of_a_weight() == 8
