"""Branches that both edit a block, merged by real git."""

import os
import re
import subprocess

import pytest
from cli_support import BLOCK, git, reported_files

SOURCE = BLOCK.decode().replace(
    "        weights, index = self.gate(x).softmax(-1).topk(2)\n",
    """\
        x = x * 1
        x = x.flatten(0, -2)
        logits = self.gate(x)
        logits = logits.float()
        weights, index = logits.softmax(-1).topk(2)
""",
)
TWO_BLOCKS = SOURCE + "\n\n" + SOURCE[SOURCE.index("class Sparse") :].replace("Sparse", "Other")
SCALE, TOP_K = ("x * 1", "x * 3"), ("topk(2)", "topk(3)")


class Repository:
    def __init__(self, folder, run):
        self.folder, self.run, self.path = folder, run, folder / "model.py"
        git(folder, "init", "-q", "-b", "main")

    def rewritten(self, source):
        return self.run("rewrite", "-", input=source.encode()).stdout

    def commit(self, source):
        self.path.write_bytes(self.rewritten(source))
        git(self.folder, "add", ".")
        git(self.folder, "commit", "-qm", "edit")

    def merge(self, base, ours, theirs):
        """Returns whether git needed no help."""
        self.commit(base)
        git(self.folder, "switch", "-qc", "other")
        self.commit(theirs)
        git(self.folder, "switch", "-q", "main")
        self.commit(ours)
        try:
            git(self.folder, "merge", "--no-edit", "other")
        except subprocess.CalledProcessError:
            return False
        return True


@pytest.fixture
def repo(tmp_path, run_epweave):
    return Repository(tmp_path, run_epweave)


