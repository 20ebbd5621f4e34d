"""Reads a parallel model's state back from its blocks, through any wrappers around it."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ._boundary import Boundary
from ._errors import refusal
from ._expert_set import ExpertSet
from ._layout import Layout


class ParallelModel(NamedTuple):
    layout: Layout
    sets: list[ExpertSet]  # In the same order on every rank.

    @classmethod
    def of(cls, model: nn.Module) -> ParallelModel:
        found = (vars(module).get("_ep_boundary") for module in model.modules())
        boundaries = [boundary for boundary in found if isinstance(boundary, Boundary)]
        if not boundaries:
            raise refusal(
                type(model).__name__, "it is not parallel", "Call epweave.parallelize on it first"
            )
        if any(boundary.layout != boundaries[0].layout for boundary in boundaries):
            raise refusal(
                type(model).__name__,
                "its parts were made parallel over different groups",
                "Pass each part separately",
            )
        sets = (s for boundary in boundaries for s in boundary.sets.values() if s is not None)
        return cls(boundaries[0].layout, list(dict.fromkeys(sets)))
