"""The ranks of one expert group, and the headers by which they stay in step.

Whenever a rank is about to move rows, it first calls `Channel.sync_header` with a header that says
where it is. Headers travel on a CPU (gloo) group, so they cost no device synchronisation, and a
missing rank is an exception and not an abort. Every rank sees every header, so all of them reach
the same verdict: go ahead, help a rank that is elsewhere, or raise.
"""

from __future__ import annotations

import contextlib
import pickle
import struct
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist

from .._errors import ExpertParallelError, refusal

# The stages that `sync_header` itself acts on. Any other text is a stage that all ranks must share.
FORWARD = "forward"
DONE = "the end of its work"
FAILED = "failed"

_LENGTH = struct.Struct("<I")
_FIRST_CAPACITY = 1024


class Header(NamedTuple):
    stage: str
    block: int = -1  # The expert set's number in `Channel.sets`.
    serial: int = 0  # Which exchange, so that backward passes cannot be crossed.
    backward: bool = False  # Whether this rank needs a backward pass to follow.
    body: Any = None


class GroupHeaders(NamedTuple):
    """By rank: its header and what it told this rank alone. None where a rank only helps."""

    headers: list[Header | None]
    private: list[Any]


class Helpable(Protocol):
    label: str

    def assist(self, meeting: GroupHeaders) -> None:
        """Serves the other ranks' rows in an exchange to which this rank brings none."""


class Channel:
    def __init__(self, group: dist.ProcessGroup, control: dist.ProcessGroup) -> None:
        self.group = group  # Carries rows.
        self.control = control  # Carries headers.
        self.rank = group.rank()
        self.size = group.size()
        self.ranks = dist.get_process_group_ranks(group)
        self.sets: weakref.WeakValueDictionary[int, Helpable] = weakref.WeakValueDictionary()
        self.next_block = 0
        self.exchanges = 0
        self.generating = False
        self._capacity = _FIRST_CAPACITY

    def register(self, expert_set: Helpable) -> int:
        self.sets[self.next_block] = expert_set
        self.next_block += 1
        return self.next_block - 1

    def sync_header(self, header: Header, private: Sequence[Any] | None = None) -> GroupHeaders:
        """Returns once the group is at `header`'s stage and block. `private[r]` goes to rank r.

        When no backward pass will follow, ranks at different blocks take turns, and those that
        are done serve the rest.
        """
        while True:
            headers, told = self._share(header, private)
            for rank, other in zip(self.ranks, headers, strict=True):
                if other.stage == FAILED:
                    raise ExpertParallelError(f"{other.body} (raised on rank {rank})")
            if all(other[:3] == header[:3] for other in headers):
                return GroupHeaders(list(headers), told)
            if any(other.stage not in (FORWARD, DONE) or other.backward for other in headers):
                raise self._out_of_step(headers)
            block = min(other.block for other in headers if other.stage == FORWARD)
            meeting = GroupHeaders(
                [other if other.block == block else None for other in headers],
                [part if h.block == block else None for h, part in zip(headers, told, strict=True)],
            )
            if header.block == block:
                return meeting
            self.sets[block].assist(meeting)

    def fail(self, where: str, error: Exception) -> NoReturn:
        """Raises `error` here, and its text on the ranks that are waiting in `sync_header`."""
        text = str(error)
        if not isinstance(error, ExpertParallelError):
            text = f"{where}: {type(error).__name__}: {text}"
        with contextlib.suppress(ExpertParallelError):
            self._share(Header(FAILED, body=text), None)
        raise error

    @contextlib.contextmanager
    def sharing_errors(self, where: str) -> Iterator[None]:
        """For local work that comes just before a `sync_header`."""
        try:
            yield
        except Exception as error:
            self.fail(where, error)

    @contextlib.contextmanager
    def waiting(self, header: Header) -> Iterator[None]:
        """Names the block when a collective times out or loses a peer."""
        try:
            yield
        except RuntimeError as error:
            raise refusal(
                f"rank {self.ranks[self.rank]}",
                f"timed out or lost a peer at {self._describe(header)}",
                "Every rank of an expert group must run the model, and its backward pass, "
                "the same number of times; give a rank that has no data an empty or dummy batch",
            ) from error

    def _share(
        self, header: Header, private: Sequence[Any] | None
    ) -> tuple[list[Header], list[Any]]:
        if self.size == 1:
            return [header], [private[0] if private else None]
        common = pickle.dumps(tuple(header))
        notes = [pickle.dumps((common, part)) for part in private or [None] * self.size]
        longest = _LENGTH.pack(max(map(len, notes)) + _LENGTH.size)
        while True:
            width = self._capacity
            sent = bytearray().join((longest + note)[:width].ljust(width) for note in notes)
            received = bytearray(len(sent))
            with self.waiting(header), torch.inference_mode(False):
                dist.all_to_all_single(
                    torch.frombuffer(received, dtype=torch.uint8),
                    torch.frombuffer(sent, dtype=torch.uint8),
                    group=self.control,
                )
            starts = range(0, len(received), width)
            needed = max(_LENGTH.unpack_from(received, start)[0] for start in starts)
            if needed <= width:
                break
            self._capacity = 2 * needed  # Every rank saw the same lengths, so all grow alike.
        pairs = [pickle.loads(received[start + _LENGTH.size : start + width]) for start in starts]
        distinct = {text: Header(*pickle.loads(text)) for text in {text for text, _ in pairs}}
        return [distinct[text] for text, _ in pairs], [part for _, part in pairs]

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
            "While gradients are on, every rank must enter the same blocks in the same order, "
            "forward and backward; call a block with zero rows where a rank has nothing for it",
        )
