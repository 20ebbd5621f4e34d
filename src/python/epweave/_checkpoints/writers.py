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
    holder: int | None  # If not None, only this rank's experts of them.
    writer: int


def plan_rounds(
    state: WholeState, recipes: Sequence[Recipe], sharing: Sequence[int], limit: int
) -> list[list[Job]]:
    """In a round, each writer has `limit` bytes at most, or one job. `sharing` see the folder."""
    shapes = state.shapes()
    owned: list[tuple[Any, ...]] = []
    unowned: list[tuple[Any, ...]] = []
    pieces: list[tuple[int | None, int | None, int]]  # Holder, owner and bytes.
    for recipe in recipes:
        sources = tuple(recipe.sources)
        holders = state.holders[sources[0]]
        sizes = {
            r: sum(_bytes(state, key, r) for key in sources) for r in _ranks_with(state, sources)
        }
        if len(sources) == 1 and _is_written_by_expert(state, recipe, shapes):
            pieces = [(rank, rank, size) for rank, size in sizes.items() if size]
        else:
            is_one_experts = len(sizes) == 1 and next(iter(holders.values())).shard is not None
            pieces = [(None, next(iter(sizes)) if is_one_experts else None, sum(sizes.values()))]
        for holder, owner, size in pieces:
            if owner in sharing:
                owned.append((sources, holder, owner, size))
            else:
                unowned.append((sources, holder, None, size))

    # What no writer has to itself goes to the one with least to do.
    total = sum(size for *_, size in (*owned, *unowned))
    writers = [*sharing[: max(1, math.ceil(total / limit))], *(owner for *_, owner, _ in owned)]
    loads = dict.fromkeys(writers, 0)
    places: dict[int, tuple[int, int]] = {}  # Each writer's last round, and its bytes in that.
    rounds: dict[int, list[Job]] = defaultdict(list)
    for sources, holder, owner, size in (*owned, *unowned):
        writer = min(loads, key=loads.__getitem__) if owner is None else owner
        number, filled = places.get(writer, (0, 0))
        if filled and filled + size > limit:
            number, filled = number + 1, 0
        places[writer] = number, filled + size
        loads[writer] += size
        rounds[number].append(Job(sources, holder, writer))
    return [rounds[number] for number in sorted(rounds)]


def _ranks_with(state: WholeState, keys: Sequence[str]) -> list[int]:
    return list(dict.fromkeys(rank for key in keys for rank in state.holders[key]))


def _bytes(state: WholeState, key: str, rank: int) -> int:
    part = state.holders[key].get(rank)
    return math.prod(part.shape) * part.dtype.itemsize if part and part.dtype else 0


def _is_written_by_expert(
    state: WholeState, recipe: Recipe, shapes: dict[str, tuple[int, ...]]
) -> bool:
    shards = [part.shard for part in state.holders[next(iter(recipe.sources))].values()]
    is_stacked = all(s and s.full_shape and s.rows == 1 and not s.interleaved for s in shards)
    return is_stacked and recipe.keys_by_expert(shapes) is not None
