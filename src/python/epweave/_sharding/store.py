"""This rank's parts of sharded tensors, as the other ranks can ask for them.

An operation cannot tell whether one rank makes it or all, so no read is a collective. A rank asks
the holders for a value by its stamp, and first offers its own part to those who ask the same. If
all make the read, the offers answer it. If not, a holder's thread finds the value for itself.
Either way an answer is the value that was meant, or none.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import math
import struct
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.torch import is_out_of_memory
from .._compat.training import backward_pass_id
from .._errors import ExpertParallelError, refusal
from .._ranks.layout import Layout
from .._ranks.replicas import as_bytes
from .._ranks.server import Request
from .packed import Packed
from .partition import Partition, Window, find_view

# How long a request waits for this rank to make the same read, and a write for a reader to finish.
GRACE = 0.25
_KEPT_SECONDS = 1

PartRecipe = Callable[[int], Tensor]  # Works out a holder's part, from parts that it does have.


class Status(enum.IntEnum):
    UNKNOWN = 0  # It may be behind.
    OFFERED = 1
    FOUND = 2
    OVERWRITTEN = 3
    NEVER = 4  # It lacks the value, and is waiting for the others.
    AMBIGUOUS = 5
    BUSY = 6  # It lacks the value, and is in an earlier read, so it is probably just behind.
    FULL = 7  # It has no room for the copy.


class Memory:
    """What a sharded tensor and its views share: this rank's part, contiguous, and its stamp."""

    __slots__ = (
        *("__weakref__", "arrived_in", "buffer", "depth", "is_mean", "is_pending", "offers"),
        *("partition", "pointed", "recipe", "shape", "sides", "stamp", "stored"),
    )

    def __init__(
        self, local: Tensor | Packed, shape: Sequence[int], partition: Partition, stamp: int
    ) -> None:
        self.stored, self.shape, self.partition = local, tuple(shape), partition
        self.stamp: int = stamp
        self.recipe: PartRecipe | None = None
        self.depth = 0  # Of the recipe.
        self.offers: list[Offer] | None = None
        self.pointed: Any = None  # A weak reference to a whole copy, whose address was asked for.
        self.buffer: Any = None  # Plain memory that it is kept equal to. See `aliases.py`.
        self.arrived_in: int | None = None  # Of a weight: the last pass that gave it a gradient.
        # Of a gradient. See `_training/experts.py`.
        self.is_mean = self.is_pending = False
        self.sides: tuple[Tensor, ...] = ()
        partition.store.memories[id(self)] = self

    @property
    def local(self) -> Tensor:
        """A copy, while the part is quantised."""
        stored = self.stored
        return stored.decoded() if isinstance(stored, Packed) else stored

    @local.setter
    def local(self, part: Tensor) -> None:
        self.stored = part

    def refresh(self) -> None:
        """Before it is used, and after it is written."""
        if self.buffer is not None:
            self.buffer.refresh(self)

    def unpack(self) -> None:
        """Before a write, which could not be kept in a quantised part."""
        self.stored = self.local

    def __del__(self) -> None:
        self.partition.store.overwritten.append(self.stamp)

    def __deepcopy__(self, _: Any) -> Memory:
        """Only torch.distributed.checkpoint copies one by itself, to stage it."""
        return Memory(self.local.to("cpu", copy=True), self.shape, self.partition, self.stamp)

    def check_may_change(self) -> None:
        if self.arrived_in == backward_pass_id() and self.partition.store.layout.data.size() > 1:
            raise early_step("an expert's weight")

    def begin_write(self) -> None:
        self.check_may_change()
        self.unpack()
        store = self.partition.store
        while store.readers and time.monotonic() < max(store.readers.values(), default=0):
            time.sleep(0.005)
        with store.lock:
            store.overwritten.append(self.stamp)
            self.stamp, self.recipe, self.depth, self.pointed = 0, None, 0, None
            for offer in self.offers or ():
                if offer.pending:
                    offer.part = offer.part.clone()
            self.offers = None

    def end_write(self, stamp: int) -> None:
        self.partition.store.note_work(self.local)
        torch.autograd.graph.increment_version(self.local)
        self.stamp = stamp


def early_step(where: str) -> ExpertParallelError:
    cause = "it is stepped during the backward pass, before the gradients have been averaged"
    return refusal(where, cause, "Update the weights after backward(), with another optimizer")


class Offer:
    def __init__(self, part: Tensor) -> None:
        self.part = part
        self.pending: collections.Counter[int] = collections.Counter()  # Reads to come, by rank.


