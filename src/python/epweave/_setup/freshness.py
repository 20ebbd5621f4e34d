"""Asks the binary whether each wrapper still matches its original. A stale one runs old code."""

from __future__ import annotations

import inspect
import os
from typing import Any

from .._client import explained_blocks
from .._errors import refusal
from .._probes.wrappers import calls_any
from .blocks import Block, rewritten_parts

IN_MEMORY = "_ep_in_memory"  # Marks what this process has rewritten, which is current as it is.


def source_name(defined: Any) -> str:
    """The name of a class or function as the binary spells it."""
    name: str = defined.__qualname__.replace("<locals>.", "")
    return name


def check_current(block: Block) -> None:
    """A stale block that is not batched, as it stands or as it would be rewritten, gathers.

    That runs the original. So what a release wrote still runs where a later one would choose
    another way.
    """
    for part in rewritten_parts(block.module):
        if IN_MEMORY in vars(part):
            continue
        try:
            path = inspect.getsourcefile(part if inspect.isclass(part) else inspect.unwrap(part))
            os.stat(path or "")
        except (OSError, TypeError):
            continue  # Defined in a notebook, or shipped without source: nothing can be edited.
        found = explained_blocks(path or "").get(source_name(part), [{"state": "not found"}])
        wrong = [each["state"] for each in found if each["state"] != "current"]
        if set(wrong) == {"stale"} and (
            calls_any(block.module, "stepwise", "run")
            or any(region["runs"] != "batched" for each in found for region in each["regions"])
        ):
            block.always_gathers = True
        elif wrong:
            raise refusal(
                part.__name__,
                f"its expert-parallel code in {path} is not current ({wrong[0]})",
                f"Run `epweave rewrite {path}`",
            )
