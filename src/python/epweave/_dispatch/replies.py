"""What a listed expert will return, which only it can say, and only after it has run.

So that no header is needed each time, both ends of a route work from the same guess: that the
expert does as it did before, or at first that it returns what it is given.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from .chunks import Chunks, ChunkSpec, Reply, ReplySpec
from .exchange import Exchange
from .packing import Spec
from .timeline import COMBINE, WAIT
from .transfer import ChunkRoute, Traffic


class _Habit(NamedTuple):
    reply: ReplySpec
    leads: tuple[bool, ...]  # Whether each shape goes after the input's leading dimensions.


class Guesses:
    def __init__(self) -> None:
        self._habits: dict[tuple[object, ...], _Habit] = {}

    def guess(self, exchange: Exchange, chunk: ChunkSpec, *, own: bool) -> ReplySpec:
        """`own` is for a chunk that this rank sent, and not one that it serves."""
        given = widest(chunk)
        habit = self._habits.get(_route(exchange, chunk, own))
        if habit is None:
            return ReplySpec((given._replace(requires_grad=exchange.backward),))
        specs = (
            spec._replace(shape=given.shape[:-1] + spec.shape) if leads else spec
            for spec, leads in zip(habit.reply.specs, habit.leads, strict=True)
        )
        return ReplySpec(tuple(specs), habit.reply.structure)

    def learn(self, exchange: Exchange, chunk: ChunkSpec, reply: ReplySpec, *, own: bool) -> None:
        lead = widest(chunk).shape[:-1]
        leads = tuple(spec.shape[: len(lead)] == lead for spec in reply.specs)
        specs = (
            spec._replace(shape=spec.shape[len(lead) :]) if does else spec
            for spec, does in zip(reply.specs, leads, strict=True)
        )
        habit = _Habit(ReplySpec(tuple(specs), reply.structure), leads)
        self._habits[_route(exchange, chunk, own)] = habit


def widest(chunk: ChunkSpec) -> Spec:
    """The hidden states, most likely."""
    return max(chunk.specs, key=lambda spec: (len(spec.shape) > 1, spec.shape[-1:]))


def _route(exchange: Exchange, chunk: ChunkSpec, own: bool) -> tuple[object, ...]:
    given = widest(chunk)
    return own, chunk.peer, chunk.expert, given.shape[-1:], given.dtype, exchange.backward


def traffic_of(exchange: Exchange, chunks: Chunks) -> Traffic:
    me = exchange.channel.rank
    return Traffic(
        chunks.travels,
        sent=sum(chunk.rows for chunk in chunks.outgoing if chunk.peer != me),
        received=sum(chunk.rows for chunk in chunks.incoming if chunk.peer != me),
        served=sum(chunk.rows for chunk in chunks.incoming),
    )


def announce(
    exchange: Exchange, served: Sequence[tuple[int, ReplySpec]], owners: Sequence[int]
) -> list[ReplySpec]:
    """Tells each sender what it will get, and learns the same from `owners`. Collective."""
    exchange.timeline.enter(WAIT)
    mine: list[list[ReplySpec]] = [[] for _ in range(exchange.channel.size)]
    for peer, spec in served:
        mine[peer].append(spec)
    told = exchange.channel.sync_header(exchange.header("reply"), mine).private
    theirs = [iter(part) for part in told]
    return [next(theirs[owner]) for owner in owners]


def combine_route(
    exchange: Exchange,
    traffic: Traffic,
    sends: Sequence[tuple[int, ReplySpec]],
    receives: Sequence[tuple[int, ReplySpec]],
) -> ChunkRoute:
    flat = ([(peer, s) for peer, reply in each for s in reply.specs] for each in (sends, receives))
    return ChunkRoute(exchange, traffic, COMBINE, *flat)


def as_replies(tensors: Sequence[Tensor], specs: Sequence[ReplySpec]) -> Iterator[Reply]:
    each = iter(tensors)
    return (Reply(tuple(itertools.islice(each, len(r.specs))), r.structure) for r in specs)