@pytest.mark.parametrize("style", ["merge", "diff3", "zdiff3"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_conflicts_on_fingerprints_are_resolved(repo, style, newline):
    git(repo.folder, "config", "merge.conflictStyle", style)
    (repo.folder / ".gitattributes").write_text("* conflict-marker-size=9\n" * (style == "diff3"))
    source = TWO_BLOCKS.replace("\n", newline)
    assert not repo.merge(source, source.replace(*SCALE), source.replace(*TOP_K))
    conflicted = repo.path.read_bytes()
    expected = repo.rewritten(source.replace(*SCALE).replace(*TOP_K))

    blocks = reported_files(repo.run("explain", "--output-format=json"))["model.py"]["blocks"]
    lines = conflicted.decode().splitlines()
    assert [(block["state"], lines[block["line"] - 1][:11]) for block in blocks] == [
        ("stale", "class Spars"),
        ("stale", "class Other"),
    ]
    patch = repo.run("rewrite", "--diff").stdout
    assert repo.run("rewrite").returncode == 0
    assert repo.path.read_bytes() == expected
    repo.path.write_bytes(conflicted)
    git(repo.folder, "apply", "--whitespace=nowarn", input=patch)
    assert repo.path.read_bytes() == expected
    reverted = repo.run("revert", "-", input=conflicted).stdout
    assert reverted.decode() == source.replace(*SCALE).replace(*TOP_K)


LOOP = """\
class Block(nn.Module):
    def forward(self, x, a, b):
        out = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            p = a[i]
            q = b[i]
            y = expert(x)
            out += y
            out += 1
            out += 2
            out += 3
        return out
"""


def test_a_conflict_within_the_branch_is_resolved(repo):
    ours, theirs = ("out += y", "out += y * p"), ("out += 3", "out += q")
    assert not repo.merge(LOOP, LOOP.replace(*ours), LOOP.replace(*theirs))
    assert "keep=p" in repo.path.read_text()
    assert "keep=q" in repo.path.read_text()
    assert repo.run("rewrite").returncode == 0
    assert repo.path.read_bytes() == repo.rewritten(LOOP.replace(*ours).replace(*theirs))


def test_a_conflict_in_the_users_code_is_the_users(repo):
    assert not repo.merge(SOURCE, SOURCE.replace(*TOP_K), SOURCE.replace("topk(2)", "topk(4)"))
    conflicted = repo.path.read_text()
    result = repo.run("rewrite", "--force")
    assert (result.returncode, repo.path.read_text()) == (2, conflicted)
    start = conflicted.rindex("<<<<<<<")
    line = conflicted.count("\n", 0, start) + 1
    assert f"model.py:{line}:1: error EP103" in result.stderr.decode()

    mine = re.sub(r"(?s)<{7}.*={7}\n|>{7}.*?\n", "", conflicted[start:])
    repo.path.write_text(conflicted[:start] + mine)
    assert repo.run("rewrite").returncode == 0
    assert repo.path.read_bytes() == repo.rewritten(SOURCE.replace("topk(2)", "topk(4)"))


def test_a_hand_edit_of_another_wrapper_is_still_kept(repo):
    source = TWO_BLOCKS
    assert not repo.merge(source, source.replace(*SCALE, 1), source.replace(*TOP_K, 1))
    repo.path.write_text(repo.path.read_text().replace("x * 1", "x * 7", 1))
    result = repo.run("rewrite")
    assert b"EP301: OtherBlock" in result.stderr
    assert b"|     def forward" in result.stderr


def test_keeping_one_side_leads_to_no_false_alarm(repo):
    assert not repo.merge(SOURCE, SOURCE.replace(*SCALE), SOURCE.replace(*TOP_K))
    repo.path.write_text(re.sub(r"(?s)<{7}.*={7}\n|>{7}.*?\n", "", repo.path.read_text()))
    assert repo.run("rewrite", "--check").returncode == 1
    assert repo.run("rewrite").returncode == 0
    assert repo.path.read_bytes() == repo.rewritten(SOURCE.replace(*SCALE).replace(*TOP_K))


SIGNED = SOURCE.replace(
    "    def forward(self, x):\n",
    '''\
    def forward(
        self,
        x,
        scale=1,
        *,
        unused=None,
    ):
        """Mixes.

        Some rows.
        """
''',
)


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_a_signature_from_a_branch_before_the_rewrite_is_carried(repo, newline):
    base = SIGNED.replace("\n", newline)
    edited = base.replace("scale=1,", f"scale=2,  # new{newline}        bias=0,").replace(*TOP_K)
    for text, branch in ((base, "main"), (edited, "older")):
        git(repo.folder, "switch", "-qC", branch)
        repo.path.write_bytes(text.encode())
        git(repo.folder, "add", ".")
        git(repo.folder, "commit", "-qm", "edit")
    git(repo.folder, "switch", "-q", "main")
    repo.commit(base)
    git(repo.folder, "merge", "--no-edit", "older")
    merged = repo.path.read_bytes()
    assert merged.count(b"bias=0") == 1
    assert merged.index(b"bias=0") < merged.index(b"_forward_impl")

    for force in ([], ["--force"]):
        assert repo.run("rewrite", "-", *force, input=merged).stdout == repo.rewritten(edited)
        assert repo.run("revert", "-", *force, input=merged).stdout == edited.encode()
    git(repo.folder, "apply", "--whitespace=nowarn", input=repo.run("rewrite", "--diff").stdout)
    assert repo.path.read_bytes() == repo.rewritten(edited)


def test_a_docstring_is_carried_unless_both_copies_changed(repo):
    edited = repo.rewritten(SIGNED).replace(b"Some rows", b"All rows", 1)
    expected = repo.rewritten(SIGNED.replace("Some rows", "All rows"))
    assert repo.run("rewrite", "-", input=edited).stdout == expected
    both = edited.replace(b"Some rows", b"No rows")
    result = repo.run("rewrite", "-", input=both)
    assert (result.stdout, b"EP301" in result.stderr) == (both, True)


def test_markers_in_a_string_are_text(repo):
    source = SOURCE + 'HELP = """\n<<<<<<< a\nx\n=======\nx\n>>>>>>> b\n"""\n'
    assert repo.rewritten(source).decode().endswith(source[source.index("HELP") :])


@pytest.mark.parametrize(
    ("base", "theirs", "merges"),
    [
        (SOURCE, TOP_K, True),
        (SOURCE, ("x * 1", "x * 4"), False),
        ("y = x * 1\n", ("x * 1", "x * 4"), False),
    ],
    ids=["generated", "own code", "no block"],
)
def test_the_documented_merge_driver(repo, repository, binary, monkeypatch, base, theirs, merges):
    monkeypatch.setenv("PATH", f"{binary.parent}{os.pathsep}{os.environ['PATH']}")
    page = (repository / "docs/pre-commit.md").read_text()
    (setup,) = re.findall(r"(?s)```sh\n([^`]*merge\.epweave\.driver.*?)```", page)
    subprocess.run(["sh", "-ec", setup], cwd=repo.folder, check=True)
    assert repo.merge(base, base.replace(*SCALE), base.replace(*theirs)) == merges
    if merges:
        assert repo.path.read_bytes() == repo.rewritten(base.replace(*SCALE).replace(*theirs))
    else:
        assert "<<<<<<<" in repo.path.read_text()
