"""Two ranks that last for this folder's tests, and the commands, run in this process."""

import pytest
from ranks import Ranks

from epweave.__main__ import main


@pytest.fixture(scope="session")
def pair():
    with Ranks(2, preload=["pytest", "parity"]) as ranks:
        yield ranks


@pytest.fixture
def source(repository):
    return repository / "fixtures/runtime/format_1/models.py"


@pytest.fixture
def command(capsys):
    """Gives the exit code, and all that was printed."""

    def run(*words):
        return main([str(word) for word in words]), "".join(capsys.readouterr())

    return run
