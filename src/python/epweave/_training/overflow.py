"""Shows every pipeline stage a non-finite gradient that only one has, so that all skip the step."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._compat.training import local_tensor
from .._sharding.tensor import ShardedTensor


@torch.no_grad()
def all_finite(gradients: Iterable[Tensor]) -> bool:
    """Reads each once, and waits for the device once."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for values in map(_values, gradients):
        if values.numel():
            # A sum is the cheapest reduction, but that of finite halves may not be finite.
            found = values.aminmax() if values.dtype == torch.float16 else [values.sum()]
            by_device.setdefault(values.device, []).extend(found)
    return all(torch.stack(found).isfinite().all() for found in by_device.values())


@torch.no_grad()
def spoil(parameters: Iterable[Tensor]) -> None:
    """Puts a NaN in every gradient, since a GradScaler judges each optimizer by its own."""
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        values = _values(parameter.grad)
        if values.numel():
            values[(0,) * values.dim()] = torch.nan


def _values(gradient: Tensor) -> Tensor:
    values = gradient.part if isinstance(gradient, ShardedTensor) else local_tensor(gradient)
    return values.coalesce().values() if values.is_sparse else values
