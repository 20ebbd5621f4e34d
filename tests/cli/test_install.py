"""The ways in: a wheel, pip from a git URL, and the real pre-commit. Each builds from source."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from cli_support import BLOCK, git, write_files
from manual import example


@pytest.fixture(scope="module")
def origin(repository, tmp_path_factory):
    """A git repository of the checkout as it is now, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("origin")
    listed = git(repository, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = [name for name in os.fsdecode(listed).split("\0") if (repository / name).is_file()]
    write_files(folder, {name: (repository / name).read_bytes() for name in names})
    # File by file, as build/release is: ccache cannot share unity batches between folders.
    settings = folder / "pyproject.toml"
    settings.write_text(settings.read_text().replace("setup = [", 'setup = ["-Dunity=off", '))
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Snapshot")
    return folder


@pytest.fixture
def run(tmp_path):
    """Runs a command in tmp_path, with nothing that leads back to the checkout."""
    hidden = ("PYTHONPATH", "EPWEAVE_", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    clean = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
    # As in build/release, so that the commands are the same and ccache can answer them.
    clean["PIP_CONFIG_SETTINGS"] = "build-dir=build/wheel"
    clean["PRE_COMMIT_HOME"] = str(tmp_path.with_name(f"{tmp_path.name}-home"))

    def run(*command, exit_code=0, **settings):
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=clean | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode == exit_code, result.stdout
        return result.stdout

    return run


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_clean_installation_does_the_main_job(run, origin, tmp_path, way):
    prefix = tmp_path / "environment"
    python, program = prefix / "bin/python", prefix / "bin/epweave"
    venv.create(prefix, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", python]
    if way == "wheel":
        run(*pip, "wheel", "--wheel-dir=dist", origin)
        [wheel] = (tmp_path / "dist").iterdir()
        assert re.fullmatch(r"epweave-[\d.]+-py3-none-linux_\w+\.whl", wheel.name)
        compiled = json.loads((origin / "build/wheel/compile_commands.json").read_text())
        assert all(re.search(" -O[23] ", step["command"]) for step in compiled)
        run(*pip, "install", "--no-index", wheel)
    else:
        run(*pip, "install", f"git+{origin.as_uri()}")
    assert [path.name.split("-")[0] for path in prefix.rglob("*.dist-info")] == ["epweave"]

    assert program.read_bytes().startswith(b"\x7fELF")
    if os.path.isabs(run("c++", "-print-file-name=libre2.a")):
        assert set(re.findall(r"(\w+)\.so\S* =>", run("ldd", program))) <= {"libc", "libm"}
    locate = "import epweave._binary as found; print(found.binary_path())"
    assert run(python, "-c", locate, PATH="") == f"{program}\n"

    write_files(tmp_path, ["model.py"])
    assert "1 file rewritten" in run(program, "rewrite", "model.py")
    # The runtime needs a torch, and borrows this one. The installed epweave comes before it.
    [site] = prefix.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    run(python, Path(__file__).with_name("installed_job.py"))
    run(program, "revert", "model.py")
    assert (tmp_path / "model.py").read_bytes() == BLOCK
    assert "tree-sitter" in (site / "epweave/THIRD_PARTY_NOTICES.txt").read_text()
    assert (site / "epweave/py.typed").exists()

    if way == "wheel":
        config = example("docs/pre-commit.md", "yaml", "WHEEL").replace("WHEEL", str(wheel))
        write_files(tmp_path, {".pre-commit-config.yaml": config})
        git(tmp_path, "init", "-q")
        git(tmp_path, "add", "model.py")
        hook = [sys.executable, "-m", "pre_commit", "run"]
        assert "Rewrote model.py" in run(*hook, exit_code=1, CC="false", CXX="false")


def test_the_real_pre_commit(run, origin, tmp_path):
    revision = git(origin, "rev-parse", "HEAD").decode().strip()
    hooks = "[{id: epweave}, {id: epweave-check}]"
    config = f"repos: [{{repo: '{origin.as_uri()}', rev: '{revision}', hooks: {hooks}}}]"
    write_files(tmp_path, ["my modèle.py", "vendor/model.py"])
    write_files(tmp_path, {".pre-commit-config.yaml": config})
    write_files(tmp_path, {"pyproject.toml": "[tool.epweave]\nexclude = ['vendor']"})
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", ".")
    model = tmp_path / "my modèle.py"
    pre_commit = [sys.executable, "-m", "pre_commit", "run", "--all-files"]

    assert "Would rewrite my modèle.py" in run(*pre_commit, "epweave-check", exit_code=1)
    assert model.read_bytes() == BLOCK
    assert "files were modified by this hook" in run(*pre_commit, "epweave", exit_code=1)
    assert b"_forward_impl" in model.read_bytes()
    assert run(*pre_commit).count("Passed") == 2

    model.write_bytes(re.sub(rb"(?m)^( {8}weights.*topk)\(2\)", rb"\1(3)", model.read_bytes()))
    assert "Rewrote my modèle.py" in run(*pre_commit, exit_code=1)
    assert b"topk(2)" not in model.read_bytes()
    assert (tmp_path / "vendor/model.py").read_bytes() == BLOCK

    home = tmp_path.with_name(f"{tmp_path.name}-home")
    installed = {path.name.split("-")[0] for path in home.glob("*/py_env*/**/*.dist-info")}
    assert installed - {"pip", "setuptools", "wheel"} == {"epweave"}


def test_a_missing_library_is_fetched_and_the_others_are_not(run, origin, tmp_path):
    knows_nothing = tmp_path / "pkg-config"
    knows_nothing.write_text('#!/bin/sh\n[ "$1" = --version ] || [ "$1" = --help ] && echo 1.8.1\n')
    knows_nothing.chmod(0o755)
    meson = [sys.executable, "-m", "mesonbuild.mesonmain"]
    run(*meson, "setup", "build", origin, PKG_CONFIG=str(knows_nothing))
    fetched = json.loads((tmp_path / "build/grammars/unpacked/packages.json").read_text())
    assert {package["library"] for package in fetched} == {"tree-sitter", "RE2"}


def test_an_archive_with_another_hash_is_refused(run, repository, tmp_path):
    write_files(tmp_path, {"archives/pytomlpp-1.1.0.tar.gz": b"something else"})
    fetch = [sys.executable, repository / "grammars/fetch.py", "out", "toml++"]
    assert "no archive of pytomlpp 1.1.0" in run(*fetch, "--archives=archives", exit_code=1)
    assert not (tmp_path / "out").exists()


def test_the_package_never_takes_a_program_from_path(run, repository, binary, tmp_path):
    shutil.copytree(repository / "src/python/epweave", tmp_path / "epweave")
    locate = [sys.executable, "-c", "import epweave._binary as found; print(found.binary_path())"]
    assert "not installed with its program" in run(*locate, exit_code=1, PATH=str(binary.parent))
    assert "not a program" in run(*locate, exit_code=1, EPWEAVE_BINARY=str(tmp_path))
    assert run(*locate, EPWEAVE_BINARY=str(binary)) == f"{binary}\n"
