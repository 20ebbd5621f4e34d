"""Runs one direction of one exchange, task by task, in the order that an image gives.

Tensors go out to their experts, and one set comes back. Forward these are rows and results, and
backward the gradients of results and of rows. Nothing here knows about autograd.

A receive must be posted with its size, before the expert has run. Where only the expert can say
what it returns, both ends work from the same guess. A wrong guess is met with filler, and the
true tensor follows once the ranks have compared notes at the end.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..exchange import Exchange
from ..packing import Spec
from ..timeline import COMBINE, COMPUTE, DISPATCH, WAIT
from .image import COMBINE_FILL, DISPATCH_FILL, NONE, RuntimeConfig, Task
from .p2p import Messages

OptionalTensors = Sequence[Tensor | None]


class Round(NamedTuple):
    """The transfers for the experts at one position on their ranks. They are one batch."""

    fill: int
    slot: int
    tasks: tuple[Task, ...]


class Program:
    """An image's queues, with the transfers cut into rounds that are the same on every rank."""

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config
        *transfers, self.terminator = config.vector_queue
        self.computes = config.matrix_queue
        self.compute_at = {task.local_expert: task for task in self.computes}
        runs = itertools.groupby(transfers, lambda t: (config.fills[t.operator], t.local_expert))
        self.tasks = {key: tuple(run) for key, run in runs}
        # A rank with fewer experts than others has rounds of combine in which it only receives.
        slots = [slot for fill, slot in self.tasks if fill == DISPATCH_FILL]
        self.rounds = [
            Round(fill, slot, self.tasks.get((fill, slot), ()))
            for fill in (DISPATCH_FILL, COMBINE_FILL)
            for slot in slots
        ]


@dataclass(slots=True)
class Item:
    """One tensor that travels between this rank and another."""

    slot: int
    peer: int
    rows: int  # Its chunk's, counted on one of the chunk's tensors.
    spec: Spec | None  # None if nothing travels.
    tensor: Tensor | None = None

    def bare(self, exists: bool = True) -> Item:
        return Item(self.slot, self.peer, self.rows, self.spec if exists else None)


class Transfers(NamedTuple):
    """For each peer, a list here pairs up in order with its opposite there."""

    leaving: list[Item]  # From this rank's batch, to become `arriving` there.
    arriving: list[Item]
    returning: list[Item]  # From this rank's experts, to become `coming` there.
    coming: list[Item]


