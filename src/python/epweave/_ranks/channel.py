"""The ranks of one expert group, and the headers by which they stay in step.

Whenever a rank is about to dispatch, it first calls `Channel.sync_header` with a header that says
where it is. Headers travel between the hosts, apart from the rows, so a missing rank is an
exception and not an abort. Every rank sees every header, so all of them reach the same verdict: go
ahead, help a rank that is elsewhere, or raise.
"""

from __future__ import annotations

import contextlib
import re
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist

from .._compat.torch import devices_of
from .._errors import ExpertParallelError, refusal
from . import sockets
from .frames import FrameLink, Frames
from .frames import Header as Header

# The stages that `sync_header` itself acts on. Any other text is a stage that all ranks must share.
FORWARD = "forward"
DONE = "the end of its work"
FAILED = "failed"

_COPY_STRIDE = 1 << 32
_LOST_PEER = re.compile(r"timed out|timeout|closed|reset by peer|broken pipe", re.IGNORECASE)
_SAME_ORDER = (
    "While gradients are on, every rank must enter the same blocks in the same order, "
    "forward and backward; call a block with zero rows where a rank has nothing for it"
)


class GroupHeaders(NamedTuple):
    """By rank: its header and what it told this rank alone. None where a rank only helps."""

    headers: Sequence[Header | None]
    counts: Sequence[Sequence[int]]
    private: Sequence[Any]


class Helpable(Protocol):
    label: str

    def assist(self, headers: GroupHeaders) -> None:
        """Serves the other ranks' rows in an exchange to which this rank brings none."""


class Channel:
    def __init__(self, group: dist.ProcessGroup, control: dist.ProcessGroup) -> None:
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

        When no backward pass will follow, ranks at different blocks take turns, and those that
        are done serve the rest.
        """
        self._finish_telling()
        while True:
            headers, told, notes, trails = self._swap(header, counts, private)
            for rank, other in zip(self.ranks, headers, strict=True):
                if other.stage == FAILED:
                    raise ExpertParallelError(f"{other.body} (raised on rank {rank})")
            if len(trails) > 1:
                raise refusal(
                    "the ranks are out of step",
                    f"before {self._describe(header)}, they ran backward through different "
                    "exchanges, so their gradients are wrong",
                    _SAME_ORDER,
                )
            place = header.place
            if all(other.place == place for other in headers):
                return GroupHeaders(headers, told, notes)
            if any(other.stage not in (FORWARD, DONE) or other.backward for other in headers):
                raise self._out_of_step(headers)
            block = min(other.block for other in headers if other.stage == FORWARD)
            there = [other.block == block for other in headers]
            first = GroupHeaders(
                [
                    other if is_there else None
                    for other, is_there in zip(headers, there, strict=True)
                ],
                [line if is_there else () for line, is_there in zip(told, there, strict=True)],
                [note if is_there else None for note, is_there in zip(notes, there, strict=True)],
            )
            if header.block == block:
                return first
            self.sets[block].assist(first)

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

    def fail(self, where: str, error: Exception, *, wait: bool = True) -> NoReturn:
        """Raises `error` here, and its text on the other ranks at their next `sync_header`.

        Without `wait` it raises at once, for where the others may be in some other collective.
        """
        if vars(error).get("_ep_shared") == id(self):
            raise error
        text = str(error)
        if not isinstance(error, ExpertParallelError):
            text = f"{where}: {type(error).__name__}: {text}"
        vars(error)["_ep_shared"] = id(self)
        self._finish_telling()
        if wait:
            self._tell(text)
        else:
            self._telling = threading.Thread(target=self._tell, args=[text], daemon=True)
            self._telling.start()
        raise error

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

    @contextlib.contextmanager
    def waiting(self, header: Header) -> Iterator[None]:
        """Names the block when a collective fails."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError) as error:
            where, place = f"rank {self.ranks[self.rank]}", self._describe(header)
            if not _LOST_PEER.search(str(error)):
                cause = f"could not communicate at {place} ({error})"
                raise refusal(where, cause, "Check the process group and the devices") from error
            raise refusal(
                where,
                f"timed out or lost a peer at {place}",
                "Every rank of an expert group must run the model, and its backward pass, "
                "the same number of times; give a rank that has no data an empty or dummy batch",
            ) from error

    def _swap(
        self, header: Header, counts: Sequence[Sequence[int]] | None, private: Sequence[Any] | None
    ) -> Frames:
        trail, self._trail = self._trail, 0
        if self.size == 1:
            return Frames([header], list(counts or [()]), list(private or [None]), {trail})
        with self.waiting(header):
            return self.link.swap(header, trail, counts, private)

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
