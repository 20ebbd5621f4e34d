"""Finds listed experts that can run as one."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from .._compat.torch import own_parameters, version_of
from .._routing.grouped import run_together
from .._routing.noise import Noise
from .._sharding.adapters import wraps_a_weight
from .._sharding.listed_weights import ListedWeights
from .._sharding.local import Entry, is_quantized
from .comparing import alike
from .probe_modules import bare_copy, structure_key, without_side_effects

_ROWS = (5, 1, 9)


def most_alike(weights: ListedWeights) -> list[int]:
    """The most local experts that differ only in their weights' values."""
    sorts: dict[Hashable, list[int]] = {}
    for number in weights.local:
        expert, entries = weights.expert(number), [entry for entry, _ in weights.held(number)]
        is_plain = isinstance(expert, nn.Module) and not any(map(wraps_a_weight, expert.modules()))
        if is_plain and all(map(_is_plain, entries)) and 0 < len(set(entries)) == len(entries):
            sorts.setdefault(structure_key(expert), []).append(number)
    return max(sorts.values(), key=len, default=[])


def _is_plain(entry: Entry) -> bool:
    """A stack has no class of its own, and would hold every expert dequantised."""
    return not is_quantized(entry.tensor) and type(entry.like_local(torch.empty(0))) is nn.Parameter


def runs_together(expert: nn.Module, like: Tensor) -> bool:
    """Whether copies of `expert` with other weights give together what each gives alone."""
    trains = torch.is_grad_enabled()
    with without_side_effects(like.device), torch.set_grad_enabled(trains):
        noise = Noise(like.device)

        def made_up(_: str, real: Tensor) -> Tensor:
            is_trained = trains and (isinstance(real, nn.Parameter) or real.requires_grad)
            return noise.instead_of(real).requires_grad_(is_trained)

        copies = [bare_copy(expert, made_up) for _ in _ROWS]
        rows = [noise.rows((n, like.shape[1]), like.dtype, signed=True) for n in _ROWS]
        return _agree(copies, [x.requires_grad_(trains) for x in rows])


def _agree(copies: list[nn.Module], rows: list[Tensor]) -> bool:
    entries = [
        [
            Entry(m, key)
            for m in copy.modules()
            for key, p in own_parameters(m).items()
            if p is not None
        ]
        for copy in copies
    ]
    weights = [[entry.tensor for entry in each] for each in entries]
    leaves, first = [*rows, *(weight for each in weights for weight in each)], copies[0]
    versions = [*map(version_of, leaves)]
    apart = [copy.forward(x) for copy, x in zip(copies, rows, strict=True)]
    together = run_together(first, entries[0], weights, [[x] for x in rows])
    return versions == [*map(version_of, leaves)] and alike(together, apart, leaves, first)
