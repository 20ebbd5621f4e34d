"""Keeps PyTorch's data-parallel wrappers away from the experts, which differ between ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.torch import (
    ddp_parameters,
    inside_compiled,
    is_fsdp_managed,
    mark_as_managed,
    running_ddp,
)
from .._compat.training import cancel_reduction, has_comm_hook, unmark_as_managed
from .._dispatch.expert_set import ExpertSet
from .._errors import refusal
from .._parallel_model import GRADIENTS, ParallelModel, is_parallel
from .._sharding.listed_weights import PARAMETER_LISTS, ListedWeights
from .._sharding.weights import named_tensors
from .adapters import follow_adapters
from .stock_saving import guard_save_pretrained
from .stock_trainers import check_who_evaluates, check_who_wraps

_REDUCED = "_ep_reduced"  # On a DDP that has been kept from the experts: what it does average.
_REPLACEABLE = "_ep_replaceable"  # On a DDP that trains nothing outside a parallel model.
_SHOWN = "_ep_fully_sharded"  # On experts that FSDP2 shards over their replicas only.


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, which add prefixes to its keys."""
    inner = model.module if isinstance(model, DistributedDataParallel) else inside_compiled(model)
    return model if inner is None else unwrapped(inner)


def check_not_wrapped(model: nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise _wrapped_too_early(type(model).__name__)


def hide_from_wrappers(model: nn.Module, sets: Sequence[ExpertSet]) -> None:
    _watch_for_parents()
    for module in model.modules():
        guard_save_pretrained(module, module)
    for holder in _holders(sets):
        mark_as_managed(holder)


def show_to_fsdp(sets: Sequence[ExpertSet]) -> None:
    for module in (module for holder in _holders(sets) for module in holder.modules()):
        unmark_as_managed(module)
        vars(module)[_SHOWN] = True


def check_wrappers(label: str, sets: Sequence[ExpertSet]) -> None:
    """On each call, for a wrapper that took the experts all the same."""
    check_who_evaluates(sets)
    ddp = running_ddp()
    if ddp is not None and _REDUCED not in vars(ddp):
        raise _wrapped_too_early(label)
    if any(is_fsdp_managed(holder) and _SHOWN not in vars(holder) for holder in _holders(sets)):
        raise refusal(
            label,
            "FSDP manages its experts, and would join different ranks' experts as shards of one",
            "Call parallelize first, and then epweave.fully_shard(model)",
        )


def _wrapped_too_early(label: str) -> Exception:
    return refusal(
        label,
        "it was wrapped in DistributedDataParallel first, which would average different experts",
        "Write DistributedDataParallel(epweave.parallelize(model))",
    )


def _holders(sets: Sequence[ExpertSet]) -> Iterator[nn.Module]:
    """The modules that run only where rows arrive."""
    for expert_set in sets:
        weights = expert_set.weights
        if isinstance(weights, ListedWeights) and not isinstance(weights.module, PARAMETER_LISTS):
            members = map(weights.expert, weights.local)
            yield from (member for member in members if isinstance(member, nn.Module))
        else:
            yield weights.module


@functools.cache
def _watch_for_parents() -> None:
    # An ignore list on the model does not reach a DDP around its parent. This hook fires when any
    # DDP adopts its module, which is after it has read that list and before it broadcasts.
    nn.modules.module.register_module_module_registration_hook(_on_adoption)


def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    follow_adapters(parent, name, child)
    guard_save_pretrained(parent, child)
    if isinstance(parent, DistributedDataParallel) and is_parallel(child):
        check_who_wraps(child)
        _prepare(parent, child)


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
    hidden = {id(tensor) for holder in _holders(sets) for _, tensor in named_tensors(holder)}
    names = [name for name, tensor in named_tensors(model) if id(tensor) in hidden]
    names += _names_under_any_key(model, sets)
    # DDP spells the root's own parameters with a leading dot in one place.
    ddp.parameters_to_ignore.update(names, (f".{name}" for name in names if "." not in name))
    reduced = ddp_parameters(ddp)
    reduced[:] = [parameter for parameter in reduced if id(parameter) not in hidden]
    if not any(parameter.requires_grad for parameter in reduced):
        raise refusal(
            label,
            "only its experts are trainable, so DistributedDataParallel has nothing to do",
            "Leave it out, as epweave averages the gradients",
        )
    covers_stage = ddp.process_group.size() == len(stage)
    vars(ddp)[_REDUCED] = [p for p in reduced if p.requires_grad and covers_stage]
    roots = (module for module in model.modules() if GRADIENTS in vars(module))
    ours = {id(parameter) for root in roots for parameter in root.parameters()}
    vars(ddp)[_REPLACEABLE] = all(id(p) in ours for p in reduced if p.requires_grad)
    ddp.register_forward_hook(_after_ddp_forward)


def _names_under_any_key(model: nn.Module, sets: Sequence[ExpertSet]) -> Iterator[str]:
    """DDP lists its buffers anew for each pass, and `rebalance` moves experts to other keys."""
    paths = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    for weights in (s.weights for s in sets if isinstance(s.weights, ListedWeights)):
        buffers = (s.name for s in weights.local_shards() if not isinstance(s.tensor, nn.Parameter))
        for inner in {name.partition(".")[2] for name in buffers}:
            yield from (f"{paths[weights.module]}{key}.{inner}" for key in weights.keys)


def reduced_by(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters whose gradients it averages over the whole stage."""
    return [] if _sits_out(ddp) else vars(ddp).get(_REDUCED, [])


def _sits_out(ddp: DistributedDataParallel) -> bool:
    """With unused parameters, each rank would start its all-reduces at another point among the
    exchanges, and NCCL needs one order. So epweave averages these gradients, after the last.
    """
    is_plain = vars(ddp).get(_REPLACEABLE, False) and not (ddp.static_graph or has_comm_hook(ddp))
    return bool(ddp.find_unused_parameters and is_plain)


@torch.compiler.disable
def _after_ddp_forward(ddp: Any, *_: Any) -> None:
    if _sits_out(ddp):
        cancel_reduction(ddp)
