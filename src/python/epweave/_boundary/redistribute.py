"""Moves local tensors between placements on one mesh axis, with DTensor."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._compat.torch import timeout_of
from .._dispatch.backward import first_order
from .._errors import refusal
from .._ranks.channel import Channel


def placement_named(text: str) -> Placement:
    if match := re.fullmatch(r"S\((-?\d+)\)", text):
        return Shard(int(match[1]))
    return {"R": Replicate(), "P(sum)": Partial()}[text]


class Redistribution(NamedTuple):
    axis: str
    mesh: DeviceMesh  # Of that axis alone.
    source: Placement
    target: Placement
    channel: Channel  # The expert group.

    def __call__(self, label: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self._check(label, tensors)
        moved: Sequence[Tensor] = _Move.apply(self, label, *tensors) if tensors else ()
        return moved

    def _check(self, label: str, tensors: Sequence[Tensor]) -> None:
        """DTensor takes every rank's shard to have this one's shape, and would not notice."""
        ours = [(tuple(t.shape), t.dtype, t.requires_grad) for t in tensors]
        everyone: list[Any] = [None] * self.mesh.size()
        dist.all_gather_object(everyone, ours, group=_on_cpu(self.mesh.get_group(), self.channel))
        if any(theirs != ours for theirs in everyone):
            raise refusal(
                label,
                f"the ranks of axis `{self.axis}` bring different tensors: {everyone}",
                "A declared boundary needs the same shapes on each; pad the batches",
            )
        for placement in (self.source, self.target):
            pieces = self.mesh.size() if placement is self.target else 1
            for shape, *_ in ours if isinstance(placement, Shard) else ():
                at = placement.dim  # type: ignore[attr-defined]
                if not -len(shape) <= at < len(shape) or shape[at] % pieces:
                    raise refusal(
                        label,
                        f"a tensor of {shape} cannot be split evenly as S({at}) on `{self.axis}`",
                        "Pad it, or declare another placement",
                    )


@functools.cache
def _on_cpu(group: dist.ProcessGroup, channel: Channel) -> dist.ProcessGroup:
    """For objects, which NCCL would send from whichever device happens to be current."""
    ranks = dist.get_process_group_ranks(group)
    if ranks == channel.ranks:
        return channel.control
    if "gloo" in dist.get_backend(group):
        return group
    made: dist.ProcessGroup = dist.new_group(
        ranks, timeout_of(channel.control), "gloo", use_local_synchronization=True
    )
    return made


def _moved(local: Tensor, mesh: DeviceMesh, source: Placement, target: Placement) -> Tensor:
    source, target = (
        Shard(each.dim % local.dim()) if isinstance(each, Shard) else each
        for each in (source, target)
    )
    whole = DTensor.from_local(local.contiguous(), mesh, [source], run_check=False)
    return whole.redistribute(mesh, [target]).to_local().clone()


class _Move(torch.autograd.Function):
    """DTensor's own backward takes all ranks to share one loss. Here each has its own, so the
    gradients of a replicated value are partial sums, and backward is the exact transpose."""

    @staticmethod
    def forward(ctx: Any, move: Redistribution, label: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.move, ctx.label = move, label
        results = tuple(_moved(tensor, move.mesh, move.source, move.target) for tensor in tensors)
        pairs = zip(results, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(result for result, needed in pairs if not needed))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _, mesh, source, target, channel = ctx.move
        held = Partial() if isinstance(target, Replicate) else target
        wanted = source if isinstance(source, Shard) else Replicate()
        share = 1 / mesh.size() if isinstance(source, Replicate) else 1
        with torch.no_grad():
            moved = [
                _moved(gradient, mesh, held, wanted) * share if needed else None
                for gradient, needed in zip(gradients, ctx.needs_input_grad[2:], strict=True)
            ]
        return None, None, *first_order(channel, ctx.label, moved, gradients)
