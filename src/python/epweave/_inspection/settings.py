"""Reads the `boundary` entries that govern a source file. The binary is what validates them."""

from __future__ import annotations

import fnmatch
import functools
import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def declarations_for(source_file: Path, name: str, class_name: str) -> list[dict[str, Any]]:
    """The entries that pick the module with this dotted name and class."""
    return [
        entry
        for entry in _nearest(source_file.parent)
        if f".{class_name}".endswith(f".{entry.get('class')}")
        or ("match" in entry and fnmatch.fnmatchcase(name, entry["match"]))
    ]


@functools.cache
def _nearest(folder: Path) -> list[dict[str, Any]]:
    own, shared = folder / "epweave.toml", folder / "pyproject.toml"
    settings = None
    if own.is_file():
        settings = tomllib.loads(own.read_text("utf-8-sig"))
    elif shared.is_file() and b"epweave" in shared.read_bytes():
        settings = tomllib.loads(shared.read_text("utf-8-sig")).get("tool", {}).get("epweave")
    if settings is not None:
        return list(settings.get("boundary", ()))
    return [] if folder == folder.parent else _nearest(folder.parent)
