"""Ranks that have imported the trainers and PEFT, which is slow. All tests here share them."""

import shutil
import subprocess

import pytest
from ranks import Ranks

_PRELOAD = [
    "pytest",
    "parity",
    "peft",
    "epweave.integrations.lightning",
    "epweave.integrations.transformers",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
]
_TRL = ["trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer", "trl.trainer.sft_trainer"]


@pytest.fixture(scope="session")
def small_models(repository, binary, tmp_path_factory):
    """A folder with a rewritten `models.py`."""
    folder = tmp_path_factory.mktemp("small_models")
    shutil.copy(repository / "fixtures/runtime/models.py", folder)
    subprocess.run([binary, "rewrite", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def two(small_models):
    with Ranks(2, [small_models], [*_PRELOAD, *_TRL]) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def four(small_models):
    with Ranks(4, [small_models], _PRELOAD) as ranks:
        yield ranks
