"""Divides the work among tensor-parallel ranks, which all bring the same tokens.

Each rank sends only its part through the exchange, and the results are gathered afterwards. The
gradient of a part is multiplied by the number of ranks on its way in and divided on its way out.
In between it is as if each rank had a loss of its own, so gradients need no other rule.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import refusal
from .._ranks.channel import Channel, Header
from .._routing.routed import Routed
from .._routing.signature import Arguments, Role
from .anchors import anchored
from .backward import first_order, new_anchor
from .chunks import Reply, TokenChunk
from .dispatcher import Combined
from .packing import Spec, lay_out, padded_bytes

Bundle = Sequence[Tensor]  # Tensors that stay together, and for which one reply comes back.
Gather = Callable[[Combined], Combined]  # From the results of this rank's part to those of all.


class TensorParallel:
    def __init__(self, channel: Channel, label: str) -> None:
        self.channel = channel
        self.label = label

    def deal_chunks(
        self, outgoing: Sequence[TokenChunk], owners: int, after: Tensor | None
    ) -> tuple[list[TokenChunk], Tensor | None, Gather]:
        """Deals out whole chunks, which is right whatever the experts do with their rows."""
        # A chunk goes by way of its owner where that is one of these ranks, and so stays put.
        seen: Counter[int] = Counter()
        takers = []
        for chunk in outgoing:
            takers.append((chunk.peer + seen[chunk.peer] * owners) % self.channel.size)
            seen[chunk.peer] += 1
        bound_for = [(chunk.peer, chunk.expert) for chunk in outgoing]
        items, after = self._split([chunk.tensors for chunk in outgoing], takers, bound_for, after)
        pairs = zip(self._own(outgoing, takers), items, strict=True)
        taken = [chunk._replace(tensors=tuple(item)) for chunk, item in pairs]

        def gather(own: Combined) -> Combined:
            return self._gather(own, takers, outgoing[0].tensors[0].device) if outgoing else own

        return taken, after, gather

    def split_tokens(
        self, signature: Routed, call: Arguments
    ) -> tuple[Arguments, Tensor | None, Gather]:
        """Splits a routed call by tokens, so that each token is gathered once and not per owner."""
        sent = [argument for argument in signature.arguments if argument.role is not Role.CONSTANT]
        takers = range(self.channel.size)
        pieces = [argument.flat(call).tensor_split(len(takers)) for argument in sent]
        (item,), after = self._split(list(zip(*pieces, strict=True)), takers, None, None)

        def gather(own: Combined) -> Combined:
            rows = own.results.flatten(0, signature.output.lead - 1)
            replies, anchor, _ = self._gather(
                Combined([Reply((rows,))], own.anchor), takers, rows.device
            )
            result = signature.like_tokens(call, torch.cat([each.tensors[0] for each in replies]))
            return Combined(result if anchor is None else anchored(result, [anchor])[0], anchor)

        part = {a.key: a.shaped(rows) for a, rows in zip(sent, item, strict=True)}
        return call | part, after, gather

    def _split(
        self,
        items: Sequence[Bundle],
        takers: Sequence[int],
        bound_for: object,
        after: Tensor | None,
    ) -> tuple[list[Bundle], Tensor | None]:
        tensors = [tensor for item in items for tensor in item]
        self._check_alike(tensors, bound_for)
        owners = [taker for item, taker in zip(items, takers, strict=True) for _ in item]
        live = [at for at, tensor in enumerate(tensors) if tensor.requires_grad]
        if live and torch.is_grad_enabled():
            live_takers = [owners[at] for at in live]
            after, *kept = _Split.apply(self, live_takers, after, *(tensors[at] for at in live))
            for at, tensor in zip(self._own(live, live_takers), kept, strict=True):
                tensors[at] = tensor
        each = iter(tensors)
        items = [list(itertools.islice(each, len(item))) for item in items]
        return self._own(items, takers), after

    def _gather(self, combined: Combined, takers: Sequence[int], device: torch.device) -> Combined:
        own = [tensor for reply in combined.results for tensor in reply.tensors]
        outline = [(len(reply.tensors), reply.structure) for reply in combined.results]
        gathered, outlines = self.gather("gather", own, device, outline)
        anchor, *flat = _Gather.apply(self, gathered, combined.anchor, *own)
        each = iter(flat)
        by_rank = [
            iter([Reply(tuple(itertools.islice(each, n)), structure) for n, structure in theirs])
            for theirs in outlines
        ]
        replies = [next(by_rank[taker]) for taker in takers]
        return Combined(replies, anchor if anchor.requires_grad else None)

    def _own(self, values: Sequence[Any], takers: Sequence[int]) -> list[Any]:
        pairs = zip(values, takers, strict=True)
        return [value for value, taker in pairs if taker == self.channel.rank]

    def _check_alike(self, tensors: Sequence[Tensor], bound_for: object) -> None:
        with self.channel.sharing_errors(self.label):
            if any(hasattr(tensor, "device_mesh") for tensor in tensors):
                raise refusal(
                    self.label,
                    "the experts are given a DTensor",
                    "Give the block local tensors (use_local_output=True)",
                )
            norms = [t.detach().norm(dtype=torch.float32) for t in tensors if _is_single(t)]
            size = torch.stack(norms).sum().item() if norms else 0.0  # A host synchronisation.
        shapes = bound_for, [tuple(tensor.shape) for tensor in tensors]
        header = Header(f"{self.label}, split", body=(shapes, size))
        for other in self.channel.sync_header(header).headers:
            assert other is not None
            other_shapes, other_size = other.body
            if other_shapes != shapes or abs(other_size - size) > 1e-6 * abs(size):
                raise refusal(
                    self.label,
                    "the tensor-parallel ranks bring it different tokens",
                    "Give them the same batch and the same random seed, or, if each has a part "
                    "of the sequence, pass sequence_parallel=True",
                )

    @torch.no_grad()
    def gather(
        self, stage: str, own: Sequence[Tensor | None], device: torch.device, note: Any = None
    ) -> tuple[list[list[Any]], list[Any]]:
        """Each rank's tensors, every one with a version of its own, and its note. Collective."""
        channel = self.channel
        specs = [None if tensor is None else Spec.of(tensor) for tensor in own]
        header = Header(f"{self.label}, {stage}", body=(specs, note))
        bodies = [other.body for other in channel.sync_header(header).headers if other]
        announced = [[spec for spec in theirs if spec] for theirs, _ in bodies]
        with torch.inference_mode(False), torch.no_grad():
            outbox, slots = lay_out(announced[channel.rank], device)
            for slot, tensor in zip(slots, (t for t in own if t is not None), strict=True):
                slot.copy_(tensor)
            inbox, arrivals = lay_out([spec for theirs in announced for spec in theirs], device)
            sizes = [sum(map(padded_bytes, theirs)) for theirs in announced]
            with channel.waiting(header):
                sent, everyone = outbox.repeat(channel.size), [len(outbox)] * channel.size
                channel.transport.all_to_all(inbox, sent, sizes, everyone)
            each = iter(arrivals)
            gathered = [[spec and next(each).data for spec in theirs] for theirs, _ in bodies]
        return gathered, [their_note for _, their_note in bodies]


def _is_single(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: TensorParallel, takers: list[int], _after: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.takers = group, takers
        return new_anchor(ctx, tensors[0]), *(t.detach() for t in group._own(tensors, takers))

    @staticmethod
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        (anchor,), group = ctx.saved_tensors, ctx.group
        by_rank = [*map(iter, group.gather("backward of the split", grads, anchor.device)[0])]
        whole = (next(by_rank[taker]) for taker in ctx.takers)
        results = [None if grad is None else grad.div_(group.channel.size) for grad in whole]
        return None, None, None, *first_order(group.channel, group.label, results, (anchor, *grads))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: TensorParallel, gathered: list[list[Tensor]], _after: Any, *own: Tensor
    ) -> tuple[Tensor, ...]:
        start = sum(map(len, gathered[: group.channel.rank]))
        ctx.size, ctx.own = group.channel.size, slice(start, start + len(own))
        flat = [tensor for theirs in gathered for tensor in theirs]
        return new_anchor(ctx, flat[0].new_empty(0, dtype=torch.float32)), *flat

    @staticmethod
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        _ = ctx.saved_tensors
        return None, None, None, *(None if g is None else g * ctx.size for g in grads[ctx.own])