class Reduction(NamedTuple):
    """What a holder can work out of its part, so that only a number travels."""

    kind: int
    order: float = 0.0  # Of a norm.

    def of(self, part: Tensor) -> Tensor:
        """In double precision, or as a long integer."""
        wide = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else None
        if self.kind == NORM:
            found = torch.linalg.vector_norm(part, self.order, dtype=wide)
        else:
            found = part.sum(dtype=wide) if self.kind == SUM else _EXTREMES[self.kind](part)
        return found.to(torch.int64 if wide is None else torch.float64)

    def combined(self, partials: Tensor) -> Tensor:
        """Over dimension 0."""
        if self.kind == SUM or self == (NORM, 0):
            return partials.sum(0)
        if self.kind == NORM:
            norm: Tensor = torch.linalg.vector_norm(partials, self.order, 0)
            return norm
        return (torch.amax if self.kind in (MAX, ANY) else torch.amin)(partials, 0)


SUM, NORM, MAX, MIN, ANY, ALL = range(1, 7)
_EXTREMES: dict[int, Any] = {MAX: torch.amax, MIN: torch.amin, ANY: torch.any, ALL: torch.all}


class Query(NamedTuple):
    key: int  # Of an offer that would answer it.
    stamp: int
    partition: int
    window: Window | None
    reduction: Reduction | None
    at_once: bool

    def numbers(self) -> list[int]:
        kind, order = self.reduction or (0, 0.0)
        window = (self.window.offset, *self.window.size, *self.window.stride) if self.window else ()
        (bits,) = struct.unpack("q", struct.pack("d", order))
        return [self.key, self.stamp, self.partition, self.at_once, kind, bits, *window]

    @classmethod
    def read(cls, numbers: Sequence[int]) -> Query:
        key, stamp, partition, at_once, kind, bits, *rest = numbers
        half = 1 + len(rest) // 2
        window = Window(tuple(rest[1:half]), tuple(rest[half:]), rest[0]) if rest else None
        reduction = Reduction(kind, *struct.unpack("d", struct.pack("q", bits))) if kind else None
        return cls(key, stamp, partition, window, reduction, bool(at_once))


