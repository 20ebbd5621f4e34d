"""Asks the binary whether each wrapper still matches its original. A stale one runs old code."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable
from typing import Any

from .._client import explained_blocks
from .._errors import refusal

IN_MEMORY = "_ep_in_memory"  # Marks what this process has rewritten, which is current as it is.


def source_name(defined: Any) -> str:
    """The name of a class or function as the binary spells it."""
    name: str = defined.__qualname__.replace("<locals>.", "")
    return name


def check_current(parts: Iterable[Any]) -> None:
    for part in dict.fromkeys(parts):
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
