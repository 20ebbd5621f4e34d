"""Keeps DDP and FSDP2 away from the experts, whose gradients the exchanges average."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .._compat.torch import (
    ddp_parameters,
    mark_as_managed,
    own_parameters,
    running_ddp,
)
from .._compat.training import cancel_reduction, has_comm_hook, reduce_only
from .._dispatch.expert_set import ExpertSet
from .._errors import refusal
from .._parallel_model import GRADIENTS, ParallelModel, is_parallel
from .._ranks.replicas import copy_from_first_rank
from .._sharding.listed_weights import PARAMETER_LISTS, ListedWeights
from .._sharding.local import shard_in_place
from .._sharding.tensor import ShardedTensor
from .._sharding.weights import Weights
from .adapters import follow_adapters

_REDUCED = "_ep_reduced"  # On a DDP that has been kept from the experts: what it does average.
_REPLACEABLE = "_ep_replaceable"  # On a DDP that trains nothing outside a parallel model.


def check_not_wrapped(model: nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise _wrapped_too_early(type(model).__name__)
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise _sharded_twice(type(model).__name__, "FSDP1")


def hide_from_wrappers(sets: Sequence[ExpertSet]) -> None:
    _watch_registrations()
    for holder in holders(sets):
        mark_as_managed(holder)


def check_wrappers(label: str) -> None:
    """On each call, for a DDP that was made before `parallelize` was called on its inside."""
    ddp = running_ddp()
    if ddp is not None and _REDUCED not in vars(ddp):
        raise _wrapped_too_early(label)


def _sharded_twice(label: str, by: str) -> Exception:
    return refusal(
        label,
        f"{by} and epweave would both shard its experts",
        "Leave the experts to epweave. To shard the rest, call epweave.fully_shard(model), which "
        "uses FSDP2, after parallelize",
    )


def _wrapped_too_early(label: str) -> Exception:
    return refusal(
        label,
        "it was wrapped in DistributedDataParallel first, which would average different experts",
        "Write DistributedDataParallel(epweave.parallelize(model))",
    )


def holders(sets: Sequence[ExpertSet]) -> Iterator[nn.Module]:
    """The modules that run only where rows arrive."""
    for expert_set in sets:
        weights = expert_set.weights
        if isinstance(weights, ListedWeights) and not isinstance(weights.module, PARAMETER_LISTS):
            members = map(weights.__getitem__, weights.keys)
            yield from (member for member in members if isinstance(member, nn.Module))
        else:
            yield weights.module


@functools.cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_module)
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)


def _on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # Models slice their list of layers in every pass, which fills a new one.
    Weights.changes += type(parent) is not nn.ModuleList or parent in Weights.lists
    if child is None:
        return
    follow_adapters(parent, name, child)
    # An ignore list on the model would not reach a DDP around its parent. This is after DDP has
    # read that list, and before it broadcasts.
    if isinstance(parent, DistributedDataParallel) and is_parallel(child):
        _prepare(parent, child)
    elif isinstance(parent, FullyShardedDataParallel) and is_parallel(child):
        raise _sharded_twice(type(child).__name__, "FSDP1")


def _on_parameter(module: nn.Module, name: str, new: Any) -> Any:
    """A parameter that takes a sharded one's place is sharded like it."""
    Weights.changes += 1
    old = own_parameters(module).get(name)
    if type(old) is ShardedTensor and isinstance(new, DTensor):
        raise _sharded_twice(type(module).__name__, "a plan of tensor parallelism")
    if type(old) is ShardedTensor and type(new) is nn.Parameter and new.shape == old.shape:
        shard_in_place(new, old.memory.partition)
    if type(new) is ShardedTensor and new.window is not None and new.requires_grad:
        # Gradients and optimizers' state are held as their parameter's whole memory is.
        return nn.Parameter(new.detach().clone(memory_format=torch.contiguous_format))
    return None


def _prepare(ddp: Any, model: nn.Module) -> None:
    label = type(model).__name__
    layout, sets = ParallelModel.of(model)
    if layout.tensor is not None:
        raise refusal(
            label,
            "DistributedDataParallel does not work together with tensor parallelism",
            "Leave it out, as epweave averages the dense part too, or use FSDP2",
        )
    stage = dist.get_process_group_ranks(layout.data)
    if not set(dist.get_process_group_ranks(ddp.process_group)) <= set(stage):
        raise refusal(
            label,
            "DistributedDataParallel's process group spans pipeline stages",
            "Give it the group of this stage's ranks",
        )
    added = [held.entry.tensor.data for each in sets for held in each.weights.unsharded()]
    copy_from_first_rank(label, [tensor for tensor in added if not tensor.is_meta], layout.data)
    ParallelModel(layout, sets).adopt()
    hidden = {id(parameter) for holder in holders(sets) for parameter in holder.parameters()}
    hidden.update(id(p) for p in model.parameters() if isinstance(p, ShardedTensor))
    names = [n for n, p in model.named_parameters(remove_duplicate=False) if id(p) in hidden]
    # DDP spells the root's own parameters with a leading dot in one place.
    ddp.parameters_to_ignore.update(names, (f".{name}" for name in names if "." not in name))
    reduced = ddp_parameters(ddp)
    reduced[:] = [parameter for parameter in reduced if id(parameter) not in hidden]
    if not any(parameter.requires_grad for parameter in reduced):  # Only the experts train.
        reduce_only(ddp, nn.Parameter(torch.zeros(1, device=next(model.parameters()).device)))
    covers_stage = ddp.process_group.size() == len(stage)
    vars(ddp)[_REDUCED] = [p for p in reduced if p.requires_grad and covers_stage]
    roots = (module for module in model.modules() if GRADIENTS in vars(module))
    ours = {id(parameter) for root in roots for parameter in root.parameters()}
    vars(ddp)[_REPLACEABLE] = all(id(p) in ours for p in reduced if p.requires_grad)
    ddp.register_forward_hook(_after_ddp_forward)


def reduced_by(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters whose gradients it averages over the whole stage."""
    return [] if _sits_out(ddp) else vars(ddp).get(_REDUCED, [])


def _sits_out(ddp: DistributedDataParallel) -> bool:
    """With unused parameters, each rank would start its all-reduces at another point among the
    exchanges, and NCCL needs one order. So epweave averages these gradients, after the last.
    """
    is_plain = vars(ddp).get(_REPLACEABLE, False) and not (ddp.static_graph or has_comm_hook(ddp))
    return bool((ddp.find_unused_parameters or not vars(ddp).get(_REDUCED)) and is_plain)


@torch.compiler.disable
def _after_ddp_forward(ddp: Any, *_: Any) -> None:
    if _sits_out(ddp):
        cancel_reduction(ddp)
