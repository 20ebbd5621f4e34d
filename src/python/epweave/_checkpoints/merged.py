"""`full_tensors`: the weights as a checkpoint would have them, for an inference engine."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.torch import own_buffers, own_parameters, submodules, uncompiled_key
from .._compat.transformers import is_model
from .._parallel_model import ParallelModel, reshard, unwrapped
from .._sharding.adapters import is_adapter_layer
from . import pretrained
from .recipes import for_saving, unchanged


def full_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields each whole weight under its name in the checkpoint, with adapters merged.

    Every rank runs through it. The tensors are copies, made one at a time on the weights' device.
    """
    layout = ParallelModel.of(model).layout
    reshard(model)
    inner: Any = unwrapped(model)
    inner = inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner
    if not layout.pipelined:
        yield from _of_this_stage(inner)
        return
    seen = set()
    for stage in layout.grid.stages:
        own = _of_this_stage(inner) if dist.get_rank() in stage else iter(())
        while True:
            box = [next(((key, tensor.cpu()) for key, tensor in own), None)]
            dist.broadcast_object_list(box, stage[0], group=layout.world)
            if box[0] is None:
                break
            if box[0][0] not in seen:
                seen.add(box[0][0])
                yield box[0][0], box[0][1].to(next(inner.parameters()).device)


@torch.no_grad()
def plain(tensor: Any) -> Tensor:
    """The whole, neither sharded nor quantised. It is a copy unless it already was all that."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type)  # If offloaded.
    state = copy.copy(getattr(tensor, "quant_state", None))
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if state is not None:
        state.absmax = plain(state.absmax)
        bitsandbytes = importlib.import_module("bitsandbytes.functional")
        tensor = bitsandbytes.dequantize_4bit(tensor.data, state)
    whole: Tensor = tensor.detach()
    return whole


def _of_this_stage(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    state, wrappers = _without_adapters(model)
    merged = functools.lru_cache(maxsize=1)(_merged)

    def read(key: str) -> Tensor:
        if key in wrappers:
            wrapper, name = wrappers[key]
            return merged(wrapper)[name]
        merged.cache_clear()
        return _copy_of(state[key])

    recipes = unchanged(state)
    if is_model(model):
        skipped = pretrained.keys_not_saved(model, state) - wrappers.keys()
        recipes = for_saving(model, [key for key in state if key not in skipped])
    shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
    for recipe in recipes:
        made = recipe.run(read, shapes)
        for key in list(made):
            yield key, made.pop(key).contiguous()


def _copy_of(tensor: Tensor) -> Tensor:
    is_copied = hasattr(tensor, "full_tensor") or hasattr(tensor, "quant_state")
    return plain(tensor) if is_copied and not isinstance(tensor, DTensor) else plain(tensor).clone()


def _is_wrapper(module: nn.Module) -> bool:
    return is_adapter_layer(module) or "original_module" in submodules(module)


def _without_adapters(model: nn.Module) -> tuple[dict[str, Any], dict[str, tuple[nn.Module, str]]]:
    """The state under its keys without PEFT, and for some keys the wrapper and their name in it."""
    state = model.state_dict(keep_vars=True)
    state = {uncompiled_key(k): v for k, v in state.items() if isinstance(v, Tensor)}
    # bitsandbytes stores its scales beneath a weight's own key.
    state = {key: value for key, value in state.items() if not _is_beneath(key, state)}
    wrappers: dict[str, tuple[nn.Module, str]] = {}
    outer: tuple[str, ...] = ()
    module: Any
    for path, module in model.named_modules():
        prefix = uncompiled_key(f"{path}.")
        if _is_wrapper(module) and not prefix.startswith(outer):
            outer += (prefix,)
            base = module.get_base_layer() if is_adapter_layer(module) else module.original_module
            for name, tensor in _without_adapters(base)[0].items():
                state[prefix + name], wrappers[prefix + name] = tensor, (module, name)
    return {k: v for k, v in state.items() if k in wrappers or not k.startswith(outer)}, wrappers


def _is_beneath(key: str, state: dict[str, Any]) -> bool:
    return any(key[:at] in state for at, letter in enumerate(key) if letter == ".")


@torch.no_grad()
def _merged(wrapper: nn.Module) -> dict[str, Tensor]:
    """PEFT's own merging, on a whole copy, since unmerging would not give the same weights back."""
    twin: Any = _copied(wrapper)
    if twin.disable_adapters:
        twin = twin.get_base_layer() if is_adapter_layer(twin) else twin.original_module
    elif hasattr(type(twin), "unload_and_optionally_merge_module"):
        twin = twin.unload_and_optionally_merge_module(True, False, None)
    elif hasattr(twin.get_base_layer(), "quant_state"):  # PEFT would quantise the sum again.
        return _merged_unquantised(twin)
    else:
        twin.merge()
        twin = twin.get_base_layer()
    state, wrappers = _without_adapters(twin)
    state |= {key: _merged(inner)[name] for key, (inner, name) in wrappers.items()}
    return {key: tensor.detach() for key, tensor in state.items()}


def _merged_unquantised(layer: Any) -> dict[str, Tensor]:
    state = {name: value.detach() for name, value in layer.get_base_layer().named_parameters()}
    for name in set(layer.active_adapters) & layer.lora_A.keys() - set(layer.merged_adapters):
        if name in layer.lora_variant:
            state["weight"] = layer.lora_variant[name].merge_safe(layer, name, state["weight"])
        else:
            state["weight"] += layer.get_delta_weight(name)
    return state


def _copied(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        own_parameters(twin)[name] = nn.Parameter(_copy_of(tensor), requires_grad=False)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        own_buffers(twin)[name] = _copy_of(buffer)
    for name, child in submodules(module).items():
        submodules(twin)[name] = None if child is None else _copied(child)
    return twin
