"""The default for chunks: one all-to-all out, the local experts, and one all-to-all back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .chunks import LOAN, ChunkDispatcher, Chunks, Reply, ReplySpec, TokenChunk
from .dispatcher import Combined, LocalBatch
from .exchange import Exchange
from .packing import Spec
from .replies import Guesses, announce, as_replies, combine_route, traffic_of
from .timeline import DISPATCH
from .transfer import ChunkRoute, Traffic


class _Metadata(NamedTuple):
    exchange: Exchange
    batch: LocalBatch
    chunks: Chunks
    traffic: Traffic
    anchor: Tensor | None


class CollectiveDispatcher(ChunkDispatcher):
    def __init__(self) -> None:
        self._guesses = Guesses()

    def dispatch(
        self, exchange: Exchange, tokens: Sequence[TokenChunk], after: Tensor | None
    ) -> tuple[list[LocalBatch], _Metadata]:
        me, chunks = exchange.channel.rank, Chunks.of(exchange, tokens)
        traffic = traffic_of(exchange, chunks)
        leaving = [(c.peer, tensor) for c in tokens if c.peer != me for tensor in c.tensors]
        sends = [(peer, Spec.of(tensor)) for peer, tensor in leaving]
        receives = [(c.peer, spec) for c in chunks.incoming if c.peer != me for spec in c.specs]
        route = ChunkRoute(exchange, traffic, DISPATCH, sends, receives)
        received, anchor = route.transfer([tensor for _, tensor in leaving], after)
        theirs, own = iter(received), (chunk for chunk in tokens if chunk.peer == me)
        arrived = [
            next(own) if c.peer == me else c.filled(tuple(itertools.islice(theirs, len(c.specs))))
            for c in chunks.incoming
        ]
        batch = LocalBatch(arrived, results=[])
        chunks = chunks._replace(
            outgoing=[chunk for chunk in chunks.outgoing if chunk.structure != LOAN],
            incoming=[chunk for chunk in chunks.incoming if chunk.structure != LOAN],
        )
        return [batch] if arrived else [], _Metadata(exchange, batch, chunks, traffic, anchor)

    def combine(self, metadata: _Metadata) -> Combined:
        exchange, batch, chunks, traffic, anchor = metadata
        me, replies = exchange.channel.rank, batch.results
        served = list(zip((chunk.peer for chunk in chunks.incoming), replies, strict=False))
        sends = [(peer, reply.spec(exchange.backward)) for peer, reply in served if peer != me]
        tensors = [tensor for peer, reply in served if peer != me for tensor in reply.tensors]

        if chunks.replies is None:
            route, specs, came = self._combine_by_guess(metadata, sends, tensors)
        else:
            pairs = zip(chunks.outgoing, chunks.replies, strict=True)
            receives = [(chunk.peer, spec) for chunk, spec in pairs if chunk.peer != me]
            sends = [(peer, _as_predicted(exchange, spec)) for peer, spec in sends]
            specs = [spec for _, spec in receives]
            route = combine_route(exchange, traffic, sends, receives)
            came, _ = route.move(tensors)
        came, anchor = route.attach(tensors, came, anchor)
        own, theirs = (reply for peer, reply in served if peer == me), as_replies(came, specs)
        results: list[Reply] = [next(own if c.peer == me else theirs) for c in chunks.outgoing]
        return Combined(results, anchor)

    def _combine_by_guess(
        self, metadata: _Metadata, sends: list[tuple[int, ReplySpec]], tensors: list[Tensor]
    ) -> tuple[ChunkRoute, list[ReplySpec], list[Tensor]]:
        """Each rank says with its results whether all were as guessed. If not, all go again."""
        exchange, batch, chunks, traffic, _ = metadata
        channel, guesses, error = exchange.channel, self._guesses, batch.error
        served = [chunk for chunk in chunks.incoming if chunk.peer != channel.rank]
        sent = [chunk.spec() for chunk in chunks.outgoing if chunk.peer != channel.rank]
        if chunks.travels:
            likely = [(chunk.peer, guesses.guess(exchange, chunk, own=False)) for chunk in served]
            receives = [(chunk.peer, guesses.guess(exchange, chunk, own=True)) for chunk in sent]
            route = combine_route(exchange, traffic, likely, receives)
            right = error is None and likely == sends
            peers = range(channel.size)
            came, told = route.move(
                tensors if right else [None] * len(route.sends),
                {peer: [right] for peer in peers},
                dict.fromkeys(peers, 1),
            )
            if all(flag for (flag,) in told.values()):
                return route, [spec for _, spec in receives], came

        if error is not None:
            channel.fail(exchange.label, error)
        owners = [chunk.peer for chunk in sent]
        specs = announce(exchange, sends, owners)
        for chunk, (_, spec) in zip(served, sends, strict=True):
            guesses.learn(exchange, chunk, spec, own=False)
        for chunk, spec in zip(sent, specs, strict=True):
            guesses.learn(exchange, chunk, spec, own=True)
        route = combine_route(exchange, traffic, sends, list(zip(owners, specs, strict=True)))
        return route, specs, route.move(tensors)[0]


def _as_predicted(exchange: Exchange, reply: ReplySpec) -> ReplySpec:
    """The sender cannot know that a result needs no gradient, and will send one."""
    return ReplySpec(tuple(spec._replace(requires_grad=exchange.backward) for spec in reply.specs))
