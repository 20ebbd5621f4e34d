"""Does what is left to make each gradient that of one process taking the mean of all losses.

Averaging changes nothing in the part of a gradient that was averaged before. So this may follow
every backward pass of a step, or only the last.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._errors import refusal
from .._guards.replica_checks import ReplicaChecks
from .._parallel_model import ParallelModel, sharded_parameters
from .._ranks.channel import Header
from .._ranks.layout import Layout
from .._ranks.replicas import comm_device
from .averaging import average, is_reduced, mark_reduced
from .dense import averaging_groups, check_sequence_parallel
from .overflow import all_finite, spoil

STAGE = "the end of a backward pass, or reduce_gradients"


@torch.no_grad()
def reduce_what_is_left(
    model: nn.Module,
    parallel: ParallelModel,
    *,
    in_backward: bool,
    skipped: Collection[int] = (),
    unused: Collection[int] = (),
) -> bool:
    """Collective over the stage. Returns whether any of its ranks was in a backward pass.

    Parameters go by their ids. The `skipped` ones are DDP's. An `unused` one got no gradient
    here, but zeros from FSDP2.
    """
    layout, shards = parallel.layout, parallel.local_shards()
    trained = {name: p for name, p in sharded_parameters(model).items() if p.requires_grad}
    dense = {name: p for name, p in trained.items() if id(p) not in shards}
    experts = [p for p in trained.values() if id(p) in shards]
    if layout.sequence_parallel:
        check_sequence_parallel(model, dense)
    # Every rank of the stage has the common ones, and only this rank's replicas have the others.
    slices = [s.tensor for s in shards.values() if s.full_shape and s.tensor.requires_grad]
    common = [*(p for p in dense.values() if id(p) not in skipped), *slices]
    own = [p for p in experts if shards[id(p)].full_shape is None]
    groups = averaging_groups(layout, dense)
    if layout.replicas is not None:
        groups.update((id(p), layout.replicas) for p in experts if not isinstance(p, DTensor))

    # Averaging spreads an overflow by itself, but only to the ranks that hold the same values.
    apart: list[Tensor] = [p for p in trained.values() if isinstance(p, DTensor)]
    apart += [p for p in experts if layout.channel.size > 1 and not isinstance(p, DTensor)]
    finite = all_finite(p.grad for p in apart if p.grad is not None and not is_reduced(p.grad))
    states = [_State.of(p.grad if id(p) not in unused else None) for p in (*common, *own)]
    flags = [in_backward, not finite, *(flag for state in states for flag in state)]
    flags = _on_any_rank(model, layout, flags, len(flags) - len(own) * len(_State._fields))
    each = iter(flags)
    in_backward, overflowed = next(each), next(each)

    due: dict[dist.ProcessGroup | None, list[Tensor]] = {}
    for parameter in (*common, *own):
        state = _State(next(each), next(each), next(each))
        if state.changed or (state.reduced and state.missing):
            _prepare(parameter)
            due.setdefault(groups.get(id(parameter)), []).append(parameter)
        elif not state.reduced:
            parameter.grad = None
    for group, parameters in due.items():
        if group is not None:
            average(parameters, group)
    if overflowed:
        spoil(trained.values())
    for parameter in (*common, *own):
        if parameter.grad is not None:
            mark_reduced(parameter.grad)
    ReplicaChecks.of(model).after_reduction(model, parallel, dense, bool(due) or in_backward)
    return in_backward


class _State(NamedTuple):
    """Of a gradient, on this rank or on any."""

    missing: bool
    reduced: bool
    changed: bool

    @classmethod
    def of(cls, gradient: Tensor | None) -> _State:
        reduced = gradient is not None and is_reduced(gradient)
        return cls(gradient is None, reduced, gradient is not None and not reduced)


def _prepare(parameter: Tensor) -> None:
    """One process has a gradient if any batch gave one, with zeros for idle experts' rows."""
    gradient = parameter.grad
    if gradient is None:
        parameter.grad = torch.zeros_like(parameter)
    elif isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        wanted = parameter.placements
        if gradient.placements != wanted:  # A sum that is still pending, say.
            parameter.grad = gradient.redistribute(placements=wanted)


def _on_any_rank(
    model: nn.Module, layout: Layout, flags: Sequence[bool], common: int
) -> list[bool]:
    """The first `common` flags are shared by the stage, and the rest by this rank's replicas."""
    bits = int("1" + "".join("01"[flag] for flag in flags[:common]), 2)
    headers = layout.channel.sync_header(Header(STAGE, body=bits)).headers
    everyone = {header.body for header in headers if header is not None}
    if len({theirs.bit_length() for theirs in everyone}) > 1:
        raise refusal(
            type(model).__name__,
            "the ranks train different parameters",
            "Freeze the same ones, and add the same adapters, on every rank",
        )
    bits = functools.reduce(operator.or_, everyone)
    flags = [*(digit == "1" for digit in f"{bits:b}"[1:]), *flags[common:]]
    if layout.replicas is None:
        return flags
    device = comm_device(layout.replicas, next(model.parameters(), torch.empty(0)).device)
    merged = torch.tensor(flags, dtype=torch.uint8, device=device)
    dist.all_reduce(merged, dist.ReduceOp.MAX, group=layout.replicas)
    return [bool(flag) for flag in merged.tolist()]
