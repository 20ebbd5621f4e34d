"""Copies tokens to rows and sums rows to tokens, in a fixed order on any device.

`index_add_`, which is also the backward of `index_select`, uses atomic adds on CUDA: they are not
repeatable, and round at each step in half precision. Here each is the other's backward.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class RowMap(NamedTuple):
    sources: Tensor  # Each row's token.
    members: Tensor  # The rows, by token.
    offsets: Tensor  # Where each token starts in `members`.

    def expand(self, tokens: Tensor) -> Tensor:
        if _is_recorded(tokens):
            rows: Tensor = _Expand.apply(self, tokens)
            return rows
        return tokens.index_select(0, self.sources)

    def reduce(self, rows: Tensor) -> Tensor:
        if _is_recorded(rows):
            tokens: Tensor = _Reduce.apply(self, rows)
            return tokens
        shape = len(self.offsets), *rows.shape[1:]
        if not (rows.is_floating_point() and rows.numel()):
            return rows.new_zeros(shape).index_add_(0, self.sources, rows)
        flat = rows.detach().reshape(len(rows), math.prod(shape[1:]))
        # Not a view, which autograd would not let the caller change in place.
        return (
            functional.embedding_bag(self.members, flat, self.offsets, mode="sum").view(shape).data
        )


def _is_recorded(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, row_map: RowMap, tokens: Tensor) -> Tensor:
        ctx.row_map = row_map
        ctx.set_materialize_grads(False)
        return row_map.expand(tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, None if grad is None else ctx.row_map.reduce(grad)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Any:
        return ctx.row_map.expand(tangent)  # The exchange then says why it goes no further.


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, row_map: RowMap, rows: Tensor) -> Tensor:
        ctx.row_map = row_map
        ctx.set_materialize_grads(False)
        return row_map.reduce(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, None if grad is None else ctx.row_map.expand(grad)


def starts_of(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


class Reordering(NamedTuple):
    """Moves whole runs of rows. Both fields are None if they are in order already."""

    forward: Tensor | None
    backward: Tensor | None

    @classmethod
    def of(cls, lengths: Sequence[int], order: Sequence[int], device: torch.device) -> Reordering:
        """Run `order[i]` comes i-th."""
        used = [run for run in order if lengths[run]]
        if used == sorted(used):
            return cls(None, None)
        sizes, runs = (torch.tensor(each, device="cpu") for each in (lengths, order))
        shifts = (starts_of(sizes)[runs] - starts_of(sizes[runs])).repeat_interleave(sizes[runs])
        index = shifts + torch.arange(len(shifts), device="cpu")
        return cls(*(each.to(device, non_blocking=True) for each in (index, index.argsort())))

    def apply(self, rows: Tensor) -> Tensor:
        return rows if self.forward is None else rows.index_select(0, self.forward)

    def undo(self, rows: Tensor) -> Tensor:
        return rows if self.backward is None else rows.index_select(0, self.backward)
