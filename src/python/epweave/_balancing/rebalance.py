"""`rebalance`: asks the planner where the experts should be, and takes them there set by set."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._client import output_of
from .._errors import ExpertParallelWarning, refusal
from .._parallel_model import ParallelModel, reshard, unwrapped
from .._ranks.layout import Layout
from .._ranks.placement import Placement
from .._training.stepping import known_optimizers
from .loads import collected, set_names
from .moves import Move, kinds_of

_WHERE = "rebalance"


class Rebalanced(NamedTuple):
    before: float  # The busiest rank's tokens over the mean, by the loads that were counted.
    after: float
    moved: int  # Experts.


class _Step(NamedTuple):
    move: Move
    old: Placement
    new: Placement


@torch.no_grad()
def rebalance(
    model: nn.Module, *optimizers: Optimizer, min_gain: float = 0.05
) -> dict[str, Rebalanced]:
    """Places experts by their loads since the last call, and returns the blocks that changed.

    Every rank calls this between steps. The state of `optimizers`, and of any other that has
    stepped, moves too. A block is left as it is unless that takes the share `min_gain` of the
    tokens off its busiest rank.
    """
    model = unwrapped(model)
    parallel = ParallelModel.of(model)
    layout, names = parallel.layout, list(set_names(model, parallel))
    reshard(model)
    totals = collected(parallel)
    with layout.failing_together(_WHERE):
        if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
            raise refusal(_WHERE, "it was given what is no optimizer", "Pass each by itself")
    parallel.adopt()
    moves = [Move(each, [*optimizers, *known_optimizers()]) for each in parallel.sets]
    uses = {
        (id(s.tensor), each, s.experts) for each in parallel.sets for s in each.weights.shards()
    }
    tied = {key for key, count in Counter(key for key, *_ in uses).items() if count > 1}
    kinds = [kinds_of(expert_set, tied) for expert_set in parallel.sets]

    wishes = None
    with layout.failing_together(_WHERE):
        if layout.data.rank() == 0:
            wishes = _planned(moves, kinds, [total.for_rebalancing for total in totals])
    wishes = layout.from_everyone(wishes)[dist.get_global_rank(layout.data, 0)]

    steps, report = [], {}
    for name, move, kind, (owners, result) in zip(names, moves, kinds, wishes, strict=True):
        if result.moved and result.after <= (1 - min_gain) * result.before:
            steps.append(_Step(move, move.set.placement, Placement(owners, layout.channel.size)))
            report[name] = result
        elif len(set(kind)) == len(kind) > 1 and result.before * (1 - min_gain) > 1:
            _warn_of_unlike_experts(move)
    _take(layout, steps)
    for total in totals:
        total.for_rebalancing = [0] * len(total.for_rebalancing)
    return report


def _planned(
    moves: Sequence[Move], kinds: Sequence[Sequence[Any]], loads: Sequence[Sequence[int]]
) -> list[tuple[tuple[int, ...], Rebalanced]]:
    """The planner keeps each rank's number of each run of experts, so each kind is made a run."""
    if not moves:
        return []
    blocks = {}
    orders: list[list[int]] = []
    for move, kind, load in zip(moves, kinds, loads, strict=True):
        runs = Counter(kind)
        first = {each: at for at, each in enumerate(runs)}
        order = [expert for _, expert in sorted((first[each], e) for e, each in enumerate(kind))]
        owners = move.set.placement.owners
        blocks[str(len(orders))] = {
            "loads": [load[expert] for expert in order],
            "owners": [owners[expert] for expert in order],
            "runs": list(runs.values()),
        }
        orders.append(order)
    ranks = moves[0].set.channel.size
    request = json.dumps({"format": 1, "kind": "epweave-balance", "ranks": ranks, "blocks": blocks})
    answers, wishes = json.loads(output_of("balance", given=request.encode()))["blocks"], []
    for at, order in enumerate(orders):
        answer = answers[str(at)]
        owners = tuple(owner for _, owner in sorted(zip(order, answer["owners"], strict=True)))
        wishes.append((owners, Rebalanced(answer["before"], answer["after"], answer["moved"])))
    return wishes


def _warn_of_unlike_experts(move: Move) -> None:
    if dist.get_rank() == 0:
        warnings.warn(
            f"{move.set.label}: its experts cannot change places. They share weights, are "
            "quantised, are spread over several lists, or all differ in their shapes.",
            ExpertParallelWarning,
            stacklevel=4,
        )


def _take(layout: Layout, steps: list[_Step]) -> None:
    """After an error on any rank, the sets that have moved go back."""
    taken: list[_Step] = []
    try:
        _take_each(layout, steps, taken)
    except Exception:
        _take_each(layout, [_Step(move, new, old) for move, old, new in reversed(taken)], [])
        raise


def _take_each(layout: Layout, steps: list[_Step], taken: list[_Step]) -> None:
    for at in range(max(layout.from_everyone(len(steps)))):
        own = steps[at : at + 1]  # Other pipeline stages may have more to move.
        with layout.failing_together(_WHERE):
            for move, _, new in own:
                move.prepare(new)
        with layout.failing_together(_WHERE):
            for move, _, new in own:
                taken += own
                move.commit(new)
