"""Balancing without an auxiliary loss: moves each router's bias against its experts' loads."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .._dispatch.expert_set import ExpertSet
from .._errors import refusal
from .._parallel_model import ParallelModel, reshard, unwrapped
from .._replay.routers import routers_of
from .loads import collected


def routing_biases(model: nn.Module) -> dict[ExpertSet, Tensor]:
    """A router's is called a bias, has an entry for each expert, and is not a layer's own."""
    parallel, found = ParallelModel.of(model), {}
    shards = parallel.local_shards()
    for name, router in routers_of(model):
        expert_set = max(router.sets, key=lambda each: len(each.placement.owners))
        experts = len(expert_set.placement.owners)
        parameters = (p for p in router.scope.named_parameters() if p[0].split(".")[-1] != "bias")
        inside = {id(tensor) for tensor in expert_set.weights.module.buffers()}
        biases = {
            key: tensor
            for key, tensor in (*router.scope.named_buffers(), *parameters)
            if "bias" in key.split(".")[-1] and id(tensor) not in shards
            if id(tensor) not in inside or expert_set.weights.module is router.scope
            if tensor.dim() and experts <= tensor.shape[-1] == tensor.numel() <= 2 * experts
        }
        if len(biases) > 1:
            cause = f"any of {list(biases)} could be its routing bias"
            raise refusal(name, cause, "Update it yourself, by epweave.expert_loads")
        if biases:
            found[expert_set] = biases.popitem()[1]
    if not found:
        raise refusal(
            type(model).__name__,
            "bias_update_rate is given, and no router has a bias for choosing experts",
            "Leave it out. Use the auxiliary loss, or steer the router by epweave.expert_loads",
        )
    return found


@torch.no_grad()
def update_biases(model: nn.Module, rate: float) -> None:
    """Goes by the loads since its own last call. Collective."""
    model = unwrapped(model)
    reshard(model)
    parallel, biases = ParallelModel.of(model), routing_biases(model)
    for expert_set, totals in zip(parallel.sets, collected(parallel), strict=True):
        load, totals.for_biases = totals.for_biases, torch.zeros_like(totals.for_biases)
        if (bias := biases.get(expert_set)) is None:
            continue
        step = rate * torch.sign(load.sum() - load * len(load))
        step = nn.functional.pad(step, (0, bias.numel() - len(load))).view(bias.shape)
        step = step.to(bias.device)
        if isinstance(bias, DTensor):
            step = distribute_tensor(step, bias.device_mesh, bias.placements, src_data_rank=None)
        # In 16 bits a step can be too small to show, so what rounding loses is added to the next.
        exact = bias + step + totals.bias_remainder
        bias.copy_(exact)
        totals.bias_remainder = exact - bias
