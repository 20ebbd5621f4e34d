"""`experts(rows, counts)`: the rows come sorted by expert, and each gives one row back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._ranks.placement import Placement
from .noise import Noise
from .signature import (
    Argument,
    Arguments,
    CallSignature,
    Counts,
    LocalCall,
    Permutation,
    Role,
    Run,
    Same,
    UnsupportedCallError,
    by_local_expert,
    by_rank,
    combinations,
    hidden_keys,
    per_token,
)

_COUNTING = (Role.COUNTS, Role.ENDS, Role.BOUNDS)


@dataclass(frozen=True)
class Sorted(CallSignature):
    @classmethod
    def candidates(cls, call: Arguments, experts: int) -> Iterator[CallSignature]:
        for x in hidden_keys(call):
            if call[x].dim() == 2:
                for arguments in combinations(call, functools.partial(_roles, call, x, experts)):
                    if sum(argument.role in _COUNTING for argument in arguments) == 1:
                        yield cls(arguments, x, experts)

    @property
    def counter(self) -> Argument:
        return self.having(*_COUNTING)[0]

    def sample(self, noise: Noise, tokens: int, crowded: bool) -> Arguments:
        # Uneven, so that counts read in the wrong way cannot pass.
        counts = [0 if crowded else 1 + e % 2 * (tokens > e * 2) for e in range(self.experts)]
        counts[1 % self.experts] += max(tokens - sum(counts), 0)
        call = self.constants() | {self.counter.key: self._encode(counts, noise.device)}
        for argument in self.having(Role.TOKEN):
            call[argument.key] = self.made_up(noise, argument, sum(counts))
        return call

    def completions(
        self, noise: Noise, tokens: int, run: Run, same: Same
    ) -> Iterator[CallSignature]:
        call = self.sample(noise, tokens, crowded=False)
        return (replace(self, output=output) for output in self.outputs(call, run(call)))

    def permute(self, call: Arguments, placement: Placement, per_expert: bool) -> Permutation:
        x = call[self.x]
        counts = _decode(self.counter.role, call[self.counter.key])  # The one host sync.
        if not _covers(counts, self.experts, len(x)):
            raise UnsupportedCallError(f"the counts {counts} do not add up to the {len(x)} rows")
        columns = [call[argument.key] for argument in self.having(Role.TOKEN)]
        return by_rank(columns, counts, placement, lambda rows: rows, by_expert=True)

    def local_call(
        self, columns: Sequence[Tensor], counts: Counts, placement: Placement, rank: int
    ) -> LocalCall:
        device = columns[0].device
        moved = by_local_expert(counts, device)
        tokens_per_expert = [sum(slot) for slot in zip(*counts, strict=True)][1:]
        call = self.constants() | {self.counter.key: self._encode(tokens_per_expert, device)}
        keys = (argument.key for argument in self.having(Role.TOKEN))
        call.update(zip(keys, map(moved.apply, columns), strict=True))
        return LocalCall(call, moved.undo)

    def _encode(self, counts: list[int], device: torch.device) -> Any:
        counter = self.counter
        if counter.role is not Role.COUNTS:
            counts = [0] * (counter.role is Role.BOUNDS) + list(itertools.accumulate(counts))
        if counter.dtype is None:
            return tuple(counts) if counter.value == "tuple" else counts
        on_host = torch.tensor(counts, dtype=counter.dtype, device="cpu")
        return on_host if counter.value == "cpu" else on_host.to(device, non_blocking=True)


def _roles(call: Arguments, x: int | str, experts: int, key: int | str) -> Iterator[Argument]:
    value = call[key]
    listed = isinstance(value, list | tuple) and all(type(item) is int for item in value)
    if listed or (isinstance(value, Tensor) and value.dim() == 1):
        for role in _COUNTING:
            if _covers(_decode(role, value), experts, len(call[x])):
                if listed:
                    yield Argument(key, role, 0, value=type(value).__name__)
                else:
                    where = "cpu" if value.is_cpu else "device"
                    yield Argument(key, role, 0, tuple(value.shape), value.dtype, where)
    yield from per_token(key, value, call[x])


def _decode(role: Role, value: Any) -> list[int]:
    numbers = value.long().tolist() if isinstance(value, Tensor) else list(value)
    if role is Role.COUNTS:
        return numbers
    bounds = numbers if role is Role.BOUNDS else [0, *numbers]
    return [end - start for start, end in itertools.pairwise(bounds)]


def _covers(counts: list[int], experts: int, rows: int) -> bool:
    return len(counts) == experts and sum(counts) == rows and min(counts) >= 0
