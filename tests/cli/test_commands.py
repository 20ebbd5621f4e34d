"""The three commands: what they write, print and return."""

import os
import re
import subprocess

import pytest
from cli_support import BLOCK, BROKEN, REFUSED, git, read_files, write_files


def test_rewrite_then_revert(run_epweave, tmp_path):
    files = {"model.py": BLOCK, "plain.py": b"x = 1\n"}
    write_files(tmp_path, files)

    first = run_epweave("rewrite")
    assert (first.returncode, first.stdout) == (0, b"Rewrote model.py\n")
    assert first.stderr == b"1 file rewritten, 1 file left unchanged\n"
    assert b"def _forward_impl(self, x):" in (tmp_path / "model.py").read_bytes()

    inode = (tmp_path / "model.py").stat().st_ino
    second = run_epweave("rewrite")
    assert (second.returncode, second.stdout) == (0, b"")
    assert (tmp_path / "model.py").stat().st_ino == inode

    assert run_epweave("revert", "--check").stdout == b"Would revert model.py\n"
    assert run_epweave("revert").stdout == b"Reverted model.py\n"
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("flags", [["--check"], ["--diff"], ["--check", "--diff"]])
def test_previews_write_nothing_and_exit_1_on_changes(run_epweave, tmp_path, flags):
    write_files(tmp_path, ["model.py"])
    result = run_epweave("rewrite", *flags)
    assert (result.returncode, result.stderr) == (1, b"1 file would be rewritten\n")
    assert result.stdout.startswith(b"--- a/model.py\n" if "--diff" in flags else b"Would rewrite")
    assert read_files(tmp_path) == {"model.py": BLOCK}
    assert run_epweave("revert", *flags).returncode == 0


def test_patches_give_the_same_bytes_as_writing(run_epweave, tmp_path):
    files = {
        "crlf.py": BLOCK.replace(b"\n", b"\r\n"),
        "cr.py": BLOCK.replace(b"\n", b"\r"),
        "mixed.py": BLOCK.replace(b":\n", b":\r\n"),
        "no-final-newline.py": BLOCK.rstrip(),
        "crlf-no-final-newline.py": BLOCK.replace(b"\n", b"\r\n").rstrip(),
        "bom.py": b"\xef\xbb\xbf" + BLOCK,
        "latin-1.py": b"# coding: latin-1\n" + BLOCK.replace(b"(2)", b"(2)  # caf\xe9"),
    }
    names = [
        "a b/c d.py",
        "mod\u00e8le.py",
        'q"uote.py',
        "back\\slash.py",
        "tab\t.py",
        "new\nline.py",
    ]
    names += ["-dash.py", " edge /x.py", "2020-01-01 10:00:00.py", os.fsdecode(b"\xff.py")]
    files |= dict.fromkeys(names, BLOCK)
    # In a subfolder of a repository, git skips some styles of patch without a word.
    git(tmp_path, "init", "-q")
    patched, written = tmp_path / "patched", tmp_path / "written"
    write_files(patched, files)
    write_files(written, files)

    for command in ("rewrite", "revert"):
        before = read_files(written)
        assert run_epweave(command, cwd=written).returncode == 0
        assert all(text != before[name] for name, text in read_files(written).items())
        patch = run_epweave(command, "--diff", cwd=patched).stdout
        git(patched, "apply", "--whitespace=nowarn", input=patch)
        assert read_files(patched) == read_files(written)
    assert read_files(patched) == files


def test_patch_paths_are_relative_to_the_working_directory(run_epweave, tmp_path):
    write_files(tmp_path, ["pkg/model.py"])
    (tmp_path / "link.py").symlink_to("pkg/model.py")
    for spelling in (tmp_path / "pkg/model.py", "./pkg//model.py", "pkg/../pkg", "link.py"):
        patch = run_epweave("rewrite", "--diff", spelling).stdout
        assert patch.startswith(b"--- a/pkg/model.py\n+++ b/pkg/model.py\n")


