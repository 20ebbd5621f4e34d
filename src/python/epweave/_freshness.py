"""Asks the binary whether each wrapper still matches its original. A stale one runs old code."""

from __future__ import annotations

import functools
import inspect
import json
import os
import subprocess
from collections.abc import Iterable

from ._binary import binary_path
from ._errors import refusal


def check_current(classes: Iterable[type]) -> None:
    for cls in dict.fromkeys(classes):
        try:
            path = inspect.getsourcefile(cls)
            status = os.stat(path or "")
        except (OSError, TypeError):
            continue  # Defined in a notebook, or shipped without source: nothing can be edited.
        states = _states(path, status.st_mtime_ns, status.st_size)
        found = states.get(cls.__qualname__.replace("<locals>.", ""), ["not found"])
        if wrong := [state for state in found if state != "current"]:
            raise refusal(
                cls.__name__,
                f"its expert-parallel code in {path} is not current ({wrong[0]})",
                f"Run `epweave rewrite {path}`",
            )


@functools.cache
def _states(path: str, *_version: int) -> dict[str, list[str]]:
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
    states: dict[str, list[str]] = {}
    for file in files:
        for block in file.get("blocks", ()):
            states.setdefault(block["class"], []).append(block["state"])
    return states
