"""Which files a folder stands for."""

import os
import random

from cli_support import BLOCK, git, pending, read_files, write_files


def test_order_is_fixed_and_each_file_comes_once(run_epweave, tmp_path):
    names = [f"d{i % 7}/e{i % 3}/m{i}.py" for i in range(600)]
    write_files(tmp_path, names)
    result = run_epweave("rewrite", "--check", "d3", ".", names[5], "./d1/")
    assert pending(result) == sorted(names)
    one_core = run_epweave(
        "rewrite",
        "--check",
        preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
    )
    assert one_core.stdout == result.stdout


def test_environments_and_other_files_are_skipped_unless_named(run_epweave, tmp_path):
    skipped = ["any/lib/m.py", "conda/lib/m.py", ".venv/m.py", "x/site-packages/m.py", ".git/m.py"]
    write_files(tmp_path, [*skipped, "script", "m.pyi", "m.py", ".hidden/m.py", "dir.py/m.py"])
    write_files(tmp_path, {"any/pyvenv.cfg": "", "conda/conda-meta/history": ""})
    assert pending(run_epweave("rewrite", "--check")) == [".hidden/m.py", "dir.py/m.py", "m.py"]
    named = run_epweave("rewrite", "--check", "any", "x/site-packages", "script")
    assert pending(named) == ["any/lib/m.py", "script", "x/site-packages/m.py"]


def random_pattern(chance):
    names = ["a", "b", "ab", "*", "**", "a*", "?", "[ab]", "[!a]*", "*.py", "a.py", "b.p?", "\\a"]
    body = "/".join(chance.choices(names, k=chance.choice([1, 1, 2, 2, 3])))
    before, after = chance.choice(["", "", "!", "/", "!/", "#"]), chance.choice(["", "", "/", " "])
    return before + body + after


def test_gitignore_means_what_it_means_to_git(run_epweave, tmp_path):
    chance = random.Random(3)
    git(tmp_path, "init", "-q")
    folders = ["", "a/", "b/", "a/a/", "a/ab/", "b/a/", "a/ab/b/"]
    for case in range(150):
        root = tmp_path / str(case)
        write_files(root, [folder + name for folder in folders for name in ("a.py", "b.py")])
        for folder in ("", "a/"):
            lines = [random_pattern(chance) for _ in range(chance.randint(0, 4))]
            text = chance.choice(["", "\ufeff"]) + chance.choice(["\n", "\r\n"]).join(lines)
            write_files(root, {f"{folder}.gitignore": text})
    write_files(tmp_path, {".git/info/exclude": "/7/\n", ".gitignore": "/8/b\n"})
    kept = git(tmp_path, "ls-files", "--others", "--exclude-standard", "*.py").decode().split()
    assert 500 < len(kept) < 1900
    assert pending(run_epweave("rewrite", "--check")) == sorted(kept)


def test_gitignore_above_holds_up_to_the_repository(run_epweave, tmp_path):
    write_files(tmp_path, {".gitignore": "m.py\n", "repo/.gitignore": "old*\n/pkg/gen/\n"})
    git(tmp_path / "repo", "init", "-q")
    write_files(tmp_path / "repo/pkg", ["m.py", "old.py", "gen/m.py"])
    assert pending(run_epweave("rewrite", "--check", cwd=tmp_path / "repo/pkg")) == ["m.py"]


def test_naming_an_ignored_path_overrides_gitignore(run_epweave, tmp_path):
    write_files(tmp_path, {"build/.gitignore": "*\n"})
    write_files(tmp_path, ["build/copy/m.py", "build/m.py"])
    assert run_epweave("rewrite").stderr == b"No Python files found\n"
    named = run_epweave("rewrite", "--check", "build/copy", "build/m.py")
    assert pending(named) == ["build/copy/m.py", "build/m.py"]


def test_a_walk_follows_links_to_files_but_not_to_folders(run_epweave, tmp_path):
    write_files(tmp_path, ["tree/m.py", "outside/linked.py", "outside/m.py"])
    tree = tmp_path / "tree"
    (tree / "a-link.py").symlink_to("m.py")
    (tree / "far.py").symlink_to("../outside/linked.py")
    (tree / "folder").symlink_to("../outside")
    (tree / "loop").symlink_to(".")
    (tree / ".#m.py").symlink_to("an editor's lock")
    os.mkfifo(tree / "pipe.py")
    assert pending(run_epweave("rewrite", "--check", "tree")) == ["tree/far.py", "tree/m.py"]
    assert run_epweave("rewrite", "tree").returncode == 0
    assert [name for name, text in read_files(tmp_path / "outside").items() if text == BLOCK] == [
        "m.py"
    ]
