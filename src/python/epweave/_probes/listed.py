"""Finds out whether one listed expert may be given several calls' rows at once.

Only speed depends on a no, so any doubt is a no.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._compat.torch import has_call_hooks, version_of
from .._routing.noise import Noise
from .probe_modules import bare_copy, close, own_forward, structure_key, without_side_effects

_SIZES = (1, 3, 70)


def is_watched(expert: nn.Module) -> bool:
    """Whether code that a probe cannot run sees each call: hooks, or a replaced `forward`."""
    return any(has_call_hooks(module) or own_forward(module) for module in expert.modules())


def treats_rows_apart(expert: nn.Module, like: Tensor) -> bool:
    """Whether joining inputs shaped as `like` on dimension 0 only joins the outputs."""
    if not like.is_floating_point() or any(type(p.data) is not Tensor for p in expert.parameters()):
        return False
    with without_side_effects(like.device):
        noise = Noise(like.device)
        try:
            copy = bare_copy(expert, lambda _, real: noise.instead_of(real))
            before = structure_key(copy), [version_of(buffer) for buffer in copy.buffers()]
            # Scales differ, to expose statistics such as a dynamic quantisation range.
            parts = [
                noise.rows((size, *like.shape[1:]), like.dtype, signed=True) * (1 + at)
                for at, size in enumerate(_SIZES)
            ]
            apart = [copy.forward(part) for part in parts]
            together = copy.forward(torch.cat(parts)).split(_SIZES)
            return before == (structure_key(copy), [version_of(b) for b in copy.buffers()]) and all(
                close(joined, alone, expert) for joined, alone in zip(together, apart, strict=True)
            )
        except Exception:
            return False
