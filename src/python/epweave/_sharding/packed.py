"""A rank's part of a weight, kept as a quantiser left it. Only reading it makes its values."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """One expert's values: what is stored, and the library's call that dequantises it."""

    stored: tuple[Any, ...]  # Tensors, other pieces, or a quantiser's state.
    decode: Callable[..., Tensor]

    def decoded(self) -> Tensor:
        return self.decode(*self.stored)

    def copied_to(self, device: torch.device) -> Piece:
        return Piece(tuple(_copied_to(each, device) for each in self.stored), self.decode)


class Packed(NamedTuple):
    pieces: tuple[Piece, ...]  # In order along dimension 0, and of one size.
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @torch.no_grad()
    def decoded(self) -> Tensor:
        part = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for at, piece in enumerate(self.pieces):
            values = piece.decoded()
            part.view(-1, *values.shape)[at] = values
        return part

    def to(self, device: torch.device | None, dtype: torch.dtype | None) -> Packed:
        """Pieces never change, so copies on one device share them."""
        device, pieces = torch.empty(0, device=device or self.device).device, self.pieces
        if device != self.device:
            pieces = tuple(piece.copied_to(device) for piece in pieces)
        return Packed(pieces, self.shape, dtype or self.dtype, device)


def _copied_to(value: Any, device: torch.device) -> Any:
    if isinstance(value, Piece):
        return value.copied_to(device)
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    state = copy.deepcopy(value)
    state.to(device)
    return state
