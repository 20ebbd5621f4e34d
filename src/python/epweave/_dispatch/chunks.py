"""Tokens as chunks: a few tensors of any shapes, for one expert or one rank."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ranks.channel import Channel
from .._ranks.placement import Placement
from .dispatcher import Announcement, TokenDispatcher
from .exchange import Exchange
from .headers import Call, CallSettings, ChunkKind, Way
from .packing import Spec
from .timeline import STAGES

LOAN = b"loan"  # The structure of a chunk that has an expert's weights. It gets no reply.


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
    """What an expert made of a chunk: at least one tensor, each of which may be changed alone."""

    tensors: tuple[Tensor, ...]
    structure: bytes = b""

    def spec(self, backward: bool) -> ReplySpec:
        specs = (Spec(tuple(t.shape), t.dtype, t.requires_grad and backward) for t in self.tensors)
        return ReplySpec(tuple(specs), self.structure)


class ReplySpec(NamedTuple):
    specs: tuple[Spec, ...]
    structure: bytes = b""


class Chunks(NamedTuple):
    """One exchange's chunks, as this rank sees them."""

    outgoing: Sequence[TokenChunk]
    # By peer, and for each peer in the order of its `outgoing`. This rank's own are included.
    incoming: Sequence[ChunkSpec]
    travels: bool  # Whether any chunk in the group leaves its rank.
    replies: list[ReplySpec] | None  # For each outgoing chunk, if `Exchange.result` tells.

    @classmethod
    def of(cls, exchange: Exchange, outgoing: Sequence[TokenChunk]) -> Chunks:
        exchange.note_loads(_loads(exchange.placement, outgoing))
        everyone: Sequence[Any] = exchange.headers.headers
        incoming = [
            spec
            for peer, line in enumerate(exchange.headers.counts)
            if line
            for spec in _read(peer, everyone[peer].details.call.kinds, line)
        ]
        replies = None
        if (row := exchange.result) is not None:
            shapes = ((len(c.tensors[0]), *row.shape) for c in outgoing if c.structure != LOAN)
            replies = [ReplySpec((row._replace(shape=shape),)) for shape in shapes]
        return cls(outgoing, incoming, any(call.travels for call in exchange.calls), replies)


def loans_apart(chunks: Sequence[TokenChunk]) -> tuple[list[TokenChunk], dict[Any, Any]]:
    """Those with rows, and each borrowed expert's tensors."""
    borrowed = {chunk.expert: chunk.tensors for chunk in chunks if chunk.structure == LOAN}
    return [chunk for chunk in chunks if chunk.structure != LOAN], borrowed


class ChunkDispatcher(TokenDispatcher):
    """What `executor` chooses in `parallelize`."""

    way = Way.CHUNKS
    per_expert = False  # True asks stacked experts for chunks too, one for each expert.

    def prepare(self, placement: Placement, channel: Channel) -> Any:
        """The runtime config that the launch boundary gives each call."""
        return STAGES

    def announce(
        self, settings: CallSettings, tokens: Sequence[TokenChunk], rank: int, ranks: int
    ) -> Announcement:
        recording = torch.is_grad_enabled()
        kinds: dict[ChunkKind, int] = {}
        lines: list[list[int]] = [[] for _ in range(ranks)]
        for peer, expert, tensors, rows, structure in tokens:
            outline = tuple((t.dim(), t.dtype, t.requires_grad and recording) for t in tensors)
            kind = kinds.setdefault(ChunkKind(outline, structure), len(kinds))
            lines[peer] += kind, -1 if expert is None else expert, rows
            for tensor in tensors:
                lines[peer] += tensor.shape
        travels = any(chunk.peer != rank for chunk in tokens)
        return Announcement(Call(settings, self.way, kinds=tuple(kinds), travels=travels), lines)


def _read(peer: int, kinds: Sequence[ChunkKind], line: Sequence[int]) -> Iterator[ChunkSpec]:
    numbers = iter(line)
    for at in numbers:
        expert, rows = next(numbers), next(numbers)
        specs = tuple(
            Spec(tuple(itertools.islice(numbers, dimensions)), dtype, needs_grad)
            for dimensions, dtype, needs_grad in kinds[at].tensors
        )
        yield ChunkSpec(peer, None if expert < 0 else expert, specs, rows, kinds[at].structure)


def _loads(placement: Placement, chunks: Sequence[TokenChunk]) -> Iterator[tuple[int, int]]:
    for chunk in chunks:
        experts = placement.held[chunk.peer] if chunk.expert is None else [chunk.expert]
        yield from ((expert, chunk.rows // len(experts)) for expert in experts)
