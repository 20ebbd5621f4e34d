"""Finds a router's choice of experts among its operations, and can put another in its place.

No router is known by name. Its choice is a top-k or an argmax over as many scores as there are
experts, whose index is then used. A later one adds to it if the experts chosen so far are masked.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import pytree, without_dispatch_modes

_MASKED = -1e4  # A score this low, or zero, has been ruled out.


@dataclass
class _Pick:
    scores: Tensor
    given: Tensor  # The index that the router got.
    index: Tensor  # A copy, as (tokens, k).
    is_used: bool = False


class Choices:
    def __init__(self, sizes: Collection[int], shape: tuple[int, ...] | None) -> None:
        """`sizes` has each set's number of experts, and `shape` is that of the tokens, if known."""
        self.shape = shape
        self.is_ambiguous = False
        self._is_indirect = False  # The index is into each token's own order of the experts.
        self._sizes = sizes
        self._picks: list[_Pick] = []

    def index(self) -> Tensor | None:
        """What was chosen, as (tokens, k)."""
        if self.is_ambiguous or self._is_indirect or not self._picks:
            return None
        return torch.cat([pick.index for pick in self._picks], 1)

    def note_use(self, arguments: Any) -> None:
        if self._picks and not (last := self._picks[-1]).is_used:
            leaves = pytree.tree_leaves(arguments)
            last.is_used = any(leaf is last.given for leaf in leaves)
            if last.is_used and any(_is_an_order(leaf, last.scores) for leaf in leaves):
                self._is_indirect = True

    def select(
        self, scores: Tensor, given: Tensor, route_for: Callable[[int], Tensor] | None
    ) -> Tensor:
        """`given` is a selection's index along the last dimension. Gives the one to go on with."""
        rows, size = scores.shape[:-1].numel(), scores.shape[-1]
        width = given.shape[-1] if given.dim() == scores.dim() else 1
        live, flat = given.reshape(rows, width), scores.detach().reshape(rows, size)
        is_by_token = self.shape is not None and rows == torch.Size(self.shape).numel()
        most = max(self._sizes)
        if size in self._sizes:
            is_over_experts = is_by_token or scores.dim() == 2 or self.shape is None
        else:  # Some routers also score experts that have no weights.
            is_over_experts = is_by_token and most < size <= (2 * most if width > 1 else most + 1)
        if not is_over_experts:
            if route_for and is_by_token and width < size < most and most % size == 0:
                groups = _groups_of(route_for(rows).to(live), flat, live, most // size)
                return groups.view(given.shape)
            return given

        if self._picks and not self._picks[-1].is_used:
            self._picks.pop()
        if not all(_is_masked(flat, pick.index) for pick in self._picks):
            for pick in self._picks:
                if pick.scores is scores and pick.index.shape == live.shape:
                    return pick.index.reshape(given.shape).clone() if route_for else given
            self.is_ambiguous |= width > 1 or len(self._sizes) > 1
            return given
        if route_for:
            start = sum(pick.index.shape[1] for pick in self._picks)
            wanted = route_for(rows)[:, start : start + width].to(live)
            if wanted.shape == live.shape:
                live = torch.where(wanted < 0, live, wanted.clamp(max=size - 1))
                given = live.view(given.shape)
        self._picks.append(_Pick(scores, given, live.clone()))
        return given


def _is_an_order(table: Any, scores: Tensor) -> bool:
    if not isinstance(table, Tensor) or table.is_floating_point() or table.shape != scores.shape:
        return False
    with without_dispatch_modes():
        numbers = torch.arange(table.shape[-1], device=table.device)
        return bool(table.numel() and (table.long().sort().values == numbers).all())


def _is_masked(scores: Tensor, index: Tensor) -> bool:
    if len(scores) != len(index):
        return False
    values = scores.gather(1, index.clamp(max=scores.shape[1] - 1))
    return bool(((values == 0) | (values <= _MASKED)).all())


def _groups_of(route: Tensor, scores: Tensor, live: Tensor, group_size: int) -> Tensor:
    """A router that first picks groups of experts must pick the route's, or it masks them."""
    groups = (route // group_size).clamp(0, scores.shape[1] - 1)
    wanted = scores.scatter(1, groups, torch.inf).topk(live.shape[1]).indices
    return torch.where(route[:, :1] < 0, live, wanted)
