"""A thread that answers other ranks' requests, whatever this rank's script is doing.

A request is a few integers, and an answer is a status and bytes. Both travel over a gloo group of
the job's own ranks, so nothing listens on a new port and nothing is unpickled.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.subclass import thread_frames
from .groups import abort

TICK = 0.1  # Seconds between two runs of the periodic checks.

_WIDTH = 64  # Integers in a request, and in the first message of an answer.
_INLINE = 8 * (_WIDTH - 2)  # An answer of more bytes takes a second message.
_REQUESTS = 0  # Their tag. Each answer has a tag of its own.
_WHERE, _LEAVING = -1, -2
_BLOCKED_SECONDS = 5
_THREAD_NAME = "epweave"
_COLLECTIVES = dist.barrier.__module__, torch.nn.parallel.DistributedDataParallel.__module__


class Request(NamedTuple):
    peer: int
    tag: int
    numbers: list[int]


class Answer(NamedTuple):
    status: int
    data: Tensor  # Bytes.


class Whereabouts(NamedTuple):
    text: str
    in_collective: bool


class Server:
    def __init__(self, group: dist.ProcessGroup) -> None:
        """`group` is the world on gloo, with no timeout to speak of."""
        self.rank = group.rank()
        self.is_leaving = False
        self.waits: list[Any] = []  # The collectives of epweave that this rank is in.
        self._group: Any = group
        self._handlers: dict[int, weakref.WeakMethod[Callable[[Request], None]]] = {}
        self._checks: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._tags = itertools.count()
        self._present = set(range(group.size())) - {self.rank}
        self._closed = threading.Event()
        self._process = os.getpid()
        self._threads = [in_background(self._listen), in_background(self._tick)]
        atexit.register(self._at_exit)
        # A child of multiprocessing may end without atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def register(self, handler: Callable[[Request], None], *checks: Callable[[], None]) -> int:
        """Gives the number by which peers reach `handler`, which must not block. Collective."""
        self._handlers[len(self._handlers)] = weakref.WeakMethod(handler)
        self._checks += map(weakref.WeakMethod, checks)
        return len(self._handlers) - 1

    def ask(self, peer: int, handler: int, numbers: Sequence[int] = ()) -> Callable[[], Answer]:
        """Sends a request, and gives a function that waits for the answer."""
        tag = 1 + next(self._tags) % (1 << 30)
        first = _integers([0] * _WIDTH)
        arriving = self._group.recv([first], peer, tag)
        request = _integers([handler, self.rank, tag, len(numbers), *numbers])
        leaving = self._group.send([request], peer, _REQUESTS)

        def wait() -> Answer:
            leaving.wait()
            arriving.wait()
            status, size = first[:2].tolist()
            if size <= _INLINE:
                return Answer(status, first[2:].view(torch.uint8)[:size])
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._group.recv([data], peer, tag).wait()
            return Answer(status, data)

        return wait

    def answer(self, request: Request, status: int, data: Tensor | None = None) -> None:
        """`data` is bytes on the CPU, which nobody changes afterwards."""
        size = 0 if data is None else len(data)
        first = _integers([status, size])
        if data is not None and size <= _INLINE:
            first[2:].view(torch.uint8)[:size] = data

        def send(*messages: Any) -> None:
            with contextlib.suppress(RuntimeError):  # The peer has died.
                for message in messages:
                    self._group.send([message], request.peer, request.tag).wait()

        if size <= _INLINE:
            send(first)
        else:  # The peer may first be waiting for another rank.
            in_background(send, first, data)

    def whereabouts(self, peers: Sequence[int], seconds: float = 2) -> dict[int, Whereabouts]:
        """Where each peer's script is. One that says nothing for `seconds` is frozen or cut off."""
        found = dict.fromkeys(peers, Whereabouts("does not answer", False))

        def ask(peer: int) -> None:
            try:
                status, data = self.ask(peer, _WHERE)()
                found[peer] = Whereabouts(bytes(data.tolist()).decode(), bool(status))
            except RuntimeError:
                found[peer] = GONE

        _join([in_background(ask, peer) for peer in peers], seconds)
        return dict(found)

    def own_whereabouts(self) -> Whereabouts:
        if self.is_leaving:
            return Whereabouts("has reached the end of its script", False)
        frame: Any = thread_frames().get(threading.main_thread().ident or 0)
        in_collective = frame.f_globals.get("__name__") in _COLLECTIVES
        call = frame.f_code.co_name
        while frame.f_back is not None and _is_library(frame):
            if not frame.f_code.co_name.startswith(("_", "<", "wrapper", "decorate")):
                call = frame.f_code.co_name
            frame = frame.f_back
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return Whereabouts(f"is in `{call}` at {place}", in_collective)

    def close(self) -> None:
        """Ends the threads. The one that listens goes on until every peer has done the same."""
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self._closed.set()
        peers = sorted(set(range(self._group.size())) - {self.rank})
        # Only a message wakes the listener, so the last rank to close asks for one.
        waker = peers[0] if peers and not self._present else None
        saying = [in_background(self._say_leaving, peer, peer == waker) for peer in peers]
        _join(saying, _BLOCKED_SECONDS)

    def _say_leaving(self, peer: int, wants_reply: bool) -> None:
        message = _integers([_LEAVING, self.rank, wants_reply, 0])
        with contextlib.suppress(RuntimeError):
            self._group.send([message], peer, _REQUESTS).wait(timedelta(seconds=_BLOCKED_SECONDS))

    def _at_exit(self) -> None:
        if os.getpid() != self._process or self._closed.is_set():
            return
        if not hasattr(sys, "last_value"):  # After a failure, the job should end at once.
            self._outlast_readers()
        # A thread that comes back from gloo while Python shuts down aborts the process.
        self._closed.set()
        abort(self._group)
        _join([thread for thread in threading.enumerate() if thread.name == _THREAD_NAME], 1)

    def _outlast_readers(self) -> None:
        """A rank that ends first must stay, since another may have yet to save or evaluate."""
        self.is_leaving = True
        self.close()
        blocked_since: dict[int, float] = {}
        while True:
            self._threads[0].join(0.5)
            if not self._threads[0].is_alive():
                return
            now, waited_for = time.monotonic(), []
            for peer, where in self.whereabouts(list(self._present), 0.5).items():
                since = blocked_since.pop(peer, now)
                if where.in_collective:  # It may be waiting for this rank, and must find it gone.
                    blocked_since[peer] = since
                if where is not GONE and now - since < _BLOCKED_SECONDS:
                    waited_for.append(peer)
            if not waited_for:
                return

    def _listen(self) -> None:
        while self._group.size() > 1 and (self._present or not self._closed.is_set()):
            message = _integers([])
            try:
                self._group.recv_anysource([message], _REQUESTS).wait()
            except RuntimeError:
                return
            handler, peer, tag, count, *numbers = message.tolist()
            request = Request(peer, tag, numbers[:count])
            if handler == _LEAVING:
                self._present.discard(peer)
                if tag:
                    self._say_leaving(peer, False)
            elif handler == _WHERE:
                text, in_collective = self.own_whereabouts()
                data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
                self.answer(request, in_collective, data)
            elif (method := self._handlers.get(handler, lambda: None)()) is not None:
                method(request)
                del method
            else:
                self.answer(request, 0)

    def _tick(self) -> None:
        while not self._closed.wait(TICK):
            for reference in self._checks:
                if (check := reference()) is not None:
                    check()
                del check


GONE = Whereabouts("has died or exited", False)


def in_background(function: Callable[..., Any], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=_THREAD_NAME, daemon=True)
    thread.start()
    return thread


def _join(threads: Sequence[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _integers(numbers: Sequence[int]) -> Tensor:
    with torch.inference_mode(False):
        padded = [*numbers, *[0] * (_WIDTH - len(numbers))]
        return torch.tensor(padded, dtype=torch.int64, device="cpu")


def _is_library(frame: Any) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("torch", "epweave", "contextlib", "threading")
