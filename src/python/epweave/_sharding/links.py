"""FSDP2 on the experts. It manages a hidden parameter of this rank's rows, and the model keeps the
sharded one, whose part is then the memory of FSDP2's shard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.torch import own_parameters
from .._compat.training import local_tensor
from .local import LINKS, Entry
from .partition import Part, Partition, sliced
from .tensor import ShardedTensor


class Link:
    def __init__(self, holder: nn.Module, key: str, entry: Entry, dim: int) -> None:
        """`holder` has the hidden parameter under `key`, which FSDP2 splits along `dim`."""
        self.holder, self.key, self.dim = holder, key, dim
        self.state: Any = None  # FSDP2's own record of it.
        self._is_unused = False  # The model's gradient is only the zeros that FSDP2 gave it.
        self.attach(entry)

    def attach(self, entry: Entry) -> None:
        self.entry = entry
        vars(entry.module).setdefault(LINKS, {})[entry.key] = self

    def detach(self) -> None:
        del vars(self.entry.module)[LINKS][self.entry.key]

    @property
    def unsharded(self) -> Tensor:
        """While its layer runs."""
        rows: Tensor = own_parameters(self.holder)[self.key]
        return rows.full_tensor() if isinstance(rows, DTensor) else rows

    @property
    def shard(self) -> Any:
        return self.state.sharded_param

    def refresh(self) -> None:
        """Follows the model's parameter, which may have been frozen, loaded, cast or moved."""
        parameter, shard = self.entry.tensor, self.shard
        memory = parameter.memory
        if memory.local is not local_tensor(shard):
            shard = nn.Parameter(
                torch.empty_like(shard, dtype=parameter.dtype, device=parameter.device)
            )
            local_tensor(shard).copy_(memory.local)
            own_parameters(self.holder)[self.key] = shard
            self.state.reset_sharded_param()
            memory.local = local_tensor(shard)
        shard.requires_grad = parameter.requires_grad

    def lend_gradient(self) -> None:
        """FSDP2 then accumulates into the model's own."""
        gradient, shard = self.entry.tensor.grad, self.shard
        if type(gradient) is ShardedTensor and shard.grad is None:
            shard.grad = self.state.to_sharded_dtensor(gradient.memory.local)

    def take_gradient(self, *, is_used: bool) -> None:
        """Gives the model's parameter what FSDP2 has reduced, if anything."""
        parameter, shard = self.entry.tensor, self.shard
        if shard.grad is None:
            return
        part, shard.grad = local_tensor(shard.grad), None
        self._is_unused = (self._is_unused or parameter.grad is None) and not is_used
        if parameter.grad is None:
            parameter.grad = ShardedTensor.from_part(part, parameter.shape, parameter.partition, 0)
        elif parameter.grad.part.data_ptr() != part.data_ptr():
            parameter.grad.part.add_(part)
        parameter.grad.memory.is_pending = True

    def take_unused(self) -> bool:
        is_unused, self._is_unused = self._is_unused, False
        return is_unused


def divided(partition: Partition, shape: Sequence[int], dim: int) -> Partition:
    """Each holder's part, split along `dim` among its replicas as FSDP2 does."""
    layout, dim = partition.store.layout, dim - len(shape)
    stage = next(ranks for ranks in layout.grid.stages if partition.store.rank in ranks)
    holders = {rank: at for group in layout.grid.experts for at, rank in enumerate(group)}
    places = {
        rank: (at, len(each)) for each in layout.grid.replicas for at, rank in enumerate(each)
    }
    dims = sorted({*partition.dims, dim})

    def part_of(rank: int) -> Part:
        if (part := partition.parts[holders[rank]]) is None:
            return None
        runs = {dim: ((0, shape[dim]),)} | dict(zip(partition.dims, part, strict=True))
        at, copies = places[rank]
        each = -(-sum(stop - start for start, stop in runs[dim]) // copies)
        runs[dim] = sliced(runs[dim], at * each, each)
        return tuple(runs[d] for d in dims)

    return Partition(partition.store, stage, dims, [*map(part_of, stage)])
