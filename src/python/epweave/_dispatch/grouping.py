"""Chooses which of a rank's listed experts run as one grouped product in an exchange."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._probes.grouped import most_alike, runs_together
from .._routing.grouped import run_together
from .._sharding.local import is_quantized
from .._sharding.weights import Weights
from .headers import CallSettings

if TYPE_CHECKING:
    from .listed_set import ListedSet

_FEWEST = 8  # Experts.
_MOST_WEIGHTS = 1 << 17  # Of one expert. The stack is a copy, which is kept for backward.
_PRICE_OF_A_CALL = 1 << 21  # In products of a weight and a row, which padding may then waste.


class Grouping:
    def __init__(self, experts: ListedSet) -> None:
        self._experts = experts
        self._found_for: Hashable = None
        self._alike: set[int] = set()
        self._weights = 1

    def choose(self, settings: CallSettings, inputs: Mapping[int, Sequence[Tensor]]) -> list[int]:
        """`inputs` has the argument of each call of each expert."""
        if len(inputs) < _FEWEST:
            return []
        self._find()
        sorts = {
            (x.dim(), x.shape[1:], x.dtype, x.requires_grad) for e in inputs.values() for x in e
        }
        if len(sorts) > 1 or (sort := sorts.pop())[0] != 2:
            return []
        rows = {e: n for e in inputs if e in self._alike and (n := sum(map(len, inputs[e])))}
        limit = sum(rows.values()) / max(len(rows), 1) + _PRICE_OF_A_CALL / self._weights
        chosen = [number for number, count in rows.items() if count <= limit]
        if len(chosen) < _FEWEST:
            return []
        experts, longest = self._experts, max(chosen, key=rows.__getitem__)
        expert = experts.weights.expert(chosen[0])
        probe = runs_together, expert, inputs[longest][0]
        question = settings, sort, torch.is_grad_enabled()
        with experts.weights.opened(chosen[0]):
            is_safe = experts.treats_rows_apart(settings, chosen[0], inputs[longest])
            return chosen if is_safe and experts.shortcuts.allow(question, expert, *probe) else []

    def run(self, inputs: Mapping[int, Sequence[Tensor]]) -> Sequence[Tensor]:
        weights, first = self._experts.weights, next(iter(inputs))
        entries: Any = [entry for entry, _ in weights.held(first)]
        own = [weights.local_rows(weights.held(number)) for number in inputs]
        return run_together(weights.expert(first), entries, own, list(inputs.values()))

    def _find(self) -> None:
        weights = self._experts.weights
        if self._found_for != (
            now := (self._experts.safety.outline, weights.local, Weights.changes)
        ):
            alike = most_alike(weights)
            size = sum(entry.tensor.numel() for e in alike[:1] for entry, _ in weights.held(e))
            self._found_for, self._weights = now, max(size, 1)
            # Autograd would keep the dequantised weights of a group.
            is_plain = not any(is_quantized(entry.tensor) for entry, _ in weights.held())
            self._alike = set(alike) if size <= _MOST_WEIGHTS and is_plain else set()
