"""Finds out whether one listed expert may be given several calls' rows at once."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._routing.noise import Noise
from .comparing import LOUDER, alike, unmoved
from .probe_modules import MOST_ELEMENTS, bare_copy, own_forward, without_side_effects

_SIZES = (1, 3, 70)
FEWEST_ROWS = 128


def treats_rows_apart(expert: nn.Module, like: Tensor, rows: int) -> bool:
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
        copy = bare_copy(expert, lambda _, x: noise.instead_of(x).requires_grad_(x.requires_grad))
        parts = [
            noise.rows((size, *like.shape[1:]), like.dtype, signed=True) * (1 + at)
            for at, size in enumerate((*_SIZES, rows - sum(_SIZES)))
        ]
        return _joins_alike(copy, [part.requires_grad_(trains) for part in parts])


def _joins_alike(copy: nn.Module, parts: list[Tensor]) -> bool:
    sizes = [len(part) for part in parts]
    apart = [copy.forward(part) for part in parts]
    together = copy.forward(torch.cat(parts)).split(sizes)
    for factor in (LOUDER, LOUDER**2):
        beside_louder = copy.forward(torch.cat([*parts[:-1], parts[-1] * factor]).detach())
        if not unmoved(beside_louder.split(sizes)[2], together[2], copy):
            return False
    return alike(together, apart, [*parts, *copy.parameters()], copy)
