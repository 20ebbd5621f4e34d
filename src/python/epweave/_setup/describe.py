"""`describe`: how each block of a parallel model runs, and what its experts take on each rank."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import nn

from .._boundary.boundary import Boundary
from .._boundary.gathered import sharded_in
from .._boundary.ways import DISPATCH, GATHER, STEPWISE
from .._parallel_model import ParallelModel
from .._sharding.tensor import ShardedTensor

_MOST_COLUMNS = 8
_REASONS = {
    DISPATCH: "its experts depend only on their rows, their weights and shared settings",
    STEPWISE: "its loop cannot be batched, and it has few tokens or may not gather",
}


class BlockDescription(NamedTuple):
    way: str  # "dispatch", "stepwise" or "gather".
    reason: str
    expert_bytes: tuple[int, ...]  # Of the experts' weights, by rank of the expert group.


class Description(dict[str, BlockDescription]):
    """By each block's name in the model. It prints as a table."""

    def __repr__(self) -> str:
        totals = tuple(map(sum, zip(*(block.expert_bytes for block in self.values()), strict=True)))
        is_wide = len(totals) > _MOST_COLUMNS
        ranks = ["Least", "Most"] if is_wide else [f"Rank {rank}" for rank in range(len(totals))]
        rows = [["Block", "Way", *ranks, "Reason"]]
        for name, (way, reason, sizes) in (*self.items(), ("In all", ("", "", totals))):
            shown = (min(sizes), max(sizes)) if is_wide else sizes
            rows.append([name or "(the model)", way, *map(_in_units, shown), reason])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(model: nn.Module) -> Description:
    """Maps each block's name to its `way` and the `reason` for it. One rank can call this alone.

    That is the way of the block's last call. Before the first, it is what the code alone shows,
    and a probe or a setting that differs between ranks may still make a block gather.
    """
    ParallelModel.of(model)
    boundaries = (
        (name, vars(module).get("_ep_boundary")) for name, module in model.named_modules()
    )
    return Description((name, _described(each)) for name, each in boundaries if each is not None)


def _described(boundary: Boundary) -> BlockDescription:
    tensors = [held.entry.tensor for held, *_ in sharded_in(boundary.own_sets)]
    sizes = tuple(
        sum(_bytes_on(rank, t) for t in tensors) for rank in boundary.layout.channel.ranks
    )
    if (chooser := boundary.chooser) is None:
        reason = "its boundary is declared" if boundary.contract else "its experts are blocks"
        return BlockDescription(DISPATCH, reason, sizes)
    way, doubt = chooser.last or (STEPWISE if chooser.is_stepwise("forward") else DISPATCH, None)
    doubt = chooser.doubt() or doubt
    if doubt is None:
        return BlockDescription(way, _REASONS[way], sizes)
    return BlockDescription(GATHER, f"{doubt.cause}. {doubt.remedy}", sizes)


def _bytes_on(rank: int, tensor: ShardedTensor) -> int:
    partition = tensor.memory.partition
    shape = partition.shape_of(tensor.shape, partition.ranks.index(rank))
    return math.prod(shape) * tensor.element_size()


def _in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"
