"""The default executor: one all-to-all out, the local experts, and one all-to-all back."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._ranks.channel import Channel
from .._ranks.placement import Placement
from .exchange import CombineResult, Exchange, Spec, TokenChunk
from .transfer import transfer
from .watch import COMBINE, DISPATCH, STAGES, WAIT


class CollectiveExecutor:
    per_expert = False

    def prepare(self, placement: Placement, channel: Channel) -> Sequence[str]:
        return STAGES  # The pipeline is fixed.

    def run(self, exchange: Exchange) -> CombineResult:
        chunks, anchor = _dispatch(exchange)
        if exchange.replies is None:
            with exchange.channel.sharing_errors(exchange.label):
                outputs = exchange.serve(chunks)
            specs = announce_replies(exchange, outputs)
        else:
            outputs, specs = exchange.serve(chunks), exchange.replies
        return _combine(exchange, outputs, specs, anchor)


def announce_replies(exchange: Exchange, outputs: list[Tensor]) -> list[Spec]:
    """Tells each sender what it will get for its chunks, and learns the same. Collective."""
    exchange.watch.enter(WAIT)
    mine: list[list[Spec]] = [[] for _ in range(exchange.channel.size)]
    for expected, output in zip(exchange.incoming, outputs, strict=True):
        mine[expected.peer].append(Spec.of(output))
    theirs = [
        iter(part) for part in exchange.channel.sync_header(exchange.header("reply"), mine).private
    ]
    return [next(theirs[chunk.peer]) for chunk in exchange.outgoing]


def _dispatch(exchange: Exchange) -> tuple[list[TokenChunk], Tensor | None]:
    me = exchange.channel.rank
    received, anchor = transfer(
        exchange,
        DISPATCH,
        [(p.peer, tensor) for p in exchange.outgoing if p.peer != me for tensor in p.tensors],
        [(e.peer, spec) for e in exchange.incoming if e.peer != me for spec in e.specs],
    )
    arrived = iter(received)
    own = (chunk for chunk in exchange.outgoing if chunk.peer == me)
    chunks = [
        next(own)
        if peer == me
        else TokenChunk(peer, expert, tuple(next(arrived) for _ in specs), rows)
        for peer, expert, specs, rows in exchange.incoming
    ]
    return chunks, anchor


def _combine(
    exchange: Exchange, outputs: list[Tensor], specs: list[Spec], after: Tensor | None
) -> CombineResult:
    me = exchange.channel.rank
    served = [(e.peer, output) for e, output in zip(exchange.incoming, outputs, strict=True)]
    received, anchor = transfer(
        exchange,
        COMBINE,
        [(peer, output) for peer, output in served if peer != me],
        [(p.peer, spec) for p, spec in zip(exchange.outgoing, specs, strict=True) if p.peer != me],
        after,
    )
    arrived = iter(received)
    own = (output for peer, output in served if peer == me)
    return CombineResult(
        [next(own if p.peer == me else arrived) for p in exchange.outgoing], anchor
    )
