"""Serves experts that are separate modules. They are opaque, so each call is made as it was."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._errors import refusal
from ._exchange import Parcel
from ._expert_set import ExpertSet, Terms
from ._listed_weights import ListedWeights


class ListedSet(ExpertSet):
    weights: ListedWeights

    def numbers(self) -> dict[int, int | None]:
        """Each member's expert number by its id, or None for one that every rank has."""
        members = self.weights.module._modules
        numbers: dict[int, int | None] = {id(member): None for member in members.values()}
        numbers.update((id(members[key]), e) for e, key in enumerate(self.weights.keys))
        return numbers

    def serve(self, terms: Terms, parcels: Sequence[Parcel]) -> list[Tensor]:
        outputs = []
        for parcel in parcels:
            assert parcel.expert is not None
            outputs.append(
                self.call(self.weights[self.weights.keys[parcel.expert]], *parcel.tensors)
            )
        return outputs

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
