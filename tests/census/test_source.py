"""What the rewriter does to the text of every model in transformers."""

import shutil
import subprocess

import pytest
from catalogue import FOLDERS, GATHERED
from supported_models import files

each_release = pytest.mark.parametrize("number", FOLDERS)


def sources(root):
    return {path.relative_to(root): path.read_bytes() for path in root.glob("models/**/*.py")}


def differing(first, second):
    assert first.keys() == second.keys()
    return [name for name in first if first[name] != second[name]]


@each_release
def test_the_whole_round_trip(release, number, run_epweave, tmp_path):
    original, rewritten, _ = release(number)
    before, after = sources(original), sources(rewritten)
    changed = differing(before, after)
    for name in changed:
        compile(after[name], name, "exec")
    assert {name.parent.name for name in changed} == {*FOLDERS[number], *GATHERED}

    shutil.copytree(original / "models", tmp_path / "models", ignore=lambda *_: ["__pycache__"])
    patch = run_epweave("rewrite", "--diff", "models")
    assert patch.returncode == 1, patch.stderr
    assert not differing(sources(tmp_path), before)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    subprocess.run(["git", "apply"], input=patch.stdout, cwd=tmp_path, check=True)
    assert not differing(sources(tmp_path), after)

    assert run_epweave("rewrite", "--check", "models").returncode == 0
    assert run_epweave("rewrite", "models").returncode == 0
    assert not differing(sources(tmp_path), after)

    assert run_epweave("revert", "models").returncode == 0
    assert not differing(sources(tmp_path), before)


def test_the_supported_models_page_is_current(installed, binary):
    packages = {number: installed(number)[0] for number in ("5.27", *FOLDERS)}
    for path, text in files(binary, packages).items():
        assert path.read_text() == text, "run tests/census/supported_models.py"
