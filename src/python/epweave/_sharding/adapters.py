"""LoRA on stacked weights, as PEFT's `target_parameters` makes it. PEFT is not imported here.

PEFT wraps the weight's module once for each such weight, and adds the product of two factors to
the weight during a call. Each expert has its own part of both, so they are sliced with the weight.
A wrapper that is made after sharding sees the slice, and so has the same shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import submodules
from .weights import LocalShard, named_tensors


def is_adapter_layer(module: object) -> bool:
    return hasattr(type(module), "get_base_layer")


def wraps_a_weight(module: nn.Module) -> bool:
    return "parameter_name" in vars(module) and "lora_A" in submodules(module)


def beneath(module: nn.Module) -> nn.Module:
    """The module inside any wrappers of its weights. They change only those weights' values."""
    while wraps_a_weight(module):
        module = submodules(module)["base_layer"]
    return module


def walk(module: nn.Module, plain: str = "", path: str = "") -> Iterator[tuple[str, str, Any]]:
    """Wrappers and the user's modules, each with its prefix without the wrappers and with them."""
    yield plain, path, module
    if wraps_a_weight(module):
        yield from walk(submodules(module)["base_layer"], plain, f"{path}base_layer.")
        return
    for key, child in submodules(module).items():
        if child is not None:
            yield from walk(child, f"{plain}{key}.", f"{path}{key}.")


def added_tensors(root: nn.Module) -> Iterator[Tensor]:
    """What adapters of any kind have added."""
    for layer in filter(is_adapter_layer, root.modules()):
        own = {id(tensor) for _, tensor in named_tensors(submodules(layer)["base_layer"])}
        yield from (tensor for _, tensor in named_tensors(layer) if id(tensor) not in own)


def factors(wrapper: Any, path: str, weight: LocalShard) -> Iterator[LocalShard]:
    """The slices of each adapter on `weight`."""
    shape = weight.full_shape
    assert shape is not None
    for adapter, first in wrapper.lora_A.items():
        a, b, r = first.weight, wrapper.lora_B[adapter].weight, wrapper.r[adapter]
        name_a, name_b = (f"{path}lora_{factor}.{adapter}.weight" for factor in "AB")
        if len(shape) == 2:  # Its experts are runs of rows, and all of them share the first factor.
            yield LocalShard(name_b, b, weight.experts, (shape[0], r), weight.rows)
        else:
            yield LocalShard(name_a, a, weight.experts, (shape[0] * r, a.shape[1]), r)
            yield LocalShard(name_b, b, weight.experts, (len(b), shape[0] * r), r, interleaved=True)


def resize(wrapper: Any, shape: tuple[int, ...], length: int) -> None:
    """Tells the wrapper the length of its weight, which has `shape` when whole."""
    if len(shape) == 2:
        wrapper.out_features = length
        return
    wrapper.num_experts = length
    if length < 2:
        wrapper.get_delta_weight = functools.partial(_delta_weight, wrapper)


def is_local_size(attributes: Any, name: Any) -> bool:
    """Whether `resize` sets this attribute, which may then differ between ranks."""
    return name in ("num_experts", "out_features") and bool(attributes.get("parameter_name", None))


def _delta_weight(wrapper: Any, adapter: str, *args: Any, **kwargs: Any) -> Tensor:
    """PEFT fails on a stack of no experts, and takes a stack of one for a linear layer's weight."""
    if wrapper.num_experts == 0:
        return torch.zeros_like(wrapper.get_param())
    if wrapper.num_experts == 1:
        left, right, scaling = wrapper.get_delta_factors(adapter)
        with torch.autocast(left.device.type, enabled=False):
            return torch.bmm(left, right).mul_(scaling)
    delta: Tensor = type(wrapper).get_delta_weight(wrapper, adapter, *args, **kwargs)
    return delta
