"""Serves experts that share stacked weights, by calling the user's module on its local slice."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._errors import ExpertParallelError, refusal
from .._forms.base import Call, Form, UnsupportedCallError
from .._forms.routed import Routed
from .._launch import Observer
from .._sharding.stacked_weights import StackedWeights
from .exchange import Parcel, Spec
from .expert_set import ExpertSet, Terms
from .probe import checked_call, prove, prove_stray
from .stand_ins import likeness
from .ties import tie
from .watch import COMBINE, COMPUTE, DISPATCH, Watch

_FORMS_KEPT = 16


class StackedSet(ExpertSet):
    weights: StackedWeights

    def __init__(self, kind: str, *args: Any) -> None:
        super().__init__(*args)
        self.kind = kind
        self._proved: list[tuple[object, Form]] = []
        self._strays: set[tuple[Form, int]] = set()
        self._served: set[Terms] = set()

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        call: Call = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        tensors = {key: value for key, value in call.items() if isinstance(value, Tensor)}
        widest = max(tensors.values(), key=Tensor.numel, default=None)
        with self.boundary.launch("forward", widest) as launched:
            result = self._call(call, Watch(self.boundary, launched))
            if launched.observer is not None:
                for key, tensor in tensors.items():
                    launched.observer.see(DISPATCH, f"argument {key}", tensor)
                launched.observer.see(COMBINE, "output", result)
        return result

    def _call(self, call: Call, watch: Watch) -> Tensor:
        watch.enter(DISPATCH)
        with self.channel.sharing_errors(self.label):
            form = self._form_of(call)
            try:
                split = form.split(call, self.placement, self.executor.per_expert)
            except UnsupportedCallError as error:
                raise self._refusal(error) from None
            parcels, loads, merge, strays = split
            x = call[form.x]
            for number in strays:
                if isinstance(form, Routed) and (form, number) not in self._strays:
                    prove_stray(self.weights, form, x.device, number)
                    self._strays.add((form, number))
        results, token = self.exchange(Terms.now(x.device, form), parcels, loads, watch)
        watch.enter(COMBINE)
        result = merge(results)
        if token is None:
            return result
        # With no rows the result would not lead back to `x`, and to the exchanges before it.
        tied: Tensor = tie(result, [token] if parcels else [token, x])[0]
        return tied

    def serve(self, terms: Terms, parcels: Sequence[Parcel], watch: Watch) -> list[Tensor]:
        form = terms.form
        assert isinstance(form, Form)
        run = functools.partial(checked_call, self.weights.call)
        if (observer := watch.call.observer) is not None:
            experts = {parcel.expert for parcel in parcels}
            only = experts.pop() if len(experts) == 1 else None
            observer.enter(COMPUTE, only, sum(parcel.rows for parcel in parcels))
            if observer.wants_tensors:
                run = functools.partial(self._run_in_view, observer, form, parcels)
        try:
            outputs = form.serve(parcels, self.placement, self.channel.rank, run)
        except UnsupportedCallError as error:
            raise self._refusal(error) from None
        if outputs[0].dtype != form.output.dtype:
            raise refusal(
                self.label,
                f"the experts returned {outputs[0].dtype}, and {form.output.dtype} without hooks",
                "Cast in the block and not in a hook on the experts",
            )
        return outputs

    def _run_in_view(
        self, observer: Observer, form: Form, parcels: Sequence[Parcel], call: Call
    ) -> Tensor:
        """Shows the rows of each expert and sender apart, which no placement or executor alters."""
        result = checked_call(self.weights.call, call)
        with _disable_current_modes():  # Selective checkpointing must not count these.
            origins = form.origins(parcels, self.placement, self.channel.rank)
        count = sum(len(rows) for *_, rows in origins)
        for name, tensor in (("input", call[form.x]), ("output", result)):
            for expert, peer, rows in origins:
                pick = functools.partial(_pick_rows, count, rows)
                observer.see(COMPUTE, name, tensor, expert, self.channel.ranks[peer], pick)
        return result

    def predict(
        self, terms: Terms, outgoing: Sequence[Parcel], backward: bool
    ) -> list[Spec] | None:
        form = terms.form
        assert isinstance(form, Form)
        if terms not in self._served:  # The first time, the owners answer, so errors are shared.
            self._served.add(terms)
            return None
        dtype = form.output.dtype
        return [Spec(form.reply_shape(p, self.placement), dtype, backward) for p in outgoing]

    def _form_of(self, call: Call) -> Form:
        module = self.weights.module
        some = next(module.parameters(), None)
        device = torch.device("cpu") if some is None else some.device
        conditions = Terms.now(device), module.training, None if some is None else some.dtype
        for proved_under, known in self._proved:
            if proved_under == conditions and known.fits(call):
                return known
        # Layers are mostly alike, and a probe of a large one is not free.
        key = conditions, self.kind, self.weights.local, self.weights.count, likeness(module)
        alike: list[Form] = self.findings.setdefault(key, [])
        form = next((form for form in alike if form.fits(call)), None)
        if form is None:
            form = prove(self.weights, self.kind, call)
            alike[:] = [form, *alike[:_FORMS_KEPT]]
        self._proved = [(conditions, form), *self._proved[:_FORMS_KEPT]]
        return form

    def _refusal(self, error: UnsupportedCallError) -> ExpertParallelError:
        return refusal(
            self.label,
            str(error),
            "Call the experts so that each row goes only to the experts chosen for it",
        )


def _pick_rows(count: int, rows: Tensor, tensor: Tensor) -> Tensor:
    return tensor.reshape(count, -1)[rows]
