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


def test_a_wrong_rewrite_fails_and_names_the_tensor(python_m, run_epweave, block):
    run_epweave("rewrite")
    right = block.read_text()
    assert "expert_output * weights[" in right
    block.write_text(right.replace("expert_output * weights[", "expert_output * weights.detach()["))
    result = python_m("verify", "model:Block")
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


# Each is wrong only in the wrapper's copy, and only under one condition.
CONDITIONS = {
    "large batch": "len(x) > 1000",
    "3 steps": "self.gate.weight._version > 2",
    "bfloat16": "x.dtype == torch.bfloat16",
}


def test_a_fault_that_needs_a_large_batch_steps_or_bfloat16_is_found(python_m, run_epweave, block):
    run_epweave("rewrite")
    factor = " + ".join(f"({condition})" for condition in CONDITIONS.values())
    wrong = f"expert_output * (1 + 9 * ({factor})) * weights["
    block.write_text(block.read_text().replace("expert_output * weights[", wrong))
    result = python_m("verify", "model:Block")
    assert result.returncode == 1, result.stderr
    assert table(result.stdout) == {(c, "DIFFERS" if c in CONDITIONS else "same") for c in CHECKS}


def test_a_capacity_limit_that_small_batches_miss_is_found(python_m, repository, tmp_path):
    case = repository / "fixtures/cases/exactness/stacked_capacity_factor_with_floor.py"
    shutil.copy(case, tmp_path / "model.py")
    result = python_m("verify", "model:Block")
    assert (result.returncode, "capacity limit" in result.stderr) == (2, True), result.stdout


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
    block.write_text(block.read_text().replace("return out", "return locals()['out']"))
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
