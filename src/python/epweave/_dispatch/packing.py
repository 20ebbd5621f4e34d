"""Several tensors in one buffer of bytes, so that one collective or message carries them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 64  # Of tensors in a message. Some matrix kernels reject rows at an odd address.
ROW_ALIGNMENT = 16  # Of packed rows. NCCL copies byte by byte from any other address.


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Spec:
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        return cls(tuple(tensor.shape), tensor.dtype, needs_grad)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def lay_out(specs: Sequence[Spec], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """An empty buffer, and a view of it for each spec, one after another."""
    buffer = torch.empty(sum(map(padded_bytes, specs)), dtype=torch.uint8, device=device)
    views, start = [], 0
    for spec in specs:
        views.append(buffer[start : start + spec.nbytes].view(spec.dtype).view(spec.shape))
        start += padded_bytes(spec)
    return buffer, views


def padded_bytes(spec: Spec) -> int:
    return spec.nbytes + -spec.nbytes % ALIGNMENT


def row_spec(column: Tensor) -> Spec:
    """Of one row of a tensor."""
    needs_grad = column.requires_grad and torch.is_grad_enabled()
    return Spec(tuple(column.shape[1:]), column.dtype, needs_grad)


def row_bytes(tensor: Tensor) -> Tensor:
    """The bytes of each row. A view, if the tensor is contiguous."""
    width = math.prod(tensor.shape[1:])
    # Torch calls some tensors contiguous whose strides it would not view as bytes.
    rows = tensor.resolve_conj().contiguous().as_strided((len(tensor), width), (width, 1))
    return rows.view(torch.uint8)


def packed_width(used: int) -> int:
    return used + -used % ROW_ALIGNMENT


def pack_rows(columns: Sequence[Tensor]) -> Tensor:
    """Joins tensors of (R, ...) into bytes of (R, width), so that a row's parts travel together."""
    parts = [row_bytes(column) for column in columns]
    if padding := -sum(part.shape[1] for part in parts) % ROW_ALIGNMENT:
        parts.append(parts[0].new_zeros(len(parts[0]), padding))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def bytes_of(buffer: Tensor) -> bytearray:
    """A copy on the host."""
    data = bytearray(buffer.numel())
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(buffer.view(-1))
    return data


def unpack_rows(buffer: Tensor, specs: Sequence[Spec]) -> list[Tensor]:
    """Undoes `pack_rows`. Each tensor has memory of its own, and so a version of its own."""
    parts: Sequence[Tensor] = [buffer]
    widths = [spec.nbytes for spec in specs]
    if widths != [buffer.shape[1]]:
        split: Any = torch.split_with_sizes_copy  # Torch's stubs know only its `out` form.
        parts = split(buffer, [*widths, buffer.shape[1] - sum(widths)], 1)[:-1]
    return [
        part.view(-1).view(spec.dtype).view(len(buffer), *spec.shape).data
        for part, spec in zip(parts, specs, strict=True)
    ]
