"""Remembers a block's small vectors, such as a routing bias, as the base model has them.

A script may steer one while it trains adapters, and what it has changed is saved with those.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._sharding.tensor import ShardedTensor

_BASE_VALUES = "_ep_base_values"  # On the module that owns them.


def note_base_values(model: nn.Module) -> None:
    """Collective under FSDP2."""
    for module, name, tensor in _vectors(model):
        if not tensor.is_meta:
            vars(module).setdefault(_BASE_VALUES, {})[name] = _whole(tensor)


def steered_tensors(model: nn.Module) -> list[Tensor]:
    """Those that have changed since, and that no optimizer trains. Collective under FSDP2."""
    return [
        tensor
        for module, name, tensor in _vectors(model)
        if (base := vars(module).get(_BASE_VALUES, {}).get(name)) is not None
        and not tensor.requires_grad
        and not torch.equal(_whole(tensor), base.to(tensor.dtype))
    ]


def _vectors(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    blocks = (block for block in model.modules() if "_ep_boundary" in vars(block))
    for module in dict.fromkeys(module for block in blocks for module in block.modules()):
        own = *module.named_buffers(recurse=False), *module.named_parameters(recurse=False)
        for name, tensor in own:
            if not isinstance(tensor, ShardedTensor) and sum(n > 1 for n in tensor.shape) <= 1:
                yield module, name, tensor


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        on_device: Any = tensor.to(tensor.device_mesh.device_type)  # If offloaded.
        tensor = on_device.full_tensor()
    return tensor.to("cpu", copy=True)
