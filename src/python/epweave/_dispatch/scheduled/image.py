"""Gets a rank's runtime config from the binary, and reads its image (see docs/internals.md)."""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._client import output_of
from ..._errors import ExpertParallelError, refusal
from ..._ranks.placement import Placement

VERSION = 1
NONE = 0xFFFF_FFFF
COMPUTE_FILL, DISPATCH_FILL, COMBINE_FILL = range(3)

_MAGIC = b"EPWSCHED"
_HEADER = struct.Struct("<8sIIQ")


class Task(NamedTuple):
    operator: int
    peer: int
    worker: int
    signal_rank: int
    expert: int
    local_expert: int
    first_row: int
    rows: int
    wait_event: int
    signal_event: int


class RuntimeConfig(NamedTuple):
    graph: str
    rank: int
    event_increment: int
    thresholds: tuple[int, ...]
    matrix_queue: tuple[Task, ...]
    vector_queue: tuple[Task, ...]  # It ends with the terminator.
    fills: tuple[int, ...]  # By operator.


@functools.lru_cache(maxsize=256)
def compile_graph(graph: str, placement: Placement, rank: int) -> RuntimeConfig:
    options = {
        "--graph": graph,
        "--rank": rank,
        "--ep": placement.size,
        "--experts": len(placement.owners),
        "--owners": ",".join(map(str, placement.owners)),
        "--output": "-",
    }
    return decode(output_of("schedule", *(f"{k}={v}" for k, v in options.items())))


def decode(image: bytes) -> RuntimeConfig:
    if len(image) < _HEADER.size or not image.startswith(_MAGIC):
        raise _unreadable("it does not start with a whole header")
    _, version, checksum, size = _HEADER.unpack_from(image)
    if version != VERSION:
        raise _unreadable(f"it has version {version}, and this epweave reads {VERSION}")
    if size != len(image) or zlib.crc32(image[_HEADER.size :]) != checksum:
        raise _unreadable("it is truncated or corrupt")

    reader = _Reader(image)
    rank, *_, increment, _ = reader.take("10I")
    reader.take("3Q")  # Worst-case buffers: the executor sizes its own from the real counts.
    thresholds = tuple(value for (value,) in reader.table("I"))
    tasks = [Task(*fields) for fields in reader.table("4H6I")]
    matrix, vector = (tuple(tasks[number] for (number,) in reader.table("I")) for _ in range(2))
    reader.table("H")  # The owners, and then the direction.
    reader.take("B")
    graph = reader.name()
    fills = []
    for _ in range(reader.take("I")[0]):
        reader.name()
        fills.append(reader.take("2B2I")[1])
    return RuntimeConfig(graph, rank, increment, thresholds, matrix, vector, tuple(fills))


def _unreadable(cause: str) -> ExpertParallelError:
    return refusal("the schedule image", cause, "Use the binary of this installation of epweave")


class _Reader:
    def __init__(self, image: bytes) -> None:
        self._image = image
        self._at = _HEADER.size

    def _bytes(self, count: int) -> bytes:
        self._at += count
        return self._image[self._at - count : self._at]

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._bytes(struct.calcsize(f"<{layout}")))

    def table(self, layout: str) -> Iterator[tuple[Any, ...]]:
        size = self.take("I")[0] * struct.calcsize(f"<{layout}")
        return struct.iter_unpack(f"<{layout}", self._bytes(size))

    def name(self) -> str:
        return self._bytes(self.take("I")[0]).decode()
