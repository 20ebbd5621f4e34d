"""Serves experts that are separate modules.

They are opaque, so each call is made as it was, unless a probe shows that an expert treats its
rows independently. Then all ranks' rows go through it together.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.torch import submodules, version_of
from .._errors import ExpertParallelError, refusal
from .._probes.listed import FEWEST_ROWS, treats_rows_apart
from .._probes.recomputing import may_lend_expert
from .._ranks.channel import PeersAway
from .._sharding.listed_weights import ListedWeights
from .._sharding.weights import Lent
from .chunks import Reply, TokenChunk, loans_apart
from .dispatcher import Permuted
from .exchange import Exchange
from .expert_set import ExpertSet
from .grouping import Grouping
from .headers import CallSettings
from .structures import put_together, taken_apart
from .timeline import COMPUTE, Timeline

ExpertCall = tuple[int, Sequence[Any], dict[str, Any]]  # An expert's number, args and kwargs.


class Rpc(abc.ABC):
    """As a call's first argument, runs on the expert's rank in place of the expert."""

    @abc.abstractmethod
    def __call__(self, experts: ListedSet, number: int, /, *args: Any, **kwargs: Any) -> Any: ...


class Served(NamedTuple):
    results: list[Any]
    anchor: Tensor | None
    anyone: bool  # Whether any rank brought a call.


class ListedSet(ExpertSet):
    weights: ListedWeights

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._grouping = Grouping(self)

    def numbers(self) -> dict[int, int | None]:
        """Each member's expert number by its id, or None for one that every rank has."""
        members = submodules(self.weights.module)
        numbers: dict[int, int | None] = {id(member): None for member in members.values()}
        numbers.update((id(members[key]), e) for e, key in enumerate(self.weights.keys))
        return numbers

    def run(self, calls: Sequence[ExpertCall], after: Tensor | None = None) -> Served:
        """Makes each call on its expert's rank, in one exchange. Collective."""
        with self.channel.sharing_errors(self.label):
            chunks = [self._chunk_of(*call) for call in calls]
        try:
            replies, anchor, anyone = self.exchange(chunks, after)
        except PeersAway:
            self.tell_listeners(None)
            return Served([self._call_alone(*call) for call in calls], None, False)
        results = [
            put_together(*reply) if reply.structure else reply.tensors[0] for reply in replies
        ]
        return Served(results, anchor, anyone)

    def _call_alone(self, number: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.weights.fetched(number):
            if args and isinstance(args[0], Rpc):
                return args[0](self, number, *args[1:], **kwargs)
            return self.weights.expert(number)(*args, **kwargs)

    def _chunk_of(self, number: int, args: Sequence[Any], kwargs: dict[str, Any]) -> TokenChunk:
        is_plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        tensors, structure = self._taken_apart(args[0] if is_plain else (args, kwargs), "is given")
        rows = next((t for t in tensors if t.dim() > 1), tensors[0]).shape[:-1].numel()
        return TokenChunk(self.placement.owners[number], number, tensors, rows, structure)

    def _taken_apart(self, value: Any, verb: str) -> Reply:
        if isinstance(value, Tensor):
            return Reply((value,))
        try:
            tensors, structure = taken_apart(value)
        except TypeError as error:
            raise refusal(
                self.label,
                f"an expert {verb} something that cannot be sent to another rank ({error})",
                "Use only tensors, plain values, and containers of them",
            ) from None
        return Reply(tensors or (torch.empty(0, device=self.device),), structure)

    def may_lend(self, permuted: Permuted) -> bool:
        for chunk in permuted.tokens:
            expert = self.weights.expert(chunk.expert)
            probe = may_lend_expert, expert, chunk.tensors[0]
            if not self.shortcuts.allow(permuted.settings, expert, *probe):
                return False
        return True

    def run_experts(self, exchange: Exchange, tokens: Sequence[TokenChunk]) -> list[Reply]:
        chunks, borrowed = loans_apart(tokens)
        groups: dict[int, list[int]] = {}
        for at, chunk in enumerate(chunks):
            assert chunk.expert is not None
            groups.setdefault(chunk.expert, []).append(at)
            if chunk.expert not in borrowed:
                self.count([(self.placement.local_numbers[chunk.expert], chunk.rows)])
        outputs: dict[int, Reply] = {}
        # An RPC may use any expert of this rank, also one of the block's other sets.
        has_rpc = any(chunk.structure for chunk in chunks)
        if not has_rpc:
            outputs = self._serve_alike(exchange, chunks, groups)
            groups = {e: places for e, places in groups.items() if places[0] not in outputs}
        with contextlib.ExitStack() as stack:
            for weights in (self.weights, *self.beside) if has_rpc else ():
                stack.enter_context(weights.opened())
            self._serve_groups(exchange, chunks, groups, borrowed, outputs)
        return [outputs[at] for at in range(len(chunks))]

    def _serve_alike(
        self, exchange: Exchange, chunks: Sequence[TokenChunk], groups: dict[int, list[int]]
    ) -> dict[int, Reply]:
        if exchange.timeline.is_dumped:
            return {}
        inputs = {e: [chunks[at].tensors[0] for at in places] for e, places in groups.items()}
        if not (chosen := self._grouping.choose(exchange.settings, inputs)):
            return {}
        places = [at for number in chosen for at in groups[number]]
        exchange.timeline.enter(COMPUTE, None, sum(chunks[at].rows for at in places))
        results = self._grouping.run({number: inputs[number] for number in chosen})
        return {at: Reply((result,)) for at, result in zip(places, results, strict=True)}

    def _serve_groups(
        self,
        exchange: Exchange,
        chunks: Sequence[TokenChunk],
        groups: dict[int, list[int]],
        borrowed: Lent,
        outputs: dict[int, Reply],
    ) -> None:
        settings, timeline, weights = exchange.settings, exchange.timeline, self.weights
        for number, places in groups.items():
            served = [self._as_input(chunks[at]) for at in places]
            timeline.enter(COMPUTE, number, sum(chunk.rows for chunk in served))
            lent = {number: borrowed[number]} if number in borrowed else None
            with weights.borrowed(lent) if lent else weights.opened(number):
                replies = self._serve_one(settings, number, served)
            if timeline.call.observer is not None:
                self._show(timeline, served, replies)
            outputs.update(zip(places, replies, strict=True))

    def _serve_one(
        self, settings: CallSettings, number: int, chunks: Sequence[TokenChunk]
    ) -> list[Reply]:
        inputs = [chunk.tensors[0] for chunk in chunks]
        if any(chunk.structure for chunk in chunks) or not self._may_join(settings, number, inputs):
            return [self._call(number, chunk.tensors, chunk.structure) for chunk in chunks]
        (joined,), _ = self._call(number, [torch.cat(inputs)], b"")
        # This rank's own pieces reach the caller, who may change them in place.
        return [
            Reply((piece.clone() if chunk.peer == self.channel.rank else piece,))
            for chunk, piece in zip(chunks, joined.split([len(x) for x in inputs]), strict=True)
        ]

    def _as_input(self, chunk: TokenChunk) -> TokenChunk:
        """As with rows that travelled, their gradient is that of this one call."""
        if chunk.peer != self.channel.rank:
            return chunk
        tensors = tuple(x.view_as(x) if x.requires_grad else x for x in chunk.tensors)
        return chunk._replace(tensors=tensors)

    def _show(
        self, timeline: Timeline, served: Sequence[TokenChunk], replies: Sequence[Reply]
    ) -> None:
        observer, expert = timeline.call.observer, served[0].expert
        assert observer is not None
        rows = sum(chunk.rows for chunk in served)
        for chunk, reply in zip(served, replies, strict=True):
            x, y = chunk.tensors[0], reply.tensors[0]
            observer.see(COMPUTE, "input", x, expert, self.channel.ranks[chunk.peer])
            observer.see(COMPUTE, "output", y, expert, self.channel.ranks[chunk.peer])
            if y.grad_fn is not None:  # Where autograd comes to this expert.
                y.grad_fn.register_prehook(lambda _: timeline.enter(COMPUTE, expert, rows))

    def _may_join(self, settings: CallSettings, number: int, inputs: Sequence[Tensor]) -> bool:
        if len(inputs) < 2 or inputs[0].dim() != 2:
            return False
        kinds = {(x.shape[1:], x.dtype, x.requires_grad) for x in inputs}
        return len(kinds) == 1 and self.treats_rows_apart(settings, number, inputs)

    def treats_rows_apart(
        self, settings: CallSettings, number: int, inputs: Sequence[Tensor]
    ) -> bool:
        expert, like = self.weights.expert(number), inputs[0]
        rows = max(FEWEST_ROWS, 1 << (sum(map(len, inputs)) - 1).bit_length())
        call = settings, torch.is_grad_enabled(), like.shape[1:], like.dtype, rows
        return self.shortcuts.allow(call, expert, treats_rows_apart, expert, like, rows)

    def _call(self, number: int, tensors: Sequence[Tensor], structure: bytes) -> Reply:
        tensors = [versioned(tensor) for tensor in tensors]
        versions = [*map(version_of, tensors)]
        given: Any = put_together(tensors, structure) if structure else (tensors, {})
        args, kwargs = given
        before = structure and taken_apart(given)[1]
        if args and isinstance(args[0], Rpc):
            expert: Any = args[0]
            result = expert(self, number, *args[1:], **kwargs)
        else:
            expert = self.weights.expert(number)
            result = self.weights.sparingly(expert, self.weights.opened, number)(*args, **kwargs)
        if versions != [*map(version_of, tensors)]:
            raise self._unseen(expert, "Make that operation out of place (inplace=False)")
        if structure and taken_apart(given)[1] != before:
            raise self._unseen(expert, "Have it return what it now stores in its argument")
        return self._taken_apart(result, "returned")

    def _unseen(self, expert: object, remedy: str) -> ExpertParallelError:
        return refusal(
            self.label,
            f"{type(expert).__name__} changed its input in place, which its caller cannot see "
            "from another rank",
            remedy,
        )


def versioned(x: Tensor) -> Tensor:
    """`x`, or a copy if it was made in inference mode, where changes are not counted."""
    if not x.is_inference():
        return x
    with torch.inference_mode(False):
        return x.clone()
