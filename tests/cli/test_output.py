"""Colour, and the formats that other programs read."""

import json
import os
import pty
import re
import subprocess
from urllib.parse import unquote

import pytest
from cli_support import BLOCK, BROKEN, REFUSED, reported_files, write_files

AWKWARD = 'a, b: 100% "é"\n::x\x1b[31m{0}.py'


def run_on_terminal(command, folder, settings):
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        command, cwd=folder, env=environment | {"TERM": "xterm"} | settings, stdout=theirs
    ):
        os.close(theirs)
        output = b""
        try:
            while chunk := os.read(ours, 65536):
                output += chunk
        except OSError:  # How Linux reports that the other side has closed.
            os.close(ours)
    return output.replace(b"\r\n", b"\n")


@pytest.mark.parametrize(
    ("settings", "flags", "colored"),
    [
        ({}, [], True),
        ({"NO_COLOR": ""}, [], True),
        ({"NO_COLOR": "1"}, [], False),
        ({"TERM": "dumb"}, [], False),
        ({}, ["--color=never"], False),
        ({"NO_COLOR": "1"}, ["--color=always"], True),
    ],
)
def test_colour_on_a_terminal(run_epweave, binary, tmp_path, settings, flags, colored):
    write_files(tmp_path, ["model.py"])
    output = run_on_terminal([binary, "rewrite", "--diff", *flags], tmp_path, settings)
    assert (b"\x1b[32m+" in output) == colored
    piped = run_epweave("rewrite", "--diff").stdout
    assert (re.sub(rb"\x1b\[\d+m", b"", output) if colored else output) == piped


def test_text_cannot_be_steered_by_a_file_name(run_epweave, tmp_path):
    write_files(tmp_path, {AWKWARD: BROKEN})
    messages = run_epweave("rewrite").stderr.decode()
    assert messages.startswith('a, b: 100% "é"\\x0a::x\\x1b[31m{0}.py:')
    assert "\x1b" not in messages


@pytest.mark.parametrize(
    "name", ["::error::x.py", " ::error::x.py", "\u2003::a.py", ":", "##[a].py"]
)
@pytest.mark.parametrize("command", ["rewrite", "explain"])
def test_no_line_of_text_is_a_workflow_command(run_epweave, tmp_path, name, command):
    for content in (BLOCK, REFUSED, BROKEN.replace(b"topk(2", b"topk(2  # ##[error]")):
        write_files(tmp_path, {name: content})
        result = run_epweave(command, name)
        assert not re.search(r"(?m)^\s*::|##\[", (result.stdout + result.stderr).decode())


def test_json_describes_blocks_and_findings(run_epweave, tmp_path):
    write_files(tmp_path, {AWKWARD: BLOCK, "chain.py": REFUSED, "a.py": b"", "named.py": b""})
    result = run_epweave("explain", "--output-format", "json", ".", "named.py", "gone.py")
    assert (result.returncode, result.stderr) == (2, b"")
    files = reported_files(result)
    assert {path: file["status"] for path, file in files.items()} == {
        AWKWARD: "changed",
        "chain.py": "unchanged",
        "gone.py": "failed",
        "named.py": "unchanged",
    }
    [block] = files[AWKWARD]["blocks"]
    assert list(block) == ["class", "line", "column", "state", "regions", "patches"]
    assert (block["class"], block["line"], block["state"]) == ("SparseBlock", 19, "new")
    [region] = block["regions"]
    assert list(region) == ["method", "kind", "experts", "rule", "line", "column", "runs"]
    assert (region["method"], region["kind"], region["experts"]) == ("forward", "routed", "experts")
    [finding] = files["chain.py"]["findings"]
    assert list(finding) == ["severity", "code", "line", "column", "class", "cause", "remedy"]
    assert (finding["severity"], finding["class"]) == ("warning", "Chain")


def test_json_of_format_1_keeps_its_meaning(run_epweave, repository, tmp_path):
    stored = json.loads((repository / "fixtures/reports/format-1.json").read_text())
    write_files(tmp_path, ["model.py"])
    fresh = run_epweave("explain", "--output-format=json", "missing.py", "model.py")

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == old

    assert holds(json.loads(fresh.stdout), stored)


def test_json_stays_valid_for_a_name_that_is_not_utf_8(run_epweave, tmp_path):
    write_files(tmp_path, [os.fsdecode(b"\xff.py")])
    assert list(reported_files(run_epweave("rewrite", "--output-format=json"))) == ["\ufffd.py"]


@pytest.mark.parametrize(("argument", "start"), [("--diff", b"--- a/"), ("-", b"import torch")])
def test_a_report_moves_aside_for_a_patch_or_a_source(run_epweave, tmp_path, argument, start):
    write_files(tmp_path, ["model.py"])
    result = run_epweave("rewrite", "--output-format=json", argument, input=BLOCK)
    assert result.stdout.startswith(start)
    assert json.loads(result.stderr)["files"][0]["status"] == "changed"


def test_github_annotations(run_epweave, tmp_path):
    write_files(tmp_path, {AWKWARD: BLOCK, "chain.py": REFUSED})
    result = run_epweave("rewrite", "--check", "--output-format=github", tmp_path)
    assert result.returncode == 1
    change, refusal = (
        re.fullmatch(r"::(\w+) title=epweave (\w+),file=([^,:]+),line=(\d+),col=\d+::(.*)", line)
        for line in result.stdout.decode().splitlines()
    )
    assert change.group(1, 2, 4) == ("error", "EP031", "19")
    assert unquote(change[3]) == AWKWARD.replace("\x1b", "\\x1b")
    assert "100%25" in change[5]
    assert refusal.group(1, 3) == ("warning", "chain.py")
    assert "Chain: " in refusal[5]
    assert "%0Ahelp: " in refusal[5]


def test_sarif(run_epweave, tmp_path):
    write_files(tmp_path, {AWKWARD: BLOCK, "chain.py": REFUSED, "x/epweave.toml": "'{[a]}' = 1"})
    write_files(tmp_path, ["x/model.py"])
    log = json.loads(run_epweave("rewrite", "--check", "--output-format=sarif", tmp_path).stdout)
    assert log["version"] == "2.1.0"
    [run] = log["runs"]
    results = run["results"]
    assert [result["level"] for result in results] == ["error", "warning", "error"]
    assert {rule["id"] for rule in run["tool"]["driver"]["rules"]} == {r["ruleId"] for r in results}
    place = results[0]["locations"][0]["physicalLocation"]
    assert re.fullmatch(r"[\w%.]+", place["artifactLocation"]["uri"], re.ASCII)
    assert unquote(place["artifactLocation"]["uri"]) == AWKWARD
    assert place["region"]["startLine"] == 19
    assert r"{{\[a\]}}" in results[2]["message"]["text"]

    (tmp_path / "empty").mkdir()
    clean = json.loads(run_epweave("rewrite", "--output-format=sarif", "empty").stdout)
    assert clean["runs"][0]["results"] == []
