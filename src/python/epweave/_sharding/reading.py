"""Reads what other ranks hold of a sharded tensor. Any one rank can do so alone."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from .._compat.torch import timeout_of
from .._errors import ExpertParallelError, refusal
from .._ranks.server import Answer
from .._ranks.waiting import LOG_AFTER
from .partition import Partition, Window, view_of
from .store import Memory, PartRecipe, Query, Reduction, Status

_log = logging.getLogger("epweave")
_GIVEN = (Status.OFFERED, Status.FOUND)
_BEHIND_SECONDS = 0.02
_STOPPED_SECONDS = 2  # A peer may still be leaving a meeting that this rank has left.

_CAUSES = {
    Status.OVERWRITTEN: (
        "has already changed or freed its part",
        "Read it on every rank, or have the others wait at a barrier until this one has",
    ),
    Status.AMBIGUOUS: (
        "has several tensors that were made in that way and then filled through to_local()",
        "Read it on every rank, or fill them with copy_",
    ),
    Status.FULL: ("is out of memory, and cannot copy its part", "Free some, and try again"),
    Status.NEVER: (
        "never made the same value",
        "Make the same changes to the experts' weights and gradients on every rank: load the "
        "checkpoint on all of them, and use one seed",
    ),
}


class Value(NamedTuple):
    """What a sharded tensor held at one moment. It keeps none of its memory alive."""

    stamp: int
    shape: tuple[int, ...]  # Of the base, as is `partition`.
    partition: Partition
    window: Window | None  # None for the base itself.
    dtype: torch.dtype
    device: torch.device
    recipe: PartRecipe | None

    @classmethod
    def of(cls, memory: Memory, window: Window | None) -> Value:
        local, partition = memory.stored, memory.partition
        about = memory.stamp, memory.shape, partition, window
        return cls(*about, local.dtype, local.device, memory.recipe)

    @property
    def key(self) -> int:
        return hash((self.stamp, self.partition.code, self.window or ()))

    def window_of(self, holder: int) -> Window | None:
        view = self.window and view_of(self.partition, self.shape, self.window)
        return view.windows[holder] if view else None

    def query(
        self, holder: int, reduction: Reduction | None, at_once: bool, key: int | None = None
    ) -> Query:
        window, code = self.window_of(holder), self.partition.code
        return Query(key or self.key, self.stamp, code, window, reduction, at_once)

    def decoded(self, holder: int, data: Tensor) -> Tensor:
        window = self.window_of(holder)
        shape = window.size if window else self.partition.shape_of(self.shape, holder)
        return data.view(self.dtype).view(shape)

    def part_now(self, holder: int) -> Tensor:
        """For a recipe. Raises `_Missing` if the holder lacks it and what it was made from."""
        status, data = _ask(self, holder, self.query(holder, None, True))()
        part = self.decoded(holder, data) if status in _GIVEN else self.repeated(holder, status)
        return part.to(self.device)

    def repeated(self, holder: int, status: int) -> Tensor:
        if self.recipe is None:
            raise _Missing(Status(status))
        base, window = self.recipe(holder), self.window_of(holder)
        return window.on(base) if window else base


class _Missing(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


def missing_operand() -> NoReturn:
    """For a recipe whose plain operand has changed or is gone."""
    raise _Missing(Status.UNKNOWN)


@torch.compiler.disable
def wholes(
    tensors: Sequence[tuple[Memory, Window | None]],
    device: torch.device | None = None,
    *,
    at_once: bool = False,
    is_patient: bool = True,
) -> list[Tensor]:
    """A copy of each. `at_once` is for a caller who knows that no rank is about to write, and
    `is_patient=False` for one who also knows that none is behind.
    """
    if not tensors:
        return []
    with tensors[0][0].partition.store.settling:
        return _wholes(tensors, device, at_once, is_patient)


def _wholes(
    tensors: Sequence[tuple[Memory, Window | None]],
    device: torch.device | None,
    at_once: bool,
    is_patient: bool,
) -> list[Tensor]:
    plans = []
    for memory, wanted in tensors:
        memory.refresh()
        view = wanted and view_of(memory.partition, memory.shape, wanted)
        value = Value.of(memory, wanted if view else None)
        partition = view.partition if view else memory.partition
        own = None
        if partition.holder in partition.holders:
            window = value.window_of(partition.holder)
            own = window.on(memory.local) if window else memory.local
            if not at_once and len(partition.ranks) > 1 and not own.is_meta:
                partition.store.offer(value.key, own, partition.ranks, memory)
        plans.append((value, partition, own, None if view else wanted))

    results = []
    for value, partition, own, outer in plans:
        shape = value.window.size if value.window else value.shape
        whole = torch.empty(shape, dtype=value.dtype, device=device or value.device)
        if value.device.type != "meta":
            others = [holder for holder in partition.holders if holder != partition.holder]
            for holder, part in _parts(value, others, at_once, is_patient):
                partition.place(whole, holder, part)
            if own is not None:
                partition.place(whole, partition.holder, own)
        results.append(outer.on(whole) if outer else whole)
    return results


def combined(
    values: Sequence[Value], partitions: Sequence[Partition], own: Tensor, reduction: Reduction
) -> Tensor:
    """The reduction of each value, given that of this rank's parts. All have the same ranks.

    Where a holder has no part, what it says of that value is ignored.
    """
    first = partitions[0]
    store, key = first.store, hash((reduction, *(value.key for value in values)))
    holders = sorted({holder for partition in partitions for holder in partition.holders})
    others = [holder for holder in holders if holder != first.holder]
    if first.holder in holders and len(first.ranks) > 1:
        store.offer(key, own, first.ranks, None)
    rows = {first.holder: own.cpu()}
    # An offer has the holder's whole row. Without one, it is asked for each value in turn.
    wanted = {h: [n for n, each in enumerate(partitions) if h in each.holders] for h in others}

    def query(holder: int, at: int) -> Query:
        return values[at].query(holder, reduction, False, key)

    with store.reading() if others else contextlib.nullcontext():
        asked = [_ask(values[wanted[h][0]], h, query(h, wanted[h][0])) for h in others]
        answers = {holder: wait() for holder, wait in zip(others, asked, strict=True)}
        for holder in others:
            rows[holder] = row = torch.zeros_like(rows[first.holder])
            for at in wanted[holder]:
                found = _awaited(values[at], holder, query(holder, at), answers.pop(holder, None))
                if isinstance(found, Tensor):
                    row[at] = reduction.of(found)
                elif found.status == Status.FOUND:
                    row[at] = found.data.view(_wide(values[at].dtype))[0]
                else:
                    rows[holder] = found.data.view(own.dtype)
                    break
    result = torch.empty_like(rows[first.holder])
    alike: dict[Partition, list[int]] = {}
    for at, partition in enumerate(partitions):
        alike.setdefault(partition, []).append(at)
    for partition, places in alike.items():
        partials = torch.stack([rows[holder][places] for holder in partition.holders])
        result[places] = reduction.combined(partials)
    return result.to(own.device)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.int64


def _parts(
    value: Value, holders: Sequence[int], at_once: bool, is_patient: bool
) -> Iterator[tuple[int, Tensor]]:
    with value.partition.store.reading() if holders else contextlib.nullcontext():
        queries = {holder: value.query(holder, None, at_once) for holder in holders}
        asked = [_ask(value, holder, query) for holder, query in queries.items()]
        answers = [wait() for wait in asked]  # All of them, so that none is left on the way.
        for holder, query in queries.items():
            found = _awaited(value, holder, query, answers.pop(0), is_patient)
            yield holder, found if isinstance(found, Tensor) else value.decoded(holder, found.data)


def _awaited(
    value: Value, holder: int, query: Query, answer: Answer | None, is_patient: bool = True
) -> Answer | Tensor:
    """The holder's answer, or its part as worked out here. Waits for a holder that is behind."""
    store, rank = value.partition.store, value.partition.ranks[holder]
    timeout = timeout_of(store.layout.channel.control)
    start = running = time.monotonic()
    has_logged = False
    while True:
        answer = answer or _ask(value, holder, query)()
        if answer.status == Status.OFFERED:  # That rank is not reading alone: it is merely ahead.
            store.readers.pop(rank, None)
        if answer.status in _GIVEN:
            return answer
        status, answer, now = Status(answer.status), None, time.monotonic()
        if status != Status.BUSY or now - start > _BEHIND_SECONDS:
            try:
                return value.repeated(holder, status)
            except _Missing as missing:
                status = missing.status
        running = running if status in _CAUSES else now
        is_late = not is_patient or (timeout and now - start > timeout.total_seconds())
        if now - start > LOG_AFTER and not has_logged:
            where, in_collective = store.server.whereabouts([rank])[rank]
            _log.warning("%s, and rank %d, which %s, has not made it.", _reader(value), rank, where)
            has_logged, is_late = True, is_late or in_collective
        if status == Status.AMBIGUOUS or now - running > _STOPPED_SECONDS or is_late:
            cause, remedy = _CAUSES.get(status, _CAUSES[Status.NEVER])
            raise refusal(_reader(value), f"rank {rank} {cause}", remedy)
        time.sleep(min(0.1, 0.002 + (now - start) / 10))


def _ask(value: Value, holder: int, query: Query) -> Callable[[], Answer]:
    store, rank = value.partition.store, value.partition.ranks[holder]

    def lost(error: RuntimeError) -> ExpertParallelError:
        return refusal(
            f"rank {store.rank} reads experts that rank {rank} holds",
            f"that rank has died or exited ({error})",
            "Look for the cause in its own log",
        )

    def wait() -> Answer:
        try:
            return pending()
        except RuntimeError as error:
            raise lost(error) from None

    try:
        pending = store.server.ask(rank, store.number, query.numbers())
    except RuntimeError as error:
        raise lost(error) from None
    return wait


def _reader(value: Value) -> str:
    shape = value.window.size if value.window else value.shape
    return f"rank {value.partition.store.rank} reads a sharded tensor of the shape {shape}"
