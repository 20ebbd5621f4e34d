"""`expert_loads`: the tokens per expert, summed over the ranks."""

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
        self.real = self.all_rows = torch.zeros(experts, dtype=torch.int64, device="cpu")
        self.for_biases = self.real
        self.for_rebalancing = [0] * experts
        self.bias_remainder: Tensor | float = 0.0


def expert_loads(
    model: nn.Module, reset: bool = True, *, all_rows: bool = False
) -> dict[str, Tensor]:
    """By block: the tokens that chose each expert on all data ranks since the last reset.

    Every rank calls this, and gets the same counts. Padding and passes without gradients count
    only with `all_rows`, which gives the rows that each expert was sent. Recomputation never does.
    """
    model = unwrapped(model)
    parallel = ParallelModel.of(model)
    loads = {}
    for name, totals in zip(set_names(model, parallel), collected(parallel), strict=True):
        loads[name] = (totals.all_rows if all_rows else totals.real).clone()
        if reset:
            totals.real = totals.all_rows = torch.zeros_like(totals.real)
    return loads


def collected(parallel: ParallelModel) -> list[Totals]:
    """Adds what the ranks have counted to each set's totals. Collective over the stage."""
    layout, sets = parallel
    own = [torch.zeros(2, 0, dtype=torch.int64, device="cpu")]
    for expert_set in sets:
        real = expert_set.routing.counts.take()
        served, held = torch.zeros_like(real), expert_set.placement.held[layout.channel.rank]
        served[list(held)] = served.new_tensor(expert_set.tokens_per_expert)
        expert_set.tokens_per_expert = [0] * len(held)
        own.append(torch.stack([real, served]))
    # On the expert group's own channel first, so that ranks which are out of step are told so.
    layout.channel.sync_header(Header("counting the experts' tokens"))
    counts = torch.cat(own, 1).to(comm_device(layout.data, own[0].device))
    dist.all_reduce(counts, group=layout.data)

    result, parts = [], counts.cpu().split([each.shape[1] for each in own], 1)
    for expert_set, (real, served) in zip(sets, parts[1:], strict=True):
        totals = vars(expert_set).setdefault(_TOTALS, Totals(len(real)))
        totals.real, totals.for_biases = totals.real + real, totals.for_biases + real
        totals.all_rows = totals.all_rows + served
        totals.for_rebalancing = (served.new_tensor(totals.for_rebalancing) + served).tolist()
        result.append(totals)
    return result


def set_names(model: nn.Module, parallel: ParallelModel) -> Iterator[str]:
    """The block's name in `model`, or the experts' own where a block has several sets."""
    names = {module: name for name, module in model.named_modules()}
    sets: dict[nn.Module, list[ExpertSet]] = {}
    for expert_set in parallel.sets:
        sets.setdefault(expert_set.blocks[0], []).append(expert_set)
    for expert_set in parallel.sets:
        block = expert_set.blocks[0]
        yield names[block if len(sets[block]) == 1 else expert_set.weights.module]
