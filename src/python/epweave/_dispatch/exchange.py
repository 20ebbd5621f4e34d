"""The seam between what is sent (the four kinds of region) and how it travels (an executor).

A region turns its call into *chunks*, each a few tensors bound for one expert or one rank. The
header collective tells each rank which chunks to expect, and the result is an `Exchange`. The
executor delivers the chunks, has them served, and brings back one tensor for each. It knows
nothing of routing or of the user's module.

Every exchange runs inside a call of the launch boundary, which its `watch` holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._ranks.channel import Channel, Header
from .._ranks.placement import Placement
from .watch import Watch

ALIGNMENT = 64  # Of tensors in a message. Some matrix kernels reject rows at an odd address.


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


class TokenChunk(NamedTuple):
    peer: int  # The owner when sending, the sender when serving. It may be this rank.
    expert: int | None  # The global number, or None for all of the owner's experts at once.
    tensors: tuple[Tensor, ...]
    rows: int  # The rows that the experts will compute for it.


class ChunkSpec(NamedTuple):
    """A chunk that has been announced and has not yet arrived."""

    peer: int
    expert: int | None
    specs: tuple[Spec, ...]
    rows: int


@dataclass
class Exchange:
    channel: Channel
    label: str  # The expert set's dotted name and its block's class.
    block: int
    serial: int  # The same on every rank of the group.
    device: torch.device
    # Whether any rank needs a backward pass. If so, every rank must enter it.
    backward: bool
    # Whether any chunk in the group leaves its rank.
    travels: bool
    outgoing: list[TokenChunk]
    rows_sent: int  # To other ranks.
    # By peer, and for each peer in the order of its `outgoing`. This rank's own are included.
    incoming: list[ChunkSpec]
    # Runs the local experts on any subset of the arrived chunks, giving one tensor for each.
    serve: Callable[[Sequence[TokenChunk]], list[Tensor]]
    # What will come back for each outgoing chunk. On every rank or on none it is None, which
    # means that only the owners can say, after serving, and that they share any error then.
    replies: list[Spec] | None
    # To be called in backward before any expert's gradient is accumulated.
    before_backward: Callable[[], None]
    watch: Watch

    def header(self, stage: str) -> Header:
        return Header(stage, self.block, self.serial)

    def without_rows(self) -> Exchange:
        """A copy for backward to keep, which holds no activations alive."""
        return replace(self, outgoing=[])


class CombineResult(NamedTuple):
    # One for each outgoing chunk, in order. Each can be changed in place by itself.
    results: list[Tensor]
    # When backward follows: an empty tensor from which autograd reaches the whole exchange.
    anchor: Tensor | None


class Executor(Protocol):
    # True asks for one chunk for each expert. Otherwise a routed call sends a token once to
    # each rank that needs it, in a chunk whose `expert` is None. Dense calls always do that.
    per_expert: bool

    def prepare(self, placement: Placement, channel: Channel) -> Any:
        """The runtime config that the launch boundary gives each call."""

    def run(self, exchange: Exchange) -> CombineResult: ...
