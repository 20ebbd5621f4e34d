"""LoRA on stacked weights, as PEFT's `target_parameters` makes it. PEFT is not imported here.

PEFT wraps the weight's module once for each such weight, and adds the product of two factors to
the weight during a call. Each expert has its own part of both, so they are sharded like it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import submodules
from .local import Entry, replaced
from .low_rank import LowRank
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
        second, r = wrapper.lora_B[adapter], wrapper.r[adapter]
        a, b = (
            weight._replace(
                name=f"{path}lora_{factor}.{adapter}.weight",
                tensor=layer.weight,
                entry=Entry(layer, "weight"),
            )
            for factor, layer in zip("AB", (first, second), strict=True)
        )
        if len(shape) == 2:  # Its experts are runs of rows, and all of them share the first factor.
            yield b._replace(full_shape=(shape[0], r))
        else:
            yield a._replace(full_shape=(shape[0] * r, first.in_features), rows=r)
            yield b._replace(
                full_shape=(second.out_features, shape[0] * r), rows=r, interleaved=True
            )


@contextlib.contextmanager
def resized(wrapper: Any, shape: tuple[int, ...], length: int) -> Iterator[None]:
    """Tells the wrapper the length of its weight for a while, which has `shape` when whole."""
    state, name = vars(wrapper), "out_features" if len(shape) == 2 else "num_experts"
    whole, state[name] = state[name], length
    if len(shape) > 2 and length < 2:
        state["get_delta_weight"] = functools.partial(_delta_weight, wrapper)
    try:
        yield
    finally:
        state[name] = whole
        state.pop("get_delta_weight", None)


def has_factors_for_rows(wrapper: Any) -> bool:
    """Whether an open wrapper would add just one adapter's factors to a stack of matrices."""
    if "forward" in vars(wrapper) or not hasattr(wrapper, "get_delta_factors"):
        return False
    weight, active = (
        wrapper.get_param(),
        [a for a in wrapper.active_adapters if a in wrapper.lora_A],
    )
    is_matrices = weight.dim() == 3 and weight.is_floating_point() and weight.itemsize > 1
    is_applied = len(active) == 1 and not (wrapper.disable_adapters or wrapper.merged)
    return is_applied and is_matrices and len(weight) > 0


@contextlib.contextmanager
def on_the_rows(wrapper: Any) -> Iterator[None]:
    """The weight carries its factors for a while, and the wrapper has nothing left to do."""
    adapter = next(name for name in wrapper.active_adapters if name in wrapper.lora_A)
    weight = LowRank.of(wrapper.get_param(), *wrapper.get_delta_factors(adapter))
    with replaced([Entry(beneath(wrapper), wrapper.parameter_name)], [weight]):
        vars(wrapper)["forward"] = wrapper.base_layer
        try:
            yield
        finally:
            del vars(wrapper)["forward"]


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
