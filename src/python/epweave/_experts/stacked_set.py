"""Serves experts that share stacked weights, by calling the user's module on its local slice."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import without_dispatch_modes
from .._dispatch.anchors import anchored
from .._dispatch.exchange import Spec, TokenChunk
from .._dispatch.watch import COMBINE, COMPUTE, DISPATCH, Watch
from .._errors import ExpertParallelError, refusal
from .._launch import Observer
from .._probes.probe_modules import structure_key
from .._probes.stacked import checked_call, probe, probe_stray
from .._routing.routed import Routed
from .._routing.signature import Arguments, CallSignature, UnsupportedCallError
from .._sharding.stacked_weights import StackedWeights
from .expert_set import CallSettings, ExpertSet

_SIGNATURES_KEPT = 16


class StackedSet(ExpertSet):
    weights: StackedWeights

    def __init__(self, kind: str, *args: Any) -> None:
        super().__init__(*args)
        self.kind = kind
        self._proved: list[tuple[object, CallSignature]] = []
        self._strays: set[tuple[CallSignature, int]] = set()
        self._served: set[CallSettings] = set()

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        call: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        tensors = {key: value for key, value in call.items() if isinstance(value, Tensor)}
        widest = max(tensors.values(), key=Tensor.numel, default=None)
        with self.boundary.launch("forward", widest) as launched:
            result = self._call(call, Watch(self.boundary, launched))
            if launched.observer is not None:
                for key, tensor in tensors.items():
                    launched.observer.see(DISPATCH, f"argument {key}", tensor)
                launched.observer.see(COMBINE, "output", result)
        return result

    def _call(self, call: Arguments, watch: Watch) -> Tensor:
        watch.enter(DISPATCH)
        with self.channel.sharing_errors(self.label):
            signature = self._signature_of(call)
            try:
                split = signature.permute(call, self.placement, self.executor.per_expert)
            except UnsupportedCallError as error:
                raise self._refusal(error) from None
            chunks, loads, unpermute, strays = split
            x = call[signature.x]
            for number in strays:
                if isinstance(signature, Routed) and (signature, number) not in self._strays:
                    probe_stray(self.weights, signature, x.device, number)
                    self._strays.add((signature, number))
        results, anchor = self.exchange(CallSettings.now(x.device, signature), chunks, loads, watch)
        watch.enter(COMBINE)
        result = unpermute(results)
        if anchor is None:
            return result
        # With no rows the result would not lead back to `x`, and to the exchanges before it.
        tied: Tensor = anchored(result, [anchor] if chunks else [anchor, x])[0]
        return tied

    def serve(
        self, settings: CallSettings, chunks: Sequence[TokenChunk], watch: Watch
    ) -> list[Tensor]:
        signature = settings.signature
        assert isinstance(signature, CallSignature)
        run = functools.partial(checked_call, self.weights.call)
        if (observer := watch.call.observer) is not None:
            experts = {chunk.expert for chunk in chunks}
            only = experts.pop() if len(experts) == 1 else None
            observer.enter(COMPUTE, only, sum(chunk.rows for chunk in chunks))
            if observer.wants_tensors:
                run = functools.partial(self._run_in_view, observer, signature, chunks)
        try:
            outputs = signature.run_local_experts(chunks, self.placement, self.channel.rank, run)
        except UnsupportedCallError as error:
            raise self._refusal(error) from None
        if outputs[0].dtype != signature.output.dtype:
            raise refusal(
                self.label,
                f"the experts returned {outputs[0].dtype}, and "
                f"{signature.output.dtype} without hooks",
                "Cast in the block and not in a hook on the experts",
            )
        return outputs

    def _run_in_view(
        self,
        observer: Observer,
        signature: CallSignature,
        chunks: Sequence[TokenChunk],
        call: Arguments,
    ) -> Tensor:
        """Shows the rows of each expert and sender apart, which no placement or executor alters."""
        result = checked_call(self.weights.call, call)
        with without_dispatch_modes():
            origins = signature.origins(chunks, self.placement, self.channel.rank)
        count = sum(len(rows) for *_, rows in origins)
        for name, tensor in (("input", call[signature.x]), ("output", result)):
            for expert, peer, rows in origins:
                pick = functools.partial(_pick_rows, count, rows)
                observer.see(COMPUTE, name, tensor, expert, self.channel.ranks[peer], pick)
        return result

    def predict(
        self, settings: CallSettings, outgoing: Sequence[TokenChunk], backward: bool
    ) -> list[Spec] | None:
        signature = settings.signature
        assert isinstance(signature, CallSignature)
        if settings not in self._served:  # The first time, the owners answer, so errors are shared.
            self._served.add(settings)
            return None
        dtype = signature.output.dtype
        return [Spec(signature.reply_shape(p, self.placement), dtype, backward) for p in outgoing]

    def _signature_of(self, call: Arguments) -> CallSignature:
        module = self.weights.module
        some = next(module.parameters(), None)
        device = torch.device("cpu") if some is None else some.device
        conditions = CallSettings.now(device), module.training, None if some is None else some.dtype
        for proved_under, known in self._proved:
            if proved_under == conditions and known.fits(call):
                return known
        # Layers are mostly alike, and a probe of a large one is not free.
        key = conditions, self.kind, self.weights.local, self.weights.count, structure_key(module)
        alike: list[CallSignature] = self.findings.setdefault(key, [])
        signature = next((signature for signature in alike if signature.fits(call)), None)
        if signature is None:
            signature = probe(self.weights, self.kind, call)
            alike[:] = [signature, *alike[:_SIGNATURES_KEPT]]
        self._proved = [(conditions, signature), *self._proved[:_SIGNATURES_KEPT]]
        return signature

    def _refusal(self, error: UnsupportedCallError) -> ExpertParallelError:
        return refusal(
            self.label,
            str(error),
            "Call the experts so that each row goes only to the experts chosen for it",
        )


def _pick_rows(count: int, rows: Tensor, tensor: Tensor) -> Tensor:
    return tensor.reshape(count, -1)[rows]
