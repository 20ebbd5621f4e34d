"""What it means to shard a set of experts, apart from how tokens reach them.

`ListedWeights` and `StackedWeights` implement this. Checkpoints need only `local_shards`.
Both work on the meta device and need no process group.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from .._ranks.placement import Placement


class LocalShard(NamedTuple):
    """A parameter or buffer that this rank holds for its own experts."""

    name: str  # Relative to the set's module, and the same as before sharding.
    tensor: Tensor
    experts: tuple[int, ...]  # Whose rows it has, in order.
    # For a slice: the whole tensor's shape, in which expert e has rows [e * rows, (e + 1) * rows).
    # None for a tensor that belongs to one expert outright and is absent on other ranks.
    full_shape: tuple[int, ...] | None = None
    rows: int = 1
    # As in LoRA's second factor: of n experts, e has the `rows` columns e, e + n, e + 2n...
    interleaved: bool = False

    def by_expert(self, tensor: Tensor) -> Tensor:
        """A view with experts on dimension 0, of anything laid out as the slice or the whole."""
        if self.interleaved:
            return tensor.unflatten(1, (self.rows, -1)).movedim(2, 0)
        return tensor.unflatten(0, (-1, self.rows))

    def joined(self, by_expert: Tensor) -> Tensor:
        """The inverse of `by_expert`, for any number of experts."""
        if self.interleaved:
            return by_expert.movedim(0, 2).flatten(1, 2).contiguous()
        return by_expert.flatten(0, 1)

    def cut(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part of `whole`."""
        if self.full_shape is None:
            return whole.clone()
        return self.joined(self.by_expert(whole)[list(self.experts)])


class Weights(Protocol):
    module: nn.Module
    label: str
    runs: tuple[int, ...]  # How many experts there are of each sort. Nearly always one sort.

    def claims(self, placement: Placement) -> Iterator[tuple[str, Tensor, object]]:
        """Before sharding: each tensor to be sharded, by name, with a value that says where to."""

    def shard(self, placement: Placement, rank: int, done: set[int]) -> None:
        """Drops what other ranks hold. `done` has the ids of tied tensors already cut."""

    def local_shards(self) -> Iterator[LocalShard]:
        """After sharding: read from the module as it is now, so later adapters are included."""


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, under every name that they have."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)
