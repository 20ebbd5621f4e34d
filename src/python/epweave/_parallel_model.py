"""Reads a parallel model's state back from its blocks, through any wrappers around it."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from ._boundary.boundary import Boundary
from ._compat.torch import ignored_by_ddp, inside_compiled, own_parameters
from ._compat.training import gathered_parameters
from ._dispatch.expert_set import ExpertSet
from ._errors import refusal
from ._ranks.layout import Layout
from ._sharding.tensor import ShardedTensor
from ._sharding.weights import LocalShard

DENSE_STAGE = "_ep_dense_stage"  # Holds the layout of a pipeline stage that has no block.
GRADIENTS = "_ep_gradients"  # On a module given to `parallelize`: what averages its gradients.
REPLACED = "_ep_replaced"  # On a parameter that `fully_shard` has put another in place of.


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
        """The parameters of which this rank may hold something, by their ids."""
        self.adopt()
        return {id(shard.tensor): shard for s in self.sets for shard in s.weights.local_shards()}

    def adopt(self) -> None:
        """Shards what has been added to the experts since, as adapters are."""
        for expert_set in self.sets:
            expert_set.weights.adopt()

    def rehome(self) -> None:
        """After experts have been swapped or copied. Collective."""
        for expert_set in self.sets:
            expert_set.weights.rehome()


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, which add prefixes to its keys."""
    inner = model.module if isinstance(model, DistributedDataParallel) else inside_compiled(model)
    return model if inner is None else unwrapped(inner)


def shared_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """`named_parameters` without those that DDP is told are each rank's own, and with FSDP2's
    shards also where it has put the whole in their place.
    """
    found: dict[int, tuple[str, nn.Parameter]] = {}
    shards: dict[int, nn.Parameter] = {}
    ignored: set[str] = set()
    for prefix, module in model.named_modules():
        if isinstance(module, FSDPModule):
            shards.update((id(whole), shard) for whole, shard in gathered_parameters(module))
        ignored.update(f"{prefix}.{name}".lstrip(".") for name in ignored_by_ddp(module))
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                found.setdefault(id(parameter), (f"{prefix}.{name}".lstrip("."), parameter))
    return {name: shards.get(id(p), p) for name, p in found.values() if name not in ignored}


def reshard(model: nn.Module) -> None:
    """FSDP2 leaves the outermost unit's parameters whole after a forward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def is_parallel(model: nn.Module) -> bool:
    return any("_ep_boundary" in vars(m) or DENSE_STAGE in vars(m) for m in model.modules())


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The experts' parameters, of which each rank holds only a part."""
    ParallelModel.of(model).adopt()
    return {parameter for parameter in model.parameters() if isinstance(parameter, ShardedTensor)}
