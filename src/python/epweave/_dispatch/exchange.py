"""One exchange: tokens are dispatched to their experts' ranks, and the results are combined.

The header collective tells each rank what to expect, and the result is an `Exchange`. Tokens then
travel as one buffer with split sizes (`all_to_all`), or as chunks of any shapes, each for one
expert, which an `Executor` delivers. Neither knows of routing or of the user's module.

Every exchange runs inside a call of the launch boundary, which its `timeline` holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._ranks.channel import Channel, Header
from .._ranks.placement import Placement
from .timeline import Timeline

_CHECKED_HEADERS = 4  # Two backward passes.


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Spec:
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        return cls(tuple(tensor.shape), tensor.dtype, needs_grad)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class BackwardChecks:
    """An expert set's first backward passes send headers, which find a skipped one at once."""

    def __init__(self) -> None:
        self._left = _CHECKED_HEADERS

    def check(self, channel: Channel, header: Header) -> None:
        if self._left:
            channel.sync_header(header)
            self._left -= 1
        else:
            channel.skip_header(header)


@dataclass(frozen=True)
class Exchange:
    channel: Channel
    label: str  # The expert set's dotted name and its block's class.
    block: int
    serial: int  # The same on every rank of the group.
    device: torch.device
    backward: bool  # Whether any rank needs a backward pass. If so, every rank must enter it.
    before_backward: Sequence[Callable[[], None]]  # Run before any expert gets its gradient.
    checks: BackwardChecks
    timeline: Timeline

    def header(self, stage: str) -> Header:
        return Header(stage, self.block, self.serial)

    def first_anchor(self, after: Tensor | None) -> Tensor:
        return torch.empty(0, device=self.device, requires_grad=True) if after is None else after

    def idle_anchor(self) -> Tensor:
        """Lets a loss of nothing but empty batches go backward, and meet the other groups."""
        anchor, callbacks = self.first_anchor(None), self.before_backward

        def announce(_: Tensor | None) -> None:
            for callback in callbacks:
                callback()

        anchor.register_hook(announce)
        return anchor


class TokenChunk(NamedTuple):
    peer: int  # The owner when sending, the sender when serving. It may be this rank.
    expert: int | None  # The global number, or None for all of the owner's experts at once.
    tensors: tuple[Tensor, ...]
    rows: int  # The rows that the experts will compute for it.
    structure: bytes = b""  # What surrounds the tensors, where they are not simply one argument.

    def spec(self) -> ChunkSpec:
        specs = tuple(map(Spec.of, self.tensors))
        return ChunkSpec(self.peer, self.expert, specs, self.rows, self.structure)


class ChunkSpec(NamedTuple):
    """A chunk that has been announced and has not yet arrived."""

    peer: int
    expert: int | None
    specs: tuple[Spec, ...]
    rows: int
    structure: bytes

    def filled(self, tensors: tuple[Tensor, ...]) -> TokenChunk:
        return TokenChunk(self.peer, self.expert, tensors, self.rows, self.structure)


class Reply(NamedTuple):
    """What an expert made of a chunk. It has at least one tensor."""

    tensors: tuple[Tensor, ...]
    structure: bytes = b""

    def spec(self, backward: bool) -> ReplySpec:
        specs = (Spec(tuple(t.shape), t.dtype, t.requires_grad and backward) for t in self.tensors)
        return ReplySpec(tuple(specs), self.structure)


class ReplySpec(NamedTuple):
    specs: tuple[Spec, ...]
    structure: bytes = b""


class Chunks(NamedTuple):
    """All that an executor needs to know of one exchange's chunks."""

    outgoing: Sequence[TokenChunk]
    # By peer, and for each peer in the order of its `outgoing`. This rank's own are included.
    incoming: Sequence[ChunkSpec]
    travels: bool  # Whether any chunk in the group leaves its rank.
    # Runs the local experts on any subset of the arrived chunks.
    serve: Callable[[Sequence[TokenChunk]], list[Reply]]
    # What will come back for each outgoing chunk. On every rank or on none it is None, which
    # means that only the owners can say, after serving, and that they share any error then.
    replies: list[ReplySpec] | None


class CombineResult(NamedTuple):
    # One for each outgoing chunk, in order. Each tensor can be changed in place by itself.
    replies: list[Reply]
    anchor: Tensor | None  # When backward follows.
    anyone: bool = True  # Whether any rank brought a call.


class Executor(Protocol):
    # True asks for one chunk for each expert. Otherwise stacked experts get one buffer.
    per_expert: bool

    def prepare(self, placement: Placement, channel: Channel) -> Any:
        """The runtime config that the launch boundary gives each call."""

    def run(self, exchange: Exchange, chunks: Chunks, after: Tensor | None) -> CombineResult:
        """`after` is an earlier anchor, which backward reaches when it has left this exchange."""
