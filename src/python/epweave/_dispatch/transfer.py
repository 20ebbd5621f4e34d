"""A differentiable all-to-all over lists of tensors of any shapes and dtypes.

Tensors are (peer, tensor) pairs, which match up by their order for each peer.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ranks.channel import Header
from .backward import OPPOSITE, first_order, going_back, new_anchor
from .exchange import Exchange
from .packing import Spec, lay_out, padded_bytes
from .timeline import DISPATCH

Specs = Sequence[tuple[int, Spec]]
Flags = dict[int, list[bool]]  # By peer. They travel with the tensors, and save a header.


class Traffic(NamedTuple):
    """Rows of the exchange, for the profiler."""

    travels: bool  # Whether any leave their rank, in the whole group.
    sent: int
    received: int
    served: int


class ChunkRoute(NamedTuple):
    exchange: Exchange
    traffic: Traffic
    stage: str
    sends: Specs
    receives: Specs

    def transfer(
        self, tensors: Sequence[Tensor], after: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Returns what arrives, and an anchor when backward follows."""
        return self.attach(tensors, self.move(tensors)[0], after)

    def move(
        self,
        tensors: Sequence[Tensor | None],
        flags: Flags | None = None,
        expected: dict[int, int] | None = None,
        header: Header | None = None,
    ) -> tuple[list[Tensor], Flags]:
        """Unseen by autograd. None leaves its place unfilled. `expected` counts flags by peer."""
        exchange, traffic = self.exchange, self.traffic
        if exchange.timeline.call.observer is not None:
            rows = traffic.sent if self.stage == DISPATCH else traffic.received
            exchange.timeline.enter(
                self.stage, rows=rows, size=sum(s.nbytes for _, s in self.sends)
            )
        if not traffic.travels:
            return [], {}
        flags, expected, channel = flags or {}, expected or {}, exchange.channel
        counted = {peer: len(values) for peer, values in flags.items()}
        # Outside inference mode, so that what arrives has the version counter that guards read.
        with torch.inference_mode(False), torch.no_grad():
            outbox, sent, slots = _by_peer(exchange, [*self.sends, *_flag_specs(counted)])
            values = (torch.tensor(each, dtype=torch.bool, device="cpu") for each in flags.values())
            for slot, tensor in zip(slots, [*tensors, *values], strict=True):
                if tensor is not None:
                    slot.copy_(tensor, non_blocking=True)
            inbox, received, arrivals = _by_peer(exchange, [*self.receives, *_flag_specs(expected)])
            with channel.waiting(header or exchange.header(self.stage)):
                channel.transport.all_to_all(inbox, outbox, received, sent)
            # `data` gives each its own version counter, so changing one does not trip the others.
            arrived = [arrival.data for arrival in arrivals[: len(self.receives)]]
            # With flags, a host synchronisation.
            told = iter(torch.cat(arrivals[len(self.receives) :]).tolist() if expected else ())
        return arrived, {peer: list(itertools.islice(told, n)) for peer, n in expected.items()}

    def attach(
        self, tensors: Sequence[Tensor], arrived: list[Tensor], after: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Tells autograd of a `move`. From the anchor it gets here even if nothing arrived."""
        if not self.exchange.backward:
            return arrived, after
        after = self.exchange.first_anchor(after)
        anchor, *attached = _Transfer.apply(self, arrived, after, *tensors)
        return attached, anchor


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, route: ChunkRoute, arrived: list[Tensor], after: Tensor, *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.route = route
        pairs = zip(arrived, route.receives, strict=True)
        ctx.mark_non_differentiable(*(t for t, (_, spec) in pairs if not spec.requires_grad))
        return new_anchor(ctx, after), *arrived

    @staticmethod
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        (anchor,) = ctx.saved_tensors
        route: ChunkRoute = ctx.route
        exchange = route.exchange
        with going_back(exchange, route.stage, route.traffic.served):
            results = _move_back(route, grads)
        guarded = first_order(exchange.channel, exchange.label, results, (anchor, *grads))
        return None, None, None, *guarded


def _move_back(route: ChunkRoute, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A gradient that is None here must stay None there, so flags say which exist."""
    sends = [item for item in route.receives if item[1].requires_grad]
    receives = [item for item in route.sends if item[1].requires_grad]
    live = [g for g, (_, spec) in zip(grads, route.receives, strict=True) if spec.requires_grad]
    exists: Flags = {}
    for (peer, _), grad in zip(sends, live, strict=True):
        exists.setdefault(peer, []).append(grad is not None)
    expected: dict[int, int] = {}
    for peer, _ in receives:
        expected[peer] = expected.get(peer, 0) + 1

    reverse = ChunkRoute(route.exchange, route.traffic, OPPOSITE[route.stage], sends, receives)
    header = route.exchange.header(f"backward of {route.stage}")
    arrived, told = reverse.move(live, exists, expected, header)
    flags = {peer: iter(values) for peer, values in told.items()}
    came = (
        g if next(flags[peer]) else None for g, (peer, _) in zip(arrived, receives, strict=True)
    )
    return [next(came) if spec.requires_grad else None for _, spec in route.sends]


def _flag_specs(counts: dict[int, int]) -> Specs:
    return [(peer, Spec((count,), torch.bool, False)) for peer, count in counts.items()]


def _by_peer(exchange: Exchange, items: Specs) -> tuple[Tensor, list[int], list[Tensor]]:
    """A byte buffer in peer order, the bytes for each peer, and a view of it for each item."""
    order = sorted(range(len(items)), key=lambda at: items[at][0])
    buffer, views = lay_out([items[at][1] for at in order], exchange.device)
    sizes = [0] * exchange.channel.size
    for peer, spec in items:
        sizes[peer] += padded_bytes(spec)
    placed = dict(zip(order, views, strict=True))
    return buffer, sizes, [placed[at] for at in range(len(items))]
