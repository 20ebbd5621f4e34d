"""Expert sets for tensor-parallel ranks, which all bring the same tokens.

Each rank sends only its part through the exchange, and the results are gathered afterwards. The
gradient of a part is multiplied by the number of ranks on its way in and divided on its way out.
In between it is as if each rank had a loss of its own, so `reduce_gradients` needs no other rule.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._dispatch.anchors import anchored
from .._dispatch.exchange import CombineResult, Spec, TokenChunk
from .._dispatch.watch import Watch
from .._errors import refusal
from .._ranks.channel import Channel, Header
from .._ranks.replicas import as_bytes
from .._routing.routed import Routed
from .._routing.signature import Arguments, Role
from .expert_set import CallSettings, ExpertSet
from .listed_set import ListedSet
from .stacked_set import StackedSet

Item = Sequence[Tensor]  # Tensors that stay together, and for which one result comes back.


class SharedBatchSet(ExpertSet):
    """Deals out whole chunks, which is right whatever the experts do with their rows."""

    tensor: Channel

    def exchange(
        self,
        settings: CallSettings | None = None,
        outgoing: Sequence[TokenChunk] = (),
        loads: Sequence[int] = (),
        watch: Watch | None = None,
    ) -> CombineResult:
        # A chunk goes by way of its owner where that is one of these ranks, and so stays put.
        seen: Counter[int] = Counter()
        takers = []
        for chunk in outgoing:
            takers.append((chunk.peer + seen[chunk.peer] * self.channel.size) % self.tensor.size)
            seen[chunk.peer] += 1
        taken = [p for p, taker in zip(outgoing, takers, strict=True) if taker == self.tensor.rank]

        def run(items: Sequence[Item]) -> CombineResult:
            mine = [p._replace(tensors=tuple(item)) for p, item in zip(taken, items, strict=True)]
            return ExpertSet.exchange(self, settings, mine, self._loads_of(mine, loads), watch)

        bound_for = [(chunk.peer, chunk.expert) for chunk in outgoing]
        return self._share([chunk.tensors for chunk in outgoing], takers, bound_for, run)

    def _loads_of(self, chunks: Sequence[TokenChunk], whole: Sequence[int]) -> list[int]:
        loads = [0] * len(whole)
        for chunk in chunks:
            if chunk.expert is not None:
                loads[chunk.expert] += chunk.rows
            else:
                for expert in self.placement.held[chunk.peer]:
                    loads[expert] = whole[expert]
        return loads

    def _share(
        self,
        items: Sequence[Item],
        takers: Sequence[int],
        bound_for: object,
        run: Callable[[Sequence[Item]], CombineResult],
    ) -> CombineResult:
        tensors = [tensor for item in items for tensor in item]
        self._check_alike(tensors, bound_for)
        rank, anchor = self.tensor.rank, None
        owners = [taker for item, taker in zip(items, takers, strict=True) for _ in item]
        live = [at for at, tensor in enumerate(tensors) if tensor.requires_grad]
        if live and torch.is_grad_enabled():
            deal = _Deal(self.tensor, self.label, [owners[at] for at in live], tensors[0].device)
            anchor, *kept = _Split.apply(deal, *(tensors[at] for at in live))
            for at, tensor in zip((at for at in live if owners[at] == rank), kept, strict=True):
                tensors[at] = tensor
        each = iter(tensors)
        items = [list(itertools.islice(each, len(item))) for item in items]
        combined = run([item for item, taker in zip(items, takers, strict=True) if taker == rank])
        if not items:
            return combined

        deal = _Deal(self.tensor, self.label, takers, tensors[0].device)
        anchor, *results = _Gather.apply(deal, anchor, combined.anchor, *combined.results)
        anchor = anchor if anchor.requires_grad else None
        for listener in self.listeners:
            listener.exchanged(anchor)
        return CombineResult(results, anchor)

    def _check_alike(self, tensors: Sequence[Tensor], bound_for: object) -> None:
        with self.tensor.sharing_errors(self.label):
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
        for other in self.tensor.sync_header(header).headers:
            assert other is not None
            if other.body[0] != shapes or abs(other.body[1] - size) > 1e-6 * abs(size):
                raise refusal(
                    self.label,
                    "the tensor-parallel ranks bring it different tokens",
                    "Give them the same batch and the same random seed, or, if each has a part "
                    "of the sequence, pass sequence_parallel=True",
                )


class SharedListedSet(SharedBatchSet, ListedSet):
    pass


class SharedStackedSet(SharedBatchSet, StackedSet):
    """Splits a routed call by tokens, so that each token is gathered once and not per owner."""

    _is_split = False

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        call: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        with self.channel.sharing_errors(self.label):
            signature = self._signature_of(call)
        if not isinstance(signature, Routed) or signature.output.layout:
            return super().call(args, kwargs)
        sent = [argument for argument in signature.arguments if argument.role is not Role.CONSTANT]

        def run(items: Sequence[Item]) -> CombineResult:
            part = call | {a.key: a.shaped(rows) for a, rows in zip(sent, items[0], strict=True)}
            self._is_split = True
            try:
                result = StackedSet.call(
                    self, [part[at] for at in range(len(args))], {key: part[key] for key in kwargs}
                )
            finally:
                self._is_split = False
            return CombineResult([result.flatten(0, signature.output.lead - 1)], None)

        pieces = [argument.flat(call).tensor_split(self.tensor.size) for argument in sent]
        items = list(zip(*pieces, strict=True))
        results, anchor = self._share(items, range(self.tensor.size), None, run)
        result = signature.like_tokens(call, torch.cat(results))
        return result if anchor is None else anchored(result, [anchor])[0]

    def exchange(
        self,
        settings: CallSettings | None = None,
        outgoing: Sequence[TokenChunk] = (),
        loads: Sequence[int] = (),
        watch: Watch | None = None,
    ) -> CombineResult:
        base = ExpertSet if self._is_split else SharedBatchSet
        return base.exchange(self, settings, outgoing, loads, watch)


def _is_single(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)


class _Deal(NamedTuple):
    channel: Channel
    label: str
    takers: Sequence[int]  # The rank that handles each of a list of tensors.
    device: torch.device

    def own(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(values, self.takers, strict=True)
        return [value for value, taker in pairs if taker == self.channel.rank]

    def gather(self, stage: str, own: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The whole list, in memory of its own, from each rank's part of it. Collective."""
        channel = self.channel
        specs = [None if tensor is None else Spec.of(tensor) for tensor in own]
        header = Header(f"{self.label}, {stage}", body=specs)
        announced = [other.body for other in channel.sync_header(header).headers if other]
        sizes = [[spec.nbytes if spec else 0 for spec in theirs] for theirs in announced]
        parts = [as_bytes(tensor.contiguous()) for tensor in own if tensor is not None]
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        outbox = torch.cat([nothing, *parts * channel.size])
        totals = [sum(theirs) for theirs in sizes]
        inbox = nothing.new_empty(sum(totals))
        with channel.waiting(header):
            sent = [totals[channel.rank]] * channel.size
            dist.all_to_all_single(inbox, outbox, totals, sent, group=channel.group)
        arrived = [
            zip(part.split(lengths) if lengths else (), theirs, strict=True)
            for part, lengths, theirs in zip(inbox.split(totals), sizes, announced, strict=True)
        ]
        return [_from_bytes(*next(arrived[taker])) for taker in self.takers]


def _from_bytes(data: Tensor, spec: Spec | None) -> Tensor | None:
    if spec is None:
        return None
    tensor = data.new_empty(spec.shape, dtype=spec.dtype)
    as_bytes(tensor).copy_(data)
    return tensor


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deal: _Deal, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.deal = deal
        ctx.set_materialize_grads(False)
        return tensors[0].new_empty(0), *(tensor.detach() for tensor in deal.own(tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        size = ctx.deal.channel.size
        whole = ctx.deal.gather("backward of the split", grads)
        return None, *(None if grad is None else grad.div_(size) for grad in whole)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, deal: _Deal, split: Tensor | None, exchange: Tensor | None, *own: Tensor
    ) -> tuple[Any, ...]:
        ctx.deal = deal
        ctx.set_materialize_grads(False)
        # Activation checkpointing recomputes only as far as the last tensor that was saved.
        ctx.save_for_backward(torch.empty(0, device=deal.device))
        return torch.empty(0, device=deal.device), *deal.gather("gather", own)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _anchor: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        _ = ctx.saved_tensors
        size = ctx.deal.channel.size
        return None, None, None, *(None if g is None else g * size for g in ctx.deal.own(grads))
