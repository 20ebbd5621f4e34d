"""Serves experts that share stacked weights, by calling the user's module on its local slice."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import without_dispatch_modes
from .._compat.transformers import copies_weights_for_each_row, grouping_rows
from .._errors import ExpertParallelError, refusal
from .._launch import Observer
from .._probes.probe_modules import structure_key
from .._probes.stacked import Probed, probe_stray
from .._probes.trial import checked_call
from .._routing.routed import LocalChoices, Routed
from .._routing.signature import (
    Arguments,
    CallSignature,
    Counts,
    Origins,
    Permutation,
    UnsupportedCallError,
)
from .._sharding.stacked_weights import StackedWeights
from . import decoding
from .all_to_all import DispatchMetadata, Splits, combine, dispatch
from .anchors import anchored
from .exchange import CombineResult, Reply, ReplySpec, Spec, TokenChunk
from .expert_set import Agreement, ExpertSet
from .headers import Call, CallSettings, Way
from .packing import row_spec
from .timeline import COMBINE, COMPUTE, DISPATCH, WAIT, Timeline

_SIGNATURES_KEPT = 16


class StackedSet(ExpertSet):
    weights: StackedWeights

    def __init__(self, kind: str, *args: Any) -> None:
        super().__init__(*args)
        self.kind = kind
        self._was_grouped = not copies_weights_for_each_row(self.weights.module)
        self._probed: list[tuple[object, Probed]] = []
        self._indices_tried: set[tuple[CallSignature, int]] = set()
        self._served: set[CallSettings] = set()

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        call: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        with self.channel.sharing_errors(self.label):
            signature = self._signature_of(call)
        if self.tensor and isinstance(signature, Routed) and not signature.output.layout:
            run = functools.partial(self._launch, signature, is_split=True)
            result, anchor = self.tensor.split_tokens(signature, call, run)
        else:
            result, anchor = self._launch(signature, call, None, is_split=self.tensor is None)
        self.tell_listeners(anchor)
        return result

    def _launch(
        self, signature: CallSignature, call: Arguments, after: Tensor | None, *, is_split: bool
    ) -> tuple[Tensor, Tensor | None]:
        x = call[signature.x]
        with self.boundary.launch("forward", x) as launched:
            timeline = Timeline(self.boundary, launched)
            result, anchor = self._exchange_call(timeline, signature, call, after, is_split)
            if anchor is not None:
                # With no rows the result would not lead back to `x`, and to earlier exchanges.
                result = anchored(result, [anchor, x])[0]
            if launched.observer is not None:
                for key, value in call.items():
                    if isinstance(value, Tensor):
                        launched.observer.see(DISPATCH, f"argument {key}", value)
                launched.observer.see(COMBINE, "output", result)
        return result, anchor

    def _exchange_call(
        self,
        timeline: Timeline,
        signature: CallSignature,
        call: Arguments,
        after: Tensor | None,
        is_split: bool,
    ) -> tuple[Tensor, Tensor | None]:
        timeline.enter(DISPATCH)
        device = call[signature.x].device
        settings = CallSettings.now(device, signature)
        in_chunks = self.executor.per_expert or not is_split
        room = 0 if in_chunks else decoding.room_for(signature, call, self.channel.size)
        if 0 < room <= self.channel.link.payload_room:
            assert isinstance(signature, Routed)
            if (result := self._send_with_header(timeline, settings, signature, call)) is not None:
                return result, None

        with self.channel.sharing_errors(self.label):
            try:
                permutation = signature.permute(call, self.placement, in_chunks)
            except UnsupportedCallError as error:
                raise self._refusal(error) from None
            self._check_out_of_range(signature, device, permutation.out_of_range)
        columns, counts = permutation.columns, permutation.counts
        if in_chunks:
            chunks = self._chunks_of(permutation)
            replies, anchor, _ = self.exchange_chunks(
                timeline, settings, chunks, after, is_split=is_split
            )
            nothing = self._no_results(signature, 0, device)
            rows = torch.cat([nothing, *(reply.tensors[0] for reply in replies)])
        else:
            offered = Call(settings, Way.BUFFER, tuple(map(row_spec, columns)))
            agreement = self.agree(timeline, device, offered, columns, counts, wanted_room=room)
            rows, anchor = self._exchange_buffer(agreement, columns, counts, after)
        timeline.enter(COMBINE)
        return permutation.unpermute(rows), anchor

    def take_part(
        self, agreement: Agreement, outgoing: Sequence[TokenChunk], after: Tensor | None
    ) -> CombineResult:
        call = agreement.calls[0]
        if call.way is Way.CHUNKS:
            return super().take_part(agreement, outgoing, after)
        if call.way is Way.WITH_HEADER:
            self._serve_payloads(agreement)
            return CombineResult([], after)
        device = agreement.exchange.device
        columns = [torch.empty((0, *s.shape), dtype=s.dtype, device=device) for s in call.columns]
        counts = [[0] * (1 + len(held)) for held in self.placement.held]
        return CombineResult([], self._exchange_buffer(agreement, columns, counts, after)[1])

    def _exchange_buffer(
        self, agreement: Agreement, columns: Sequence[Tensor], counts: Counts, after: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        exchange = agreement.exchange
        if (observer := exchange.timeline.call.observer) is not None:
            experts = (expert for held in self.placement.held for expert in held)
            loads = sorted(zip(experts, (n for line in counts for n in line[1:]), strict=True))
            observer.note(exchange.serial, [load for _, load in loads])
        nothing = [0] * (1 + len(self.tokens_per_expert))
        coming = [line or nothing for line in agreement.headers.counts]
        specs = [
            alike[0]._replace(requires_grad=any(spec.requires_grad for spec in alike))
            for alike in zip(*(call.columns for call in agreement.calls), strict=True)
        ]
        arrived, metadata = dispatch(
            exchange, columns, specs, _splits(counts), _splits(coming), after
        )
        return combine(self._serve_buffer(agreement, arrived, coming), metadata)

    def _send_with_header(
        self, timeline: Timeline, settings: CallSettings, signature: Routed, call: Arguments
    ) -> Tensor | None:
        """Returns None if another rank has too many tokens for that."""
        columns = signature.unpermuted(call)
        offered = Call(settings, Way.WITH_HEADER, tuple(map(row_spec, columns)))
        payload, device = decoding.payload_of(columns), columns[0].device
        agreement = self.agree(timeline, device, offered, columns, None, payload, len(payload))
        if agreement.is_mixed:
            return None
        rows = self._serve_payloads(agreement).unflatten(0, (self.channel.size, -1))
        return signature.like_tokens(call, rows.sum(0, dtype=rows.dtype))

    def _serve_payloads(self, agreement: Agreement) -> Tensor:
        """Gives what each rank made of each of this one's tokens."""
        exchange, signature = agreement.exchange, agreement.settings.signature
        assert isinstance(signature, Routed)
        payloads = [header.payload if header else b"" for header in agreement.headers.headers]
        specs, me = agreement.calls[0].columns, self.channel.rank
        arrived = decoding.read(signature, payloads, specs, self.placement, me, exchange.device)
        # Every rank has every index, so all come to the same verdict.
        self._check_out_of_range(signature, exchange.device, arrived.out_of_range)
        if (observer := exchange.timeline.call.observer) is not None:
            observer.note(exchange.serial, signature.tokens_per_expert(arrived.indices[me]))
        results = self._serve_buffer(agreement, arrived.columns, arrived.counts, arrived.choices)
        sent = [arrived.counts[me][0]] * self.channel.size
        received = _splits(arrived.counts)
        metadata = DispatchMetadata(
            exchange, Splits(sent, sent), received, most_rows=max(received.rows)
        )
        return combine(results, metadata)[0]

    def _serve_buffer(
        self,
        agreement: Agreement,
        columns: Sequence[Tensor],
        counts: Counts,
        choices: LocalChoices | None = None,
    ) -> Tensor:
        exchange, settings = agreement.exchange, agreement.settings
        self.count([line[1:] for line in counts])
        serve = functools.partial(
            self._run,
            settings,
            columns,
            counts,
            range(len(counts)),
            exchange.timeline,
            None,
            choices,
        )
        if not self._is_new(settings):
            return serve()
        with self.channel.sharing_errors(self.label):
            rows = serve()
        exchange.timeline.enter(WAIT)
        self.channel.sync_header(exchange.header("reply"))
        return rows

    def _is_new(self, settings: CallSettings) -> bool:
        """The first time, the owners answer before they combine, so that errors are shared."""
        known = len(self._served)
        self._served.add(settings)
        return len(self._served) > known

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

    def serve(
        self, settings: CallSettings, chunks: Sequence[TokenChunk], timeline: Timeline
    ) -> list[Reply]:
        parts = zip(*(chunk.tensors for chunk in chunks), strict=True)
        columns = [torch.cat(each) if len(each) > 1 else each[0] for each in parts]
        counts = [[len(c.tensors[0]), *self.counts_of(c.expert, c.rows)] for c in chunks]
        experts = {chunk.expert for chunk in chunks}
        only = experts.pop() if len(experts) == 1 else None
        rows = self._run(
            settings, columns, counts, [chunk.peer for chunk in chunks], timeline, only
        )
        return [Reply((part,)) for part in rows.split([line[0] for line in counts])]

    def predict(
        self, agreement: Agreement, outgoing: Sequence[TokenChunk]
    ) -> list[ReplySpec] | None:
        if self._is_new(agreement.settings):
            return None
        signature: Any = agreement.settings.signature
        row = signature.result_shape(self.placement)
        dtype, backward = signature.output.dtype, agreement.exchange.backward
        return [ReplySpec((Spec((len(c.tensors[0]), *row), dtype, backward),)) for c in outgoing]

    def _run(
        self,
        settings: CallSettings,
        columns: Sequence[Tensor],
        counts: Counts,
        senders: Sequence[int],
        timeline: Timeline,
        expert: int | None,
        choices: LocalChoices | None = None,
    ) -> Tensor:
        """Runs the local experts, or only `expert`. `choices` saves working those out."""
        signature: Any = settings.signature
        placement, rank = self.placement, self.channel.rank
        tokens = sum(sum(line[1:]) for line in counts)
        timeline.enter(COMPUTE, expert, tokens)
        if not tokens:
            return self._no_results(signature, len(columns[0]), columns[0].device)
        if self._probed and tokens > (probed := self._probed[0][1]).load:
            with settings.applied():
                probed.check_load(self.checks, counts, columns[0].device)
        run = self._call_module
        if (observer := timeline.call.observer) is not None and observer.wants_tensors:
            with without_dispatch_modes():
                origins = signature.origins(columns, counts, placement, rank)
            origins = [(e, self.channel.ranks[senders[line]], rows) for e, line, rows in origins]
            run = functools.partial(self._call_in_view, observer, signature.x, origins)
        try:
            with settings.applied():
                if choices is None:
                    rows: Tensor = signature.run_local_experts(
                        columns, counts, placement, rank, run
                    )
                else:
                    rows = signature.run_choices(columns[1:], choices, len(counts[0]) - 1, run)
        except UnsupportedCallError as error:
            raise self._refusal(error) from None
        if rows.dtype != signature.output.dtype:
            raise refusal(
                self.label,
                f"the experts returned {rows.dtype}, and {signature.output.dtype} without hooks",
                "Cast in the block and not in a hook on the experts",
            )
        return rows

    def _no_results(self, signature: CallSignature, rows: int, device: torch.device) -> Tensor:
        shape = rows, *signature.result_shape(self.placement)
        return torch.zeros(shape, dtype=signature.output.dtype, device=device)

    def _call_module(self, call: Arguments) -> Tensor:
        return checked_call(functools.partial(self.run_local, self._module_opened), call)

    def _module_opened(self, *args: Any, **kwargs: Any) -> Any:
        # `generate` may switch to a kernel for a few tokens, while another rank sends a prompt.
        if self.channel.generating and self._was_grouped:
            tensors = (v for v in (*args, *kwargs.values()) if isinstance(v, Tensor) and v.dim())
            if max(tensor.shape[:-1].numel() for tensor in tensors) > self.weights.count:
                with grouping_rows(self.weights.module):
                    return self.weights.call(args, kwargs)
        return self.weights.call(args, kwargs)

    def _call_in_view(
        self, observer: Observer, x: int | str, origins: Origins, call: Arguments
    ) -> Tensor:
        """Shows the rows of each expert and sender apart, which no placement or executor alters."""
        result = self._call_module(call)
        count = sum(len(rows) for *_, rows in origins)
        for name, tensor in (("input", call[x]), ("output", result)):
            for expert, sender, rows in origins:
                pick = functools.partial(_pick_rows, count, rows)
                observer.see(COMPUTE, name, tensor, expert, sender, pick)
        return result

    def _signature_of(self, call: Arguments) -> CallSignature:
        module = self.weights.module
        some = next(module.parameters(), None)
        device = torch.device("cpu") if some is None else some.device
        self.checks.before_exchange()
        dtype, outline = None if some is None else some.dtype, self.checks.settings.outline
        conditions = CallSettings.now(device), module.training, dtype, outline
        for probed_under, probed in self._probed:
            if probed_under == conditions and probed.signature.fits(call):
                break
        else:
            probed = self._probe(conditions, call)
        if not probed.covers(call):
            probed.extend(self.checks, call)
        return probed.signature

    def _probe(self, conditions: Hashable, call: Arguments) -> Probed:
        module = self.weights.module
        # Layers are mostly alike, and a probe of a large one is not free.
        key = conditions, self.kind, self.weights.local, self.weights.count, structure_key(module)
        alike: list[Probed] = self.findings.setdefault(key, [])
        probed = next((probed for probed in alike if probed.signature.fits(call)), None)
        if probed is None:
            probed = Probed(self.checks, self.kind, call)
            alike[:] = [probed, *alike[:_SIGNATURES_KEPT]]
        self._probed = [(conditions, probed), *self._probed[:_SIGNATURES_KEPT]]
        return probed

    def _check_out_of_range(
        self, signature: CallSignature, device: torch.device, numbers: Iterable[int]
    ) -> None:
        for number in numbers:
            if isinstance(signature, Routed) and (signature, number) not in self._indices_tried:
                probe_stray(self.checks, signature, device, number)
                self._indices_tried.add((signature, number))

    def _refusal(self, error: UnsupportedCallError) -> ExpertParallelError:
        return refusal(
            self.label,
            str(error),
            "Call the experts so that each row goes only to the experts chosen for it",
        )


def _splits(counts: Counts) -> Splits:
    return Splits([line[0] for line in counts], [sum(line[1:]) for line in counts])


def _pick_rows(count: int, rows: Tensor, tensor: Tensor) -> Tensor:
    return tensor.reshape(count, -1)[rows]
