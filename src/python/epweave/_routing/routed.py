"""`experts(x, index, weights)`: each token names the experts that it wants.

A token travels once to each rank that owns any of its choices. There the module is called as
top-1, with a row for each choice, and the rows of one token are summed before they go back.
"""

from __future__ import annotations

import functools
import math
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
    UnsupportedCallError,
    columns,
    combinations,
    consecutive,
    hidden_keys,
    is_integer,
    per_token,
)

# Values of `Output.layout`. With either, the module leaves the choices unsummed.
_CHOICES = "(T, k, H)"
_FLAT_CHOICES = "(T * k, H)"


@dataclass(frozen=True)
class Routed(CallSignature):
    # Dense weights that the module reads even where the index does not point.
    unmasked: tuple[int | str, ...] = ()
    # For a module that squeezes a lone choice away: each row gets a second one, of weight zero.
    padded: bool = False

    @classmethod
    def candidates(cls, call: Arguments, experts: int) -> Iterator[CallSignature]:
        for x in hidden_keys(call):
            for key in [key for key, value in call.items() if is_integer(value)]:
                for index in per_token(key, call[key], call[x]):
                    if len(index.tail) <= 1 and 0 not in index.tail:
                        options = functools.partial(_roles, call, x, index, experts)
                        signatures = [cls(a, x, experts) for a in combinations(call, options)]
                        yield from signatures
                        if index.tail:
                            yield from (
                                replace(f, padded=True) for f in signatures if f.having(Role.SLOT)
                            )

    @property
    def index(self) -> Argument:
        return self.having(Role.INDEX)[0]

    @property
    def top_k(self) -> int:
        return math.prod(self.index.tail)

    @property
    def sent(self) -> list[Argument]:
        """What a chunk holds, after the index."""
        return self.having(Role.TOKEN, Role.SLOT, Role.COLUMN)

    def sample(self, noise: Noise, tokens: int, crowded: bool) -> Arguments:
        scores = noise.uniform(1 if crowded else tokens, self.experts).expand(tokens, -1).clone()
        first = torch.arange(tokens, device=noise.device) % self.experts
        scores.scatter_(1, (first.fill_(1 % self.experts) if crowded else first)[:, None], 2.0)
        ranked = scores.argsort(1, descending=True)
        index = ranked[:, torch.arange(self.top_k) % self.experts]
        call = self.constants()
        for argument in self.sent:
            values = self.made_up(noise, argument, tokens)
            if argument.role is Role.COLUMN:
                values = torch.zeros_like(values).scatter(1, index, values.gather(1, index))
            call[argument.key] = argument.shaped(values, 2)
        index = index.reshape(tokens, *self.index.tail).to(self.index.dtype)
        return call | {self.index.key: self.index.shaped(index, 2)}

    def completions(self, noise: Noise, tokens: int, run: Run) -> Iterator[CallSignature]:
        call = self.sample(noise, tokens, crowded=False)
        result = run(call)
        unmasked = []
        for argument in self.having(Role.COLUMN):
            weights = call[argument.key]
            if not torch.allclose(run(call | {argument.key: weights + (weights == 0)}), result):
                unmasked.append(argument.key)
        outputs = list(self.outputs(call, result))
        if unsummed := [o for o in outputs if len(o.tail) > 1 and o.tail[0] == self.top_k]:
            outputs = [o._replace(tail=o.tail[1:], layout=_CHOICES) for o in unsummed] + outputs
        if result.dim() > 1 and len(result) == tokens * self.top_k:
            outputs.append(Output(result.dtype, 1, tuple(result.shape[1:]), _FLAT_CHOICES))
        return (replace(self, output=output, unmasked=tuple(unmasked)) for output in outputs)

    def permute(self, call: Arguments, placement: Placement, per_expert: bool) -> Permutation:
        index = self.index.flat(call).reshape(-1, self.top_k).long()
        tokens, device = len(index), index.device
        # A number that names no expert (a sentinel, or an identity past the weights) goes with
        # the last expert. Its owner's module then treats it as the whole one would have.
        known = index.masked_fill(index < 0, self.experts).clamp_(max=self.experts - 1)
        values, left_out = self._by_choice(call, index, known)
        apart = per_expert or bool(self.output.layout)

        ones = torch.ones_like(known).flatten()
        loads = ones.new_zeros(self.experts).index_add_(0, known.flatten(), ones)
        if apart:
            order = known.flatten().argsort(stable=True)
            wanted = loads[:0]
        else:
            owner = _tables(placement, device)[0][known]
            needs = torch.zeros(placement.size, tokens, dtype=torch.bool, device=device)
            needs.scatter_(0, owner.T, True)
            order = needs.flatten().logical_not().argsort(stable=True)
            wanted = needs.sum(1)
        extremes = torch.stack(index.aminmax()) if tokens else index.new_zeros(2)
        # The one host synchronisation.
        lost, low, high, *counts = torch.cat([left_out, extremes, loads, wanted]).tolist()
        if lost:
            raise UnsupportedCallError(
                "the experts are given weights for experts that the index does not choose, "
                "and they use them"
            )
        rows, sizes = counts[: self.experts], counts[self.experts :]

        targets: list[tuple[int, int | None, int]]
        if apart:
            sizes, sources = rows, order // self.top_k
            targets = [(placement.owners[e], e, rows[e]) for e in range(self.experts)]
        else:
            sources = order[: sum(sizes)] % max(tokens, 1)
            targets = [(r, None, sum(rows[e] for e in es)) for r, es in enumerate(placement.held)]
        pieces = [
            value.reshape(-1, 1).index_select(0, order).split(sizes)
            if apart and role is not Role.TOKEN
            else value.index_select(0, sources).split(sizes)
            for role, value in values
        ]
        used = [position for position, size in enumerate(sizes) if size]
        chunks = [
            TokenChunk(*targets[at][:2], tuple(piece[at] for piece in pieces), targets[at][2])
            for at in used
        ]
        places = (order if self.output.layout else sources).split(sizes)
        unpermute = functools.partial(self._unpermute, call, [places[at] for at in used])
        return Permutation(
            chunks, rows, unpermute, tuple(n for n in (low, high) if not 0 <= n < self.experts)
        )

    def _by_choice(
        self, call: Arguments, index: Tensor, known: Tensor
    ) -> tuple[list[tuple[Role, Tensor]], Tensor]:
        """The tensors to send, with weights as (T, k), and how many weights that leaves out."""
        values = [(Role.INDEX, index)]
        left_out = index.new_zeros(1)
        for argument in self.sent:
            value = argument.flat(call)
            if argument.role is Role.SLOT:
                value = value.reshape(index.shape)
            elif argument.role is Role.COLUMN:
                if argument.key in self.unmasked:
                    left_out += value.detach().scatter(1, known, 0).count_nonzero()
                value = value.gather(1, known) * (index == known)
            values.append((argument.role, value))
        return values, left_out

    def _unpermute(
        self, call: Arguments, places: Sequence[Tensor], replies: Sequence[Tensor]
    ) -> Tensor:
        x = call[self.x]
        tokens, output = x.shape[:-1].numel(), self.output
        length = tokens * self.top_k if output.layout else tokens
        total = x.new_zeros((length, *output.tail), dtype=_summing(output.dtype))
        for place, reply in zip(places, replies, strict=True):
            total.index_add_(0, place, reply.to(total.dtype))
        total = total.to(output.dtype)
        if output.layout == _CHOICES:
            total = total.unflatten(0, (tokens, self.top_k))
        return self.like_tokens(call, total)

    def run_local_experts(
        self, chunks: Sequence[TokenChunk], placement: Placement, rank: int, run: Run
    ) -> list[Tensor]:
        index, *values = columns(chunks)
        owners, numbers = _tables(placement, index.device)
        held = len(placement.held[rank])
        choices = index.flatten()
        known = choices.masked_fill(choices < 0, self.experts).clamp_(max=self.experts - 1)
        local = numbers[known]
        whole = index.shape[1] == 1  # Every row is already one choice of this rank's.
        if not whole:
            local.masked_fill_(owners[known] != rank, held)
            mine = local.argsort(stable=True)[: sum(chunk.rows for chunk in chunks)]
            sources = mine // index.shape[1]
            choices, known, local = choices[mine], known[mine], local[mine]

        call = self.constants()
        for argument, sent in zip(self.sent, values, strict=True):
            if argument.role is Role.TOKEN:
                value = sent if whole else sent.index_select(0, sources)
            else:
                value = sent.flatten() if whole else sent.flatten().index_select(0, mine)
            if argument.role is Role.COLUMN:
                spread = value.new_zeros(len(value), held)
                value = spread.scatter(1, local[:, None], value[:, None])
            elif argument.role is Role.SLOT:
                value = self._as_choices(value, filler=0)
            call[argument.key] = argument.shaped(value)
        renumbered = torch.where(choices < 0, choices, local + choices - known)
        # The last expert is the cheapest filler: identities come last.
        renumbered = self._as_choices(renumbered.to(self.index.dtype), filler=held - 1)
        call[self.index.key] = self.index.shaped(renumbered)

        result = run(call).reshape(len(local), *self.output.tail)
        if not whole:
            total = result.new_zeros((len(index), *result.shape[1:]), dtype=_summing(result.dtype))
            result = total.index_add_(0, sources, result.to(total.dtype)).to(result.dtype)
        return list(result.split([len(chunk.tensors[0]) for chunk in chunks]))

    def origins(self, chunks: Sequence[TokenChunk], placement: Placement, rank: int) -> Origins:
        indices = [chunk.tensors[0].cpu() for chunk in chunks]
        known = [i.masked_fill(i < 0, self.experts).clamp_(max=self.experts - 1) for i in indices]
        found: Origins = []
        if indices[0].shape[1] == 1:  # The rows stay as they came.
            start = 0
            for chunk, chosen in zip(chunks, known, strict=True):
                for expert in chosen.unique().tolist():
                    rows = (chosen.flatten() == expert).nonzero().flatten()
                    found.append((expert, chunk.peer, start + rows))
                start += len(chosen)
            return found
        runs = [
            (expert, chunk.peer, int((chosen == expert).sum()))
            for expert in placement.held[rank]
            for chunk, chosen in zip(chunks, known, strict=True)
        ]
        return consecutive([run for run in runs if run[-1]])

    def _as_choices(self, values: Tensor, filler: int) -> Tensor:
        if self.padded:
            return torch.stack([values, torch.full_like(values, filler)], 1)
        return values[:, None] if self.index.tail else values

    def reply_shape(self, chunk: TokenChunk, placement: Placement) -> tuple[int, ...]:
        return len(chunk.tensors[0]), *self.output.tail


def _roles(
    call: Arguments, x: int | str, index: Argument, experts: int, key: int | str
) -> Iterator[Argument]:
    if key == index.key:
        yield index._replace(role=Role.INDEX)
        return
    for argument in per_token(key, call[key], call[x]):
        if argument.role is Role.TOKEN and key != x:
            if argument.tail == index.tail:
                yield argument._replace(role=Role.SLOT)
            if argument.tail == (experts,):
                yield argument._replace(role=Role.COLUMN)
            if argument.tail in (index.tail, (experts,)):
                continue
        yield argument


@functools.lru_cache(maxsize=256)
def _tables(placement: Placement, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each expert's owner and its number there."""
    with torch.inference_mode(False):
        owners, numbers = torch.tensor([placement.owners, placement.local_numbers], device=device)
    return owners, numbers


def _summing(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
