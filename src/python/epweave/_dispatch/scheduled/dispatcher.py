"""One expert computes while others' rows arrive and return.

The experts stay in the caller's autograd graph, so hooks, checkpointing and accumulation work as
they do anywhere. Before, between and after them stand `_Step` nodes, chained by an anchor. Each
advances the forward pipeline by one expert, and in reverse advances the backward one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat.torch import after_backward
from ..._errors import refusal
from ..._ranks.channel import Channel
from ..._ranks.placement import Placement
from ..backward import first_order, new_anchor
from ..chunks import ChunkDispatcher, Chunks, ChunkSpec, Reply, ReplySpec, TokenChunk
from ..dispatcher import Combined, LocalBatch
from ..exchange import Exchange
from ..packing import Spec
from ..replies import Guesses, announce, as_replies, combine_route, traffic_of, widest
from ..timeline import WAIT, Untimed
from .image import compile_graph
from .pipeline import Item, OptionalTensors, PipelinedExchange, Program, Transfers


class Schedule(NamedTuple):
    forward: Program
    backward: Program


class _Metadata(NamedTuple):
    trip: _Trip
    pipeline: PipelinedExchange
    chunks: Chunks
    # Filled in as the batches are taken:
    replies: dict[int, Reply]  # This rank's experts', by place in `incoming`.
    came: list[Tensor]  # The first tensor of each reply from another rank.


class ScheduledDispatcher(ChunkDispatcher):
    per_expert = True

    def __init__(self) -> None:
        self._slots: tuple[int, ...] = ()
        self._guesses = Guesses()
        self._connected = False

    def prepare(self, placement: Placement, channel: Channel) -> Schedule:
        self._slots = placement.local_numbers
        forward, backward = (
            Program(compile_graph(f"expert-{direction}", placement, channel.rank))
            for direction in Schedule._fields
        )
        assert [*forward.compute_at] == [*reversed(backward.compute_at)], "autograd goes in reverse"
        return Schedule(forward, backward)

    def dispatch(
        self, exchange: Exchange, tokens: Sequence[TokenChunk], after: Tensor | None
    ) -> tuple[Iterator[LocalBatch], _Metadata]:
        me, chunks = exchange.channel.rank, Chunks.of(exchange, tokens)
        if not self._connected and exchange.device.type != "cpu":
            # NCCL needs every rank in a group's first call, and a batch may leave some out.
            dist.all_reduce(torch.zeros(1, device=exchange.device), group=exchange.channel.group)
        self._connected = True

        program = exchange.timeline.call.runtime_config.forward
        # By local expert: each chunk's place in `incoming`, and for this rank's own in `outgoing`.
        expected: list[list[tuple[int, int]]] = [[] for _ in range(max(len(program.computes), 1))]
        own = (at for at, chunk in enumerate(chunks.outgoing) if chunk.peer == me)
        for place, spec in enumerate(chunks.incoming):
            expected[self._slot(spec.expert)].append((place, next(own) if spec.peer == me else -1))
        rows = [sum(chunks.incoming[place].rows for place, _ in entries) for entries in expected]
        transfers = self._transfers(exchange, *_travelling(chunks, me))
        if chunks.replies is not None:
            coming = (
                r for r, c in zip(chunks.replies, chunks.outgoing, strict=True) if c.peer != me
            )
            for item, reply in zip(transfers.coming, coming, strict=True):
                (item.spec,) = reply.specs
        guessed = chunks.replies is None
        pipeline = PipelinedExchange(exchange, program, transfers, "reply", rows, guessed=guessed)
        trip = _Trip(exchange, pipeline, rows, after, guessed=guessed)
        metadata = _Metadata(trip, pipeline, chunks, {}, [])
        return _batches(metadata, [expected[t.local_expert] for t in program.computes]), metadata

    def combine(self, metadata: _Metadata) -> Combined:
        """The pipeline has done that already, but for replies of more than one tensor."""
        trip, pipeline, chunks, replies, arrived = metadata
        exchange, me = trip.exchange, trip.exchange.channel.rank
        if chunks.replies is None:
            served, sent = _travelling(chunks, me)
            self._learn(exchange, served, pipeline.transfers.returning, own=False)
            self._learn(exchange, sent, pipeline.transfers.coming, own=True)
        came, anchor = [Reply((tensor,)) for tensor in arrived], trip.land()
        answers = [(spec.peer, replies[place]) for place, spec in enumerate(chunks.incoming)]
        if pipeline.has_more:
            came, anchor = _send_the_rest(exchange, chunks, answers, came, anchor)
        theirs, mine = iter(came), (reply for peer, reply in answers if peer == me)
        return Combined([next(mine if c.peer == me else theirs) for c in chunks.outgoing], anchor)

    def _slot(self, expert: int | None) -> int:
        return 0 if expert is None else self._slots[expert]  # None is for all experts at once.

    def _transfers(
        self, exchange: Exchange, served: Sequence[ChunkSpec], sent: Sequence[ChunkSpec]
    ) -> Transfers:
        transfers = Transfers([], [], [], [])
        for own, chunks, out, back in (
            (False, served, transfers.arriving, transfers.returning),
            (True, sent, transfers.leaving, transfers.coming),
        ):
            for chunk in chunks:
                slot, peer, rows = self._slot(chunk.expert), chunk.peer, chunk.rows
                # Rows are counted with the hidden states, which have them in backward too.
                given = chunk.specs.index(widest(chunk))
                out += [
                    Item(slot, peer, rows * (at == given), s) for at, s in enumerate(chunk.specs)
                ]
                (guess,) = self._guesses.guess(exchange, chunk, own=own).specs
                back.append(Item(slot, peer, rows, guess))
        return transfers

    def _learn(
        self, exchange: Exchange, chunks: Sequence[ChunkSpec], items: Sequence[Item], *, own: bool
    ) -> None:
        for chunk, item in zip(chunks, items, strict=True):
            assert item.spec is not None
            self._guesses.learn(exchange, chunk, ReplySpec((item.spec,)), own=own)


def _travelling(chunks: Chunks, me: int) -> tuple[list[ChunkSpec], list[ChunkSpec]]:
    """Those that this rank serves for others, and those that it sends to them."""
    served = [spec for spec in chunks.incoming if spec.peer != me]
    return served, [chunk.spec() for chunk in chunks.outgoing if chunk.peer != me]


def _batches(
    metadata: _Metadata, expected: Sequence[list[tuple[int, int]]]
) -> Iterator[LocalBatch]:
    """One for each expert. Its results leave when the next is asked for."""
    trip, pipeline, chunks, replies, came = metadata
    me = trip.exchange.channel.rank
    arrived = iter(trip.step([t for c in chunks.outgoing if c.peer != me for t in c.tensors]))
    for entries in expected:
        batch = LocalBatch([], results=[])
        for place, at in entries:
            spec = chunks.incoming[place]
            tensors = itertools.islice(arrived, len(spec.specs))
            batch.tokens.append(chunks.outgoing[at] if at >= 0 else spec.filled(tuple(tensors)))
        # The other ranks are waiting for this one's transfers, so an error must wait for the end.
        if entries and pipeline.error is None:
            yield batch
            pipeline.error = batch.error
        replies.update(zip((place for place, _ in entries), batch.results, strict=False))
        returning = [replies.get(place) for place, at in entries if at < 0]
        pipeline.has_more |= any(reply and reply.structure for reply in returning)
        arrived = iter(trip.step([reply and reply.tensors[0] for reply in returning]))
    came += arrived


def _send_the_rest(
    exchange: Exchange,
    chunks: Chunks,
    answers: Sequence[tuple[int, Reply]],
    came: Sequence[Reply],
    after: Tensor | None,
) -> tuple[list[Reply], Tensor | None]:
    """Only a reply's first tensor is scheduled. Any others follow in one all-to-all."""
    me = exchange.channel.rank
    exchange = replace(exchange, timeline=Untimed())
    rest = [(peer, r._replace(tensors=r.tensors[1:])) for peer, r in answers if peer != me]
    sends = [(peer, reply.spec(exchange.backward)) for peer, reply in rest]
    owners = [chunk.peer for chunk in chunks.outgoing if chunk.peer != me]
    specs = announce(exchange, sends, owners)
    receives = list(zip(owners, specs, strict=True))
    route = combine_route(exchange, traffic_of(exchange, chunks), sends, receives)
    arrived, anchor = route.transfer([t for _, reply in rest for t in reply.tensors], after)
    pairs = zip(came, as_replies(arrived, specs), strict=True)
    return [Reply(first.tensors + more.tensors, more.structure) for first, more in pairs], anchor


