"""Dispatch and combine for rows in one buffer: one all-to-all each, whatever the group's size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ranks.channel import Header
from .._routing.signature import Counts, Permutation
from .backward import OPPOSITE, first_order, going_back, new_anchor
from .dispatcher import Announcement, Combined, LocalBatch, Rows, TokenDispatcher
from .exchange import Exchange
from .headers import Call, CallSettings, Way
from .packing import Spec, pack_rows, row_spec, unpack_rows
from .timeline import COMBINE, DISPATCH, WAIT


class Splits(NamedTuple):
    """By rank."""

    rows: list[int]
    tokens: list[int]  # What the experts compute: a row counts once for each of its experts there.

    @classmethod
    def of(cls, counts: Counts) -> Splits:
        return cls([line[0] for line in counts], [sum(line[1:]) for line in counts])


class DispatchMetadata(NamedTuple):
    """What `combine` needs to undo a `dispatch`."""

    exchange: Exchange
    batch: LocalBatch
    sent: Splits
    received: Splits
    anchor: Tensor | None = None


class AllToAllDispatcher(TokenDispatcher):
    way = Way.ALL_TO_ALL

    def announce(
        self, settings: CallSettings, tokens: Permutation, rank: int, ranks: int
    ) -> Announcement:
        call = Call(settings, self.way, tuple(map(row_spec, tokens.columns)))
        return Announcement(call, tokens.counts)

    def dispatch(
        self, exchange: Exchange, tokens: Permutation | None, after: Tensor | None
    ) -> tuple[list[LocalBatch], DispatchMetadata]:
        """Sends each rank its run of every column: (S, ...) leaves, and (R, ...) arrives."""
        held, device = exchange.placement.held, exchange.device
        specs = [
            alike[0]._replace(requires_grad=any(spec.requires_grad for spec in alike))
            for alike in zip(*(call.columns for call in exchange.calls), strict=True)
        ]
        nothing = [[0] * (1 + len(experts)) for experts in held]
        if tokens:
            columns, counts = tokens.columns, tokens.counts
        else:
            empty = (
                torch.empty((0, *spec.shape), dtype=spec.dtype, device=device) for spec in specs
            )
            columns, counts = tuple(empty), nothing
        pairs = zip(held, counts, strict=True)
        exchange.note_loads(n for own, line in pairs for n in zip(own, line[1:], strict=True))
        coming = [line or nothing[exchange.channel.rank] for line in exchange.headers.counts]
        sent, received = Splits.of(counts), Splits.of(coming)
        route = _Route(exchange, DISPATCH, specs, sent, received)
        arrived, anchor = _transfer(route, columns, after)
        batch = LocalBatch(Rows(arrived, coming, range(len(coming))))
        return [batch], DispatchMetadata(exchange, batch, sent, received, anchor)

    def combine(self, metadata: DispatchMetadata) -> Combined:
        """Sends each result back the way that its row came: (R, ...) becomes (S, ...)."""
        exchange, batch, sent, received, after = metadata
        if batch.error is not None:
            exchange.channel.fail(exchange.label, batch.error)
        if exchange.result is None:  # Another rank's experts may have raised.
            exchange.timeline.enter(WAIT)
            exchange.channel.sync_header(exchange.header("reply"))
        rows: Tensor = batch.results
        spec = Spec(
            tuple(rows.shape[1:]), rows.dtype, rows.is_floating_point() or rows.is_complex()
        )
        route = _Route(exchange, COMBINE, [spec], received, sent)
        (returned,), anchor = _transfer(route, [rows], after)
        return Combined(returned, anchor)


class _Route(NamedTuple):
    exchange: Exchange
    stage: str
    specs: Sequence[Spec]
    out: Splits
    back: Splits


def _transfer(
    route: _Route, columns: Sequence[Tensor], after: Tensor | None
) -> tuple[list[Tensor], Tensor | None]:
    exchange = route.exchange
    if exchange.channel.size == 1:  # Only the anchor is needed.
        route, kept, columns = route._replace(specs=()), list(columns), ()
    else:
        kept = []
    if not exchange.backward:
        return kept + _move(route, exchange.header(route.stage), columns), after
    anchor, *arrived = _AllToAll.apply(route, exchange.first_anchor(after), *columns)
    return kept + arrived, anchor


def _move(route: _Route, header: Header, columns: Sequence[Tensor]) -> list[Tensor]:
    exchange, stage, specs, out, back = route
    channel = exchange.channel
    if exchange.timeline.call.observer is not None:
        rows, tokens = (sum(each) - each[channel.rank] for each in out)
        exchange.timeline.enter(stage, rows=tokens, size=rows * sum(spec.nbytes for spec in specs))
    if not columns:
        return []
    # Outside inference mode, so that what arrives has the version counter that guards read.
    with torch.inference_mode(False), torch.no_grad():
        outbox = pack_rows(columns)
        inbox = outbox.new_empty(sum(back.rows), outbox.shape[1])
        with channel.waiting(header):
            channel.transport.all_to_all(inbox, outbox, back.rows, out.rows)
        return unpack_rows(inbox, specs)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, after: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
        ctx.route = route
        arrived = _move(route, route.exchange.header(route.stage), columns)
        pairs = zip(arrived, route.specs, strict=True)
        ctx.mark_non_differentiable(*(column for column, spec in pairs if not spec.requires_grad))
        return new_anchor(ctx, after), *arrived

    @staticmethod
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        (anchor,) = ctx.saved_tensors
        route: _Route = ctx.route
        exchange = route.exchange
        with going_back(exchange, route.stage, sum(route.out.tokens)):
            results = _move_back(route, grads)
        return None, None, *first_order(exchange.channel, exchange.label, results, (anchor, *grads))


def _move_back(route: _Route, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A gradient that is None travels as -0.0, which adds nothing and needs no header.

    Only a rank whose own is None looks at what came, since that synchronises with the host.
    """
    exchange, stage, specs, out, back = route
    live = [at for at, spec in enumerate(specs) if spec.requires_grad]
    columns = [
        _absent(sum(back.rows), spec, exchange.device) if grad is None else grad
        for grad, spec in zip(grads, specs, strict=True)
        if spec.requires_grad
    ]
    reverse = _Route(exchange, OPPOSITE[stage], [specs[at] for at in live], back, out)
    arrived = _move(reverse, exchange.header(f"backward of {stage}"), columns)
    results: list[Tensor | None] = [None] * len(specs)
    for at, column in zip(live, arrived, strict=True):
        if grads[at] is not None or not _is_absent(column, specs[at]):
            results[at] = column
    return results


def _absent(rows: int, spec: Spec, device: torch.device) -> Tensor:
    return torch.full((rows, *spec.shape), -0.0, dtype=spec.dtype, device=device)


def _is_absent(column: Tensor, spec: Spec) -> bool:
    absent = _absent(len(column), spec, column.device)
    return not len(column) or torch.equal(pack_rows([column]), pack_rows([absent]))
