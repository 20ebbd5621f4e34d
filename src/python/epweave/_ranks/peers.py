"""Swaps headers within a group, also when a rank has failed or its script is somewhere else.

A failure travels as a header, so every rank raises it. For a rank that will not come, its serving
thread sends a header that says so.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._compat.checkpoint import ends_a_recomputation
from .._errors import ExpertParallelError
from .frames import FrameLink, Frames, Header
from .server import Request, Server, in_background
from .transport import Transport
from .waiting import LOG_AFTER, WORLD, Wait, why_not_coming

NO_GRAD = "forward without gradients"
DONE = "the end of a pass"
FAILED = "failed"
AWAY = "elsewhere"

# How long a rank waits before it goes on alone, for a peer that is in a collective and for any.
_SHORT_WAIT, _LONG_WAIT = 0.5, 5


class PeersAway(Exception):
    """Nobody will serve this pass without gradients, so the caller must fetch the weights."""


class Peers:
    def __init__(
        self, group: dist.ProcessGroup, control: dist.ProcessGroup, server: Server
    ) -> None:
        self.control = control  # Carries headers.
        self.link = FrameLink(control)
        self.transport = Transport(group, control)
        self.rank = group.rank()
        self.size = group.size()
        self.ranks = dist.get_process_group_ranks(group)
        self._trail = 0  # Of the headers that were skipped since the last swap.
        self._telling: threading.Thread | None = None
        self._lock = threading.Lock()  # Held during a swap, which the serving thread may make too.
        self._swaps = 0
        self._swapped_at = 0.0
        self._waits: list[Wait] = []
        self._is_alone = False
        self._heard: str | None = None  # A failure that was told while this rank was away.
        self._has_raised = False  # Since the last swap, and every rank has done so.
        self._server = server
        self._number = server.register(self._stand_in, self._check_wait)
        self._abort_number = server.register(self._hear_abort)

    @property
    def group(self) -> dist.ProcessGroup:
        """Carries rows."""
        return self.transport.group

    def fail(self, where: str, error: Exception, *, wait: bool = True) -> NoReturn:
        """Raises `error` here, and its text on the other ranks at their next `sync_header`.

        Without `wait` it raises at once, for where the others may be in some other collective.
        """
        if not isinstance(error, PeersAway) and vars(error).get("_ep_shared") != id(self):
            vars(error)["_ep_shared"] = id(self)
            self._finish_telling()
            self._has_raised = True
            self._telling = in_background(self._tell, _text_of(where, error))
            if wait:
                self._finish_telling()
        raise error

    def abandon(self, where: str, error: Exception) -> None:
        """This rank will not finish a pass, and the others may be waiting for its rows.

        They raise the error's text at once, and the group is opened anew for the next pass.
        """
        if self.size > 1 and not self._has_raised:
            self._has_raised = True
            self._telling = in_background(self._abort_all, _text_of(where, error))

    @contextlib.contextmanager
    def abandoning(self, where: str) -> Iterator[None]:
        """For work between a `sync_header` and a transfer."""
        try:
            yield
        except Exception as error:
            if not ends_a_recomputation(error):
                self.abandon(where, error)
            raise

    def _abort_all(self, text: str) -> None:
        # First all are told, or one could take a closed connection for a dead peer.
        self.transport.is_broken = True
        for are_told in (False, True):
            self._ask_peers(self._abort_number, [are_told])
        self.transport.abort()
        self._tell(text)

    def _hear_abort(self, request: Request) -> None:
        self.transport.is_broken = True
        if request.numbers[0]:
            self.transport.abort()
        self._server.answer(request, 0)

    def _tell(self, text: str) -> None:
        with contextlib.suppress(ExpertParallelError):
            self._swap(Header(FAILED, body=text))

    def _finish_telling(self) -> None:
        if self._telling is not None:
            self._telling.join()
            self._telling = None

    @contextlib.contextmanager
    def sharing_errors(self, where: str) -> Iterator[None]:
        """For local work that comes just before a `sync_header`."""
        try:
            yield
        except Exception as error:
            self.fail(where, error)

    @property
    def is_waiting_for_all(self) -> bool:
        return any(w.swap and w.header.stage not in (NO_GRAD, DONE) for w in list(self._waits))

    @contextlib.contextmanager
    def waiting(
        self, header: Header, ranks: Sequence[int] | None = None, swap: int = 0
    ) -> Iterator[None]:
        """Around a collective of the group, or of `ranks`: says who is missing if it takes long."""
        wait = Wait(self._server, header, ranks or self.ranks, swap)
        self._waits.append(wait)
        self._server.waits.append(wait)
        try:
            yield
        except (torch.OutOfMemoryError, ExpertParallelError):
            raise
        except (RuntimeError, OSError) as error:
            self._has_raised = True
            if self.transport.is_broken and not swap and ranks is None:
                self._finish_telling()
                self._swap(header)  # Which raises what the rank that gave up has to say.
            raise wait.explained(error, self._describe(header)) from error
        finally:
            self._waits.remove(wait)
            self._server.waits.remove(wait)

    def _swap(self, header: Header, counts: Any = None, private: Any = None) -> Frames:
        trail, self._trail = self._trail, 0
        if self.size == 1:
            return Frames([header], list(counts or [()]), list(private or [None]), {trail})
        with self._lock:
            if self._heard is not None:
                heard, self._heard = self._heard, None
                raise ExpertParallelError(heard)
            self._swaps += 1
            if self._is_alone and header.stage in (NO_GRAD, DONE):
                self._ask_peers(self._number, [self._swaps, True, True])
            try:
                with self.waiting(header, swap=self._swaps):
                    frames = self.link.swap(header, trail, counts, private)
            finally:
                self._swapped_at = time.monotonic()
        if (failure := self._failure_in(frames.headers)) is not None:
            raise ExpertParallelError(failure)
        return frames

    # On other threads than the script's.

    def _check_wait(self) -> None:
        for wait in list(self._waits):
            if (waited := time.monotonic() - wait.start) < wait.checked + _SHORT_WAIT:
                continue
            may_go_alone = wait.header.stage in (NO_GRAD, DONE, FAILED)
            wait.checked = waited if may_go_alone else waited + min(waited, _LONG_WAIT) / 2
            if wait.header.stage != WORLD:
                numbers = [wait.swap, may_go_alone, waited >= _LONG_WAIT]
                in_background(self._ask_peers, self._number, numbers)
            if waited > LOG_AFTER and not wait.is_logged:
                wait.is_logged = True
                in_background(wait.log, self._describe(wait.header))

    def _ask_peers(self, handler: int, numbers: Sequence[int]) -> None:
        with contextlib.suppress(RuntimeError):  # The collective itself finds a dead peer.
            peers = (rank for rank in self.ranks if rank != self._server.rank)
            for wait in [self._server.ask(rank, handler, numbers) for rank in peers]:
                wait()

    def _stand_in(self, request: Request) -> None:
        """Sends the header that a peer is waiting for, if this rank's script is not about to."""
        server = self._server
        server.answer(request, 0)
        swap, may_go_alone, has_waited = request.numbers
        error = why_not_coming(server)
        if not swap:  # It waits for rows, which may be only slow to come.
            if error is not None and has_waited:
                self.abandon("", error)
            return
        is_idle = has_waited and time.monotonic() - self._swapped_at > _LONG_WAIT
        in_collective = not server.waits and server.own_whereabouts().in_collective
        if may_go_alone and (error or is_idle or in_collective):
            header = Header(AWAY)
        elif error is not None:
            header = Header(FAILED, body=str(error))
        else:
            return

        def send() -> None:
            if self._lock.acquire(timeout=0.01):
                with contextlib.suppress(RuntimeError, OSError):
                    if self._swaps < swap:
                        self._swaps += 1
                        headers = self.link.swap(header, 0, None, None).headers
                        if header.stage == FAILED:
                            self._trail = 0
                        elif error is None:
                            self._heard = self._heard or self._failure_in(headers)
                self._lock.release()

        in_background(send)

    def _failure_in(self, headers: Sequence[Header]) -> str | None:
        failed = ((r, h) for r, h in zip(self.ranks, headers, strict=True) if h.stage == FAILED)
        return next((f"{header.body} (raised on rank {rank})" for rank, header in failed), None)

    def _describe(self, header: Header) -> str:
        return header.stage


def _text_of(where: str, error: Exception) -> str:
    is_ours = isinstance(error, ExpertParallelError)
    return str(error) if is_ours else f"{where}: {type(error).__name__}: {error}"
