"""Reads the JSON files that the tools write. Needs no torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .._errors import refusal


def read_versioned(path: Path, kind: str, newest: int, section: str | None = None) -> Any:
    """The document at `path`, whose `kind` and `format` are at its top or in `section`."""
    try:
        document = json.loads(path.read_bytes())
        header = document[section] if section else document
        known = header["kind"] == kind and type(header["format"]) is int
    except (ValueError, KeyError, TypeError):
        known = False
    if not known:
        raise refusal(str(path), f"this is not a whole {kind} file", "Capture it again")
    if header["format"] > newest:
        cause = f"it has format {header['format']}, and this epweave reads {newest}"
        raise refusal(str(path), cause, "Upgrade epweave")
    return document
