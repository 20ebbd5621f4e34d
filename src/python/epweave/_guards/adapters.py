"""Follows what PEFT does to a model that is already parallel."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.torch import mark_as_managed, submodules
from .._parallel_model import ParallelModel, is_parallel
from .._ranks.replicas import copy_from_first_rank
from .._sharding.adapters import added_tensors, is_adapter_layer
from .._sharding.stacked_weights import sharded_by


def follow_adapters(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Called just before `parent` adopts `child`."""
    present = submodules(parent).get(name)
    weights = sharded_by(child)
    if weights is not None and weights.module is present:  # The experts are wrapped or unwrapped.
        weights.module = child
        mark_as_managed(child)
        weights.resize_adapters()
    # A PEFT model adopts its tuner once that has put all the layers in.
    is_tuner = name == "base_model" and hasattr(type(child), "inject_adapter")
    if is_tuner and present is None and is_parallel(child):
        _start(child)


@torch.no_grad()
def _start(tuner: Any) -> None:
    """Makes new adapters alike on dense layers and distinct on experts, whatever the seeds were.

    With one seed, ranks would give their experts the same values, and part ways on later layers
    if they hold different numbers of experts. Collective.
    """
    parallel = ParallelModel.of(tuner)
    layout, shards = parallel.layout, parallel.local_shards()
    label = type(tuner.model).__name__
    added = [t for t in added_tensors(tuner) if type(t.data) is Tensor and not t.is_meta]
    experts = [tensor for tensor in added if id(tensor) in shards]
    if experts:
        _draw_again(tuner, {id(tensor) for tensor in experts if tensor.numel()}, experts[0].device)
    copy_from_first_rank(label, [t.data for t in added if id(t) not in shards], layout.data)
    if layout.replicas is not None:
        copy_from_first_rank(label, [tensor.data for tensor in experts], layout.replicas)


def _draw_again(tuner: Any, local: set[int], device: torch.device) -> None:
    """From this rank's own stream. Methods that start from the weights are distinct already."""
    adapter = tuner.active_adapters[0]
    method = getattr(tuner.peft_config[adapter], "init_lora_weights", None)
    if method not in (True, False, "gaussian"):
        return
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        seed = int(torch.randint(1 << 30, (), device="cpu")) + dist.get_rank()
        torch.default_generator.manual_seed(seed)
        if others:
            torch.get_device_module(device).default_generators[device.index].manual_seed(seed)
        for layer in filter(is_adapter_layer, tuner.modules()):
            first, second = (submodules(layer).get(f"lora_{factor}", {}) for factor in "AB")
            if adapter in first and id(second[adapter].weight) in local:
                first[adapter].reset_parameters()
                second[adapter].reset_parameters()
                layer.reset_lora_parameters(adapter, method)
