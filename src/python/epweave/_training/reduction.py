"""Does what is left to make each gradient that of one process taking the mean of all losses.

Averaging changes nothing in the part of a gradient that was averaged before. So this may follow
every backward pass of a step, or only the last.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.torch import without_subclass_functions
from .._compat.training import local_tensor
from .._errors import refusal
from .._parallel_model import shared_parameters
from .._ranks.channel import Header
from .._ranks.layout import Layout
from .._sharding import agreement
from .._sharding.store import Store
from .._sharding.tensor import ShardedTensor
from . import experts
from .averaging import average, is_reduced, mark_reduced
from .dense import averaging_groups, check_sequence_parallel

STAGE = "the end of a backward pass, or reduce_gradients"
_DEFERRED = "the end of a backward pass in no_sync"


@torch.no_grad()
def reduce_what_is_left(
    model: nn.Module,
    layout: Layout,
    *,
    in_backward: bool,
    skipped: Collection[int] = (),
    unused: Collection[int] = (),
) -> bool:
    """Collective over the stage. Returns whether any of its ranks was in a backward pass.

    Parameters go by their ids. The `skipped` ones are DDP's. An `unused` one got no gradient
    here, but zeros from FSDP2.
    """
    with without_subclass_functions():
        everything: dict[str, Any] = shared_parameters(model)
        trained = {name: p for name, p in everything.items() if p.requires_grad}
        dense = {name: p for name, p in trained.items() if type(p) is not ShardedTensor}
        sharded = [p for p in trained.values() if type(p) is ShardedTensor]
        if layout.sequence_parallel:
            check_sequence_parallel(model, dense)
        own = [p for p in dense.values() if id(p) not in skipped]
        states = [_State.of(p.grad if id(p) not in unused else None) for p in own]
        flags = [in_backward, *(flag for state in states for flag in state)]
        flags += (flag for parameter in sharded for flag in _state_of(parameter, unused))
        store = Store.of(layout)
        flags, (are_alike,) = on_any_rank(model, layout, STAGE, flags, (agreement.digest(store),))

        each = iter(flags)
        in_backward, states = next(each), [_State(next(each), next(each), next(each)) for _ in own]
        _reduce_dense(own, states, averaging_groups(layout, dense))
        _finish_experts(layout, sharded, each, unused)
        agreement.settle(store, are_alike, everything.values())
    return in_backward


@torch.no_grad()
def finish_in_the_group(model: nn.Module, layout: Layout) -> None:
    """After a pass in `no_sync`, whose gradients a script may read or change as under DDP."""
    with without_subclass_functions():
        sharded = [
            p for p in model.parameters() if isinstance(p, ShardedTensor) and p.requires_grad
        ]
        flags = [flag for parameter in sharded for flag in experts.state_of(parameter.grad)]
        flags, _ = on_any_rank(model, replace(layout, across=None), _DEFERRED, flags, ())
        _finish_experts(layout, sharded, iter(flags), (), is_deferred=True)


def _finish_experts(
    layout: Layout,
    parameters: Sequence[Tensor],
    flags: Iterator[bool],
    unused: Collection[int],
    *,
    is_deferred: bool = False,
) -> None:
    due = []
    for parameter in parameters:
        is_due, has_sides = next(flags), next(flags)
        if is_due:
            due.append((parameter, parameter.grad, has_sides))
        elif id(parameter) in unused:
            parameter.grad = None
    results = experts.finished(layout, due, is_deferred=is_deferred)
    for (parameter, before, _), gradient in zip(due, results, strict=True):
        if type(before) is not Tensor:
            parameter.grad = gradient
            continue
        before.copy_(gradient)
        if not is_deferred:
            mark_reduced(before)


def _state_of(parameter: Tensor, unused: Collection[int]) -> tuple[bool, bool]:
    is_due, has_sides = experts.state_of(parameter.grad)
    return is_due and (has_sides or id(parameter) not in unused), has_sides


class _State(NamedTuple):
    """Of a dense gradient, on this rank or on any."""

    missing: bool
    reduced: bool
    changed: bool

    @classmethod
    def of(cls, gradient: Tensor | None) -> _State:
        reduced = gradient is not None and is_reduced(gradient)
        return cls(gradient is None, reduced, gradient is not None and not reduced)


def _reduce_dense(
    parameters: Sequence[Any], states: Sequence[_State], groups: dict[int, dist.ProcessGroup | None]
) -> None:
    due: dict[dist.ProcessGroup | None, list[Tensor]] = {}
    for parameter, state in zip(parameters, states, strict=True):
        if state.changed or (state.reduced and state.missing):
            due.setdefault(groups[id(parameter)], []).append(local_tensor(_prepared(parameter)))
        elif not state.reduced:
            parameter.grad = None
    for group, gradients in due.items():
        if group is not None:
            average(gradients, group)
    for parameter in parameters:
        if parameter.grad is not None:
            mark_reduced(parameter.grad)


def _prepared(parameter: Tensor) -> Tensor:
    """One process has a gradient if any batch gave one."""
    gradient = parameter.grad
    if gradient is None:
        gradient = torch.zeros_like(parameter)
    elif gradient.is_sparse:
        gradient = gradient.to_dense()
    elif isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        gradient = gradient.redistribute(placements=parameter.placements)  # A sum may be pending.
    parameter.grad = gradient
    return gradient


def on_any_rank(
    model: nn.Module, layout: Layout, stage: str, flags: Sequence[bool], digests: tuple[int, ...]
) -> tuple[list[bool], list[bool]]:
    """Whether each flag is set on any rank of the stage, and then whether each digest is the same
    on all of them. Collective.
    """
    bits = int("1" + "".join("01"[flag] for flag in flags), 2)
    seen = tuple(frozenset([digest]) for digest in digests)
    for channel in filter(None, (layout.channel, layout.across)):
        headers = channel.sync_header(Header(stage, body=(bits, seen))).headers
        everyone = {header.body for header in headers if header is not None}
        if len({theirs.bit_length() for theirs, _ in everyone}) > 1:
            raise refusal(
                type(model).__name__,
                "the ranks train different parameters",
                "Freeze the same ones, and add the same adapters, on every rank",
            )
        bits = functools.reduce(operator.or_, (theirs for theirs, _ in everyone))
        by_digest = zip(*(theirs for _, theirs in everyone), strict=True)
        seen = tuple(frozenset().union(*each) for each in by_digest)
    if layout.across is not None:
        Store.of(layout).note_meeting(dist.get_process_group_ranks(layout.data))
    return [digit == "1" for digit in f"{bits:b}"[1:]], [len(each) == 1 for each in seen]
