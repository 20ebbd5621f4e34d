"""The default executor: one all-to-all out, the local experts, and one all-to-all back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor

from .._ranks.channel import Channel
from .._ranks.placement import Placement
from .exchange import Chunks, CombineResult, Exchange, Reply, ReplySpec, Spec, TokenChunk
from .replies import Guesses, announce, as_replies, combine_route, traffic_of
from .timeline import DISPATCH, STAGES
from .transfer import Route, Traffic


class CollectiveExecutor:
    per_expert = False

    def __init__(self) -> None:
        self._guesses = Guesses()

    def prepare(self, placement: Placement, channel: Channel) -> Sequence[str]:
        return STAGES  # The pipeline is fixed.

    def run(self, exchange: Exchange, chunks: Chunks, after: Tensor | None) -> CombineResult:
        me, traffic = exchange.channel.rank, traffic_of(exchange, chunks)
        arrived, anchor = _dispatch(exchange, chunks, traffic, after)
        replies, error = [], None
        try:
            replies = chunks.serve(arrived)
        except Exception as raised:
            if chunks.replies is not None:
                raise
            error = raised
        served = list(zip((chunk.peer for chunk in chunks.incoming), replies, strict=False))
        sends = [(peer, reply.spec(exchange.backward)) for peer, reply in served if peer != me]
        tensors = [tensor for peer, reply in served if peer != me for tensor in reply.tensors]

        if chunks.replies is None:
            route, specs, came = self._combine_by_guess(exchange, chunks, sends, tensors, error)
        else:
            pairs = zip(chunks.outgoing, chunks.replies, strict=True)
            receives = [(chunk.peer, spec) for chunk, spec in pairs if chunk.peer != me]
            sends = [(peer, _as_predicted(exchange, spec)) for peer, spec in sends]
            route, specs = (
                combine_route(exchange, traffic, sends, receives),
                [s for _, s in receives],
            )
            came, _ = route.move(tensors)
        came, anchor = route.attach(tensors, came, anchor)
        own, theirs = (reply for peer, reply in served if peer == me), as_replies(came, specs)
        results: list[Reply] = [next(own if c.peer == me else theirs) for c in chunks.outgoing]
        return CombineResult(results, anchor)

    def _combine_by_guess(
        self,
        exchange: Exchange,
        chunks: Chunks,
        sends: list[tuple[int, ReplySpec]],
        tensors: list[Tensor],
        error: Exception | None,
    ) -> tuple[Route, list[ReplySpec], list[Tensor]]:
        """Each rank says with its results whether all were as guessed. If not, all go again."""
        channel, guesses, traffic = exchange.channel, self._guesses, traffic_of(exchange, chunks)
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


def _dispatch(
    exchange: Exchange, chunks: Chunks, traffic: Traffic, after: Tensor | None
) -> tuple[list[TokenChunk], Tensor | None]:
    me = exchange.channel.rank
    leaving = [(c.peer, tensor) for c in chunks.outgoing if c.peer != me for tensor in c.tensors]
    sends = [(peer, Spec.of(tensor)) for peer, tensor in leaving]
    receives = [(c.peer, spec) for c in chunks.incoming if c.peer != me for spec in c.specs]
    route = Route(exchange, traffic, DISPATCH, sends, receives)
    received, anchor = route.transfer([tensor for _, tensor in leaving], after)
    arrived, own = iter(received), (chunk for chunk in chunks.outgoing if chunk.peer == me)
    return [
        next(own) if c.peer == me else c.filled(tuple(itertools.islice(arrived, len(c.specs))))
        for c in chunks.incoming
    ], anchor