class Store:
    def __init__(self, layout: Layout) -> None:
        """Collective."""
        self.layout, self.server = layout, layout.server
        self.rank = self.server.rank
        self.lock = threading.RLock()
        self.settling = threading.RLock()  # A script's thread may be saving what is made whole.
        self.memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()
        # Not in globals, which would keep the process groups open for ever.
        self.partitions: weakref.WeakValueDictionary[Any, Partition] = weakref.WeakValueDictionary()
        self.view_of = functools.lru_cache(maxsize=4096)(find_view)
        self.overwritten: collections.deque[int] = collections.deque(maxlen=1 << 16)
        self.readers: dict[int, float] = {}  # Until when a write waits for each.
        self.young: weakref.WeakSet[Memory] = weakref.WeakSet()  # See `agreement.settle`.
        self.roots = 0  # How many weights have been given a first stamp.
        self.loads = 0
        self.is_stepping = False
        self.copies: dict[int, Any] = {}  # See `tensor.Copy`.
        self.new_copies: weakref.WeakSet[Any] = weakref.WeakSet()
        self.fault: Exception | None = None  # Raised at the next pass or step.
        self._offers: dict[int, Offer] = {}
        self._waiting: list[tuple[Request, Query, float]] = []
        self._index: dict[tuple[int, int], list[weakref.ref[Memory]]] = {}
        self._reads = 0  # That are under way on this rank.
        self._is_away = False
        self._kept: tuple[float, Sequence[Memory]] = 0, ()
        self._events: dict[torch.device, Any] = {}
        self.number = self.server.register(self._handle, self._check)
        layout.channel.on_meeting.append(self.note_meeting)

    @classmethod
    def of(cls, layout: Layout) -> Store:
        """Collective the first time."""
        if cls not in layout.shared:
            layout.shared[cls] = cls(layout)
        store: Store = layout.shared[cls]
        return store

    def __deepcopy__(self, _: Any) -> Store:
        return self

    def take_fault(self) -> Exception | None:
        while self.new_copies:
            with contextlib.suppress(KeyError):  # A thread that is saving may free the last one.
                self.new_copies.pop().check()
        fault, self.fault = self.fault, None
        return fault

    def offer(self, key: int, part: Tensor, to: Collection[int], memory: Memory | None) -> None:
        """Keeps `part` until each of those ranks has read it, or has met this one."""
        self.note_work(part)
        with self.lock:
            self._is_away = False
            offer = self._offers.setdefault(key, Offer(part))
            offer.pending.update(rank for rank in to if rank != self.rank)
            if memory is not None:
                memory.offers = [*(o for o in memory.offers or () if o.pending), offer]
        self._answer_waiting()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A rank that waits for a read of its own is not about to make another's."""
        with self.lock:
            self._reads += 1
        try:
            self._answer_waiting()
            yield
        finally:
            with self.lock:
                self._reads -= 1

    def note_meeting(self, ranks: Collection[int]) -> None:
        """These have come to where this rank is, so they have made whatever reads they will."""
        if self._offers or self.readers or self._is_away or self._kept[1]:
            with self.lock:
                self._is_away, self._kept = False, (0, ())
                for rank in ranks:
                    self.readers.pop(rank, None)
                for key, offer in list(self._offers.items()):
                    for rank in ranks:
                        offer.pending.pop(rank, None)
                    self._drop_if_read(key)

    def keep_for_a_moment(self, memories: Sequence[Memory]) -> None:
        """For gradients, which one rank may log after the step while another frees them."""
        self._kept = time.monotonic() + _KEPT_SECONDS, memories

    def note_work(self, tensor: Tensor) -> None:
        """The serving thread must wait for this work, and not for a collective queued after it."""
        if tensor.is_cuda:
            self._events[tensor.device] = torch.cuda.current_stream(tensor.device).record_event()

    # On the serving threads.

    def _handle(self, request: Request) -> None:
        with self.lock:
            self._waiting.append((request, Query.read(request.numbers), time.monotonic() + GRACE))
        self._answer_waiting()

    def _check(self) -> None:
        self._answer_waiting()
        if self._kept[1] and time.monotonic() > max([self._kept[0], *self.readers.values()]):
            self._kept = 0, ()

    def _answer_waiting(self) -> None:
        answers = []
        with self.lock, torch.inference_mode(False), torch.no_grad():
            waiting, self._waiting = self._waiting, []
            for request, query, deadline in waiting:
                self._is_away |= time.monotonic() > deadline
                try:
                    answer = self._answer(request.peer, query)
                except (RuntimeError, MemoryError) as error:
                    answer = Status.FULL if is_out_of_memory(error) else Status.UNKNOWN, None
                if answer is None:
                    self._waiting.append((request, query, deadline))
                else:
                    answers.append((request, *answer))
        for request, status, data in answers:
            self.server.answer(request, status, data)

    def _answer(self, peer: int, query: Query) -> tuple[Status, Tensor | None] | None:
        if (offer := self._offers.get(query.key)) is not None:
            data = self._copied(offer.part, None)
            if not query.at_once:  # That is a recipe's read, and the script's is still to come.
                offer.pending -= collections.Counter([peer])
                self.readers.pop(peer, None)
                self._drop_if_read(query.key)
            return Status.OFFERED, data
        is_stopped = self.server.is_leaving or self.layout.channel.is_waiting_for_all
        if not (query.at_once or is_stopped or self._reads or self._is_away):
            return None
        if not (found := self._find(query.stamp, query.partition)):
            if query.stamp in self.overwritten:
                return Status.OVERWRITTEN, None
            if is_stopped:
                return Status.NEVER, None
            return Status.BUSY if self._reads and not query.at_once else Status.UNKNOWN, None
        views = [query.window.on(m.local) if query.window else m.local for m in found]
        data = self._copied(views[0], query.reduction)
        # Two tensors that were made alike may have been filled through `to_local` since.
        if any(not self._copied(view, query.reduction).equal(data) for view in views[1:]):
            return Status.AMBIGUOUS, None
        if not query.at_once:
            self.readers[peer] = time.monotonic() + GRACE
        return Status.FOUND, data

    def _drop_if_read(self, key: int) -> None:
        if not self._offers[key].pending:
            self._offers.pop(key).part = _NOTHING

    def _find(self, stamp: int, partition: int) -> list[Memory]:
        def indexed() -> list[Memory]:
            found = (reference() for reference in self._index.get((stamp, partition), ()))
            return [m for m in found if m and (m.stamp, m.partition.code) == (stamp, partition)]

        if not indexed():
            self._index = {}
            for reference in self.memories.valuerefs():
                if (memory := reference()) is not None:
                    key = memory.stamp, memory.partition.code
                    self._index.setdefault(key, []).append(reference)
        return indexed()

    def _copied(self, part: Tensor, reduction: Reduction | None) -> Tensor:
        with contextlib.ExitStack() as stack:
            if (event := self._events.get(part.device)) is not None:
                stream = _side_stream(part.device)
                stream.wait_event(event)
                stack.enter_context(torch.cuda.stream(stream))
            part = part if reduction is None else reduction.of(part)
            host = torch.empty(math.prod(part.shape), dtype=part.dtype, device="cpu")
            host.view(part.shape).copy_(part)
            return as_bytes(host)


_NOTHING = torch.empty(0, device="cpu")


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
