"""The gradients of sharded parameters, on their way from autograd to `.grad`.

What comes through the exchanges is the mean over the expert group's batches already, and is marked
`is_mean`. Anything else, such as the gradient of a penalty, is this rank's own opinion of the whole
tensor: a *side*. Sides wait for the end of the pass, where the ranks compare them. Nearly always
they are the same on all, and each rank keeps its part. Otherwise they are averaged whole.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from .._boundary.gradient_hooks import through_hooks
from .._compat.training import backward_pass_id, gradient_hooks
from .._ranks.layout import Layout
from .._ranks.replicas import comm_device, gather_objects
from .._sharding.stamps import stamp_of
from .._sharding.tensor import ShardedTensor
from .averaging import average, is_reduced

_SIDES = "_ep_sides"  # On a parameter, between its two hooks.


def watch(parameter: ShardedTensor) -> None:
    """For each parameter that trains."""
    if not any(isinstance(hook, _Arrival) for hook in gradient_hooks(parameter)[0].values()):
        parameter.register_hook(unserializable_hook(_Arrival(weakref.ref(parameter))))


class _Arrival:
    def __init__(self, parameter: weakref.ref[ShardedTensor]) -> None:
        self._parameter = parameter

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        parameter = self._parameter()
        return None if gradient is None or parameter is None else _arrive(parameter, gradient)


def _arrive(parameter: ShardedTensor, gradient: Any) -> Tensor:
    parameter.memory.arrived_in = backward_pass_id()
    if type(gradient) is ShardedTensor and gradient.memory.is_mean:
        sides, gradient.memory.sides, gradient.memory.is_mean = gradient.memory.sides, (), False
    else:
        sides, gradient = (gradient,), torch.zeros_like(parameter, requires_grad=False)
    sides = tuple(through_hooks(parameter, side) for side in sides)
    if type(parameter.grad) is Tensor:  # The script has put it there, and may have views of it.
        return functools.reduce(Tensor.add_, sides, _as_a_side(gradient))
    vars(parameter)[_SIDES] = sides
    mean: Tensor = gradient
    return mean


def _as_a_side(mean: ShardedTensor) -> Tensor:
    """Averaged whole over the ranks, these give the mean again."""
    partition = mean.memory.partition
    whole = torch.zeros(mean.shape, dtype=mean.dtype, device=mean.device)
    partition.place(whole, partition.holder, mean.part * len(partition.ranks))
    return whole


def note_arrival(parameter: Tensor, gradient: Any) -> None:
    """`gradient` has taken in what autograd had for the parameter."""
    sides = vars(parameter).pop(_SIDES, ())
    if type(gradient) is ShardedTensor:
        gradient.memory.is_pending = True
        gradient.memory.sides += sides


def state_of(gradient: Any) -> tuple[bool, bool]:
    """Whether a gradient is unfinished, and whether it has sides. A plain one is a side itself."""
    if type(gradient) is not ShardedTensor:
        return gradient is not None and not is_reduced(gradient), gradient is not None
    return gradient.memory.is_pending, bool(gradient.memory.sides)


def finished(
    layout: Layout, due: Sequence[tuple[Any, Any, bool]], *, is_deferred: bool = False
) -> list[ShardedTensor]:
    """The same gradients on every rank of the stage, or if deferred of the expert group.

    Each of `due` is a parameter, its gradient here, and whether any rank has sides. Collective.
    """
    results, sides, channel = [], [], layout.channel
    for parameter, gradient, has_sides in due:
        is_sharded = type(gradient) is ShardedTensor
        own = gradient.memory.sides if is_sharded else () if gradient is None else (gradient,)
        results.append(gradient if is_sharded else _zeros_like(parameter))
        if has_sides:
            sides.append((results[-1], functools.reduce(operator.add, own) if own else None))
    if sides:
        _add_sides(sides, *((channel.group, channel.control) if is_deferred else [layout.data] * 2))
    if layout.replicas is not None and not is_deferred:
        # FSDP2 has done this for what it divides among them.
        shared = (g for g in results if len(g.memory.partition.ranks) == channel.size)
        average([g.part for g in shared if g.part.numel()], layout.replicas)
    for (parameter, *_), gradient in zip(due, results, strict=True):
        memory = gradient.memory
        store = memory.partition.store
        store.roots += not is_deferred  # Expert groups may make different numbers of passes.
        own = (channel.ranks[0], channel.exchanges) if is_deferred else ()
        memory.is_pending, memory.sides, memory.recipe, memory.depth = is_deferred, (), None, 0
        memory.end_write(hash((parameter.stamp, store.roots, *own)))
    return results


def _zeros_like(parameter: ShardedTensor) -> ShardedTensor:
    memory = parameter.memory
    local = torch.zeros_like(memory.local) if memory.local.numel() else memory.local.detach()
    return ShardedTensor.from_part(local, memory.shape, memory.partition, 0)


def _add_sides(
    sides: Sequence[tuple[ShardedTensor, Any]], group: dist.ProcessGroup, hosts: dist.ProcessGroup
) -> None:
    stamps = [side.stamp if type(side) is ShardedTensor else stamp_of(side) for _, side in sides]
    everyone = gather_objects(stamps, hosts)
    for (gradient, side), theirs in zip(sides, zip(*everyone, strict=True), strict=True):
        mean = side
        if len(set(theirs)) > 1:
            device = comm_device(group, gradient.device)
            mean = torch.zeros(gradient.shape, dtype=gradient.dtype, device=device)
            if side is not None:
                whole = side.full_tensor() if type(side) is ShardedTensor else side
                mean.add_(whole.to(device), alpha=1 / group.size())
            dist.all_reduce(mean, group=group)
        gradient.add_(mean.to(gradient.device))
