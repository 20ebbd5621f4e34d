"""Decides which rank writes which tensors of a checkpoint, and when."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from .recipes import Recipe
from .state import WholeState


class Job(NamedTuple):
    sources: tuple[str, ...]  # Those of one recipe.
    rows: range | None  # If not None, only these experts of them.
    writer: int


def plan_rounds(
    state: WholeState, recipes: Sequence[Recipe], sharing: Sequence[int], limit: int
) -> list[list[Job]]:
    """In a round, each writer has `limit` bytes at most, or one job. `sharing` see the folder."""
    owned: list[tuple[Any, ...]] = []
    unowned: list[tuple[Any, ...]] = []
    shapes = state.shapes()
    for recipe in recipes:
        sources = tuple(recipe.sources)
        outlines = [state.outlines[key] for key in sources]
        size, first = sum(outline.nbytes for outline in outlines), outlines[0]
        holders = {rank for outline in outlines for rank in outline.holders.values()}
        pieces: list[tuple[Any, ...]] = [(None, holders.pop() if len(holders) == 1 else None, size)]
        if len(sources) == 1 and first.holders and recipe.keys_by_expert(shapes) is not None:
            each = size // first.shape[0]
            pieces = [(rows, rank, each * len(rows)) for rows, rank in first.holders.items()]
        for rows, owner, size in pieces:
            if owner in sharing:
                owned.append((sources, rows, owner, size))
            else:
                unowned.append((sources, rows, None, size))

    # What no writer has to itself goes to the one with least to do.
    total = sum(size for *_, size in (*owned, *unowned))
    writers = [*sharing[: max(1, math.ceil(total / limit))], *(owner for *_, owner, _ in owned)]
    loads = dict.fromkeys(writers, 0)
    places: dict[int, tuple[int, int]] = {}  # Each writer's last round, and its bytes in that.
    rounds: dict[int, list[Job]] = defaultdict(list)
    for sources, rows, owner, size in (*owned, *unowned):
        writer = min(loads, key=loads.__getitem__) if owner is None else owner
        number, filled = places.get(writer, (0, 0))
        if filled and filled + size > limit:
            number, filled = number + 1, 0
        places[writer] = number, filled + size
        loads[writer] += size
        rounds[number].append(Job(sources, rows, writer))
    return [rounds[number] for number in sorted(rounds)]
