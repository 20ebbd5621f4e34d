"""What a rank says in its header about the call that it brings, and what the group makes of it."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._errors import refusal
from .exchange import ChunkSpec, Spec, TokenChunk


class CallSettings(NamedTuple):
    """What all ranks that bring a call must agree on, and all that a helper needs to serve it."""

    device: str
    autocast: torch.dtype | None
    signature: Hashable  # How the experts are called. Its meaning is the expert set's.

    @classmethod
    def now(cls, device: torch.device, signature: Hashable = None) -> CallSettings:
        return cls(device.type, _autocast_dtype(device.type), signature)

    def applied(self) -> contextlib.AbstractContextManager[Any]:
        if _autocast_dtype(self.device) == self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.device, self.autocast, enabled=self.autocast is not None)


def _autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class Way(enum.Enum):
    """How tokens travel."""

    CHUNKS = enum.auto()
    BUFFER = enum.auto()
    WITH_HEADER = enum.auto()


class ChunkKind(NamedTuple):
    """What stays the same of a chunk from call to call. The rest is numbers."""

    tensors: tuple[tuple[int, torch.dtype, bool], ...]  # Dimensions, dtype and requires_grad.
    structure: bytes


class Call(NamedTuple):
    settings: CallSettings
    way: Way
    columns: tuple[Spec, ...] = ()  # One row of a buffer.
    kinds: tuple[ChunkKind, ...] = ()
    travels: bool = True  # Whether any of it leaves this rank.

    @property
    def needs_grad(self) -> bool:
        in_chunks = (needs for kind in self.kinds for *_, needs in kind.tensors)
        return any(spec.requires_grad for spec in self.columns) or any(in_chunks)


class CallHeader(NamedTuple):
    call: Call | None  # None from a rank that only joins in.
    recording: bool
    training: bool
    stamp: int


def check_agreement(label: str, stated: Sequence[CallHeader], backward: bool) -> None:
    calls = [each.call for each in stated if each.call is not None]
    if any(call.settings != calls[0].settings for call in calls[1:]):
        cause = "call the experts with different kinds of argument, dtypes or autocast"
    elif backward and not all(each.recording for each in stated):
        cause = "disagree on whether gradients are enabled"
    elif any(each.training != stated[0].training for each in stated):
        cause = "disagree on train() and eval()"
    else:
        return
    raise refusal(label, f"the ranks {cause}", "Run the model the same way on every rank")


def describe_chunks(
    chunks: Sequence[TokenChunk], ranks: int
) -> tuple[tuple[ChunkKind, ...], list[list[int]]]:
    """Their kinds, and the numbers from which each rank can `read_chunks`."""
    described = [(chunk, _kind_of(chunk)) for chunk in chunks]
    kinds = {kind: at for at, kind in enumerate(dict.fromkeys(kind for _, kind in described))}
    numbers: list[list[int]] = [[] for _ in range(ranks)]
    for chunk, kind in described:
        line = numbers[chunk.peer]
        line += kinds[kind], -1 if chunk.expert is None else chunk.expert, chunk.rows
        for tensor in chunk.tensors:
            line += tensor.shape
    return tuple(kinds), numbers


def read_chunks(peer: int, kinds: Sequence[ChunkKind], line: Sequence[int]) -> Iterator[ChunkSpec]:
    numbers = iter(line)
    for at in numbers:
        expert, rows = next(numbers), next(numbers)
        specs = tuple(
            Spec(tuple(itertools.islice(numbers, dimensions)), dtype, needs_grad)
            for dimensions, dtype, needs_grad in kinds[at].tensors
        )
        yield ChunkSpec(peer, None if expert < 0 else expert, specs, rows, kinds[at].structure)


def _kind_of(chunk: TokenChunk) -> ChunkKind:
    recording = torch.is_grad_enabled()
    tensors = tuple((t.dim(), t.dtype, t.requires_grad and recording) for t in chunk.tensors)
    return ChunkKind(tensors, chunk.structure)
