"""Finds out whether a stacked module can have LoRA's factors applied to its rows."""

from __future__ import annotations

from collections.abc import Collection
from typing import NoReturn

import torch
from torch import Tensor, nn

from .._routing.noise import Noise
from .._routing.signature import Arguments, args_and_kwargs
from .._sharding.lazy import Lazy
from .._sharding.low_rank import LowRank
from .comparing import alike
from .probe_modules import bare_copy, without_side_effects

_RANK = 8


class _NeverMerged(LowRank):
    def computed(self) -> NoReturn:
        raise TypeError("it would be merged all the same, perhaps once for each expert")


def takes_factors(
    module: nn.Module, names: Collection[str], call: Arguments, device: torch.device
) -> bool:
    """Tries `call`, with made-up rows and factors, on the open `module` in both ways."""
    with without_side_effects(device), torch.enable_grad():
        noise, factored = Noise(device), {}

        def with_factors(name: str, real: Tensor) -> Tensor:
            if name not in names:
                return real.detach()
            shapes = (*real.shape[:2], _RANK), (len(real), _RANK, real.shape[2])
            left, right = (noise.weight(shape, real.dtype, windows=False) for shape in shapes)
            weight = _NeverMerged(real.detach(), left.requires_grad_(), right.requires_grad_())
            factored[name] = weight
            return weight  # type: ignore[return-value]

        def merged(name: str, real: Tensor) -> Tensor:
            return LowRank.computed(factored[name]) if name in names else real.detach()

        args, kwargs = args_and_kwargs({key: _made_up(noise, x) for key, x in call.items()})
        ours, theirs = (
            bare_copy(module, way).forward(*args, **kwargs) for way in (with_factors, merged)
        )
        leaves = [factor for each in factored.values() for factor in (each.left, each.right)]
        return alike([ours], [theirs], leaves, module)


def _made_up(noise: Noise, value: object) -> object:
    value = value.base if isinstance(value, Lazy) else value
    if not isinstance(value, Tensor):
        return value
    if not value.is_floating_point():
        return value.clone()
    return noise.rows(tuple(value.shape), value.dtype, signed=True)
