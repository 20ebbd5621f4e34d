"""The scheduled executor: one expert computes while others' rows arrive and return.

The experts stay in the caller's autograd graph, so hooks, checkpointing and accumulation work as
they do anywhere. Before, between and after them stand `_Step` nodes, chained by a token. Each
advances the forward flight by one expert, and in reverse advances the backward one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._errors import refusal
from .._experts.exchange import Delivery, Exchange, Parcel, Spec
from .._experts.watch import WAIT
from .._ranks.channel import Channel
from .._ranks.placement import Placement
from .flight import Flight, Item, Legs, Program, Tensors
from .image import compile_graph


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

    def run(self, exchange: Exchange) -> Delivery:
        me = exchange.channel.rank
        if not self._connected and exchange.device.type != "cpu":
            # NCCL needs every rank in a group's first call, and a batch may leave some out.
            dist.all_reduce(torch.zeros(1, device=exchange.device), group=exchange.channel.group)
        self._connected = True

        program = exchange.watch.call.runtime_config.forward
        expected: list[list[Any]] = [[] for _ in range(max(len(program.computes), 1))]
        own = (at for at, parcel in enumerate(exchange.outgoing) if parcel.peer == me)
        for entry in exchange.incoming:
            expected[self._slot(entry.expert)].append(
                (entry, next(own) if entry.peer == me else -1)
            )
        rows = [sum(entry.rows for entry, _ in entries) for entries in expected]
        legs, routes = self._legs(exchange)
        flight = Flight(exchange, program, legs, "reply", rows, guessed=exchange.replies is None)
        trip = _Trip(exchange, flight, rows)

        results: dict[int, Tensor] = {}
        leaving = [t for parcel in exchange.outgoing if parcel.peer != me for t in parcel.tensors]
        arrived = iter(trip.step(leaving))
        for task in program.computes:
            entries = expected[task.local_expert]
            parcels = [
                exchange.outgoing[at]
                if at >= 0
                else Parcel(e.peer, e.expert, tuple(next(arrived) for _ in e.specs), e.rows)
                for e, at in entries
            ]
            outputs = list(zip(entries, _serve(exchange, flight, parcels), strict=True))
            results.update((at, y) for (_, at), y in outputs if at >= 0 and y is not None)
            arrived = iter(trip.step([y for (_, at), y in outputs if at < 0]))

        if exchange.replies is None:
            for (route, given), item in zip(routes, legs.returning + legs.coming, strict=True):
                self._learn(route, given, item.spec)
        return Delivery(
            [
                results[at] if p.peer == me else next(arrived)
                for at, p in enumerate(exchange.outgoing)
            ],
            trip.land(),
        )

    def _slot(self, expert: int | None) -> int:
        return 0 if expert is None else self._slots[expert]  # None is for all experts at once.

    def _legs(self, exchange: Exchange) -> tuple[Legs, list[tuple[Any, Spec]]]:
        """Also gives the route and the input of each item that returns, then of each that comes."""
        me = exchange.channel.rank
        legs, routes = Legs([], [], [], []), []

        def add(out: list[Item], back: list[Item], parcel: Any, specs: Sequence[Spec]) -> None:
            slot, peer, rows = self._slot(parcel.expert), parcel.peer, parcel.rows
            # A parcel's rows are counted with its largest tensor, which has them in backward too.
            widest = max(range(len(specs)), key=lambda at: specs[at].shape[-1:])
            out += [Item(slot, peer, rows * (at == widest), spec) for at, spec in enumerate(specs)]
            given = specs[widest]
            route = back is legs.coming, peer, parcel.expert, given.shape[-1:], given.dtype
            routes.append((route, given))
            back.append(Item(slot, peer, rows, self._guess(route, given)))

        for entry in exchange.incoming:
            if entry.peer != me:
                add(legs.arriving, legs.returning, entry, entry.specs)
        for at, parcel in enumerate(exchange.outgoing):
            if parcel.peer != me:
                add(legs.leaving, legs.coming, parcel, [Spec.of(t) for t in parcel.tensors])
                if exchange.replies is not None:
                    legs.coming[-1].spec = exchange.replies[at]
        return legs, routes

    def _guess(self, route: tuple[Any, ...], given: Spec) -> Spec | None:
        habit = self._habits.get(route, (given.shape[-1:], given.dtype))
        return None if habit is None else Spec(given.shape[:-1] + habit[0], habit[1], False)

    def _learn(self, route: tuple[Any, ...], given: Spec, reply: Spec | None) -> None:
        lead = given.shape[:-1]
        if reply is not None and reply.shape[: len(lead)] == lead:
            self._habits[route] = reply.shape[len(lead) :], reply.dtype
        else:
            self._habits[route] = None


def _serve(exchange: Exchange, flight: Flight, parcels: list[Parcel]) -> Tensors:
    if exchange.replies is not None:
        return exchange.serve(parcels)
    # The other ranks are waiting for this one's transfers, so an error must wait for the end.
    if flight.error is None:
        try:
            return exchange.serve(parcels)
        except Exception as error:
            flight.error = error
    return [None] * len(parcels)


class _Trip:
    """An exchange's forward flight, and then any backward flights over the same legs."""

    def __init__(self, exchange: Exchange, flight: Flight, rows: list[int]) -> None:
        self.flight: Flight | None = flight
        self._exchange = exchange.without_rows()
        self._schedule: Schedule = exchange.watch.call.runtime_config
        self._rows = rows
        self._legs = flight.legs
        self._token: Tensor | None = None
        if exchange.backward:
            self._token = torch.empty(0, device=exchange.device, requires_grad=True)

    def step(self, tensors: Tensors) -> list[Tensor]:
        assert self.flight is not None
        if self._exchange.replies is not None:
            for item, tensor in zip(self.flight.awaited, tensors, strict=True):
                item.spec = None if tensor is None else Spec.of(tensor)
        if self._token is None:
            return _tensors_of(self.flight.advance(tensors))
        self._token, *arrived = _Step.apply(self, self._token, *tensors)
        return arrived

    def land(self) -> Tensor | None:
        """Lets go of the tensors, since the graph keeps this object."""
        self._legs = Legs(*([item.bare() for item in leg] for leg in self._legs))
        token, self._token, self.flight = self._token, None, None
        return token

    def step_back(self, grads: Tensors, *, first: bool) -> list[Tensor | None]:
        watch = self._exchange.watch
        try:
            if first:
                self.flight = self._turn_back(grads)
            elif self.flight is None:
                raise refusal(
                    self._exchange.label,
                    "a value inside an expert reaches the loss, but the block's result does not",
                    'Use executor="collective"',
                )
            arrived = [item.tensor for item in self.flight.advance(grads)]
        except BaseException:
            self.flight = None
            watch.call.cancel()
            raise
        if self.flight.landed:
            self.flight = None
            watch.call.complete()
        return arrived

    def _turn_back(self, grads: Tensors) -> Flight:
        exchange, forward = self._exchange, self._legs
        exchange.before_backward()
        exchange.watch.begin_backward(exchange.device, exchange.serial)
        exchange.watch.enter(WAIT)

        # A gradient that is None here must stay None there, so the header says which exist.
        leaving = [i.bare(g is not None) for i, g in zip(forward.coming, grads, strict=True)]
        exists: list[list[bool]] = [[] for _ in range(exchange.channel.size)]
        for item in leaving:
            exists[item.peer].append(item.spec is not None)
        meeting = exchange.channel.meet(exchange.header("backward of combine"), exists)
        flags = [iter(part) for part in meeting.private]
        arriving = [item.bare(next(flags[item.peer])) for item in forward.returning]

        legs = Legs(
            leaving,
            arriving,
            _likely_gradients(forward.arriving, arriving),
            _likely_gradients(forward.leaving, leaving),
        )
        # `torch.autograd.grad` skips the steps that lead to nothing it was asked for.
        torch.autograd.Variable._execution_engine.queue_callback(self._finish_skipped_steps)
        program = self._schedule.backward
        return Flight(exchange, program, legs, "backward of dispatch", self._rows, guessed=True)

    def _finish_skipped_steps(self) -> None:
        while self.flight is not None:
            self.step_back([None] * len(self.flight.awaited), first=False)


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
    def forward(ctx: Any, trip: _Trip, token: Tensor, *tensors: Tensor | None) -> Any:
        assert trip.flight is not None
        items = trip.flight.advance(tensors)
        ctx.trip, ctx.last = trip, trip.flight.landed
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *_tensors_of([item for item in items if item.spec and not item.spec.requires_grad])
        )
        if (
            ctx.last
        ):  # So that checkpointing repeats the whole exchange, and before backward starts.
            ctx.save_for_backward(token.new_empty(0))
        return token.new_empty(0), *_tensors_of(items)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _token: Tensor | None, *grads: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        return None, None, *ctx.trip.step_back(grads, first=ctx.last)
