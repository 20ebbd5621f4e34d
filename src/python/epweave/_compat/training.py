"""Private names of autograd's engine, DDP and FSDP2."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from . import defined_in

# Autograd and modules.


@defined_in("torch._C")
def backward_pass_id() -> int:
    """Differs for each backward pass, nested ones too. It is negative outside them."""
    return torch._C._current_graph_task_id()


@defined_in("torch._C")
def running_node() -> Any:
    """The node that autograd is running on this thread, or None."""
    return torch._C._current_autograd_node()


@defined_in("torch._tensor")
def gradient_hooks(leaf: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """The tables of those that run before its gradient is accumulated, and of those after."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(leaf, name) is None:
            setattr(leaf, name, OrderedDict())
    return leaf._backward_hooks, leaf._post_accumulate_grad_hooks


@defined_in("torch.distributed.tensor._api")
def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, outside autograd. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


# DDP.


@defined_in("torch.nn.parallel.distributed")
def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._comm_hooks)


@defined_in("torch.nn.parallel.distributed")
def cancel_reduction(ddp: Any) -> None:
    """After a forward pass, has DDP sit out the backward one."""
    ddp.reducer._reset_state()


@defined_in("torch.nn.parallel.distributed")
def reduce_only(ddp: Any, parameter: nn.Parameter) -> None:
    """For a DDP that is being built, and would fail if it had nothing to reduce."""
    stock = ddp._build_params_for_reducer

    def build() -> tuple[list[nn.Parameter], list[bool]]:
        stock()  # It also lists the buffers.
        return [parameter], [False]

    ddp._build_params_for_reducer = build
    ddp._build_debug_param_to_name_mapping = lambda _: {}


# FSDP2.


@defined_in(
    "torch.distributed._composable_state",
    "torch.distributed.fsdp._fully_shard._fully_shard",
    "torch.distributed.fsdp._fully_shard._fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_param",
)
def gathered_parameters(unit: Any) -> Iterator[tuple[nn.Parameter, nn.Parameter]]:
    """An FSDP2 unit's parameters that have ever been gathered, each with its shard."""
    for parameter in records_of(unit):
        if hasattr(parameter, "_unsharded_param"):
            yield parameter._unsharded_param, parameter.sharded_param


@defined_in(
    "torch.distributed.fsdp._fully_shard._fully_shard",
    "torch.distributed.fsdp._fully_shard._fsdp_state",
)
def records_of(unit: Any) -> Iterator[Any]:
    """What an FSDP2 unit keeps for each of its parameters."""
    state = unit._get_fsdp_state()
    for group in _groups_of(state) or [state._fsdp_param_group]:
        yield from group.fsdp_params if group else ()


@defined_in("torch.distributed.fsdp._fully_shard._fsdp_state", versions=">=2.13")
def _groups_of(state: Any) -> Any:
    """In earlier releases a unit has only one."""
    return getattr(state, "_fsdp_param_groups", None)


@defined_in("torch.distributed.fsdp._fully_shard._fsdp_common", versions=">=2.13")
def placer_on(mesh: DeviceMesh) -> Callable[[Any], Any]:
    """Turns a placement into what `shard_placement_fn` returns for a parameter on this mesh."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    info = FSDPMeshInfo(mesh, shard_mesh_dim=0)
    return lambda placement: ShardPlacementResult(placement, info)


@defined_in("torch.distributed._composable.contract")
def unmark_as_managed(module: nn.Module) -> None:
    from torch.distributed._composable.contract import REGISTRY_KEY

    vars(module).pop(REGISTRY_KEY, None)


@defined_in("torch.distributed.device_mesh")
def flattened(mesh: DeviceMesh) -> str:
    """Gives the whole mesh one more axis, which joins those of this part, and returns its name."""
    name = "_".join(mesh.mesh_dim_names or ())
    mesh._flatten(name)
    return name
