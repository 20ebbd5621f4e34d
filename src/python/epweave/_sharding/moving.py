"""Reads a region of a sharded tensor, to hold it in another way."""

from __future__ import annotations

import torch
from torch import Tensor

from .partition import Partition, Window
from .reading import wholes
from .store import Memory


def part_under(memory: Memory, partition: Partition) -> Tensor:
    """What this rank would hold of it under `partition`. No rank may write to it meanwhile."""
    if partition is memory.partition:
        return memory.local
    part = memory.local.new_empty(partition.shape_of(memory.shape, partition.holder))
    base = torch.empty(memory.shape, device="meta")
    for there, here in partition.boxes(memory.shape, partition.holder):
        part[here] = wholes([(memory, Window.of(base[there]))], at_once=True)[0]
    return part
