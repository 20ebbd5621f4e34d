"""`expert_loads`: the tokens per expert, from counts that each exchange has anyway."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._dispatch.expert_set import ExpertSet
from .._parallel_model import ParallelModel, unwrapped
from .._ranks.channel import Header
from .._ranks.replicas import comm_device

_TOTALS = "_ep_totals"


class Totals:
    """One set's tokens per expert over all ranks. Each reader starts its own count anew."""

    def __init__(self, experts: int) -> None:
        self.for_user = [0] * experts
        self.for_rebalancing = [0] * experts


def expert_loads(model: nn.Module, reset: bool = True) -> dict[str, Tensor]:
    """By block: the tokens that each expert has been given by all data ranks since the last reset.

    Every rank calls this, and gets the same counts. Recomputation is not counted.
    """
    model = unwrapped(model)
    parallel = ParallelModel.of(model)
    loads = {}
    for name, totals in zip(set_names(model, parallel), collected(parallel), strict=True):
        loads[name] = torch.tensor(totals.for_user, dtype=torch.int64, device="cpu")
        if reset:
            totals.for_user = [0] * len(totals.for_user)
    return loads


def collected(parallel: ParallelModel) -> list[Totals]:
    """Adds what the ranks have served to each set's totals. Collective over the stage."""
    layout, sets = parallel
    starts = [0]
    for expert_set in sets:
        starts.append(starts[-1] + len(expert_set.placement.owners))
    served = torch.zeros(starts[-1], dtype=torch.int64, device="cpu")
    for start, expert_set in zip(starts, sets, strict=False):
        held = expert_set.placement.held[layout.channel.rank]
        served[[start + expert for expert in held]] = served.new_tensor(
            expert_set.tokens_per_expert
        )
        expert_set.tokens_per_expert = [0] * len(held)
    # On the expert group's own channel first, so that ranks which are out of step are told so.
    layout.channel.sync_header(Header("counting the experts' tokens"))
    served = served.to(comm_device(layout.data, served.device))
    dist.all_reduce(served, group=layout.data)

    counts, totals = iter(served.tolist()), []
    for expert_set in sets:
        own = vars(expert_set).setdefault(_TOTALS, Totals(len(expert_set.placement.owners)))
        for expert in range(len(own.for_user)):
            count = next(counts)
            own.for_user[expert] += count
            own.for_rebalancing[expert] += count
        totals.append(own)
    return totals


def set_names(model: nn.Module, parallel: ParallelModel) -> Iterator[str]:
    """The block's name in `model`, or the experts' own where a block has several sets."""
    names = {module: name for name, module in model.named_modules()}
    sets: dict[nn.Module, list[ExpertSet]] = {}
    for expert_set in parallel.sets:
        sets.setdefault(expert_set.blocks[0], []).append(expert_set)
    for expert_set in parallel.sets:
        block = expert_set.blocks[0]
        yield names[block if len(sets[block]) == 1 else expert_set.weights.module]
