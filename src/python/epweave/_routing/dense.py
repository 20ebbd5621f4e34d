"""Calls in which every expert gets the same number of rows, so nothing is counted."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._dispatch.exchange import TokenChunk
from .._ranks.placement import Placement
from .noise import Noise
from .signature import (
    Argument,
    Arguments,
    CallSignature,
    Origins,
    Output,
    Permutation,
    Role,
    Run,
    columns,
    combinations,
    consecutive,
    hidden_keys,
    is_integer,
    joined,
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

    def completions(self, noise: Noise, tokens: int, run: Run) -> Iterator[CallSignature]:
        call = self.sample(noise, tokens, crowded=False)
        result = run(call)
        yield from (replace(self, output=output) for output in self.outputs(call, result))
        if self.hidden.lead == 1 and result.shape[:2] == (self.experts, 3):
            yield replace(self, output=Output(result.dtype, 2, tuple(result.shape[2:])))

    def permute(self, call: Arguments, placement: Placement, per_expert: bool) -> Permutation:
        each = call[self.x].shape[:-1].numel() // self.experts
        values = [a.flat(call).unflatten(0, (self.experts, each)) for a in self.having(Role.TOKEN)]
        chunks = [
            TokenChunk(
                rank, None, tuple(_pick(value, 0, held) for value in values), each * len(held)
            )
            for rank, held in enumerate(placement.held)
            if held and each
        ]

        def unpermute(replies: Sequence[Tensor]) -> Tensor:
            if replies:
                result = _in_expert_order(replies, 0, placement)
            else:
                shape = (self.experts, 0, *self.output.tail)
                result = values[0].new_zeros(shape, dtype=self.output.dtype)
            return result.flatten(0, 1) if self.output.lead == 1 else result

        return Permutation(chunks, [each] * self.experts, unpermute)

    def run_local_experts(
        self, chunks: Sequence[TokenChunk], placement: Placement, rank: int, run: Run
    ) -> list[Tensor]:
        held = len(placement.held[rank])
        call = self.constants()
        for at, argument in enumerate(self.having(Role.TOKEN)):
            rows = joined([chunk.tensors[at] for chunk in chunks], 1).flatten(0, 1)
            call[argument.key] = argument.shaped(rows, held)
        sizes = [chunk.rows // held for chunk in chunks]
        return list(run(call).reshape(held, sum(sizes), *self.output.tail).split(sizes, 1))

    def origins(self, chunks: Sequence[TokenChunk], placement: Placement, rank: int) -> Origins:
        held = placement.held[rank]
        return consecutive([(e, p.peer, p.rows // len(held)) for e in held for p in chunks])

    def reply_shape(self, chunk: TokenChunk, placement: Placement) -> tuple[int, ...]:
        return *chunk.tensors[0].shape[:2], *self.output.tail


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

    def completions(self, noise: Noise, tokens: int, run: Run) -> Iterator[CallSignature]:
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
        tokens = x.shape[:-1].numel()
        values = [(argument.role, argument.flat(call)) for argument in self.sent]
        chunks = [
            TokenChunk(
                rank,
                None,
                tuple(_pick(v, -1, held) if role is Role.COLUMN else v for role, v in values),
                tokens * len(held),
            )
            for rank, held in enumerate(placement.held)
            if held and tokens
        ]

        def unpermute(replies: Sequence[Tensor]) -> Tensor:
            output = self.output
            if not replies:
                shape = (0, *[self.experts] * bool(output.layout), *output.tail)
                result = x.new_zeros(shape, dtype=output.dtype)
            elif output.layout:
                result = _in_expert_order(replies, 1, placement)
            else:
                result = torch.stack(list(replies)).sum(0, dtype=output.dtype)
            result = self.like_tokens(call, result)
            if output.layout == _EXPERTS_FIRST:
                return result.movedim(output.lead, 0).contiguous()
            return result

        return Permutation(chunks, [tokens] * self.experts, unpermute)

    def run_local_experts(
        self, chunks: Sequence[TokenChunk], placement: Placement, rank: int, run: Run
    ) -> list[Tensor]:
        values = zip(self.sent, columns(chunks), strict=True)
        result = run(self.constants() | {a.key: a.shaped(value) for a, value in values})
        if self.output.layout == _EXPERTS_FIRST:
            result = result.movedim(0, self.output.lead)
        sizes = [len(chunk.tensors[0]) for chunk in chunks]
        return list(result.flatten(0, self.output.lead - 1).split(sizes))

    def reply_shape(self, chunk: TokenChunk, placement: Placement) -> tuple[int, ...]:
        held = [len(placement.held[chunk.peer])] if self.output.layout else []
        return len(chunk.tensors[0]), *held, *self.output.tail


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


def _pick(value: Tensor, dim: int, experts: Sequence[int]) -> Tensor:
    if experts[-1] - experts[0] + 1 == len(experts):
        return value.narrow(dim, experts[0], len(experts))
    return value.index_select(dim, torch.tensor(experts, device=value.device))


def _in_expert_order(replies: Sequence[Tensor], dim: int, placement: Placement) -> Tensor:
    result = torch.cat(list(replies), dim)
    arrived = [expert for held in placement.held for expert in held]
    if arrived == sorted(arrived):
        return result
    return result.index_select(dim, torch.tensor(arrived, device=result.device).argsort())
