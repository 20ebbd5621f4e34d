"""Ranks that have imported the trainers and PEFT, which is slow. All tests here share them."""

import importlib.util
import shutil
import subprocess

import pytest
from ranks import Ranks
from runs import PRELOAD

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
    has_all = importlib.util.find_spec("trl")  # `./run versions` installs only transformers' own.
    preload = [*PRELOAD, *_TRL] if has_all else ["epweave.integrations.transformers"]
    with Ranks(2, [small_models], preload) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def four(small_models):
    with Ranks(4, [small_models], PRELOAD) as ranks:
        yield ranks
