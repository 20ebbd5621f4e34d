"""Finds out whether one listed expert may be given several calls' rows at once.

Only speed depends on a no, so any doubt is a no.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import has_call_hooks, pytree, version_of
from .._routing.noise import Noise
from .comparing import LOUDER, close, gradients_close, gradients_of, unmoved
from .probe_modules import (
    MOST_ELEMENTS,
    bare_copy,
    own_forward,
    structure_key,
    without_side_effects,
)
from .state import State

_SIZES = (1, 3, 70)


def is_watched(expert: nn.Module) -> bool:
    """Whether code that a probe cannot run sees each call: hooks, or a replaced `forward`."""
    return any(has_call_hooks(module) or own_forward(module) for module in expert.modules())


def rows_to_probe(inputs: Sequence[Tensor]) -> int:
    """A power of two that covers these inputs joined, or 0 if they are too large to probe."""
    rows = max(128, 1 << (sum(map(len, inputs)) - 1).bit_length())
    return rows if rows * inputs[0].shape[1:].numel() <= MOST_ELEMENTS else 0


def treats_rows_apart(expert: nn.Module, like: Tensor, rows: int, state: State) -> bool:
    """Whether joining up to `rows` rows shaped as `like` only joins outputs and gradients."""
    if not like.is_floating_point() or any(type(p.data) is not Tensor for p in expert.parameters()):
        return False
    trains = torch.is_grad_enabled()
    with without_side_effects(like.device, state) as snapshot, torch.set_grad_enabled(trains):
        noise = Noise(like.device)
        try:
            copy = bare_copy(expert, lambda _, real: _made_up(noise, real))
            before = structure_key(copy), [version_of(buffer) for buffer in copy.buffers()]
            parts = [
                noise.rows((size, *like.shape[1:]), like.dtype, signed=True) * (1 + at)
                for at, size in enumerate((*_SIZES, rows - sum(_SIZES)))
            ]
            return (
                _joins_alike(copy, [part.requires_grad_(trains) for part in parts])
                and before == (structure_key(copy), [version_of(b) for b in copy.buffers()])
                and not state.changes(snapshot)
            )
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
    beside_louder = copy.forward(torch.cat([*parts[:-1], parts[-1] * LOUDER]).detach())
    if not unmoved(beside_louder.split(sizes)[2], together[2], copy):
        return False
    leaves = [leaf for leaf in (*parts, *copy.parameters()) if leaf.requires_grad]
    return not torch.is_grad_enabled() or all(
        gradients_close(ours, theirs, copy)
        for pair in zip(gradients_of(together, leaves), gradients_of(apart, leaves), strict=True)
        for ours, theirs in zip(*pair, strict=True)
    )


def remembers_rows(expert: nn.Module, args: Sequence[Any], kwargs: Any, state: State) -> bool:
    """Whether the result of this call depends on the input of the call before it."""
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    results = []
    for factor in (1.0, -2.0) if tensors else ():
        with without_side_effects(tensors[0].device, state):
            copy = bare_copy(expert, lambda _, t: t if isinstance(t, nn.Parameter) else t.clone())
            try:
                for scale in (factor, 1.0):
                    scaled = pytree.tree_map_only(Tensor, partial(_times, scale), (args, kwargs))
                    result = copy.forward(*scaled[0], **scaled[1])
            except Exception:
                return False
            results.append([y for y in pytree.tree_leaves(result) if isinstance(y, Tensor)])
    pairs = zip(*results, strict=False)
    return any(a.shape != b.shape or not unmoved(a, b, expert) for a, b in pairs)


def _times(scale: float, x: Tensor) -> Tensor:
    return x * scale if x.is_floating_point() else x
