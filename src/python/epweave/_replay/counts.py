"""Counts the real tokens of training passes, on the rank whose batch they are in."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.checkpoint import first_passes
from .._compat.torch import is_in_backward

MASK = "attention_mask"


def is_training_pass() -> bool:
    """Gradients tell, and not `train()`, since rollouts are often made in that mode."""
    return (torch.is_grad_enabled() or bool(first_passes())) and not is_in_backward()


class Padding:
    """Knows the mask of the model's pass under way. Blocks are not given it."""

    def __init__(self, model: nn.Module) -> None:
        self._position = [*inspect.signature(type(model).forward).parameters].index(MASK) - 1
        self._mask: Any = None
        self._is_padded: bool | None = None
        model.register_forward_pre_hook(self._enter, with_kwargs=True)
        model.register_forward_hook(self._leave, always_call=True)

    def _enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._mask = args[self._position] if len(args) > self._position else kwargs.get(MASK)

    def _leave(self, *_: Any) -> None:
        self._mask = self._is_padded = None

    def is_padded(self) -> bool:
        if self._is_padded is None:  # A host synchronisation, once for all layers.
            self._is_padded = self._is_by_token() and not self._mask.all()
        return self._is_padded

    def real(self, rows: int, shape: tuple[int, ...] | None) -> Tensor | None:
        """(rows, 1): false for padding. None if the mask is not one for these rows."""
        if not self._is_by_token() or self._mask.numel() != rows:
            return None
        mask: Tensor = self._mask != 0
        is_sequence_first = shape != mask.shape and shape == mask.T.shape
        return (mask.T if is_sequence_first else mask).reshape(rows, 1)

    def _is_by_token(self) -> bool:
        return isinstance(self._mask, Tensor) and self._mask.dim() == 2


class TokenCounts:
    """One set's tokens per expert. They stay on the device until they are asked for."""

    def __init__(self, experts: int) -> None:
        self.experts = experts
        self._sent = [0] * experts
        self._chosen: Tensor | None = None  # With a bin at each end for indices out of range.

    def add_sent(self, sent: Iterable[tuple[int, int]]) -> None:
        for expert, tokens in sent:
            self._sent[expert] += tokens

    def add_chosen(self, index: Tensor, real: Tensor | None) -> None:
        bins = index.long().clamp(-1, self.experts).add_(1)
        ones = torch.ones_like(bins) if real is None else real.to(bins).expand_as(bins)
        counts = bins.new_zeros(self.experts + 2) if self._chosen is None else self._chosen.to(bins)
        self._chosen = counts.scatter_add_(0, bins.flatten(), ones.flatten())

    def take(self) -> Tensor:
        counts = torch.tensor(self._sent, dtype=torch.int64, device="cpu")
        if self._chosen is not None:
            counts += self._chosen[1:-1].cpu()
        self._sent, self._chosen = [0] * self.experts, None
        return counts
