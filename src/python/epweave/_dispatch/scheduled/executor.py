"""The scheduled executor: one expert computes while others' rows arrive and return.

The experts stay in the caller's autograd graph, so hooks, checkpointing and accumulation work as
they do anywhere. Before, between and after them stand `_Step` nodes, chained by an anchor. Each
advances the forward pipeline by one expert, and in reverse advances the backward one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._compat.torch import after_backward
from ..._errors import refusal
from ..._ranks.channel import Channel
from ..._ranks.placement import Placement
from ..exchange import CombineResult, Exchange, Spec, TokenChunk
from ..watch import WAIT
from .image import compile_graph
from .pipeline import Item, PipelinedExchange, Program, Tensors, Transfers


class Schedule(NamedTuple):
    forward: Program
    backward: Program


class ScheduledExecutor:
    per_expert = True

    def __init__(self) -> None:
        self._slots: tuple[int, ...] = ()
        # What an expert last made of an input's last dimension, and in which dtype. The two ends
        # of a route keep the same entry.
        self._habits: dict[tuple[Any, ...], tuple[tuple[int, ...], torch.dtype] | None] = {}
        self._connected = False

    def prepare(self, placement: Placement, channel: Channel) -> Schedule:
        self._slots = placement.local_numbers
        forward, backward = (
            Program(compile_graph(f"expert-{direction}", placement, channel.rank))
            for direction in Schedule._fields
        )
        assert [*forward.compute_at] == [*reversed(backward.compute_at)], "autograd goes in reverse"
        return Schedule(forward, backward)

    def run(self, exchange: Exchange) -> CombineResult:
        me = exchange.channel.rank
        if not self._connected and exchange.device.type != "cpu":
            # NCCL needs every rank in a group's first call, and a batch may leave some out.
            dist.all_reduce(torch.zeros(1, device=exchange.device), group=exchange.channel.group)
        self._connected = True

        program = exchange.watch.call.runtime_config.forward
        expected: list[list[Any]] = [[] for _ in range(max(len(program.computes), 1))]
        own = (at for at, chunk in enumerate(exchange.outgoing) if chunk.peer == me)
        for entry in exchange.incoming:
            expected[self._slot(entry.expert)].append(
                (entry, next(own) if entry.peer == me else -1)
            )
        rows = [sum(entry.rows for entry, _ in entries) for entries in expected]
        transfers, routes = self._transfers(exchange)
        pipeline = PipelinedExchange(
            exchange, program, transfers, "reply", rows, guessed=exchange.replies is None
        )
        trip = _Trip(exchange, pipeline, rows)

        results: dict[int, Tensor] = {}
        leaving = [t for chunk in exchange.outgoing if chunk.peer != me for t in chunk.tensors]
        arrived = iter(trip.step(leaving))
        for task in program.computes:
            entries = expected[task.local_expert]
            chunks = [
                exchange.outgoing[at]
                if at >= 0
                else TokenChunk(e.peer, e.expert, tuple(next(arrived) for _ in e.specs), e.rows)
                for e, at in entries
            ]
            outputs = list(zip(entries, _serve(exchange, pipeline, chunks), strict=True))
            results.update((at, y) for (_, at), y in outputs if at >= 0 and y is not None)
            arrived = iter(trip.step([y for (_, at), y in outputs if at < 0]))

        if exchange.replies is None:
            for (route, given), item in zip(
                routes, transfers.returning + transfers.coming, strict=True
            ):
                self._learn(route, given, item.spec)
        return CombineResult(
            [
                results[at] if p.peer == me else next(arrived)
                for at, p in enumerate(exchange.outgoing)
            ],
            trip.land(),
        )

    def _slot(self, expert: int | None) -> int:
        return 0 if expert is None else self._slots[expert]  # None is for all experts at once.

    def _transfers(self, exchange: Exchange) -> tuple[Transfers, list[tuple[Any, Spec]]]:
        """Also gives the route and the input of each item that returns, then of each that comes."""
        me = exchange.channel.rank
        transfers, routes = Transfers([], [], [], []), []

        def add(out: list[Item], back: list[Item], chunk: Any, specs: Sequence[Spec]) -> None:
            slot, peer, rows = self._slot(chunk.expert), chunk.peer, chunk.rows
            # A chunk's rows are counted with its largest tensor, which has them in backward too.
            widest = max(range(len(specs)), key=lambda at: specs[at].shape[-1:])
            out += [Item(slot, peer, rows * (at == widest), spec) for at, spec in enumerate(specs)]
            given = specs[widest]
            route = back is transfers.coming, peer, chunk.expert, given.shape[-1:], given.dtype
            routes.append((route, given))
            back.append(Item(slot, peer, rows, self._guess(route, given)))

        for entry in exchange.incoming:
            if entry.peer != me:
                add(transfers.arriving, transfers.returning, entry, entry.specs)
        for at, chunk in enumerate(exchange.outgoing):
            if chunk.peer != me:
                add(transfers.leaving, transfers.coming, chunk, [Spec.of(t) for t in chunk.tensors])
                if exchange.replies is not None:
                    transfers.coming[-1].spec = exchange.replies[at]
        return transfers, routes

    def _guess(self, route: tuple[Any, ...], given: Spec) -> Spec | None:
        habit = self._habits.get(route, (given.shape[-1:], given.dtype))
        return None if habit is None else Spec(given.shape[:-1] + habit[0], habit[1], False)

    def _learn(self, route: tuple[Any, ...], given: Spec, reply: Spec | None) -> None:
        lead = given.shape[:-1]
        if reply is not None and reply.shape[: len(lead)] == lead:
            self._habits[route] = reply.shape[len(lead) :], reply.dtype
        else:
            self._habits[route] = None


def _serve(exchange: Exchange, pipeline: PipelinedExchange, chunks: list[TokenChunk]) -> Tensors:
    if exchange.replies is not None:
        return exchange.serve(chunks)
    # The other ranks are waiting for this one's transfers, so an error must wait for the end.
    if pipeline.error is None:
        try:
            return exchange.serve(chunks)
        except Exception as error:
            pipeline.error = error
    return [None] * len(chunks)


class _Trip:
    """An exchange's forward pipeline, and then any backward ones over the same transfers."""

    def __init__(self, exchange: Exchange, pipeline: PipelinedExchange, rows: list[int]) -> None:
        self.pipeline: PipelinedExchange | None = pipeline
        self._exchange = exchange.without_rows()
        self._schedule: Schedule = exchange.watch.call.runtime_config
        self._rows = rows
        self._transfers = pipeline.transfers
        self._anchor: Tensor | None = None
        if exchange.backward:
            self._anchor = torch.empty(0, device=exchange.device, requires_grad=True)

    def step(self, tensors: Tensors) -> list[Tensor]:
        assert self.pipeline is not None
        if self._exchange.replies is not None:
            for item, tensor in zip(self.pipeline.awaited, tensors, strict=True):
                item.spec = None if tensor is None else Spec.of(tensor)
        if self._anchor is None:
            return _tensors_of(self.pipeline.advance(tensors))
        self._anchor, *arrived = _Step.apply(self, self._anchor, *tensors)
        return arrived

    def land(self) -> Tensor | None:
        """Lets go of the tensors, since the graph keeps this object."""
        self._transfers = Transfers(*([item.bare() for item in leg] for leg in self._transfers))
        anchor, self._anchor, self.pipeline = self._anchor, None, None
        return anchor

    def step_back(self, grads: Tensors, *, first: bool) -> list[Tensor | None]:
        watch = self._exchange.watch
        try:
            if first:
                self.pipeline = self._turn_back(grads)
            elif self.pipeline is None:
                raise refusal(
                    self._exchange.label,
                    "a value inside an expert reaches the loss, but the block's result does not",
                    'Use executor="collective"',
                )
            arrived = [item.tensor for item in self.pipeline.advance(grads)]
        except BaseException:
            self.pipeline = None
            watch.call.cancel()
            raise
        if self.pipeline.landed:
            self.pipeline = None
            watch.call.complete()
        return arrived

    def _turn_back(self, grads: Tensors) -> PipelinedExchange:
        exchange, forward = self._exchange, self._transfers
        exchange.before_backward()
        exchange.watch.begin_backward(exchange.device, exchange.serial)
        exchange.watch.enter(WAIT)

        # A gradient that is None here must stay None there, so the header says which exist.
        leaving = [i.bare(g is not None) for i, g in zip(forward.coming, grads, strict=True)]
        exists: list[list[bool]] = [[] for _ in range(exchange.channel.size)]
        for item in leaving:
            exists[item.peer].append(item.spec is not None)
        headers = exchange.channel.sync_header(exchange.header("backward of combine"), exists)
        flags = [iter(part) for part in headers.private]
        arriving = [item.bare(next(flags[item.peer])) for item in forward.returning]

        transfers = Transfers(
            leaving,
            arriving,
            _likely_gradients(forward.arriving, arriving),
            _likely_gradients(forward.leaving, leaving),
        )
        # `torch.autograd.grad` skips the steps that lead to nothing it was asked for.
        after_backward(self._finish_skipped_steps)
        program = self._schedule.backward
        return PipelinedExchange(
            exchange, program, transfers, "backward of dispatch", self._rows, guessed=True
        )

    def _finish_skipped_steps(self) -> None:
        while self.pipeline is not None:
            self.step_back([None] * len(self.pipeline.awaited), first=False)


def _likely_gradients(inputs: Sequence[Item], output_grads: Sequence[Item]) -> list[Item]:
    fed = {(item.slot, item.peer) for item in output_grads if item.spec is not None}
    return [
        item.bare(bool(item.spec and item.spec.requires_grad) and (item.slot, item.peer) in fed)
        for item in inputs
    ]


def _tensors_of(items: Sequence[Item]) -> list[Tensor]:
    return [item.tensor for item in items if item.tensor is not None]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, anchor: Tensor, *tensors: Tensor | None) -> Any:
        assert trip.pipeline is not None
        items = trip.pipeline.advance(tensors)
        ctx.trip, ctx.last = trip, trip.pipeline.landed
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *_tensors_of([item for item in items if item.spec and not item.spec.requires_grad])
        )
        if (
            ctx.last
        ):  # So that checkpointing repeats the whole exchange, and before backward starts.
            ctx.save_for_backward(anchor.new_empty(0))
        return anchor.new_empty(0), *_tensors_of(items)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        return None, None, *ctx.trip.step_back(grads, first=ctx.last)
