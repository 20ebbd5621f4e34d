"""The ranks of one expert group, and the headers by which they stay in step.

Whenever a rank is about to dispatch, it first calls `Channel.sync_header` with a header that says
where it is. Headers travel between the hosts, apart from the rows, so a missing rank is an
exception and not an abort. Every rank sees every header, so all of them reach the same verdict: go
ahead, help a rank that is at another block, or raise. For a rank whose script is somewhere else
altogether, its serving thread sends a header that says so.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist

from .._compat.checkpoint import ends_a_recomputation
from .._compat.torch import devices_of, timeout_of
from .._errors import ExpertParallelError, refusal
from . import groups, sockets
from .frames import FrameLink, Frames
from .frames import Header as Header
from .server import Request, Server, in_background
from .waiting import LOG_AFTER, WORLD, Wait, why_not_coming

# The stages that `sync_header` itself acts on. Any other text is a stage that all ranks must share.
FORWARD = "forward"
NO_GRAD = "forward without gradients"  # What FORWARD becomes there.
DONE = "the end of a pass"
JOINED = "the end of epweave.join"
FAILED = "failed"
AWAY = "elsewhere"

# How long a rank waits before it goes on alone, for a peer that is in a collective and for any.
_SHORT_WAIT, _LONG_WAIT = 0.5, 5
_log = logging.getLogger("epweave")
_COPY_STRIDE = 1 << 32
_NO_SUCH_COPY = -1  # As a digest, which is a hash and so never -1.
_PLAIN_MODEL = "Trace a model that is not parallel, and has loaded this one's state_dict()"
_SAME_ORDER = (
    "While gradients are on, every rank must enter the same blocks in the same order, "
    "forward and backward; call a block with zero rows where a rank has nothing for it"
)


class PeersAway(Exception):
    """Nobody will serve this pass without gradients, so the caller must fetch the weights."""


def different_weights(where: str) -> ExpertParallelError:
    return refusal(
        where,
        "the ranks have made different changes to the experts' weights, and each has kept only "
        "its own experts' part of its own",
        "Load the checkpoint on every rank, initialise from one seed, and take the same steps",
    )


class GroupHeaders(NamedTuple):
    """By rank: its header and what it told this rank alone. None where a rank only helps."""

    headers: Sequence[Header | None]
    counts: Sequence[Sequence[int]]
    private: Sequence[Any]


class Helpable(Protocol):
    label: str

    @property
    def weights(self) -> Any:
        """Has `module`, `digest` and `reconcile`."""

    def assist(self, headers: GroupHeaders) -> None:
        """Serves the other ranks' rows in an exchange to which this rank brings none."""


