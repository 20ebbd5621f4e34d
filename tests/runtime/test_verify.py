"""`python -m epweave record` and `verify`, run as a user runs them."""

import json
import shutil
import subprocess
import sys

import pytest


@pytest.fixture
def python_m(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "epweave", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def block(repository, tmp_path):
    return shutil.copy(repository / "fixtures/blocks/guarded_loop.py", tmp_path / "model.py")


def table(output):
    rows = [line.split("  ") for line in output.splitlines() if line.endswith(("same", "DIFFERS"))]
    return {(row[0].strip(), row[-1]) for row in rows}


CHECKS = "toggle off", "outputs", "gradients", "idle rank", "large batch", "3 steps", "bfloat16"
ALL_SAME = {(check, "same") for check in CHECKS}


COMPUTE = """

def own_share(self, x):
    weights = self.gate(x).softmax(-1)[:, list(epweave.local_experts(self))]
    return torch.einsum("th,eho,te->to", x, self.table.weight, {weights})
"""
TABLE = """
import torch
from torch import nn

import epweave


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 8, 8))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.table = nn.Linear(8, 4), Table()

    def forward(self, x):
        return torch.einsum("th,eho,te->to", x, self.table.weight, self.gate(x).softmax(-1))


def build():
    return Block(), lambda seed: torch.randn(6, 8, generator=torch.Generator().manual_seed(seed))
"""
DECLARED = """
[[boundary]]
class = "Block"
experts = "table"
local_compute_fn = "model:own_share"
in_src = "S(0)"
in_dst = "R"
out_src = "P(sum)"
out_dst = "S(0)"
"""


@pytest.fixture
def with_weights(python_m, tmp_path):
    """Verifies a declared boundary whose function weighs the experts by this expression."""

    def run(weights):
        (tmp_path / "model.py").write_text(TABLE + COMPUTE.format(weights=weights))
        (tmp_path / "epweave.toml").write_text(DECLARED)
        return python_m("verify", "model:build")

    return run


def test_a_wrong_function_fails_and_names_the_tensor(with_weights):
    result = with_weights("weights.detach()")
    assert result.returncode == 1, result.stderr
    assert table(result.stdout) == {
        ("toggle off", "same"),
        ("outputs", "same"),
        ("gradients", "DIFFERS"),
        ("idle rank", "DIFFERS"),
        ("large batch", "DIFFERS"),
        ("3 steps", "DIFFERS"),
        ("bfloat16", "same"),
    }
    assert "mismatch: gradients (eval): gate.weight.grad is None" in result.stdout


# Each is wrong only in the declared function, and only under one condition.
CONDITIONS = {
    "large batch": "len(x) > 1000",
    "3 steps": "self.gate.weight._version > 2",
    "bfloat16": "x.dtype == torch.bfloat16",
}


def test_a_fault_that_needs_a_large_batch_steps_or_bfloat16_is_found(with_weights):
    factor = " + ".join(f"({condition})" for condition in CONDITIONS.values())
    result = with_weights(f"weights * (1 + 9 * ({factor}))")
    assert result.returncode == 1, result.stderr
    assert table(result.stdout) == {(c, "DIFFERS" if c in CONDITIONS else "same") for c in CHECKS}


def test_source_that_is_rewritten_on_disk_must_be_current(python_m, run_epweave, block):
    run_epweave("rewrite")
    result = run_epweave("verify", "model:Block")  # The program hands over.
    assert result.returncode == 0, result.stderr
    assert table(result.stdout.decode()) == ALL_SAME - {("toggle off", "same")}
    block.write_text(block.read_text().replace("expert_output * ", "2 * expert_output * "))
    result = python_m("verify", "model:Block")
    assert (result.returncode, "is edited; run `epweave rewrite`" in result.stdout) == (1, True)


NEEDS_ARGUMENTS = """

DEPTH = 2


class Stack(nn.Sequential):
    def __init__(self, depth):
        super().__init__(*(Block() for _ in range(depth)))
"""


def test_a_class_that_needs_arguments(python_m, block):
    block.write_text(block.read_text() + NEEDS_ARGUMENTS)
    result = python_m("verify", "model:Stack")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "argument: 'depth'" in result.stderr
    result = python_m("record", "model:Stack(depth=DEPTH + 1)")
    assert [block["name"] for block in json.loads(result.stdout)["blocks"]] == ["0", "1", "2"]


def test_a_capacity_limit_that_small_batches_miss_is_found(python_m, repository, tmp_path):
    case = repository / "fixtures/cases/exactness/stacked_capacity_factor_with_floor.py"
    shutil.copy(case, tmp_path / "model.py")
    result = python_m("verify", "model:Block")
    assert (result.returncode, "capacity limit" in result.stderr) == (0, True), result.stdout
    assert table(result.stdout) == ALL_SAME  # The block gathers its experts.


INJECTED_GRADIENT = """

def build():
    block = Block()
    block.gate.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] + 1,))
    return block
"""


def test_a_gradient_that_the_model_injects_is_no_mismatch(python_m, block):
    block.write_text(block.read_text() + INJECTED_GRADIENT)
    result = python_m("verify", "model:build")
    assert (result.returncode, table(result.stdout)) == (0, ALL_SAME), result.stdout


def test_a_refused_block_is_an_error_with_its_reason(python_m, block):
    block.write_text(block.read_text().replace("return out", "yield out"))
    result = python_m("verify", "model:Block")
    assert (result.returncode, "EP209" in result.stderr) == (2, True), result.stderr


def test_a_full_size_config_is_recorded_and_verified(python_m, tmp_path):
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"mlp_only_layers": [0, 1]}))
    result = python_m("verify", ".", "--ranks", "3")
    assert (result.returncode, table(result.stdout)) == (0, ALL_SAME), result.stderr

    blocks = json.loads(python_m("record", ".").stdout)["blocks"]
    assert [block["name"] for block in blocks] == [f"model.layers.{i}.mlp" for i in range(2, 24)]
    assert blocks[0]["parameters"]["experts.down_proj"]["shape"] == [128, 2048, 768]


def test_a_bound_forward_is_recorded_and_verified(python_m, repository, tmp_path):
    path = shutil.copy(repository / "fixtures/blocks/bound_forward.py", tmp_path / "model.py")
    path.write_text(path.read_text().replace(".experts", ".bank"))
    before = path.read_text()
    assert python_m("record", "model:build", "-o", "records.json").returncode == 0
    forward = json.loads((tmp_path / "records.json").read_text())["blocks"][0]["forward"]
    assert forward == {"function": "routed_forward", "source_file": "model.py", "bound": "instance"}
    result = python_m("verify", "model:build", "--records", "records.json")
    assert (result.returncode, table(result.stdout)) == (0, ALL_SAME), result.stderr
    assert path.read_text() == before
