"""How headers travel: as one small integer tensor, with a frame of fixed width for each peer.

A frame has a few numbers, the counts for that peer, and room for a payload. Whatever is no number
is pickled the first time and has a number from then on. What does not fit follows in a second
collective. All ranks see the same numbers, so they keep the same table and choose the same width.

Frames go between the hosts. Across machines that is slow, so within a pass with gradients,
where every rank is known to come, they take the accelerators' links.
"""

from __future__ import annotations

import collections
import pickle
import struct
from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import sockets

NO_PAYLOADS = -1  # As `Header.wanted_room`: takes the room for payloads away.

_LEAST_ROOM = 128
_MOST_ROOM = 1 << 14  # For counts and pickles.
_MOST_KINDS = 4096
_UNKNOWN = -1
_KNOWN_AFTER = 2  # Passes.


class Header(NamedTuple):
    """Where a rank is. Every rank of the group sees it."""

    stage: str
    block: int = -1  # The expert set's number in `Channel.sets`.
    serial: int = 0  # Which exchange, so that backward passes cannot be crossed.
    backward: bool = False  # Whether this rank needs a backward pass to follow.
    body: Any = None  # Pickled each time.
    details: Hashable = None  # Pickled once.
    payload: bytes | bytearray = b""
    wanted_room: int = 0  # For the payloads of later headers, in bytes.
    digest: int = 0  # Of the changes that this rank has made to the block's weights.
    busiest: int = 0  # The rank for which it has most rows,
    excess: int = 0  # and a measure of how many more than for the others.

    @property
    def place(self) -> tuple[str, int, int]:
        return self.stage, self.block, self.serial


class Frames(NamedTuple):
    """What arrived, by rank."""

    headers: list[Header]
    counts: list[Sequence[int]]
    private: list[Any]
    trails: set[int]


class _Numbers(NamedTuple):
    kind: int  # The stage, `backward` and the details, as a place in the table.
    block: int
    serial: int
    trail: int
    digest: int
    busiest: int
    excess: int
    wanted_room: int
    longest: int  # The most that the sender has for any peer, without the payload.
    payload: int  # Lengths in bytes, from here on.
    counts: int
    pickled: int


_NUMBERS = struct.Struct(f"{len(_Numbers._fields)}q")


