"""Serves experts that share stacked weights, by calling the user's module on its local slice."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import version_of, without_dispatch_modes
from .._compat.transformers import copies_weights_for_each_row, grouping_rows
from .._errors import ExpertParallelError, refusal
from .._probes.doubts import Doubt
from .._probes.low_rank import takes_factors
from .._probes.recomputing import may_lend_stack
from .._probes.safety import IN_DOUBT, MustGather, from_all
from .._probes.stacked import cannot_split, has_right_gradients
from .._ranks.channel import FORWARD, GroupHeaders, Header
from .._ranks.placement import Placement
from .._routing.expanded import NeedsTensor
from .._routing.routed import Routed
from .._routing.signature import (
    Arguments,
    CallSignature,
    Permutation,
    UnsupportedCallError,
    args_and_kwargs,
)
from .._routing.sorted import Sorted
from .._sharding.stacked_weights import StackedWeights
from .._sharding.weights import Lent
from .all_to_all import AllToAllDispatcher
from .anchors import anchored
from .broadcast import BroadcastDispatcher, room_for
from .chunks import Reply, TokenChunk, loans_apart
from .dispatcher import Combined, Permuted, Rows
from .exchange import Exchange
from .expert_set import ExpertSet
from .headers import CallHeader, CallSettings, Way
from .packing import Spec
from .probing import Signatures
from .timeline import COMBINE, COMPUTE, DISPATCH, Timeline

_UNLIKE_CALLS = Doubt(
    "the ranks call the experts with arguments of different dtypes, widths or constants",
    "Cast them to one dtype, and pass the same constants on every rank",
)


class StackedSet(ExpertSet):
    weights: StackedWeights
    may_split = True

    def __init__(self, kind: str, *args: Any) -> None:
        super().__init__(*args)
        self.kind = kind
        self.dispatchers |= {d.way: d for d in (AllToAllDispatcher(), BroadcastDispatcher())}
        self.signatures = Signatures(self)
        self._was_grouped = not copies_weights_for_each_row(self.weights.module)
        self._needs_tensor = False
        self._served: set[CallSettings] = set()

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Gives what the whole module would, or raises `MustGather` or `PeersAway`. Collective."""
        call: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        with self.channel.sharing_errors(self.label):
            signature = self.signatures.of(call)
        if self.routing and isinstance(signature, Routed):
            self.routing.chosen(signature, call)
        after, gather = None, None
        if self.tensor and isinstance(signature, Routed) and not signature.output.layout:
            call, after, gather = self.tensor.split_tokens(signature, call)
        deals = self.tensor is not None and gather is None
        permute = functools.partial(self._permute, signature, call, after, deals)
        combined = self.route(permute, call[signature.x].device)
        result: Tensor
        result, anchor, _ = combined if gather is None else gather(combined)
        self.tell_listeners(anchor)
        return result

    def call_off(self, backward: bool) -> None:
        """Takes this rank's place in an exchange, and makes the others raise `MustGather`."""
        details = CallHeader(None, torch.is_grad_enabled(), self.weights.module.training, IN_DOUBT)
        self.channel.sync_header(Header(FORWARD, self.block, 0, backward, details=details))

    def assist(self, headers: GroupHeaders) -> None:
        self.safety.look()
        with contextlib.suppress(MustGather):  # The callers' next header says what follows.
            super().assist(self._if_safe(headers))

    def _announce(self, permuted: Permuted, timeline: Timeline) -> GroupHeaders:
        if permuted.settings is None:
            self.safety.look()
        return self._if_safe(super()._announce(permuted, timeline))

    def _if_safe(self, headers: GroupHeaders) -> GroupHeaders:
        stated: list[Any] = [header.details for header in headers.headers if header]
        checksums = {each.checksum for each in stated}
        if len(stated) < self.channel.size and IN_DOUBT not in checksums:
            checksums.update(from_all(self.channel, self.block, self.safety.checksum))
        if len(checksums) > 1 or IN_DOUBT in checksums:
            raise MustGather
        if len({each.call.settings.signature for each in stated if each.call}) > 1:
            raise MustGather(_UNLIKE_CALLS)
        return headers

    def _permute(
        self,
        signature: CallSignature,
        call: Arguments,
        after: Tensor | None,
        deals: bool,
        timeline: Timeline,
        way: Way | None = None,
    ) -> Permuted:
        """`deals` says that tensor-parallel ranks have yet to divide these tokens."""
        timeline.enter(DISPATCH)
        x = call[signature.x]
        settings = CallSettings.now(x.device, signature)
        in_chunks = self.executor.per_expert or deals or way is Way.CHUNKS
        room = 0 if in_chunks else room_for(signature, call, self.channel.size)
        if way is None and 0 < room <= self.channel.link.payload_room:
            assert isinstance(signature, Routed)
            way, permutation = Way.BROADCAST, signature.for_every_rank(call, self.channel.size)
        else:
            way, permutation = Way.ALL_TO_ALL, self._permutation(signature, call, in_chunks)

        def unpermute(combined: Combined) -> Combined:
            timeline.enter(COMBINE)
            rows, anchor, _ = combined
            if in_chunks:
                nothing = self._no_results(signature, 0, x.device)
                rows = torch.cat([nothing, *(reply.tensors[0] for reply in rows)])
            result = permutation.unpermute(rows)
            if anchor is not None:
                # With no rows the result would not lead back to `x`, and to earlier exchanges.
                result = anchored(result, [anchor, x])[0]
            if (observer := timeline.call.observer) is not None:
                for key, value in call.items():
                    if isinstance(value, Tensor):
                        observer.see(DISPATCH, f"argument {key}", value)
                observer.see(COMBINE, "output", result)
            return Combined(result, anchor)

        if in_chunks:
            return self.in_chunks(settings, self._chunks_of(permutation), after, unpermute, deals)
        return Permuted(way, settings, permutation, permutation.columns, after, unpermute, room)

    def _permutation(self, signature: CallSignature, call: Arguments, apart: bool) -> Permutation:
        with self.channel.sharing_errors(self.label):
            try:
                permutation = signature.permute(call, self.placement, apart)
            except UnsupportedCallError as error:
                raise cannot_split(self.weights, str(error)) from None
            device = call[signature.x].device
            self.signatures.check_out_of_range(signature, device, permutation.out_of_range)
        return permutation

    def _chunks_of(self, permutation: Permutation) -> list[TokenChunk]:
        targets: list[tuple[int, int | None, int, int]] = []  # Rank, expert, rows and tokens.
        for rank, (rows, *tokens) in enumerate(permutation.counts):
            if permutation.by_expert:
                pairs = zip(self.placement.held[rank], tokens, strict=True)
                targets += [(rank, expert, count, count) for expert, count in pairs if count]
            elif rows:
                targets.append((rank, None, rows, sum(tokens)))
        sizes = [rows for _, _, rows, _ in targets]
        pieces = zip(*(column.split(sizes) for column in permutation.columns), strict=True)
        return [
            TokenChunk(rank, expert, tensors, tokens)
            for (rank, expert, _, tokens), tensors in zip(
                targets, pieces if sizes else (), strict=True
            )
        ]

    def _rows_of(self, chunks: Sequence[TokenChunk], held: Sequence[int]) -> Rows:
        parts = zip(*(chunk.tensors for chunk in chunks), strict=True)
        columns = [torch.cat(each) if len(each) > 1 else each[0] for each in parts]
        counts = [[len(chunk.tensors[0]), *[0] * len(held)] for chunk in chunks]
        for chunk, line in zip(chunks, counts, strict=True):
            if chunk.expert is None:
                line[1:] = [chunk.rows // len(held)] * len(held)
            else:
                line[1 + held.index(chunk.expert)] = chunk.rows
        experts = {chunk.expert for chunk in chunks}
        only = experts.pop() if len(experts) == 1 else None
        return Rows(columns, counts, [chunk.peer for chunk in chunks], only)

    def may_lend(self, permuted: Permuted) -> bool:
        if permuted.settings is None:
            return len(self.weights.runs) == 1
        signature = permuted.settings.signature
        if len(self.weights.runs) > 1 or not isinstance(signature, Routed | Sorted):
            return False
        probe = may_lend_stack, self.weights, signature, self.device
        return self.shortcuts.allow(permuted.settings, self.weights.module, *probe)

    def result_of(self, settings: CallSettings, backward: bool) -> Spec | None:
        """None the first time, so that errors are shared."""
        if settings not in self._served:
            self._served.add(settings)
            return None
        signature: Any = settings.signature
        return Spec(signature.result_shape(self.placement), signature.output.dtype, backward)

    def run_experts(self, exchange: Exchange, tokens: Rows | Sequence[TokenChunk]) -> Any:
        """Gives a result for each row: (R, ...), or cut into chunks."""
        if isinstance(tokens, Rows):
            return self._run(exchange, tokens, {})
        chunks, borrowed = loans_apart(tokens)
        replies: dict[int, Reply] = {}
        for lent in ({}, borrowed) if borrowed else ({},):
            places = [at for at, c in enumerate(chunks) if (c.expert in borrowed) == bool(lent)]
            if places:
                held = sorted(lent) or self.weights.local
                rows = self._rows_of([chunks[at] for at in places], held)
                parts = self._run(exchange, rows, lent).split([line[0] for line in rows.counts])
                replies.update((at, Reply((part,))) for at, part in zip(places, parts, strict=True))
        return [replies[at] for at in range(len(chunks))]

    def _run(self, exchange: Exchange, rows: Rows, lent: Lent) -> Tensor:
        """Calls the module once, as this rank's experts or as those that it has borrowed."""
        signature: Any = exchange.settings.signature
        columns, counts, device = rows.columns, rows.counts, exchange.device
        placement, rank, weights = self.placement, self.channel.rank, self.weights
        self.signatures.check_out_of_range(signature, device, rows.out_of_range)
        loads = [*map(sum, zip(*counts, strict=True))][1:]
        if lent:
            placement, rank = Placement(tuple(int(e in lent) for e in range(weights.count)), 2), 1
        exchange.timeline.enter(COMPUTE, rows.expert, sum(loads))
        if not any(loads):
            return self._no_results(signature, len(columns[0]), device)

        if rows.choices is None:
            signature = self._picking_tokens(exchange, signature, columns)
            call, finish = signature.local_call(columns, counts, placement, rank)
        else:
            call, finish = signature.call_for_choices(columns[1:], rows.choices, len(loads))
        tensors = [value for value in call.values() if isinstance(value, Tensor)]
        versions = [(each, version_of(each)) for each in tensors if not each.is_inference()]
        args, kwargs = args_and_kwargs(call)
        try:
            with self._kernel_for(tensors), weights.borrowed(lent) if lent else weights.opened():
                factored = self._to_factor(exchange, call)
                with weights.factored(factored) if factored else contextlib.nullcontext():
                    run = weights.sparingly(weights.run, weights.factored, factored)
                    output = run(*args, **kwargs)
        except NeedsTensor:  # In a branch that the probe did not take. The experts keep no state.
            self._needs_tensor = True
            return self._run(exchange, rows, lent)
        self._check_output(signature, output, versions)
        if not lent:
            self.count(enumerate(loads))
            weights.reopen_in_backward(output, [*tensors, *columns], factored)
        self._show(exchange, rows, call[signature.x], output)
        results: Tensor = finish(output)
        return results

    def _picking_tokens(self, exchange: Exchange, signature: Any, columns: Sequence[Tensor]) -> Any:
        """The signature with `Expanded` rows, where that saves work."""
        if (
            not isinstance(signature, Routed)
            or columns[0].shape[1] == 1
            or exchange.timeline.is_dumped
        ):
            return signature
        x = columns[1 + signature.sent.index(signature.hidden)]
        if self._needs_tensor or not (x.requires_grad and torch.is_grad_enabled()):
            return signature
        picking = replace(signature, picks_tokens=True)
        probe = has_right_gradients, self.weights, picking, exchange.device
        is_allowed = self.shortcuts.allow(exchange.settings, self.weights.module, *probe)
        return picking if is_allowed else signature

    def _to_factor(self, exchange: Exchange, call: Arguments) -> tuple[str, ...]:
        """The weights whose LoRA factors go on the rows."""
        module, names = self.weights.module, self.weights.with_factors()
        probe = takes_factors, module, names, call, exchange.device
        is_allowed = names and self.shortcuts.allow((names, exchange.settings), module, *probe)
        return names if is_allowed else ()

    def _check_output(
        self, signature: CallSignature, output: Any, versions: Sequence[tuple[Tensor, int]]
    ) -> None:
        if not isinstance(output, Tensor):
            raise self._refusal(f"it returns a {type(output).__name__}, not a tensor")
        if any(version_of(tensor) != version for tensor, version in versions):
            raise self._refusal("it changes its input in place")
        if output.dtype != signature.output.dtype:
            raise refusal(
                self.label,
                f"the experts returned {output.dtype}, and {signature.output.dtype} in a probe",
                "Have them return one dtype, whatever their rows",
            )

    def _kernel_for(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """`generate` may switch to a kernel for a few tokens, while another rank sends a prompt."""
        if self.channel.generating and self._was_grouped:
            rows = max(tensor.shape[:-1].numel() for tensor in tensors)
            if rows > self.weights.count:
                return grouping_rows(self.weights.module)
        return contextlib.nullcontext()

    def _no_results(self, signature: CallSignature, rows: int, device: torch.device) -> Tensor:
        shape = rows, *signature.result_shape(self.placement)
        return torch.zeros(shape, dtype=signature.output.dtype, device=device)

    def _show(self, exchange: Exchange, rows: Rows, x: Tensor, output: Tensor) -> None:
        """Shows the rows of each expert and sender apart, which no placement or executor alters."""
        observer, signature = exchange.timeline.call.observer, exchange.settings.signature
        if observer is None or not exchange.timeline.is_dumped:
            return
        assert isinstance(signature, CallSignature)
        with without_dispatch_modes():
            found = signature.origins(rows.columns, rows.counts, self.placement, self.channel.rank)
        count = sum(len(numbers) for *_, numbers in found)
        for name, tensor in (("input", x), ("output", output)):
            for expert, line, numbers in found:
                pick = functools.partial(_pick_rows, count, numbers)
                sender = self.channel.ranks[rows.senders[line]]
                observer.see(COMPUTE, name, tensor, expert, sender, pick)

    def _refusal(self, cause: str) -> ExpertParallelError:
        remedy = "Call the experts so that each row goes only to the experts chosen for it"
        return refusal(self.label, cause, remedy)


def _pick_rows(count: int, rows: Tensor, tensor: Tensor) -> Tensor:
    return tensor.reshape(count, -1)[rows]
