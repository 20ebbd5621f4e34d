"""`rebalance`: asks the planner where the experts should be, and takes them there set by set."""

from __future__ import annotations

import gc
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
from .._guards.shard_state import stepped_optimizers
from .._guards.wrappers import unwrapped
from .._parallel_model import ParallelModel, reshard
from .._ranks.channel import Header
from .._ranks.layout import Layout
from .._ranks.placement import Placement
from .loads import collected, set_names
from .moves import Move, can_move, move_for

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

    Every rank calls this between steps, with each optimizer that trains experts. A block is left
    as it is unless that takes the share `min_gain` of the tokens off its busiest rank.
    """
    model = unwrapped(model)
    parallel = ParallelModel.of(model)
    layout, names = parallel.layout, list(set_names(model, parallel))
    reshard(model)
    totals = collected(parallel)
    moves = [move_for(expert_set, optimizers) for expert_set in parallel.sets]
    with layout.failing_together(_WHERE):
        _check_optimizers(parallel, optimizers)
        own_kinds = _kinds(moves)
    kinds = _of_the_stage(layout, own_kinds)

    wishes = None
    with layout.failing_together(_WHERE):
        if layout.data.rank() == 0:
            wishes = _planned(moves, kinds, [total.for_rebalancing for total in totals])
    wishes = layout.from_everyone(wishes)[dist.get_global_rank(layout.data, 0)]

    steps, report = [], {}
    for name, move, kind, (owners, result) in zip(names, moves, kinds, wishes, strict=True):
        move.all_kinds = kind
        if result.moved and result.after <= (1 - min_gain) * result.before:
            steps.append(_Step(move, move.set.placement, Placement(owners, layout.channel.size)))
            report[name] = result
        elif len(set(kind)) == len(kind) > 1 and result.before * (1 - min_gain) > 1:
            _warn_of_unlike_experts(move)
    _take(layout, steps)
    for total in totals:
        total.for_rebalancing = [0] * len(total.for_rebalancing)
    return report


def _check_optimizers(parallel: ParallelModel, given: Sequence[Optimizer]) -> None:
    if not all(isinstance(optimizer, Optimizer) for optimizer in given):
        raise refusal(_WHERE, "it was given something that is no optimizer", "Pass each by itself")
    tensors = [shard.tensor for shard in parallel.local_shards().values()]

    def left_out() -> list[str]:
        # A trainer's wrapper has the state of the optimizer inside it.
        others = (o for o in stepped_optimizers() if all(o.state is not g.state for g in given))
        return [type(o).__name__ for o in others if any(map(o.state.get, tensors))]

    if left_out():
        gc.collect()  # It may be one that is no longer in use.
    if names := left_out():
        raise refusal(
            _WHERE,
            f"an optimizer ({names[0]}) has state for the experts, which would stay behind",
            "Pass it too: epweave.rebalance(model, optimizer)",
        )


def _kinds(moves: Sequence[Move]) -> list[dict[int, Any]]:
    """An expert that shares a weight with another, here or in another set, is one of a kind."""
    shards = [list(move.set.weights.local_shards()) for move in moves]
    uses = {(id(s.tensor), at, s.experts) for at, own in enumerate(shards) for s in own}
    counts = Counter(tensor for tensor, _, _ in uses)
    kinds = []
    for move, own in zip(moves, shards, strict=True):
        held = move.set.placement.held[move.rank]
        tied = {expert for s in own if counts[id(s.tensor)] > 1 for expert in s.experts}
        fixed = {expert: ("fixed", expert) for expert in (tied if can_move(move.set) else held)}
        kinds.append((move.kinds() if can_move(move.set) else {}) | fixed)
    return kinds


def _of_the_stage(layout: Layout, own: list[dict[int, Any]]) -> list[list[Any]]:
    """Each set's kinds by expert, so that all replicas come to the same placement."""
    everyone = layout.from_everyone(own)
    stage = [everyone[rank] for rank in dist.get_process_group_ranks(layout.data)]
    kinds = []
    for by_rank in zip(*stage, strict=True):
        found: dict[int, tuple[Any, ...]] = {}
        for expert, kind in (item for theirs in by_rank for item in theirs.items()):
            found[expert] = *found.get(expert, ()), kind
        kinds.append([found[expert] for expert in sorted(found)])
    return kinds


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
            f"{move.set.label}: its experts cannot change places. They share weights, are not "
            "modules in one list or stack, or all differ in modules, hooks or optimizer groups.",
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
        if at >= len(steps):  # Other pipeline stages have more to move.
            for _ in range(4):
                with layout.failing_together(_WHERE):
                    pass
            continue
        move, old, new = steps[at]
        with layout.failing_together(_WHERE):
            manifest = move.manifest(old, new)
        headers: Any = layout.channel.sync_header(Header("moving experts", body=manifest)).headers
        with layout.failing_together(_WHERE):
            move.prepare(old, new, [header.body for header in headers])
        with layout.failing_together(_WHERE):
            move.transfer()
        with layout.failing_together(_WHERE):
            taken.append(steps[at])
            move.commit(old, new)
            move.set.place(new)