def test_errors_are_located_and_other_files_are_still_processed(run_epweave, tmp_path):
    write_files(tmp_path, {"broken.py": BROKEN, "good.py": BLOCK})
    os.mkfifo(tmp_path / "pipe.py")
    result = run_epweave("rewrite", "missing.py", "broken.py", "pipe.py", "good.py")
    assert result.returncode == 2
    messages = result.stderr.decode()
    assert re.match(r"broken\.py:2\d:\d+: error EP\d+: .*\n  \| .*\n  \| +\^\n  help: ", messages)
    assert "missing.py:1:1: error EP001: cannot open the path: No such file" in messages
    assert "pipe.py:1:1: error EP003" in messages
    assert messages.endswith("1 file rewritten, 3 files failed\n")
    assert (tmp_path / "broken.py").read_bytes() == BROKEN
    assert (tmp_path / "good.py").read_bytes() != BLOCK
    assert run_epweave("revert", "--check", "good.py", "missing.py").returncode == 2


def test_a_refusal_is_a_warning_unless_strict(run_epweave, tmp_path):
    write_files(tmp_path, {"chain.py": REFUSED})
    lenient = run_epweave("rewrite")
    assert lenient.returncode == 0
    assert re.match(rb"chain\.py:\d+:\d+: warning EP\d+: Chain: ", lenient.stderr)
    assert lenient.stderr.endswith(b"1 file left unchanged, 1 block refused\n")
    strict = run_epweave("rewrite", "--strict")
    assert strict.returncode == 2
    assert re.match(rb"chain\.py:\d+:\d+: error EP\d+: Chain: ", strict.stderr)


@pytest.mark.parametrize("command", ["rewrite", "revert"])
def test_a_wrapper_edited_by_hand_needs_force(run_epweave, tmp_path, command):
    write_files(tmp_path, ["model.py"])
    run_epweave("rewrite")
    model = tmp_path / "model.py"
    rewritten = model.read_bytes()
    edited = rewritten.replace(b"return self._forward_impl(x)", b"return self._forward_impl(2 * x)")
    model.write_bytes(edited)
    assert run_epweave(command).returncode == 2
    assert model.read_bytes() == edited
    assert run_epweave(command, "--force").returncode == 0
    assert model.read_bytes() == (rewritten if command == "rewrite" else BLOCK)


def test_explain_shows_regions_and_refusals(run_epweave, tmp_path):
    files = {"chain.py": REFUSED, "model.py": BLOCK}
    write_files(tmp_path, files)
    result = run_epweave("explain")
    assert result.returncode == 0
    assert re.match(rb"chain\.py:4:\d+: Chain: refused .*?warning EP\d+", result.stdout, re.DOTALL)
    assert re.search(rb"model\.py:19:\d+: SparseBlock: new ", result.stdout)
    assert b"  forward, line 27: routed region over self.experts, batched, " in result.stdout
    assert result.stderr == b"2 blocks in 2 files, 1 block refused\n"
    assert read_files(tmp_path) == files


def test_a_generated_file_warns_only_beside_its_modular_file(run_epweave, tmp_path):
    header = b"#  !!!\n#  This file was automatically generated from src/models/x/modular_x.py.\n"
    files = {"x/modeling_x.py": BLOCK, "x/layers.py": header + BLOCK, "x/modular_x.py": BLOCK}
    write_files(tmp_path, files | {"copy/modeling_x.py": header + BLOCK})
    result = run_epweave("rewrite")
    assert result.returncode == 0
    warned = re.findall(rb"(\S+):1:1: warning EP030: .*modular_x\.py.*erase", result.stderr)
    assert warned == [b"x/layers.py", b"x/modeling_x.py"]
    assert b"EP030" not in run_epweave("rewrite").stderr + run_epweave("revert").stderr


def test_standard_input_is_a_filter(run_epweave, tmp_path):
    write_files(tmp_path, ["model.py", "other.py"])
    run_epweave("rewrite", "other.py")
    before = read_files(tmp_path)
    rewritten = run_epweave("rewrite", "-", "--stdin-filename", "model.py", input=BLOCK)
    assert (rewritten.returncode, rewritten.stdout) == (0, before["other.py"])
    assert run_epweave("revert", "-", input=rewritten.stdout).stdout == BLOCK
    assert read_files(tmp_path) == before

    patch = run_epweave("rewrite", "--diff", "--stdin-filename=new/m.py", input=BLOCK)
    assert patch.returncode == 1
    assert patch.stdout.startswith(b"--- a/new/m.py\n")


