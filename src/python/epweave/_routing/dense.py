"""Calls in which every expert gets the same number of rows, so nothing is counted."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._compat.torch import without_dispatch_modes
from .._ranks.placement import Placement
from .noise import Noise
from .signature import (
    Argument,
    Arguments,
    CallSignature,
    Counts,
    LocalCall,
    Origins,
    Output,
    Permutation,
    Role,
    Run,
    Same,
    by_local_expert,
    by_rank,
    combinations,
    hidden_keys,
    is_integer,
    per_token,
)

# Values of `Output.layout`, for a result that keeps the experts apart.
_EXPERTS_FIRST = "(E, T, H)"
_EXPERTS_SECOND = "(T, E, H)"


@dataclass(frozen=True)
class ExpertMajor(CallSignature):
    """`experts(rows)`, where the rows are (E * T, H) or (E, T, H): T for each expert in turn."""

    @classmethod
    def candidates(cls, call: Arguments, experts: int) -> Iterator[CallSignature]:
        for x in hidden_keys(call):
            options = functools.partial(_plain_roles, call, x)
            for arguments in combinations(call, options):
                signature = cls(arguments, x, experts)
                if signature.fits(call):
                    yield signature

    def fits(self, call: Arguments) -> bool:
        if not super().fits(call):
            return False
        x = call[self.x]
        return bool(len(x) % self.experts == 0 if x.dim() == 2 else x.shape[:-2] == (self.experts,))

    def sample(self, noise: Noise, tokens: int, crowded: bool) -> Arguments:
        rows = self.experts * (tokens if crowded else 3)
        return self.constants() | {
            a.key: a.shaped(self.made_up(noise, a, rows), self.experts)
            for a in self.having(Role.TOKEN)
        }

    def completions(
        self, noise: Noise, tokens: int, run: Run, same: Same
    ) -> Iterator[CallSignature]:
        call = self.sample(noise, tokens, crowded=False)
        result = run(call)
        yield from (replace(self, output=output) for output in self.outputs(call, result))
        if self.hidden.lead == 1 and result.shape[:2] == (self.experts, 3):
            yield replace(self, output=Output(result.dtype, 2, tuple(result.shape[2:])))

    def permute(self, call: Arguments, placement: Placement, per_expert: bool) -> Permutation:
        each = call[self.x].shape[:-1].numel() // self.experts

        def finish(rows: Tensor) -> Tensor:
            return rows if self.output.lead == 1 else rows.unflatten(0, (self.experts, each))

        columns = [argument.flat(call) for argument in self.having(Role.TOKEN)]
        return by_rank(columns, [each] * self.experts, placement, finish, by_expert=False)

    def local_call(
        self, columns: Sequence[Tensor], counts: Counts, placement: Placement, rank: int
    ) -> LocalCall:
        moved, held = by_local_expert(counts, columns[0].device), len(placement.held[rank])
        pairs = zip(self.having(Role.TOKEN), columns, strict=True)
        call = self.constants() | {a.key: a.shaped(moved.apply(rows), held) for a, rows in pairs}
        shape = len(columns[0]), *self.output.tail
        return LocalCall(call, lambda result: moved.undo(result.reshape(shape)))


@dataclass(frozen=True)
class Broadcast(CallSignature):
    """`experts(x, weights)` with (T, E) weights or masks and no index, or `experts(x)`.

    Every token goes to every owner: a weight of zero may still have a gradient.
    """

    @classmethod
    def candidates(cls, call: Arguments, experts: int) -> Iterator[CallSignature]:
        for x in hidden_keys(call):
            options = functools.partial(_column_roles, call, x, experts)
            yield from (cls(arguments, x, experts) for arguments in combinations(call, options))

    @property
    def sent(self) -> list[Argument]:
        return self.having(Role.TOKEN, Role.COLUMN)

    def sample(self, noise: Noise, tokens: int, crowded: bool) -> Arguments:
        return self.constants() | {
            a.key: a.shaped(self.made_up(noise, a, tokens), 2) for a in self.sent
        }

    def completions(
        self, noise: Noise, tokens: int, run: Run, same: Same
    ) -> Iterator[CallSignature]:
        call = self.sample(noise, tokens, crowded=False)
        result = run(call)
        for output in self.outputs(call, result):
            if output.tail[:1] == (self.experts,):
                apart = output._replace(tail=output.tail[1:], layout=_EXPERTS_SECOND)
                yield replace(self, output=apart)
            yield replace(self, output=output)
        if result.shape[:1] == (self.experts,):
            for output in self.outputs(call, result[0]):
                yield replace(self, output=output._replace(layout=_EXPERTS_FIRST))

    def permute(self, call: Arguments, placement: Placement, per_expert: bool) -> Permutation:
        x = call[self.x]
        tokens, output = x.shape[:-1].numel(), self.output
        slots, places = _slots(placement, x.device)
        owners, most = slots.shape
        columns = []
        for argument in self.sent:
            value = argument.flat(call)
            if argument.role is Role.COLUMN:
                value = value.index_select(-1, slots.flatten()).unflatten(-1, (owners, most))
                columns.append(value.movedim(-2, 0).flatten(0, 1))
            else:
                columns.append(value.expand(owners, *value.shape).flatten(0, 1))

        def unpermute(rows: Tensor) -> Tensor:
            rows = rows.unflatten(0, (owners, tokens))
            if output.layout:
                result = rows.movedim(0, 1).flatten(1, 2).index_select(1, places)
            else:
                result = rows.sum(0, dtype=output.dtype)
            result = self.like_tokens(call, result)
            if output.layout == _EXPERTS_FIRST:
                return result.movedim(output.lead, 0).contiguous()
            return result

        counts = [[tokens * bool(held), *[tokens] * len(held)] for held in placement.held]
        return Permutation(tuple(columns), counts, False, unpermute)

    def local_call(
        self, columns: Sequence[Tensor], counts: Counts, placement: Placement, rank: int
    ) -> LocalCall:
        held, call = len(placement.held[rank]), self.constants()
        for argument, value in zip(self.sent, columns, strict=True):
            own = value[..., :held] if argument.role is Role.COLUMN else value
            call[argument.key] = argument.shaped(own.contiguous())
        return LocalCall(call, functools.partial(self._as_rows, placement, held))

    def _as_rows(self, placement: Placement, held: int, result: Tensor) -> Tensor:
        if self.output.layout == _EXPERTS_FIRST:
            result = result.movedim(0, self.output.lead)
        result = result.flatten(0, self.output.lead - 1)
        if self.output.layout and (spare := self.result_shape(placement)[0] - held):
            return torch.cat([result, result.new_zeros(len(result), spare, *self.output.tail)], 1)
        return result

    def result_shape(self, placement: Placement) -> tuple[int, ...]:
        most = [max(map(len, placement.held))] if self.output.layout else []
        return *most, *self.output.tail

    def origins(
        self, columns: Sequence[Tensor], counts: Counts, placement: Placement, rank: int
    ) -> Origins:
        return []


def _plain_roles(call: Arguments, x: int | str, key: int | str) -> Iterator[Argument]:
    # Made-up integers are only 0 and 1, which would probe nothing about an index.
    if not is_integer(call[key]):
        yield from per_token(key, call[key], call[x])


def _column_roles(
    call: Arguments, x: int | str, experts: int, key: int | str
) -> Iterator[Argument]:
    for argument in per_token(key, call[key], call[x]):
        if key != x and argument.tail[-1:] == (experts,):
            yield argument._replace(role=Role.COLUMN)
        elif not is_integer(call[key]):
            yield argument


@functools.lru_cache(maxsize=256)
def _slots(placement: Placement, device: torch.device) -> tuple[Tensor, Tensor]:
    """The experts of each rank that has any, padded to one length, and each one's place there."""
    owned = [held for held in placement.held if held]
    most = max(map(len, owned))
    slots = [[*held, *held[:1] * (most - len(held))] for held in owned]
    flat = [expert for held in slots for expert in held]
    places = [flat.index(expert) for expert in range(len(placement.owners))]
    with torch.inference_mode(False), without_dispatch_modes():
        return torch.tensor(slots, device=device), torch.tensor(places, device=device)
