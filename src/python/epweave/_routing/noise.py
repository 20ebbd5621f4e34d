"""Made-up inputs and weights, for trying a module out."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

_WINDOW_STEP = 64
_PERIOD = 1_000_003  # Prime, so that repeating noise never lines up with a row.


class Noise:
    """Made-up values, from a generator of its own so that the user's streams do not move."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device)

    def rows(self, shape: tuple[int, ...], dtype: torch.dtype, *, signed: bool) -> Tensor:
        values = self.uniform(*shape)
        if not dtype.is_floating_point:
            return (values < 0.7).to(dtype)
        return (4 * values - 2 if signed else values + 0.25).to(dtype)

    def weight(self, shape: tuple[int, ...], dtype: torch.dtype, *, windows: bool) -> Tensor:
        """With `windows`, entries of dimension 0 overlap: all differ, in the memory of one."""
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        if windows:
            strides[0] = min(strides[0], _WINDOW_STEP)
        length = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        values = self.uniform(min(length, _PERIOD))
        if not dtype.is_floating_point:
            values = (values * (2 if dtype == torch.bool else 100)).floor()
        elif len(shape) > 1:
            values = (values - 0.5) * 4 / math.sqrt(max(*shape[1:], 1))
        else:
            values = values + 0.5
        return values.to(dtype).repeat(-(-length // len(values))).as_strided(shape, strides)

    def instead_of(self, real: Tensor) -> Tensor:
        """Weights are made up, because real ones may all be zero when training starts."""
        is_weight = isinstance(real, nn.Parameter) or real.requires_grad  # As while it is open.
        if is_weight and real.is_floating_point():
            return self.weight(tuple(real.shape), real.dtype, windows=False)
        return real.detach().clone()
