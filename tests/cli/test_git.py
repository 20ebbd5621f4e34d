"""In a repository, the search sees the files that git sees, and names them as GitHub does."""

import json
import re

import pytest
from cli_support import git, pending, write_files


def commit(folder, *forced):
    git(folder, "add", ".")
    if forced:
        git(folder, "add", "--force", *forced)
    git(folder, "commit", "-qm", "files")


def seen_by_git(folder, excludes):
    settings = ["-c", f"core.excludesFile={excludes}", "ls-files", "-z"]
    names = git(folder, *settings, "--cached", "--others", "--exclude-standard").decode()
    found = []
    for name in filter(None, names.split("\0")):
        if (folder / name / ".git").exists():
            found += [f"{name.rstrip('/')}/{n}" for n in seen_by_git(folder / name, excludes)]
        elif name.endswith(".py"):
            found.append(name)
    return sorted(found)


@pytest.fixture
def excludes(tmp_path, monkeypatch):
    files = {"ignore": "mine_*\nscratch/\n", "config": f"[core]\nexcludesFile = {tmp_path}/ignore"}
    write_files(tmp_path, files)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    return tmp_path / "ignore"


@pytest.fixture
def main(tmp_path):
    for name in ("library", "main"):
        folder = tmp_path / name
        write_files(folder, ["m.py", "gen/kept.py", "pkg/m.py", "pkg/old_kept.py"])
        write_files(folder, {".gitignore": f"gen/\nold_*\nnot_in_{name}.py\n"})
        git(folder, "init", "-q")
        commit(folder, "gen/kept.py", "pkg/old_kept.py")
    git(folder, "-c", "protocol.file.allow=always", "submodule", "-q", "add", "../library", "sub")
    commit(folder)
    write_files(folder, {".git/info/exclude": "local*\n", ".git/modules/sub/info/exclude": "new*"})
    return folder


UNTRACKED = ["new.py", "local.py", "mine_é.py", "old_x.py", "not_in_main.py", "not_in_library.py"]
PLACES = ["", "gen/", "pkg/", "fresh/", "fresh/deep/", "scratch/"]


@pytest.mark.parametrize("kind", ["plain", "worktree", "submodule"])
def test_the_search_agrees_with_git(run_epweave, main, excludes, kind, monkeypatch):
    root = {"plain": main, "worktree": main.parent / "linked", "submodule": main / "sub"}[kind]
    if kind == "worktree":
        git(main, "worktree", "add", "-q", root)
    for folder in {root, main / "sub"}:
        write_files(folder, [place + name for place in PLACES for name in UNTRACKED])
    expected = seen_by_git(root, excludes)
    assert {"gen/kept.py", "pkg/old_kept.py"} < set(expected)
    assert pending(run_epweave("rewrite", "--check", cwd=root)) == expected
    for folder in ("pkg/", "fresh/"):
        below = [name for name in expected if name.startswith(folder)]
        assert pending(run_epweave("rewrite", "--check", folder, cwd=root)) == below
    for folder in ("gen", "scratch"):  # Ignored, but asked for.
        assert f"{folder}/new.py" in pending(run_epweave("rewrite", "--check", folder, cwd=root))

    monkeypatch.setenv("GIT_DIR", str(main / ".git"))  # As in a hook.
    monkeypatch.setenv("GIT_INDEX_FILE", str(main / ".git/index"))
    assert pending(run_epweave("rewrite", "--check", cwd=root)) == expected


def test_naming_a_folder_does_not_name_the_ignored_files_in_it(run_epweave, main, excludes):
    write_files(main, ["fresh/mine_a.py"])
    assert pending(run_epweave("rewrite", "--check", "fresh", cwd=main)) == []


def test_without_git_the_ignore_files_are_read(run_epweave, main):
    write_files(main, ["local.py", "old_x.py"])
    found = pending(run_epweave("rewrite", "--check", cwd=main, env={"PATH": "/nowhere"}))
    assert found == ["m.py", "pkg/m.py", "sub/m.py", "sub/pkg/m.py"]


@pytest.mark.parametrize(
    ("start", "argument", "expected"),
    [
        ("main/pkg", "m.py", "pkg/m.py"),
        ("main/pkg", "../m.py", "m.py"),
        ("main/pkg", "../sub/m.py", "sub/m.py"),
        (".", "main/pkg/m.py", "pkg/m.py"),
    ],
)
def test_annotations_name_files_from_the_root(run_epweave, main, start, argument, expected):
    def report(kind):
        words = ["rewrite", "--check", "--output-format", kind, argument]
        return run_epweave(*words, cwd=main.parent / start).stdout.decode()

    assert re.findall(r"file=(.*?),", report("github")) == [expected]
    (result,) = json.loads(report("sarif"))["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == expected
