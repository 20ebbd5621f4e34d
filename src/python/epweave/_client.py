"""Asks the native program. Nothing else in the package starts it."""

from __future__ import annotations

import functools
import io
import json
import os
import subprocess
import tokenize
from typing import Any

from ._binary import binary_path
from ._errors import ExpertParallelError, refusal

Report = dict[str, Any]  # A file, a block or a finding of the JSON report (docs/commands.md).


def output_of(command: str, *options: str, given: bytes = b"") -> bytes:
    """What a command prints, with `given` as its standard input."""
    done = _run([command, *options], given)
    if done.returncode:
        raise ExpertParallelError(f"`epweave {command}` failed: {_text(done.stderr)}")
    return done.stdout


def rewritten(path: str, text: str, records: str | None = None) -> tuple[str, Report]:
    """`text` as `epweave rewrite` would leave it at `path`, and the report on it."""
    # The text may still have its coding line, which the program goes by.
    encoding, _ = tokenize.detect_encoding(io.BytesIO(text.encode()).readline)
    words = ["rewrite", *_options(records), "--stdin-filename", path, "-"]
    done = _run(words, text.encode(encoding))
    report = _report(path, done.stderr, done.stderr)
    return done.stdout.decode(encoding), report


def explained_blocks(
    path: str | os.PathLike[str], records: str | None = None
) -> dict[str, list[Report]]:
    """What `epweave explain` says of a file, by the name of the class or function.

    Each block also has its `path` and its `findings`.
    """
    status = os.stat(path)
    return _explained(os.fspath(path), records, status.st_mtime_ns, status.st_size)


def remedy_of(finding: Report) -> str:
    text: str = finding["remedy"]
    return text[:1].upper() + text[1:]


@functools.cache
def _explained(path: str, records: str | None, *_version: int) -> dict[str, list[Report]]:
    done = _run(["explain", *_options(records), "--ignore-exclude", "--", path], b"")
    report = _report(path, done.stdout, done.stderr)
    blocks: dict[str, list[Report]] = {}
    for block in report["blocks"]:
        findings = [each for each in report["findings"] if each["class"] == block["class"]]
        blocks.setdefault(block["class"], []).append(block | {"path": path, "findings": findings})
    return blocks


def _options(records: str | None) -> list[str]:
    return ["--output-format=json", *([f"--records={records}"] if records else [])]


def _run(words: list[str], given: bytes) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([binary_path(), *words], input=given, capture_output=True, check=False)


def _report(path: str, printed: bytes, errors: bytes) -> Report:
    try:
        files: list[Report] = json.loads(printed)["files"]
    except ValueError:
        cause = f"epweave could not read it ({_text(errors)})"
        raise refusal(path, cause, "Correct that first") from None
    for file in files:
        for finding in file["findings"]:
            # Broken settings or broken Python: nothing was judged.
            if finding["severity"] == "error" and not finding["class"]:
                where = f"{file['path']}:{finding['line']}"
                raise refusal(where, finding["cause"], remedy_of(finding))
    return files[0]


def _text(printed: bytes) -> str:
    return printed.decode(errors="replace").strip()
