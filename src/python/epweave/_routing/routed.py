"""`experts(x, index, weights)`: each token names the experts that it wants.

A token travels once to each rank that owns any of its choices. There the module is called as
top-1, with a row for each choice, and the rows of one token are summed before they go back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.torch import without_dispatch_modes
from .._ranks.placement import Placement
from .expanded import Expanded
from .noise import Noise
from .rows import RowMap, starts_of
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
    UnsupportedCallError,
    combinations,
    counts_by_rank,
    hidden_keys,
    is_integer,
    per_token,
)

# Values of `Output.layout`. With either, the module leaves the choices unsummed.
_CHOICES = "(T, k, H)"
_FLAT_CHOICES = "(T * k, H)"


class LocalChoices(NamedTuple):
    """Which of the arrived rows' choices are this rank's."""

    positions: Tensor | None  # In the flattened index. None if every row is one such choice.
    row_map: RowMap | None
    experts: Tensor  # The local number that each counts for.
    renumbered: Tensor  # The same, but for numbers that name no expert, which stay outside.


@dataclass(frozen=True)
class Routed(CallSignature):
    # Dense weights that the module reads even where the index does not point.
    unmasked: tuple[int | str, ...] = ()
    # For a module that squeezes a lone choice away: each row gets a second one, of weight zero.
    padded: bool = False
    # Whether the module's hidden states are `Expanded`. Each rank decides that for itself.
    picks_tokens: bool = False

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

    @functools.cached_property
    def index(self) -> Argument:
        return self.having(Role.INDEX)[0]

    @functools.cached_property
    def top_k(self) -> int:
        return math.prod(self.index.tail)

    @functools.cached_property
    def sent(self) -> list[Argument]:
        """The columns that travel, after the index."""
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

    def completions(
        self, noise: Noise, tokens: int, run: Run, same: Same
    ) -> Iterator[CallSignature]:
        call = self.sample(noise, tokens, crowded=False)
        result = run(call)
        unmasked = []
        for argument in self.having(Role.COLUMN):
            weights = call[argument.key]
            if not same(run(call | {argument.key: weights + (weights == 0)}), result):
                unmasked.append(argument.key)
        outputs = list(self.outputs(call, result))
        if unsummed := [o for o in outputs if len(o.tail) > 1 and o.tail[0] == self.top_k]:
            outputs = [o._replace(tail=o.tail[1:], layout=_CHOICES) for o in unsummed] + outputs
        if result.dim() > 1 and len(result) == tokens * self.top_k:
            outputs.append(Output(result.dtype, 1, tuple(result.shape[1:]), _FLAT_CHOICES))
        return (replace(self, output=output, unmasked=tuple(unmasked)) for output in outputs)

    def permute(self, call: Arguments, placement: Placement, per_expert: bool) -> Permutation:
        """From T tokens to S rows: the index as (S, k), then each of `sent` as (S, ...)."""
        index = self._index_of(call)
        tokens, tables = len(index), _tables(placement, index.device)
        known = self._known(index)
        values, left_out = self._by_choice(call, index, known)
        choices = known.flatten()
        loads = choices.new_zeros(self.experts).index_add_(0, choices, torch.ones_like(choices))
        # Unless the choices must stay apart, a token goes once to each rank that it needs.
        apart = per_expert or bool(self.output.layout)
        needs = index.new_zeros((0 if apart else placement.size, tokens), dtype=torch.bool)
        if not apart:
            needs.scatter_(0, tables.owners[known].T, True)
        extremes = torch.stack(index.aminmax()) if tokens else index.new_zeros(2)
        # The one host synchronisation.
        lost, low, high, *numbers = torch.cat([left_out, extremes, loads, needs.sum(1)]).tolist()
        if lost:
            raise UnsupportedCallError(
                "the experts are given weights for experts that the index does not choose, "
                "and they use them"
            )
        counts = counts_by_rank(numbers[: self.experts], placement)
        if apart:
            order = tables.positions[choices].argsort(stable=True)
            offsets = torch.arange(tokens, device=index.device) * self.top_k
            row_map = RowMap(order // self.top_k, order.argsort(), offsets)
            columns = tuple(
                row_map.expand(value)
                if role is Role.TOKEN
                else value.reshape(-1, 1).index_select(0, order)
                for role, value in values
            )
        else:
            for line, rows in zip(counts, numbers[self.experts :], strict=True):
                line[0] = rows
            sources = _where(needs.flatten(), sum(numbers[self.experts :])) % max(tokens, 1)
            row_map = RowMap(sources, sources.argsort(stable=True), starts_of(needs.sum(0)))
            columns = tuple(row_map.expand(value) for _, value in values)
        unpermute = functools.partial(self._unpermute, call, row_map)
        return Permutation(columns, counts, apart, unpermute, self.out_of_range(low, high))

    @functools.cached_property
    def may_broadcast(self) -> bool:
        """Whether a rank's tokens can go to every rank as they are, without being counted."""
        return not (self.output.layout or self.having(Role.COLUMN))

    def for_every_rank(self, call: Arguments, ranks: int) -> Permutation:
        """The columns of `permute` as (T, ...), uncounted. Results come as (ranks * T, ...)."""
        index = self._index_of(call)
        columns = (
            a.flat(call).reshape(index.shape) if a.role is Role.SLOT else a.flat(call)
            for a in self.sent
        )

        def unpermute(rows: Tensor) -> Tensor:
            return self.like_tokens(call, rows.unflatten(0, (ranks, -1)).sum(0, dtype=rows.dtype))

        return Permutation((index, *columns), (), False, unpermute)

    def out_of_range(self, *numbers: int) -> tuple[int, ...]:
        return tuple(number for number in numbers if not 0 <= number < self.experts)

    def _index_of(self, call: Arguments) -> Tensor:
        return self.index.flat(call).reshape(-1, self.top_k).long()

    def _known(self, index: Tensor) -> Tensor:
        """A number that names no expert (a sentinel, or an identity past the weights) goes with
        the last expert. Its owner's module then treats it as the whole one would have."""
        return index.masked_fill(index < 0, self.experts).clamp_(max=self.experts - 1)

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

    def _unpermute(self, call: Arguments, row_map: RowMap, rows: Tensor) -> Tensor:
        if not self.output.layout:
            return self.like_tokens(call, row_map.reduce(rows))
        choices = rows.index_select(0, row_map.members)
        if self.output.layout == _CHOICES:
            choices = choices.unflatten(0, (len(row_map.offsets), self.top_k))
        return self.like_tokens(call, choices)

    def local_call(
        self, columns: Sequence[Tensor], counts: Counts, placement: Placement, rank: int
    ) -> LocalCall:
        index, *values = columns
        tables, choices = _tables(placement, index.device), index.flatten()
        known = self._known(choices)
        mine = row_map = None
        total = sum(sum(line[1:]) for line in counts)
        if total < len(choices) or index.shape[1] > 1:
            is_mine = tables.owners[known] == rank
            mine = _where(is_mine, total)
            offsets = starts_of(is_mine.view(index.shape).sum(1))
            members = torch.arange(total, device=index.device)
            row_map = RowMap(mine // index.shape[1], members, offsets)
            choices, known = choices[mine], known[mine]
        local = tables.numbers[known]
        renumbered = torch.where(choices < 0, choices, local + choices - known)
        own = LocalChoices(mine, row_map, local, renumbered)
        return self.call_for_choices(values, own, len(placement.held[rank]))

    def call_for_choices(self, values: Sequence[Tensor], own: LocalChoices, held: int) -> LocalCall:
        """A top-1 call with a row for each of C choices. (C, ...) is then summed to (R, ...)."""
        call = self.constants()
        for argument, sent in zip(self.sent, values, strict=True):
            if argument.key == self.x and self.picks_tokens and own.row_map is not None:
                value: Any = Expanded(sent, own.row_map)
            elif argument.role is Role.TOKEN:
                value = sent if own.row_map is None else own.row_map.expand(sent)
            elif own.positions is None:
                value = sent.flatten()
            else:
                value = sent.flatten().index_select(0, own.positions)
            if argument.role is Role.COLUMN:
                spread = value.new_zeros(len(value), held)
                value = spread.scatter(1, own.experts[:, None], value[:, None])
            elif argument.role is Role.SLOT:
                value = self._as_choices(value, filler=0)
            call[argument.key] = argument.shaped(value)
        # The last expert is the cheapest filler: identities come last.
        index = self._as_choices(own.renumbered.to(self.index.dtype), filler=held - 1)
        call[self.index.key] = self.index.shaped(index)

        def finish(result: Tensor) -> Tensor:
            result = result.reshape(len(own.renumbered), *self.output.tail)
            return result if own.row_map is None else own.row_map.reduce(result)

        return LocalCall(call, finish)

    def origins(
        self, columns: Sequence[Tensor], counts: Counts, placement: Placement, rank: int
    ) -> Origins:
        owners = _tables(placement, torch.device("cpu")).owners
        found, start = [], 0
        for sender, index in enumerate(columns[0].cpu().split([line[0] for line in counts])):
            chosen = self._known(index.flatten())
            chosen = chosen[owners[chosen] == rank]
            for expert in chosen.unique().tolist():
                found.append((expert, sender, start + (chosen == expert).nonzero().flatten()))
            start += len(chosen)
        return found

    def _as_choices(self, values: Tensor, filler: int) -> Tensor:
        if self.padded:
            return torch.stack([values, torch.full_like(values, filler)], 1)
        return values[:, None] if self.index.tail else values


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


class _Tables(NamedTuple):
    """By expert."""

    owners: Tensor
    numbers: Tensor  # On its owner.
    positions: Tensor  # When the experts are listed rank by rank.


@functools.lru_cache(maxsize=256)
def _tables(placement: Placement, device: torch.device) -> _Tables:
    order = {e: at for at, e in enumerate(e for held in placement.held for e in held)}
    tables = placement.owners, placement.local_numbers, [order[e] for e in range(len(order))]
    with torch.inference_mode(False), without_dispatch_modes():
        return _Tables(*torch.tensor(tables, device=device))


def _where(mask: Tensor, count: int) -> Tensor:
    """As `nonzero`, which would synchronise with the host to learn the count."""
    return mask.logical_not().argsort(stable=True)[:count]
