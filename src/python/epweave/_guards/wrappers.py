"""Keeps PyTorch's data-parallel wrappers away from the experts, which differ between ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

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
from .._errors import refusal
from .._experts.expert_set import ExpertSet
from .._parallel_model import ParallelModel, is_parallel
from .._sharding.listed_weights import ListedWeights
from .._sharding.weights import named_tensors
from .adapters import follow_adapters
from .stock_saving import guard_save_pretrained, guard_saving


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, which add prefixes to its keys."""
    inner = model.module if isinstance(model, DistributedDataParallel) else inside_compiled(model)
    return model if inner is None else unwrapped(inner)


def check_not_wrapped(model: nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise _wrapped_too_early(type(model).__name__)


def hide_from_wrappers(model: nn.Module, sets: Sequence[ExpertSet]) -> None:
    _watch_for_parents()
    guard_saving(model, _holders([s for s in sets if s.channel.size > 1]))
    for holder in _holders(sets):
        mark_as_managed(holder)


def check_wrappers(label: str, sets: Sequence[ExpertSet]) -> None:
    """On each call, for a wrapper that took the experts all the same."""
    ddp = running_ddp()
    if ddp is not None and "_ep_prepared" not in vars(ddp):
        raise _wrapped_too_early(label)
    if any(map(is_fsdp_managed, _holders(sets))):
        raise refusal(
            label,
            "FSDP manages its experts, and would join different ranks' experts as shards of one",
            "Call parallelize first, and then "
            "fully_shard(module, ignored_params=epweave.expert_parameters(model))",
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
        if isinstance(weights, ListedWeights):
            yield from (weights[weights.keys[expert]] for expert in weights.local)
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
        _prepare(parent, child)


def _prepare(ddp: Any, model: nn.Module) -> None:
    label = type(model).__name__
    layout, sets = ParallelModel.of(model)
    if layout.tensor is not None:
        raise refusal(
            label,
            "DistributedDataParallel does not work together with tensor parallelism",
            "Leave it out, as epweave.reduce_gradients averages the dense part too, or use FSDP2",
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
    # DDP spells the root's own parameters with a leading dot in one place.
    ddp.parameters_to_ignore.update(names, (f".{name}" for name in names if "." not in name))
    reduced = ddp_parameters(ddp)
    reduced[:] = [parameter for parameter in reduced if id(parameter) not in hidden]
    if not any(parameter.requires_grad for parameter in reduced):
        raise refusal(
            label,
            "only its experts are trainable, so DistributedDataParallel has nothing to do",
            "Leave it out, and call epweave.reduce_gradients as before",
        )
    ddp._ep_prepared = True