class _Trip:
    """An exchange's forward pipeline, and then any backward ones over the same transfers."""

    def __init__(
        self,
        exchange: Exchange,
        pipeline: PipelinedExchange,
        rows: list[int],
        after: Tensor | None,
        *,
        guessed: bool,
    ) -> None:
        self.pipeline: PipelinedExchange | None = pipeline
        self.exchange = exchange
        self._schedule: Schedule = exchange.timeline.call.runtime_config
        self._rows = rows
        self._transfers = pipeline.transfers
        self._guessed = guessed
        self._anchor = exchange.first_anchor(after) if exchange.backward else after

    def step(self, tensors: OptionalTensors) -> list[Tensor]:
        assert self.pipeline is not None
        if not self._guessed:
            for item, tensor in zip(self.pipeline.awaited, tensors, strict=True):
                item.spec = None if tensor is None else Spec.of(tensor)
        if not self.exchange.backward:
            return _tensors_of(self.pipeline.advance(tensors))
        self._anchor, *arrived = _Step.apply(self, self._anchor, *tensors)
        return arrived

    def land(self) -> Tensor | None:
        """Lets go of the tensors, since the graph keeps this object."""
        self._transfers = Transfers(*([item.bare() for item in leg] for leg in self._transfers))
        anchor, self._anchor, self.pipeline = self._anchor, None, None
        return anchor

    def step_back(self, grads: OptionalTensors, *, first: bool) -> list[Tensor | None]:
        timeline = self.exchange.timeline
        try:
            if first:
                self.pipeline = self._turn_back(grads)
            elif self.pipeline is None:
                raise refusal(
                    self.exchange.label,
                    "a value inside an expert reaches the loss, but the block's result does not",
                    'Use executor="collective"',
                )
            arrived = [item.tensor for item in self.pipeline.advance(grads)]
        except BaseException:
            self.pipeline = None
            timeline.call.cancel()
            raise
        if self.pipeline.landed:
            self.pipeline = None
            timeline.call.complete()
        return arrived

    def _turn_back(self, grads: OptionalTensors) -> PipelinedExchange:
        exchange, forward = self.exchange, self._transfers
        for callback in exchange.before_backward:
            callback()
        exchange.timeline.begin_backward(exchange.device, exchange.serial)
        exchange.timeline.enter(WAIT)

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
        # Only the last saves its anchor, so checkpointing repeats the whole exchange at the start.
        return new_anchor(ctx, anchor) if ctx.last else anchor.new_empty(0), *_tensors_of(items)

    @staticmethod
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> Any:
        trip: _Trip = ctx.trip
        sources = *ctx.saved_tensors, *grads
        with torch.no_grad():
            results = trip.step_back(grads, first=ctx.last)
        return (
            None,
            None,
            *first_order(trip.exchange.channel, trip.exchange.label, results, sources),
        )
