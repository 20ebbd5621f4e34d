"""What every test folder shares: the binary, the other transformers, and children's settings."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
import ranks

REPOSITORY = Path(__file__).resolve().parents[1]

# Set on import, so that ranks and other child processes use this checkout too.
os.environ.setdefault("EPWEAVE_BINARY", str(REPOSITORY / "build/release/src/cli/epweave"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(REPOSITORY / "src/python"), os.environ.get("PYTHONPATH")])
)

# With more ranks than cores, gloo's polling thread preempts the sender and spins on its lock.
# Linux's batch policy, which children inherit, stops that.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Each idle gloo group wakes 100 times a second, so ranks end with their file's tests."""
    for each in ranks.running() if nextitem is not None else ():
        if nextitem.path.parent != item.path.parent:
            each.close()
        elif nextitem.path != item.path:
            each.restart()


@pytest.fixture(scope="session")
def repository():
    return REPOSITORY


@pytest.fixture(scope="session")
def binary():
    path = Path(os.environ["EPWEAVE_BINARY"]).resolve()
    if not path.is_file():
        pytest.fail(f"{path} is not built: use `./run test`, or set EPWEAVE_BINARY", pytrace=False)
    return path


@pytest.fixture(scope="session")
def posix_binary():
    """The program as it is built on a system that has nothing beyond POSIX."""
    path = Path(os.environ["EPWEAVE_BINARY"]).resolve().with_name("epweave-posix")
    if not path.is_file():
        pytest.fail(f"{path} is not built: use `./run test`", pytrace=False)
    return path


def _installed_apart(variable):
    folder = os.environ.get(variable)
    if not folder:
        pytest.fail(f"use `./run test`, or set {variable}", pytrace=False)
    return Path(folder)


@pytest.fixture(scope="session")
def transformers_4():
    """The folder to put on a child's PYTHONPATH to give it transformers 4."""
    return _installed_apart("EPWEAVE_TRANSFORMERS_4")


@pytest.fixture(scope="session")
def transformers_newest():
    return _installed_apart("EPWEAVE_TRANSFORMERS_NEWEST")


@pytest.fixture
def run_epweave(binary, tmp_path):
    """Runs the binary in tmp_path. Its output stays bytes, since line ends matter."""

    def run(*arguments, **options):
        options = {"cwd": tmp_path, "input": b"", "timeout": 120, **options}
        return subprocess.run([binary, *arguments], capture_output=True, check=False, **options)

    return run
