"""Reads a parallel model's state back from its blocks, through any wrappers around it."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ._boundary.boundary import Boundary
from ._errors import refusal
from ._experts.expert_set import ExpertSet
from ._ranks.layout import Layout
from ._sharding.weights import LocalShard

DENSE_STAGE = "_ep_dense_stage"  # Holds the layout of a pipeline stage that has no block.


class ParallelModel(NamedTuple):
    layout: Layout
    sets: list[ExpertSet]  # In the same order on every rank.

    @classmethod
    def of(cls, model: nn.Module) -> ParallelModel:
        states = [vars(module) for module in model.modules()]
        found = (state.get("_ep_boundary") for state in states)
        boundaries = [boundary for boundary in found if isinstance(boundary, Boundary)]
        layouts = [boundary.layout for boundary in boundaries]
        layouts += [state[DENSE_STAGE] for state in states if DENSE_STAGE in state]
        if not layouts:
            raise refusal(
                type(model).__name__, "it is not parallel", "Call epweave.parallelize on it first"
            )
        if any(layout != layouts[0] for layout in layouts):
            raise refusal(
                type(model).__name__,
                "its parts were made parallel over different groups",
                "Pass each part separately",
            )
        sets = (s for boundary in boundaries for s in boundary.sets.values() if s is not None)
        return cls(layouts[0], list(dict.fromkeys(sets)))

    def local_shards(self) -> dict[int, LocalShard]:
        """This rank's expert tensors, by their ids."""
        return {id(shard.tensor): shard for s in self.sets for shard in s.weights.local_shards()}


def is_parallel(model: nn.Module) -> bool:
    return any("_ep_boundary" in vars(m) or DENSE_STAGE in vars(m) for m in model.modules())


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters of this rank's experts, which other ranks of its group do not have."""
    tensors = (shard.tensor for shard in ParallelModel.of(model).local_shards().values())
    return {tensor for tensor in tensors if isinstance(tensor, nn.Parameter)}
