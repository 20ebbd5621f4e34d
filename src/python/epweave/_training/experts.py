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

from .._ranks.layout import Layout
from .._ranks.replicas import comm_device, gather_objects
from .._sharding.stamps import stamp_of
from .._sharding.tensor import ShardedTensor
from .averaging import average

_SIDES = "_ep_sides"  # On a parameter, between its two hooks.


def watch(parameter: ShardedTensor) -> None:
    """Once for each parameter that trains."""
    parameter.register_hook(unserializable_hook(functools.partial(_arrive, weakref.ref(parameter))))


def _arrive(reference: weakref.ref[ShardedTensor], gradient: Tensor | None) -> Tensor | None:
    parameter = reference()
    if gradient is None or parameter is None:
        return None
    if type(gradient) is ShardedTensor and gradient.memory.is_mean:
        memory = gradient.memory
        vars(parameter)[_SIDES], memory.sides, memory.is_mean = memory.sides, (), False
        return None
    vars(parameter)[_SIDES] = (gradient,)
    return torch.zeros_like(parameter, requires_grad=False)


def note_arrival(parameter: Tensor, gradient: Any) -> None:
    """`gradient` has taken in what autograd had for the parameter."""
    sides = vars(parameter).pop(_SIDES, ())
    if type(gradient) is ShardedTensor:
        gradient.memory.is_pending = True
        gradient.memory.sides += sides


def state_of(gradient: Any) -> tuple[bool, bool]:
    """Whether a gradient is unfinished, and whether it has sides. A plain one is a side itself."""
    if type(gradient) is not ShardedTensor:
        return gradient is not None, gradient is not None
    return gradient.memory.is_pending, bool(gradient.memory.sides)


def finished(
    layout: Layout, parameters: Sequence[Any], gradients: Sequence[Any], has_sides: Sequence[bool]
) -> list[ShardedTensor]:
    """The same gradients on every rank, where some rank had an unfinished one. Collective."""
    results, sides = [], []
    for parameter, gradient, any_sides in zip(parameters, gradients, has_sides, strict=True):
        is_sharded = type(gradient) is ShardedTensor
        own = gradient.memory.sides if is_sharded else () if gradient is None else (gradient,)
        results.append(gradient if is_sharded else _zeros_like(parameter))
        if any_sides:
            sides.append((results[-1], functools.reduce(operator.add, own) if own else None))
    if sides:
        _add_sides(layout, sides)
    if layout.replicas is not None:  # FSDP2 has done this for what it divides among them.
        shared = (g for g in results if len(g.memory.partition.ranks) == layout.channel.size)
        average([g.part for g in shared if g.part.numel()], layout.replicas)
    for parameter, gradient in zip(parameters, results, strict=True):
        memory = gradient.memory
        store = memory.partition.store
        store.roots += 1
        memory.is_pending, memory.sides, memory.recipe, memory.depth = False, (), None, 0
        memory.end_write(hash((parameter.stamp, store.roots)))
    return results


def _zeros_like(parameter: ShardedTensor) -> ShardedTensor:
    memory = parameter.memory
    local = torch.zeros_like(memory.local) if memory.local.numel() else memory.local.detach()
    return ShardedTensor.from_part(local, memory.shape, memory.partition, 0)


def _add_sides(layout: Layout, sides: Sequence[tuple[ShardedTensor, Any]]) -> None:
    stamps = [side.stamp if type(side) is ShardedTensor else stamp_of(side) for _, side in sides]
    everyone = gather_objects(stamps, layout.data)
    for (gradient, side), theirs in zip(sides, zip(*everyone, strict=True), strict=True):
        mean = side
        if len(set(theirs)) > 1:
            device = comm_device(layout.data, gradient.device)
            mean = torch.zeros(gradient.shape, dtype=gradient.dtype, device=device)
            if side is not None:
                whole = side.full_tensor() if type(side) is ShardedTensor else side
                mean.add_(whole.to(device), alpha=1 / layout.data.size())
            dist.all_reduce(mean, group=layout.data)
        gradient.add_(mean.to(gradient.device))
