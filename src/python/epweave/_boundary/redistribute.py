"""Moves local tensors between placements on one mesh axis, with DTensor."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._errors import refusal


def placement_named(text: str) -> Placement:
    if match := re.fullmatch(r"S\((-?\d+)\)", text):
        return Shard(int(match[1]))
    return {"R": Replicate(), "P(sum)": Partial()}[text]


class Move(NamedTuple):
    axis: str
    mesh: DeviceMesh  # Of that axis alone.
    source: Placement
    target: Placement

    def __call__(self, label: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self._check(label, tensors)
        moved: Sequence[Tensor] = _Move.apply(self, *tensors) if tensors else ()
        return moved

    def _check(self, label: str, tensors: Sequence[Tensor]) -> None:
        """DTensor takes every rank's shard to have this one's shape, and would not notice."""
        ours = [(tuple(t.shape), t.dtype, t.requires_grad) for t in tensors]
        everyone: list[Any] = [None] * self.mesh.size()
        dist.all_gather_object(everyone, ours, group=self.mesh.get_group())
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
    def forward(ctx: Any, move: Move, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.move = move
        results = tuple(_moved(tensor, move.mesh, move.source, move.target) for tensor in tensors)
        pairs = zip(results, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(result for result, needed in pairs if not needed))
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _, mesh, source, target = ctx.move
        held = Partial() if isinstance(target, Replicate) else target
        wanted = source if isinstance(source, Shard) else Replicate()
        share = 1 / mesh.size() if isinstance(source, Replicate) else 1
        return None, *(
            _moved(gradient, mesh, held, wanted) * share if needed else None
            for gradient, needed in zip(gradients, ctx.needs_input_grad[1:], strict=True)
        )
