"""Has this process import model files as they are before, or after, a rewrite. Writes nothing."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import io
import json
import linecache
import re
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from .._binary import binary_path
from .._errors import refusal
from .model_source import ModelSource

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_SIGN = re.compile(rb"(?i)expert|moe\b|mixture|_ep_format")


class SourceSwap:
    """Lasts for the rest of the process, so use it in one that was started for the purpose."""

    def __init__(self, source: ModelSource, options: Sequence[str], *, rewritten: bool) -> None:
        self._source, self._options, self._rewritten = source, options, rewritten
        self.blocks: list[dict[str, Any]] = []  # As `explain` lists them, with their findings.
        loader = importlib.machinery.SourceFileLoader
        from_disk = loader.get_code

        def get_code(this: Any, name: str) -> CodeType | None:
            text = self._text_for(this.path)
            if text is None:
                return from_disk(this, name)
            # Tracebacks and the runtime's checks must read the text that runs.
            lines = io.StringIO(importlib.util.decode_source(text)).readlines()
            linecache.cache[this.path] = len(text), None, lines, this.path
            return compile(text, this.path, "exec", dont_inherit=True)

        loader.get_code = get_code  # type: ignore[method-assign, assignment]

    def _text_for(self, imported: str) -> bytes | None:
        text = Path(imported).read_bytes()
        is_ours = Path(imported).is_relative_to(Path(__file__).parents[1])
        if is_ours or (imported.startswith(_INSTALLED) and not _SIGN.search(text)):
            return None
        path = self._source.home_of(imported)
        rewritten, report = _filter(["rewrite", *self._options], path, text)
        for block in report["blocks"]:
            findings = [f for f in report["findings"] if f["class"] == block["class"]]
            self.blocks.append(block | {"path": str(path), "findings": findings})
        if b"_ep_format" not in text:
            return rewritten if self._rewritten and rewritten != text else None
        # What is on disk is what will be run, so that is what is checked, current or not.
        if self._rewritten:
            return None
        original, report = _filter(["revert", "--force"], path, text)
        for finding in report["findings"]:
            raise refusal(f"{path}:{finding['line']}", finding["cause"], finding["remedy"])
        return original


def _filter(command: list[str], path: Path, text: bytes) -> tuple[bytes, dict[str, Any]]:
    options = ["--ignore-exclude", "--output-format", "json", "--stdin-filename", str(path), "-"]
    done = subprocess.run(
        [binary_path(), *command, *options], input=text, capture_output=True, check=False
    )
    try:
        return done.stdout, json.loads(done.stderr)["files"][0]
    except ValueError:
        raise refusal(
            str(path), done.stderr.decode(errors="replace").strip(), "Correct that first"
        ) from None