class Channel:
    def __init__(
        self, group: dist.ProcessGroup, control: dist.ProcessGroup, server: Server
    ) -> None:
        self.group = group  # Carries rows.
        self.control = control  # Carries headers.
        self.link = FrameLink(control)
        # For a few rows on the CPU. Not the headers' own, or an error's text could be read as rows.
        self.sockets = sockets.connect(control)
        self.rank = group.rank()
        self.size = group.size()
        self.ranks = dist.get_process_group_ranks(group)
        self.sets: weakref.WeakValueDictionary[int, Helpable] = weakref.WeakValueDictionary()
        self.next_block = 0
        self.exchanges = 0
        self.generating = False
        self._devices = sorted({device.type for device in devices_of(group)})
        self._trail = 0
        self._copies: Counter[int] = Counter()
        self._telling: threading.Thread | None = None
        self.on_meeting: list[Callable[[Sequence[int]], None]] = []
        self._lock = threading.Lock()  # Held during a swap, which the serving thread may make too.
        self._swaps = 0
        self._swapped_at = 0.0
        self._waits: list[Wait] = []
        self._is_alone = self._has_said_alone = False
        self._heard: str | None = None  # A failure that was told while this rank was away.
        self._has_raised = False  # Since the last swap, and every rank has done so.
        self._is_aborted = False
        self._server = server
        self._number = server.register(self._stand_in, self._check_wait)
        self._abort_number = server.register(self._hear_abort)

    def __deepcopy__(self, _: Any) -> Channel:
        return self  # A copy of a model runs on the same ranks.

    def register(self, expert_set: Helpable) -> int:
        self.sets[self.next_block] = expert_set
        self.next_block += 1
        return self.next_block - 1

    def register_copy(self, expert_set: Helpable, original: int) -> int:
        """Its number leaves other models' as they are, since only some ranks may make a copy."""
        self._copies[original % _COPY_STRIDE] += 1
        block = original % _COPY_STRIDE + self._copies[original % _COPY_STRIDE] * _COPY_STRIDE
        self.sets[block] = expert_set
        return block

    def sync_header(
        self,
        header: Header,
        private: Sequence[Any] | None = None,
        counts: Sequence[Sequence[int]] | None = None,
    ) -> GroupHeaders:
        """Returns once the group is at `header`'s place. `private[r]` and `counts[r]` go to rank r.

        A pass without gradients is served by ranks at any other header, and if some are at none,
        this raises `PeersAway`.
        """
        self._finish_telling()
        self._has_raised = False
        if header.stage == FORWARD:
            if torch.jit.is_tracing():
                cause = "a trace cannot hold what other ranks compute"
                raise refusal(self.sets[header.block].label, cause, _PLAIN_MODEL)
            header = self._for_a_block(header)
        try:
            return self._meet(header, private, counts)
        except ExpertParallelError:
            self._has_raised = True
            raise

    def _meet(self, header: Header, private: Any, counts: Any) -> GroupHeaders:
        while True:
            headers, told, notes, _ = self._checked(header, counts, private)
            is_away = any(other.stage == AWAY for other in headers)
            self._is_alone = is_away and header.stage in (NO_GRAD, DONE)
            if is_away and header.stage == NO_GRAD:
                raise self._going_alone()
            if is_away or (turn := self._whose_turn(header, headers)) is None:
                if header.stage == DONE:
                    return GroupHeaders(headers, told, notes)
                continue
            if self._is_aborted:
                self.group = groups.reopened(self.group, timeout_of(self.control))
                self.sockets, self._is_aborted = sockets.connect(self.control), False
            there = [other.place == turn.place for other in headers]
            if turn.stage in (FORWARD, NO_GRAD) and not self._have_same_weights(turn, headers):
                if header.place == turn.place:
                    raise PeersAway
                continue
            if all(there):
                for callback in self.on_meeting:
                    callback(self.ranks)
                return GroupHeaders(headers, told, notes)
            first = GroupHeaders(
                [h if is_there else None for h, is_there in zip(headers, there, strict=True)],
                [line if is_there else () for line, is_there in zip(told, there, strict=True)],
                [note if is_there else None for note, is_there in zip(notes, there, strict=True)],
            )
            if header.place == turn.place:
                return first
            self.sets[turn.block].assist(first)

    def _for_a_block(self, header: Header) -> Header:
        weights = self.sets[header.block].weights
        digest = weights.digest() if self.size > 1 else 0
        if torch.is_grad_enabled():
            return header._replace(digest=digest)
        # One rank may be evaluating while another trains under reentrant checkpointing.
        mode = weights.module.training + 2 * any(map(torch.is_autocast_enabled, self._devices))
        return header._replace(stage=NO_GRAD, serial=mode, digest=digest)

    def _checked(self, header: Header, counts: Any = None, private: Any = None) -> Frames:
        trail = self._trail
        frames = self._swap(header, counts, private)
        if (failure := self._failure_in(frames.headers)) is not None:
            raise ExpertParallelError(failure)
        if any(other.stage == AWAY for other in frames.headers):
            self._trail = trail
        elif len(frames.trails) > 1:
            raise refusal(
                "the ranks are out of step",
                f"before {self._describe(header)}, they ran backward through different "
                "exchanges, so their gradients are wrong",
                _SAME_ORDER,
            )
        return frames

    def _failure_in(self, headers: Sequence[Header]) -> str | None:
        failed = ((r, h) for r, h in zip(self.ranks, headers, strict=True) if h.stage == FAILED)
        return next((f"{header.body} (raised on rank {rank})" for rank, header in failed), None)

    def _whose_turn(self, header: Header, headers: list[Header]) -> Header | None:
        """A header of those that go next. None if ranks that have ended a pass are to leave."""
        if all(other.place == header.place for other in headers):
            return header
        passes = [other for other in headers if other.stage == NO_GRAD]
        if all(h.stage in (FORWARD, DONE, JOINED) and not h.backward for h in headers):
            passes = [other for other in headers if other.stage == FORWARD]
        if passes:
            return min(passes, key=lambda other: other.place)
        if any(other.stage == DONE for other in headers):
            return None
        raise self._out_of_step(headers)

    def _have_same_weights(self, turn: Header, headers: list[Header]) -> bool:
        """With gradients, it is an error if they have not."""
        block = self.sets.get(turn.block)
        if any(other.place != turn.place for other in headers):  # Those that help have yet to say.
            digest = block.weights.digest() if block else _NO_SUCH_COPY
            headers = self._checked(Header("serving", turn.block, digest=digest)).headers
        digests = {other.digest for other in headers}
        is_known = block is not None and _NO_SUCH_COPY not in digests
        if block and is_known and (len(digests) == 1 or block.weights.reconcile()):
            return True
        if turn.stage == NO_GRAD:
            return False
        raise different_weights(block.label) if block and is_known else self._out_of_step(headers)

    def _going_alone(self) -> PeersAway:
        if not self._has_said_alone:
            self._has_said_alone = True
            _log.warning(
                "Rank %d runs the model while others do not, so it fetches their experts' weights, "
                "which is slow. To have them serve it, put `with epweave.join(model):` around this "
                "on every rank.",
                self.ranks[self.rank],
            )
        return PeersAway()

    def skip_header(self, header: Header) -> None:
        """Goes on unchecked. The next `sync_header` raises if the ranks skipped different ones."""
        self._trail = hash((self._trail, header.block, header.serial, len(header.stage)))

    def check_device(self, where: str, device: torch.device) -> None:
        if device.type not in self._devices and self.size > 1:
            raise refusal(
                where,
                f"its tokens are on {device.type}, and the process group "
                f"({dist.get_backend(self.group)}) can send only from {' or '.join(self._devices)}",
                "Move the model and the batch to this rank's device, as in "
                "torch.cuda.set_device(int(os.environ['LOCAL_RANK'])); model.cuda(), or call "
                "init_process_group with a backend for this one",
            )
        if device.type != "cpu":
            self.link.device = device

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
        self._is_aborted = True
        for are_told in (False, True):
            self._ask_peers(self._abort_number, [are_told])
        self._abort()
        self._tell(text)

    def _hear_abort(self, request: Request) -> None:
        self._is_aborted = True
        if request.numbers[0]:
            self._abort()
        self._server.answer(request, 0)

    def _abort(self) -> None:
        if self.sockets is not None:
            self.sockets.abort()
        groups.abort(self.group)

    def _tell(self, text: str) -> None:
        with contextlib.suppress(ExpertParallelError):
            self._swap(Header(FAILED, body=text), None, None)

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
            if self._is_aborted and not swap and ranks is None:
                self.sync_header(header)  # Which raises what the rank that gave up has to say.
            self._has_raised = True
            raise wait.explained(error, self._describe(header)) from error
        finally:
            self._waits.remove(wait)
            self._server.waits.remove(wait)

    def _swap(
        self, header: Header, counts: Sequence[Sequence[int]] | None, private: Sequence[Any] | None
    ) -> Frames:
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
                    return self.link.swap(header, trail, counts, private)
            finally:
                self._swapped_at = time.monotonic()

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

    def _describe(self, header: Header) -> str:
        block = self.sets.get(header.block)
        return f"{block.label}, {header.stage}" if block else header.stage

    def _out_of_step(self, headers: list[Header]) -> ExpertParallelError:
        places: dict[tuple[str, int], list[int]] = {}
        for rank, header in zip(self.ranks, headers, strict=True):
            places.setdefault((self._describe(header), header.serial), []).append(rank)
        return refusal(
            "the ranks are out of step",
            "; ".join(f"ranks {ranks} are at {place}" for (place, _), ranks in places.items()),
            _SAME_ORDER,
        )


def _text_of(where: str, error: Exception) -> str:
    is_ours = isinstance(error, ExpertParallelError)
    return str(error) if is_ours else f"{where}: {type(error).__name__}: {error}"
