"""A file is read as Python reads it, in whatever encoding it declares."""

import os
import shutil
import subprocess

import pytest
from cli_support import BLOCK

# In the last four, a byte of the word is a backslash.
WORDS = {
    "l2": "żółć",
    "cp720": "خبير",
    "mac_roman": "größe",
    "Latin-1-unix": "größe",
    "euc_jp": "鷗",
    "gb18030": "𠀀癨",
    "gbk": "癨",
    "shift_jis": "表",
    "big5": "功",
}


def source(name, word):
    text = BLOCK.decode().replace("weights, index = ", f"{word} = '{word}'; weights, index = ")
    return f"# -*- coding: {name} -*-\n{text}"


@pytest.mark.parametrize("name", WORDS)
def test_it_is_rewritten_and_reverted(run_epweave, name):
    before = source(name, WORDS[name]).encode(name.removesuffix("-unix"))
    compile(before, "model.py", "exec")
    after = run_epweave("rewrite", "--strict", "-", input=before).stdout
    compile(after, "model.py", "exec")
    assert after.decode(name.removesuffix("-unix")).count(f"'{WORDS[name]}'") == 2
    assert run_epweave("revert", "-", input=after).stdout == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (source("nonsense", "x").encode(), "'nonsense' is not one that Python can read"),
        (source("hex", "x").encode(), "'hex' is not one that Python can read"),
        (source("iso2022_jp", "表").encode("iso2022_jp"), "cannot be edited byte by byte"),
        (source("ascii", "é").encode(), "-:27:9: error EP104"),
    ],
    ids=["unknown", "no text", "escapes", "wrong"],
)
def test_what_cannot_be_read_is_refused(run_epweave, text, message):
    result = run_epweave("rewrite", "-", input=text)
    assert (result.returncode, result.stdout) == (2, text)
    assert message in result.stderr.decode()


def test_without_python_only_what_needs_it_is_refused(binary, tmp_path):
    def run(*words, given=b""):
        options = {"env": os.environ | {"PATH": str(tmp_path)}, "cwd": tmp_path, "input": given}
        return subprocess.run([alone, *words], capture_output=True, check=False, **options)

    alone = shutil.copy(binary, tmp_path)
    assert run("rewrite", "-", given=source("utf-8", "é").encode()).returncode == 0
    assert b"none was found" in run("rewrite", "-", given=source("l2", "x").encode()).stderr
    assert b"run `python -m epweave verify`" in run("verify", "model:build").stderr
