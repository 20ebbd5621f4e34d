"""Finds out whether one listed expert may be given several calls' rows at once.

Only speed depends on a no, so any doubt is a no.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._routing.noise import Noise
from .comparing import LOUDER, close, gradients_close, gradients_of, unmoved
from .probe_modules import (
    MOST_ELEMENTS,
    bare_copy,
    own_forward,
    structure_key,
    without_side_effects,
)

_SIZES = (1, 3, 70)
_MOST_OUTLINES = 8


class Joins:
    """The verdicts on one set's experts."""

    def __init__(self) -> None:
        self._outlines: list[Hashable] = []
        self._known: dict[Hashable, dict[int, bool]] = {}  # By number of rows.

    def __deepcopy__(self, _: Any) -> Joins:
        return Joins()

    def allow(
        self,
        expert: nn.Module,
        call: Hashable,
        inputs: Sequence[Tensor],
        outline: Hashable,
        findings: dict[Hashable, Any],
    ) -> bool:
        """Whether `expert` may be given these inputs at once. Like experts share `findings`."""
        if outline not in self._outlines:
            if len(self._outlines) == _MOST_OUTLINES:  # A setting keeps changing.
                return False
            self._outlines.append(outline)
        if (known := self._known.get((expert, call, outline))) is None:
            key = call, outline, structure_key(expert)
            known = self._known[expert, call, outline] = findings.setdefault(key, {})
        rows = max(128, 1 << (sum(map(len, inputs)) - 1).bit_length())
        if rows not in known:
            larger = any(size > rows and verdict for size, verdict in known.items())
            known[rows] = larger or _treats_rows_apart(expert, inputs[0], rows)
        return known[rows]


def _treats_rows_apart(expert: nn.Module, like: Tensor, rows: int) -> bool:
    """Whether joining up to `rows` rows shaped as `like` only joins outputs and gradients."""
    if not like.is_floating_point() or rows * like.shape[1:].numel() > MOST_ELEMENTS:
        return False
    if any(map(own_forward, expert.modules())):  # It may be bound to the real module.
        return False
    if any(type(p.data) is not Tensor for p in expert.parameters()):
        return False
    trains = torch.is_grad_enabled()
    with without_side_effects(like.device), torch.set_grad_enabled(trains):
        noise = Noise(like.device)
        try:
            copy = bare_copy(expert, lambda _, real: _made_up(noise, real))
            parts = [
                noise.rows((size, *like.shape[1:]), like.dtype, signed=True) * (1 + at)
                for at, size in enumerate((*_SIZES, rows - sum(_SIZES)))
            ]
            return _joins_alike(copy, [part.requires_grad_(trains) for part in parts])
        except Exception:
            return False


def _made_up(noise: Noise, real: Tensor) -> Tensor:
    return noise.instead_of(real).requires_grad_(real.requires_grad)


def _joins_alike(copy: nn.Module, parts: list[Tensor]) -> bool:
    sizes = [len(part) for part in parts]
    apart = [copy.forward(part) for part in parts]
    together = copy.forward(torch.cat(parts)).split(sizes)
    if not all(close(a, b, copy) for a, b in zip(together, apart, strict=True)):
        return False
    for factor in (LOUDER, LOUDER**2):
        beside_louder = copy.forward(torch.cat([*parts[:-1], parts[-1] * factor]).detach())
        if not unmoved(beside_louder.split(sizes)[2], together[2], copy):
            return False
    leaves = [leaf for leaf in (*parts, *copy.parameters()) if leaf.requires_grad]
    return not torch.is_grad_enabled() or all(
        gradients_close(ours, theirs, copy)
        for pair in zip(gradients_of(together, leaves), gradients_of(apart, leaves), strict=True)
        for ours, theirs in zip(*pair, strict=True)
    )
