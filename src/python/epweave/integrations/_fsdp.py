"""Turns accelerate's FSDP2 configuration into `epweave.fully_shard`, which knows the experts."""

from __future__ import annotations

import os
from typing import Any

import accelerate
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

from .._errors import refusal
from .._training.fully_shard import fully_shard

_PLUGIN = "_ep_fsdp_plugin"  # In the state that all accelerators of a process share.
_SUCCESSOR = "_ep_successor"  # On a parameter: what FSDP2 has put in its place.


def take_plugin(accelerator: Any, arguments: dict[str, Any] | None) -> Any:
    """The FSDP2 plugin, if any, which accelerate then forgets. `arguments` are a Trainer's."""
    state = vars(accelerator.state)
    if (plugin := state.get("fsdp_plugin") or state.get(_PLUGIN)) is None:
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() != "true":
            return None
        plugin = accelerate.FullyShardedDataParallelPlugin(**arguments or {})  # Dropped on CPUs.
    if plugin.fsdp_version != 2:
        return None
    if state.pop("fsdp_plugin", None) is not None:
        state["fsdp_plugin"], state[_PLUGIN] = None, plugin
        state["distributed_type"] = accelerate.PartialState().distributed_type
    return plugin


def shard(model: Any, plugin: Any) -> None:
    """Each layer becomes a unit, whatever the plugin's policy for wrapping."""
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return
    options = {"reshard_after_forward": plugin.reshard_after_forward}
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        options["offload_policy"] = plugin.cpu_offload
    if plugin.activation_checkpointing:
        if not hasattr(model, "gradient_checkpointing_enable"):
            raise refusal(
                type(model).__name__,
                "FSDP's activation_checkpointing is set, and it has no switch for that",
                "Unset it, and use torch.utils.checkpoint in the model",
            )
        model.gradient_checkpointing_enable({"use_reentrant": False})
    before: dict[str, nn.Parameter] = dict(model.named_parameters())
    if plugin.mixed_precision_policy is not None:
        options["mp_policy"] = plugin.mixed_precision_policy
        for parameter in before.values():  # As accelerate does, so that small updates add up.
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    fully_shard(model, **options)
    for name, parameter in model.named_parameters():
        if before[name] is not parameter:
            vars(before[name])[_SUCCESSOR] = parameter


def follow(optimizer: Any) -> None:
    """For one that was made before its model was sharded."""
    for group in optimizer.param_groups:
        group["params"][:] = [vars(old).get(_SUCCESSOR, old) for old in group["params"]]