class FrameLink:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.payload_room = 0
        self.device_group: dist.ProcessGroup | None = None  # For frames alone.
        self.device: torch.device | None = None  # Of the tokens, once there have been some.
        self._group = group
        self._size = group.size()
        self._sockets = sockets.connect(group)
        self._kinds: list[Any] = []
        self._numbers: dict[Hashable, int] = {}
        self._recent = collections.deque([_LEAST_ROOM], maxlen=8)
        # The last two blocks, and how many times in a row each such pair has led to a third.
        self._blocks: tuple[int | None, int | None] = None, None
        self._went_on: collections.Counter[Hashable] = collections.Counter()

    def swap(
        self,
        header: Header,
        trail: int,
        counts: Sequence[Sequence[int]] | None,
        private: Sequence[Any] | None,
    ) -> Frames:
        """`counts[r]` and `private[r]` go to rank r alone. Collective."""
        kind = header.stage, header.backward, header.details
        number = self._numbers.get(kind, _UNKNOWN)
        nothing = [b""] * self._size
        numbers = [array("q", line).tobytes() for line in counts] if counts else nothing
        pickles = nothing
        if number == _UNKNOWN or header.body is not None or private is not None:
            common = pickle.dumps((kind if number == _UNKNOWN else None, header.body))
            pickles = [pickle.dumps((common, part)) for part in private or [None] * self._size]
        longest = max(len(a) + len(b) for a, b in zip(numbers, pickles, strict=True))
        place = number, header.block, header.serial
        shared: tuple[int, ...] = *place, trail, header.digest, header.busiest, header.excess
        shared += header.wanted_room, longest
        heads = [
            _NUMBERS.pack(*shared, len(header.payload), len(a), len(b))
            for a, b in zip(numbers, pickles, strict=True)
        ]
        contents = [header.payload + a + b for a, b in zip(numbers, pickles, strict=True)]
        return self._read(*self._send(heads, contents))

    def _send(
        self, heads: Sequence[bytes], contents: Sequence[bytes | bytearray]
    ) -> tuple[list[_Numbers], list[bytearray]]:
        room = max(self._recent) + self.payload_room
        room += -room % 8
        width = _NUMBERS.size + room
        sent = bytearray().join(
            head + content[:room].ljust(room) for head, content in zip(heads, contents, strict=True)
        )
        received = self._all_to_all(sent)
        starts = range(0, len(received), width)
        theirs = [_Numbers(*_NUMBERS.unpack_from(received, start)) for start in starts]
        if all(each.longest + each.payload <= room for each in theirs):
            return theirs, [received[start + _NUMBERS.size : start + width] for start in starts]

        width = max(each.longest + each.payload for each in theirs)
        width += -width % 8
        sent = bytearray().join(content.ljust(width) for content in contents)
        received = self._all_to_all(sent)
        return theirs, [received[start : start + width] for start in range(0, len(sent), width)]

    def _all_to_all(self, sent: bytearray) -> bytearray:
        sizes, received = [len(sent) // self._size] * self._size, bytearray(len(sent))
        if self._sockets is not None:
            self._sockets.all_to_all(received, sent, sizes, sizes)
            return received
        with torch.inference_mode(False):
            inbox, outbox = (torch.frombuffer(each, dtype=torch.int64) for each in (received, sent))
            if self._went_on[self._blocks] < _KNOWN_AFTER:
                dist.all_to_all_single(inbox, outbox, group=self._group)
            else:
                outbox = outbox.to(self.device, non_blocking=True)
                arrived = torch.empty_like(outbox)
                dist.all_to_all_single(arrived, outbox, group=self.device_group)
                inbox.copy_(arrived)
        return received

    def _read(self, theirs: Sequence[_Numbers], contents: Sequence[bytearray]) -> Frames:
        frames = Frames([], [], [], {each.trail for each in theirs})
        loaded: dict[bytes, tuple[Any, Any]] = {}  # Most ranks say the same.
        for each, content in zip(theirs, contents, strict=True):
            end = each.payload + each.counts
            kind = body = private = None
            if each.pickled:
                common, private = pickle.loads(content[end : end + each.pickled])
                kind, body = loaded.get(common) or loaded.setdefault(common, pickle.loads(common))
            if each.kind != _UNKNOWN:
                kind = self._kinds[each.kind]
            elif kind not in self._numbers:
                self._numbers[kind] = len(self._kinds)
                self._kinds.append(kind)
            assert kind is not None
            stage, backward, details = kind
            said = stage, each.block, each.serial, backward, body, details, content[: each.payload]
            frames.headers.append(Header(*said, 0, each.digest, each.busiest, each.excess))
            frames.counts.append(array("q", content[each.payload : end]))
            frames.private.append(private)
        self._adapt(theirs)
        if self.device_group is not None and self.device is not None:
            self._follow(frames.headers)
        return frames

    def _follow(self, headers: Sequence[Header]) -> None:
        """From what all ranks have seen, so that they choose the same link for the next frames."""
        goes_on = all(header.backward for header in headers)
        is_in_pass = goes_on and self._blocks[1] is not None
        self._went_on[self._blocks] = self._went_on[self._blocks] + 1 if is_in_pass else 0
        self._blocks = self._blocks[1], headers[0].block if goes_on else None

    def _adapt(self, theirs: Sequence[_Numbers]) -> None:
        longest = max(each.longest for each in theirs)
        self._recent.append(longest if _LEAST_ROOM < longest <= _MOST_ROOM else _LEAST_ROOM)
        wanted = [each.wanted_room for each in theirs]
        self.payload_room = 0 if NO_PAYLOADS in wanted else max(wanted) or self.payload_room
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.clear()
            self._numbers.clear()
