"""The default executor: one all-to-all out, the local experts, and one all-to-all back."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._experts.exchange import Delivery, Exchange, Parcel, Spec
from .._experts.watch import COMBINE, DISPATCH, STAGES, WAIT
from .._ranks.channel import Channel
from .._ranks.placement import Placement
from .transfer import transfer


class CollectiveExecutor:
    per_expert = False

    def prepare(self, placement: Placement, channel: Channel) -> Sequence[str]:
        return STAGES  # The pipeline is fixed.

    def run(self, exchange: Exchange) -> Delivery:
        parcels, token = _dispatch(exchange)
        if exchange.replies is None:
            with exchange.channel.sharing_errors(exchange.label):
                outputs = exchange.serve(parcels)
            specs = announce_replies(exchange, outputs)
        else:
            outputs, specs = exchange.serve(parcels), exchange.replies
        return _combine(exchange, outputs, specs, token)


def announce_replies(exchange: Exchange, outputs: list[Tensor]) -> list[Spec]:
    """Tells each sender what it will get for its parcels, and learns the same. Collective."""
    exchange.watch.enter(WAIT)
    mine: list[list[Spec]] = [[] for _ in range(exchange.channel.size)]
    for expected, output in zip(exchange.incoming, outputs, strict=True):
        mine[expected.peer].append(Spec.of(output))
    theirs = [iter(part) for part in exchange.channel.meet(exchange.header("reply"), mine).private]
    return [next(theirs[parcel.peer]) for parcel in exchange.outgoing]


def _dispatch(exchange: Exchange) -> tuple[list[Parcel], Tensor | None]:
    me = exchange.channel.rank
    received, token = transfer(
        exchange,
        DISPATCH,
        [(p.peer, tensor) for p in exchange.outgoing if p.peer != me for tensor in p.tensors],
        [(e.peer, spec) for e in exchange.incoming if e.peer != me for spec in e.specs],
    )
    arrived = iter(received)
    own = (parcel for parcel in exchange.outgoing if parcel.peer == me)
    parcels = [
        next(own) if peer == me else Parcel(peer, expert, tuple(next(arrived) for _ in specs), rows)
        for peer, expert, specs, rows in exchange.incoming
    ]
    return parcels, token


def _combine(
    exchange: Exchange, outputs: list[Tensor], specs: list[Spec], after: Tensor | None
) -> Delivery:
    me = exchange.channel.rank
    served = [(e.peer, output) for e, output in zip(exchange.incoming, outputs, strict=True)]
    received, token = transfer(
        exchange,
        COMBINE,
        [(peer, output) for peer, output in served if peer != me],
        [(p.peer, spec) for p, spec in zip(exchange.outgoing, specs, strict=True) if p.peer != me],
        after,
    )
    arrived = iter(received)
    own = (output for peer, output in served if peer == me)
    return Delivery([next(own if p.peer == me else arrived) for p in exchange.outgoing], token)
