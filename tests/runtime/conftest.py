"""Groups of ranks that last for this folder's tests. See ranks.py."""

import shutil
import subprocess

import pytest
from ranks import Ranks

_PRELOAD = ["pytest", "parity", "epweave._checkpoints.loading", "torch.distributed.checkpoint"]


@pytest.fixture(scope="session")
def rewritten_fixtures(repository, binary, tmp_path_factory):
    """A folder with a rewritten copy of each Python file at the top of fixtures/runtime."""
    folder = tmp_path_factory.mktemp("rewritten")
    for path in repository.glob("fixtures/runtime/*.py"):
        shutil.copy(path, folder)
    subprocess.run([binary, "rewrite", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def rank_path():
    """Folders from which ranks can import."""
    return []


@pytest.fixture(scope="session")
def two_ranks(rank_path):
    with Ranks(2, rank_path, preload=_PRELOAD) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def four_ranks(rank_path):
    with Ranks(4, rank_path, preload=[*_PRELOAD, "many_machines"]) as ranks:
        yield ranks


@pytest.fixture(params=["two_ranks", "four_ranks"])
def any_ranks(request):
    return request.getfixturevalue(request.param)
