"""A differentiable all-to-all over lists of tensors of any shapes and dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ranks.channel import Header
from .exchange import ALIGNMENT, Exchange, Spec
from .watch import COMBINE, COMPUTE, DISPATCH, WAIT


def transfer(
    exchange: Exchange,
    stage: str,
    sends: Sequence[tuple[int, Tensor]],
    receives: Sequence[tuple[int, Spec]],
    after: Tensor | None = None,
) -> tuple[list[Tensor], Tensor | None]:
    """Sends and receives (peer, tensor) pairs, which match up by their order for each peer.

    Also returns an anchor when backward follows. Autograd reaches this transfer from the anchor,
    even if nothing was received, and goes on to the anchor `after`.
    """
    _enter(exchange, stage, sends)
    if not exchange.backward:
        with torch.no_grad():
            return _move(exchange, exchange.header(stage), sends, receives), None
    if after is None:
        after = torch.empty(0, device=exchange.device, requires_grad=True)
    route = _Route(exchange, stage, [(peer, Spec.of(t)) for peer, t in sends], receives)
    anchor, *received = _Transfer.apply(route, after, *(tensor for _, tensor in sends))
    return received, anchor


@dataclass
class _Route:
    exchange: Exchange
    stage: str
    sends: Sequence[tuple[int, Spec]]
    receives: Sequence[tuple[int, Spec]]


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, after: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        exchange = route.exchange
        sends = [(peer, tensor) for (peer, _), tensor in zip(route.sends, tensors, strict=True)]
        received = _move(exchange, exchange.header(route.stage), sends, route.receives)
        ctx.route = _Route(exchange.without_rows(), route.stage, route.sends, route.receives)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for t, (_, s) in zip(received, route.receives, strict=True) if not s.requires_grad)
        )
        # Activation checkpointing recomputes when a saved tensor is first read, and only as far
        # as the last one saved. Saving one here keeps the ranks in step whatever else they saved.
        ctx.save_for_backward(after.new_empty(0))
        return after.new_empty(0), *received

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        _ = ctx.saved_tensors
        route: _Route = ctx.route
        exchange = route.exchange
        exchange.before_backward()
        watch = exchange.watch
        if route.stage == COMBINE:
            watch.begin_backward(exchange.device, exchange.serial)
        watch.enter(WAIT)
        try:
            arrived = _move_back(route, grads)
        except BaseException:
            watch.call.cancel()
            raise
        if route.stage == COMBINE:
            watch.enter(COMPUTE, rows=sum(expected.rows for expected in exchange.incoming))
        else:
            watch.call.complete()
        return None, None, *arrived


def _enter(exchange: Exchange, stage: str, sends: Sequence[tuple[int, Tensor]]) -> None:
    if exchange.watch.call.observer is not None:
        me = exchange.channel.rank
        served = sum(expected.rows for expected in exchange.incoming if expected.peer != me)
        rows = exchange.rows_sent if stage == DISPATCH else served
        exchange.watch.enter(stage, rows=rows, size=sum(tensor.nbytes for _, tensor in sends))


def _move_back(route: _Route, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    exchange = route.exchange
    # A gradient that is None here must stay None there, so the header says which exist.
    exists: list[list[bool]] = [[] for _ in range(exchange.channel.size)]
    sends = []
    for (peer, _), grad in zip(route.receives, grads, strict=True):
        exists[peer].append(grad is not None)
        if grad is not None:
            sends.append((peer, grad))
    header = exchange.header(f"backward of {route.stage}")._replace(body=bool(sends))
    headers = exchange.channel.sync_header(header, exists)
    if not any(other and other.body for other in headers.headers):
        return [None] * len(route.sends)

    # Gradients are dispatched along the way by which results were combined.
    _enter(exchange, DISPATCH if route.stage == COMBINE else COMBINE, sends)
    flags = [iter(part) for part in headers.private]
    coming = [next(flags[peer]) for peer, _ in route.sends]
    receives = [send for send, comes in zip(route.sends, coming, strict=True) if comes]
    received = iter(_move(exchange, header, sends, receives))
    return [next(received) if comes else None for comes in coming]


def _move(
    exchange: Exchange,
    header: Header,
    sends: Sequence[tuple[int, Tensor]],
    receives: Sequence[tuple[int, Spec]],
) -> list[Tensor]:
    if not exchange.travels:
        return []
    channel = exchange.channel
    # Outside inference mode, so that what arrives has the version counter that guards read.
    with torch.inference_mode(False), torch.no_grad():
        outbox, sent, slots = _lay_out(exchange, [(peer, Spec.of(t)) for peer, t in sends])
        for slot, (_, tensor) in zip(slots, sends, strict=True):
            slot.copy_(tensor)
        inbox, expected, arrivals = _lay_out(exchange, receives)
        with channel.waiting(header):
            dist.all_to_all_single(inbox, outbox, expected, sent, group=channel.group)
        # `data` gives each its own version counter, so changing one does not trip the others.
        return [arrival.data for arrival in arrivals]


def _lay_out(
    exchange: Exchange, items: Sequence[tuple[int, Spec]]
) -> tuple[Tensor, list[int], list[Tensor]]:
    """A byte buffer in peer order, the bytes for each peer, and a view of it for each item."""
    sizes = [0] * exchange.channel.size
    spans = [(0, 0)] * len(items)
    total = 0
    for position in sorted(range(len(items)), key=lambda i: items[i][0]):
        peer, spec = items[position]
        length = spec.nbytes
        spans[position] = total, total + length
        padded = length + -length % ALIGNMENT
        sizes[peer] += padded
        total += padded
    buffer = torch.empty(total, dtype=torch.uint8, device=exchange.device)
    views = [
        buffer[start:end].view(spec.dtype).view(spec.shape)
        for (start, end), (_, spec) in zip(spans, items, strict=True)
    ]
    return buffer, sizes, views