class PipelinedExchange:
    def __init__(
        self,
        exchange: Exchange,
        program: Program,
        transfers: Transfers,
        name: str,
        rows: Sequence[int],
        *,
        guessed: bool,
    ) -> None:
        """`rows` is by local expert. With `guessed`, the specs for the return may be wrong."""
        self.transfers = transfers
        self.error: Exception | None = None  # An expert's, to be shared when notes are compared.
        # Whether a reply here is more than the one tensor that travels; once landed, one anywhere.
        self.has_more = False
        self.landed = False
        self._exchange = exchange
        self._program = program
        self._header = exchange.header(name)
        self._rows = rows
        self._guessed = guessed
        self._counters: dict[int, int] = exchange.timeline.call.counters
        self._counters.clear()
        self._rounds = deque(program.rounds)
        # By counter: the batches that will advance it on arrival, and for how many tasks.
        self._expected: dict[int, list[tuple[Messages, int]]] = defaultdict(list)
        self._batches: list[Messages] = []
        self._leaving, self._arriving, self._returning, self._coming = map(_by_slot, transfers)
        self._tasks: Generator[list[Item], None, None] | None = None
        self.awaited = transfers.leaving  # What the next `advance` must be given.

    def advance(self, tensors: OptionalTensors) -> list[Item]:
        """Takes what is `awaited`, and runs up to the next expert, whose arrivals it returns.

        After the last expert it returns `transfers.coming`, and the pipeline has landed.
        """
        for item, tensor in zip(self.awaited, tensors, strict=True):
            item.tensor = tensor
        self._tasks = self._tasks or self._run()
        # Outside inference mode, so that what arrives has the version counter that guards read.
        with torch.inference_mode(False), torch.no_grad():
            arrived = next(self._tasks, None)
        self.landed = arrived is None
        return self.transfers.coming if arrived is None else arrived

    def _run(self) -> Generator[list[Item], None, None]:
        timeline = self._exchange.timeline
        for task in self._program.computes:
            self._post_ready_rounds()
            timeline.enter(WAIT, task.expert)
            self._await(task.wait_event)
            timeline.enter(COMPUTE, task.expert, self._rows[task.local_expert])
            self.awaited = self._returning[task.local_expert]
            yield self._arriving[task.local_expert]
            self._signal(task.signal_event)
        self._post_ready_rounds()
        timeline.enter(WAIT)
        self._await(self._program.terminator.wait_event)
        for batch in self._batches:
            batch.await_all()
        if self._guessed:
            self._settle()

    def _signal(self, event: int, tasks: int = 1) -> None:
        step = self._program.config.event_increment
        self._counters[event] = self._counters.get(event, 0) + tasks * step

    def _has_fired(self, event: int) -> bool:
        thresholds = self._program.config.thresholds
        return event == NONE or self._counters.get(event, 0) >= thresholds[event]

    def _await(self, event: int) -> None:
        """A sender cannot reach this rank's counters, so its signal is counted on arrival."""
        for batch, tasks in self._expected.pop(event, ()):
            batch.await_arrivals()
            self._signal(event, tasks)
        assert self._has_fired(event), f"nothing more can advance counter {event}"

    def _post_ready_rounds(self) -> None:
        while self._rounds and all(self._has_fired(t.wait_event) for t in self._rounds[0].tasks):
            self._post(*self._rounds.popleft())

    def _post(self, fill: int, slot: int, tasks: Sequence[Task]) -> None:
        program = self._program
        compute = program.compute_at.get(slot)
        if fill == DISPATCH_FILL:
            stage, expert, sends, receives = DISPATCH, None, self._leaving, self._arriving
            event, opposite = compute.wait_event if compute else NONE, COMBINE_FILL
        else:
            stage, sends, receives = COMBINE, self._returning, self._coming
            expert = compute.expert if compute else None
            event, opposite = program.terminator.wait_event, DISPATCH_FILL
        if self._exchange.timeline.call.observer is not None:
            self._enter(stage, expert, sends[slot])

        batch = Messages(self._exchange, self._header)
        # Whoever this rank would answer in the opposite round has a task in this one.
        senders = program.tasks.get((opposite, slot), ())
        self._fill(batch, sends[slot], receives[slot], [task.peer for task in tasks])
        self._expected[event].append((batch, len(senders)))
        self._batches.append(batch)

    def _enter(self, stage: str, expert: int | None, sends: Sequence[Item]) -> None:
        moved = [(item.rows, item.spec.nbytes) for item in sends if item.spec is not None]
        self._exchange.timeline.enter(
            stage, expert, sum(rows for rows, _ in moved), sum(size for _, size in moved)
        )

    def _fill(
        self, batch: Messages, sends: Sequence[Item], receives: Sequence[Item], peers: Sequence[int]
    ) -> None:
        for peer, items in _by_peer(receives).items():
            tensors = batch.receive(peer, [item.spec for item in items if item.spec])
            for item, tensor in zip(items, tensors, strict=True):
                item.tensor = tensor
        messages = _by_peer(sends)
        for peer in peers:
            if peer in messages:
                batch.send(peer, [self._payload(item) for item in messages[peer]])
        batch.post()

    def _payload(self, item: Item) -> Tensor:
        assert item.spec is not None
        if item.tensor is not None and _fits(item.spec, Spec.of(item.tensor)):
            return item.tensor
        return torch.zeros(item.spec.shape, dtype=item.spec.dtype, device=self._exchange.device)

    def _settle(self) -> None:
        """Replaces each guess with the truth, and sends what a wrong one left behind."""
        exchange = self._exchange
        channel = exchange.channel
        if self.error is not None:
            channel.fail(exchange.label, self.error)
        notes: list[list[Spec | None]] = [[] for _ in range(channel.size)]
        sends, receives = [], []
        for item in self.transfers.returning:
            true = None
            if (tensor := item.tensor) is not None:
                needs_grad = tensor.requires_grad and exchange.backward
                true = Spec(tuple(tensor.shape), tensor.dtype, needs_grad)
            notes[item.peer].append(true)
            if _correct(item, true):
                sends.append(item)
        headers = channel.sync_header(self._header._replace(body=self.has_more or None), notes)
        self.has_more = any(header and header.body for header in headers.headers)
        theirs = [iter(part or ()) for part in headers.private]
        for item in self.transfers.coming:
            if _correct(item, next(theirs[item.peer])):
                receives.append(item)
            elif item.spec is None:
                item.tensor = None
        if sends or receives:
            self._enter(COMBINE, None, sends)
            batch = Messages(exchange, self._header)
            self._fill(batch, sends, receives, range(channel.size))
            batch.await_all()


def _fits(guess: Spec | None, true: Spec) -> bool:
    return guess is not None and guess[:2] == true[:2]


def _correct(item: Item, true: Spec | None) -> bool:
    """Sets the item's spec, and says whether its tensor has yet to travel."""
    guess, item.spec = item.spec, true
    return true is not None and not _fits(guess, true)


def _by_slot(items: Sequence[Item]) -> dict[int, list[Item]]:
    slots = defaultdict(list)
    for item in items:
        slots[item.slot].append(item)
    return slots


def _by_peer(items: Sequence[Item]) -> dict[int, list[Item]]:
    peers = defaultdict(list)
    for item in items:
        if item.spec is not None:
            peers[item.peer].append(item)
    return peers