@pytest.mark.parametrize(
    ("name", "text", "exit_code"),
    [
        ("m.py", b"x = 1\r\n" * 50_000, 0),
        ("m.py", b"", 0),
        ("m.py", BROKEN, 2),
        ("vendor/m.py", BLOCK, 0),
        ("bad/m.py", BLOCK, 2),
    ],
    ids=["plain", "empty", "broken", "excluded", "bad-settings"],
)
def test_standard_input_comes_back_whole_when_left_alone(
    run_epweave, tmp_path, name, text, exit_code
):
    write_files(tmp_path, {"epweave.toml": "exclude = ['vendor']", "bad/epweave.toml": "x = 1"})
    result = run_epweave("rewrite", "-", "--stdin-filename", name, input=text)
    assert (result.returncode, result.stdout) == (exit_code, text)


def test_quiet_keeps_only_findings(run_epweave, tmp_path):
    write_files(tmp_path, {"chain.py": REFUSED, "model.py": BLOCK})
    result = run_epweave("rewrite", "--check", "--quiet", "model.py")
    assert (result.returncode, result.stdout, result.stderr) == (1, b"", b"")
    assert b"warning EP" in run_epweave("rewrite", "-q").stderr


def test_version_and_help(run_epweave, repository):
    version = re.search(r" version: '(.*)'", (repository / "meson.build").read_text())[1]
    assert run_epweave("--version").stdout.decode() == f"epweave {version}\n"
    assert run_epweave().returncode == 2
    manual = (repository / "docs/commands.md").read_text()
    for command in ("rewrite", "revert", "explain"):
        assert command.encode() in run_epweave("--help").stdout
        result = run_epweave(command, "--help")
        assert result.returncode == 0
        flags = re.findall(r"--[a-z-]+", result.stdout.decode())
        assert "--output-format" in flags
        assert [flag for flag in flags if flag not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["rewirte"], "did you mean `rewrite`?"),
        (["rewrite", "--chek"], "did you mean `--check`?"),
        (["rewrite", "--dry-run", "model.py"], "unknown option `--dry-run`"),
        (["--check", "rewrite"], "unknown option `--check`"),
        (["explain", "--force"], "unknown option `--force`"),
        (["rewrite", "--output-format=jsno"], "did you mean `json`?"),
        (["rewrite", "--output-format"], "--output-format"),
        (["rewrite", "--check=false"], "check"),
        (["rewrite", "--stdin-filename", ""], "needs a value"),
        (["rewrite", "-", "model.py"], "cannot be mixed"),
        (["rewrite", "--stdin-filename=a.py", "model.py"], "cannot be mixed"),
    ],
)
def test_a_mistaken_command_line_does_nothing(run_epweave, tmp_path, arguments, advice):
    write_files(tmp_path, ["model.py"])
    result = run_epweave(*arguments)
    assert (result.returncode, result.stdout) == (2, b"")
    assert advice in result.stderr.decode()
    assert read_files(tmp_path) == {"model.py": BLOCK}


@pytest.mark.parametrize("arguments", [["revert"], ["[a,b]"], ["++"], ["--", "--diff"], ["a=b"]])
def test_paths_that_look_like_syntax_are_paths(run_epweave, tmp_path, arguments):
    write_files(tmp_path, [f"{arguments[-1]}/m.py", "a/m.py"])
    assert run_epweave("rewrite", *arguments).stdout.decode() == f"Rewrote {arguments[-1]}/m.py\n"


def test_lost_output_is_an_error_but_a_reader_may_leave(binary, tmp_path):
    write_files(tmp_path, [f"m{i}.py" for i in range(20)])
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE}
    with open("/dev/full", "wb") as full:
        result = subprocess.run([binary, "rewrite", "--diff"], stdout=full, check=False, **options)
    assert result.returncode == 2
    assert b"cannot write to standard output" in result.stderr

    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([binary, "rewrite"], stdout=writer, check=True, **options)
    os.close(writer)
    assert BLOCK not in read_files(tmp_path).values()
