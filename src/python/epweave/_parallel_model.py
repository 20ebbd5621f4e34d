"""Reads a parallel model's state back from its blocks, through any wrappers around it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ._boundary.boundary import Boundary
from ._compat.torch import own_parameters
from ._compat.training import gathered_parameters, local_tensor
from ._dispatch.expert_set import ExpertSet
from ._errors import refusal
from ._ranks.layout import Layout
from ._sharding.weights import LocalShard

DENSE_STAGE = "_ep_dense_stage"  # Holds the layout of a pipeline stage that has no block.
GRADIENTS = "_ep_gradients"  # On a module given to `parallelize`: what averages its gradients.
SHARD = "_ep_shard"  # On a parameter that `fully_shard` has gathered: the one that is trained.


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
        return {id(shard.tensor): shard for s in self.sets for shard in shards_of(s)}


def shards_of(expert_set: ExpertSet) -> Iterator[LocalShard]:
    for shard in expert_set.weights.local_shards():
        yield shard._replace(tensor=vars(shard.tensor).get(SHARD, shard.tensor))


def sharded_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """`named_parameters`, with FSDP2's shards also where it has put the whole in their place."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    shards: dict[int, nn.Parameter] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, FSDPModule):
            shards.update((id(whole), shard) for whole, shard in gathered_parameters(module))
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                found.setdefault(id(parameter), (f"{prefix}.{name}".lstrip("."), parameter))
    return {name: shards.get(id(parameter), parameter) for name, parameter in found.values()}


def reshard(model: nn.Module) -> None:
    """FSDP2 leaves the outermost unit's parameters whole after a forward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def held_part(shard: LocalShard) -> LocalShard:
    """The plain tensor that this rank has of it, where `fully_shard` has divided it again."""
    tensor, part = shard.tensor, local_tensor(shard.tensor)
    if not isinstance(tensor, DTensor) or shard.full_shape is None or shard.interleaved:
        return shard._replace(tensor=part)
    if not tensor.placements[0].is_shard(0):
        return shard._replace(tensor=part)
    each = -(-len(shard.experts) // tensor.device_mesh.size())
    first = each * tensor.device_mesh.get_local_rank()
    return shard._replace(tensor=part, experts=shard.experts[first : first + each])


def is_parallel(model: nn.Module) -> bool:
    return any("_ep_boundary" in vars(m) or DENSE_STAGE in vars(m) for m in model.modules())


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters of this rank's experts, which other ranks of its group do not have."""
    tensors = (shard.tensor for shard in ParallelModel.of(model).local_shards().values())
    return {tensor for tensor in tensors if isinstance(tensor, nn.Parameter)}
