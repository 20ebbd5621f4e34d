"""Asks the binary whether each wrapper still matches its original. A stale one runs old code."""

from __future__ import annotations

import functools
import inspect
import json
import os
import subprocess
import threading
from collections.abc import Iterable
from typing import Any

from .._binary import binary_path
from .._errors import refusal

IN_MEMORY = "_ep_in_memory"  # Marks what this process has rewritten, which is current as it is.

_trusted = threading.Event()


def trust_all_source() -> None:
    """For `verify`, which runs source that is not on disk, and reports staleness by itself."""
    _trusted.set()


def source_name(defined: Any) -> str:
    """The name of a class or function as the binary spells it."""
    name: str = defined.__qualname__.replace("<locals>.", "")
    return name


def check_current(parts: Iterable[Any]) -> None:
    for part in () if _trusted.is_set() else dict.fromkeys(parts):
        if IN_MEMORY in vars(part):
            continue
        try:
            path = inspect.getsourcefile(part if inspect.isclass(part) else inspect.unwrap(part))
            os.stat(path or "")
        except (OSError, TypeError):
            continue  # Defined in a notebook, or shipped without source: nothing can be edited.
        blocks = explained_blocks(path or "").get(source_name(part), [{"state": "not found"}])
        if wrong := [block["state"] for block in blocks if block["state"] != "current"]:
            raise refusal(
                part.__name__,
                f"its expert-parallel code in {path} is not current ({wrong[0]})",
                f"Run `epweave rewrite {path}`",
            )


def explained_blocks(path: str | os.PathLike[str]) -> dict[str, list[dict[str, Any]]]:
    """What `epweave explain` says of a file, by the name of the class or function."""
    status = os.stat(path)
    return _explained(os.fspath(path), status.st_mtime_ns, status.st_size)


@functools.cache
def _explained(path: str, *_version: int) -> dict[str, list[dict[str, Any]]]:
    command = [str(binary_path()), "explain", "--output-format", "json", "--ignore-exclude", path]
    done = subprocess.run(command, capture_output=True, check=False)
    try:
        files = json.loads(done.stdout)["files"]
    except (ValueError, KeyError):
        raise refusal(
            path,
            f"epweave could not check it ({done.stderr.decode(errors='replace').strip()})",
            f"Run `epweave explain {path}` and fix what it reports",
        ) from None
    blocks: dict[str, list[dict[str, Any]]] = {}
    for file in files:
        # Broken settings or broken Python: nothing was judged.
        for finding in file["findings"] if not file["blocks"] else ():
            if finding["severity"] == "error":
                where = f"{file['path']}:{finding['line']}"
                raise refusal(where, finding["cause"], finding["remedy"].capitalize())
        for block in file.get("blocks", ()):
            blocks.setdefault(block["class"], []).append(block)
    return blocks
