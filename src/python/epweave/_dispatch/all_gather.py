"""Brings every rank's experts to all ranks of the group, and sums their gradients back.

Each holder's parts travel in one buffer, so there is a collective for each rank, however many
tensors there are, and the experts need not divide evenly.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._ranks.channel import Channel, Header
from .._sharding.partition import Partition
from .packing import Spec, lay_out


class Weight(NamedTuple):
    shape: tuple[int, ...]  # Of the whole.
    dtype: torch.dtype
    partition: Partition
    local: Tensor  # This rank's part, outside autograd.

    @property
    def is_all_here(self) -> bool:
        return self.partition.holders == [self.partition.holder]

    def spec_of(self, holder: int) -> Spec:
        return Spec(self.partition.shape_of(self.shape, holder), self.dtype, False)


def all_gather(channel: Channel, header: Header, weights: Sequence[Weight]) -> list[Tensor]:
    """The whole of each. One that is all on this rank is not copied. Collective."""
    device = weights[0].local.device
    wholes = {at: weight.local.detach() for at, weight in enumerate(weights) if weight.is_all_here}
    for holder in range(channel.size) if channel.size > 1 else ():
        held = [(at, w) for at, w in enumerate(weights) if holder in w.partition.holders]
        buffer, parts = lay_out([weight.spec_of(holder) for _, weight in held], device)
        for (_, weight), part in zip(held, parts, strict=True) if holder == channel.rank else ():
            part.copy_(weight.local)
        if held:
            with channel.waiting(header):
                dist.broadcast(buffer, channel.ranks[holder], channel.group)
        for (at, weight), part in zip(held, parts, strict=True):
            if len(weight.partition.holders) == 1:
                wholes.setdefault(at, part.data)  # With a version counter of its own.
                continue
            if at not in wholes:
                wholes[at] = part.new_empty(weight.shape)
            weight.partition.place(wholes[at], holder, part)
    return [
        wholes[at] if at in wholes else weight.local.new_empty(weight.shape)  # It has no elements.
        for at, weight in enumerate(weights)
    ]


def reduce_scatter(
    channel: Channel, header: Header, weights: Sequence[Weight], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """This rank's part of each sum. It is None only where every rank has None. Collective."""
    told = channel.sync_header(header._replace(body=bytes(g is not None for g in gradients)))
    exists = [*map(any, zip(*(each.body for each in told.headers if each), strict=True))]
    pairs = zip(weights, exists, strict=True)
    sums = [w.local.clone() if e and not w.local.numel() else None for w, e in pairs]
    for holder in range(channel.size):
        held = [at for at, w in enumerate(weights) if exists[at] and holder in w.partition.holders]
        for dtype in dict.fromkeys(weights[at].dtype for at in held):
            alike = [at for at in held if weights[at].dtype == dtype]
            specs = [weights[at].spec_of(holder) for at in alike]
            buffer, parts = lay_out(specs, weights[0].local.device)
            buffer.zero_()
            for at, part in zip(alike, parts, strict=True):
                if (gradient := gradients[at]) is not None:
                    part.copy_(weights[at].partition.cut(gradient.to_dense(), holder))
            with channel.waiting(header):
                dist.reduce(buffer.view(dtype), channel.ranks[holder], group=channel.group)
            for at, part in zip(alike, parts, strict=True) if holder == channel.rank else ():
                sums[at] = part
    return sums
