"""Moves experts between the ranks of a group, with their gradients and optimizer state.

Every tensor keeps its identity and its value, and only who holds which part changes. So a tensor
that is left behind, such as a moving average, stays right.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat.torch import pytree
from .._dispatch.expert_set import ExpertSet
from .._ranks.placement import Placement
from .._sharding.links import Link, divided
from .._sharding.local import LINKS, Entry, is_quantized
from .._sharding.partition import Partition, Window
from .._sharding.reading import wholes
from .._sharding.store import Memory
from .._sharding.weights import LocalShard


def kinds_of(expert_set: ExpertSet, tied: set[int]) -> list[Any]:
    """By expert. Only those of one kind change places, so each rank's memory stays as it is."""
    weights = expert_set.weights
    kinds: list[list[Any]] = [[at] for at, count in enumerate(weights.runs) for _ in range(count)]
    sets = (s for block in expert_set.blocks for s in vars(block)["_ep_boundary"].sets.values())
    # Several lists may each have a part of every expert, which must stay on one rank.
    is_fixed = len({s for s in sets if s is not None and s.weights.runs == weights.runs}) > 1
    for shard in weights.shards():
        is_fixed |= shard.full_shape is not None and id(shard.tensor) in tied
        is_fixed |= is_quantized(shard.tensor)  # Only dequantised values could travel.
        if shard.full_shape is None:
            (expert,), tensor = shard.experts, shard.tensor
            kinds[expert].append(
                expert if id(tensor) in tied else (*tensor.shape, str(tensor.dtype))
            )
    return [("fixed", e) if is_fixed else tuple(kind) for e, kind in enumerate(kinds)]


class Move:
    """One set's move. Only `commit` changes anything, and it allocates nothing large."""

    def __init__(self, expert_set: ExpertSet, optimizers: Sequence[Optimizer]) -> None:
        self.set, self._optimizers = expert_set, optimizers
        self._staged: dict[Memory, tuple[Partition, Tensor]] = {}

    def prepare(self, new: Placement) -> None:
        self._staged = {}
        weights = self.set.weights
        for shard in weights.shards():
            parameter: Any = shard.tensor
            old, partition = parameter.memory.partition, shard.partition(new, weights.store)
            if (dim := shard.entry.divided_along) is not None:
                partition = divided(partition, parameter.shape, dim)
            for memory in self._memories(shard) if partition is not old else ():
                self._staged[memory] = partition, _part_under(memory, partition)

    def _memories(self, shard: LocalShard) -> Iterator[Memory]:
        parameter: Any = shard.tensor
        state = [optimizer.state.get(parameter, {}) for optimizer in self._optimizers]
        for tensor in (parameter, parameter.grad, *pytree.tree_leaves(state)):
            memory, like = getattr(tensor, "memory", None), parameter.memory
            if memory is not None and (memory.shape, memory.partition) == (
                like.shape,
                like.partition,
            ):
                yield memory

    def commit(self, new: Placement) -> None:
        weights = self.set.weights
        links = [link for entry, _ in weights.held() if (link := _link_of(entry)) is not None]
        with weights.store.lock:
            for memory, (partition, part) in self._staged.items():
                memory.local, memory.partition, memory.recipe = part, partition, None
        self._staged = {}
        weights.hold(new)
        self.set.place(new)
        # FSDP2 keeps a leaving expert's hidden parameters, for an arriving one of its kind.
        free = [link for link in links if link.entry.tensor.partition.own is None]
        for entry, partition in weights.held() if free else ():
            if partition.own is not None and _link_of(entry) is None:
                like = entry.tensor.shape, entry.tensor.dtype
                link = next(f for f in free if (f.entry.tensor.shape, f.entry.tensor.dtype) == like)
                free.remove(link)
                link.detach()
                link.attach(entry)
        for link in links:
            link.refresh()


def _part_under(memory: Memory, partition: Partition) -> Tensor:
    """What this rank would hold of it under `partition`. No rank may write to it meanwhile."""
    part = memory.local.new_empty(partition.shape_of(memory.shape, partition.holder))
    base = torch.empty(memory.shape, device="meta")
    for there, here in partition.boxes(memory.shape, partition.holder):
        part[here] = wholes([(memory, Window.of(base[there]))], at_once=True)[0]
    return part


def _link_of(entry: Entry) -> Link | None:
    link: Link | None = vars(entry.module).get(LINKS, {}).get(entry.key)
    return link
