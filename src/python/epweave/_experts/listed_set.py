"""Serves experts that are separate modules.

They are opaque, so each call is made as it was, unless a probe shows that an expert treats its
rows independently. Then all ranks' rows go through it together.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._errors import refusal
from .._sharding.listed_weights import ListedWeights
from .exchange import Parcel
from .expert_set import ExpertSet, Terms
from .row_probe import is_watched, treats_rows_apart
from .stand_ins import likeness
from .watch import COMPUTE, Watch


class ListedSet(ExpertSet):
    weights: ListedWeights

    def numbers(self) -> dict[int, int | None]:
        """Each member's expert number by its id, or None for one that every rank has."""
        members = self.weights.module._modules
        numbers: dict[int, int | None] = {id(member): None for member in members.values()}
        numbers.update((id(members[key]), e) for e, key in enumerate(self.weights.keys))
        return numbers

    def serve(self, terms: Terms, parcels: Sequence[Parcel], watch: Watch) -> list[Tensor]:
        groups: dict[int, list[int]] = {}
        for at, parcel in enumerate(parcels):
            assert parcel.expert is not None
            groups.setdefault(parcel.expert, []).append(at)
        outputs: dict[int, Tensor] = {}
        for number, places in groups.items():
            expert = self.weights[self.weights.keys[number]]
            served = [parcels[at] for at in places]
            watch.enter(COMPUTE, number, sum(parcel.rows for parcel in served))
            inputs = [self._input_of(parcel) for parcel in served]
            if self._may_join(terms, expert, inputs):
                pieces = self.call(expert, torch.cat(inputs)).split([len(x) for x in inputs])
                # This rank's own pieces reach the caller, who may change them in place.
                results = tuple(
                    piece.clone() if parcels[at].peer == self.channel.rank else piece
                    for at, piece in zip(places, pieces, strict=True)
                )
            else:
                results = tuple(self.call(expert, x) for x in inputs)
            if watch.call.observer is not None:
                self._show(watch, served, inputs, results)
            outputs.update(zip(places, results, strict=True))
        return [outputs[at] for at in range(len(parcels))]

    def _input_of(self, parcel: Parcel) -> Tensor:
        """As with rows that travelled, its gradient is that of this one call."""
        x = parcel.tensors[0]
        return x.view_as(x) if parcel.peer == self.channel.rank and x.requires_grad else x

    def _show(
        self,
        watch: Watch,
        served: Sequence[Parcel],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        observer, expert = watch.call.observer, served[0].expert
        assert observer is not None
        rows = sum(parcel.rows for parcel in served)
        for parcel, x, y in zip(served, inputs, outputs, strict=True):
            observer.see(COMPUTE, "input", x, expert, self.channel.ranks[parcel.peer])
            observer.see(COMPUTE, "output", y, expert, self.channel.ranks[parcel.peer])
            if y.grad_fn is not None:  # Where autograd comes to this expert.
                y.grad_fn.register_prehook(lambda _: watch.enter(COMPUTE, expert, rows))

    def _may_join(self, terms: Terms, expert: nn.Module, inputs: Sequence[Tensor]) -> bool:
        if len(inputs) < 2 or inputs[0].dim() != 2:
            return False
        kinds = {(x.shape[1:], x.dtype, x.requires_grad) for x in inputs}
        if len(kinds) > 1 or is_watched(expert):
            return False
        key = terms, inputs[0].shape[1:], inputs[0].dtype, likeness(expert)
        if key not in self.findings:
            self.findings[key] = treats_rows_apart(expert, inputs[0])
        return bool(self.findings[key])

    def predict(self, terms: Terms, outgoing: Sequence[Parcel], backward: bool) -> None:
        return None

    def call(self, expert: nn.Module, x: Tensor) -> Tensor:
        x = versioned(x)
        version = x._version
        y = expert(x)
        if not isinstance(y, Tensor):
            raise refusal(
                self.label,
                f"{type(expert).__name__} returned a {type(y).__name__}, not a tensor",
                "Have each expert return one tensor",
            )
        if x._version != version:
            raise refusal(
                self.label,
                f"{type(expert).__name__} changed its input in place, which its caller cannot see "
                "from another rank",
                "Make that operation out of place (inplace=False)",
            )
        return y


def versioned(x: Tensor) -> Tensor:
    """`x`, or a copy if it was made in inference mode, where changes are not counted."""
    if not x.is_inference():
        return x
    with torch.inference_mode(False):
        return x.clone()
