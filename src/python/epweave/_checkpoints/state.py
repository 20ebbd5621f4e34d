"""Gives one rank any whole value of a model's state, whichever ranks and stage have it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.torch import uncompiled_key
from .._parallel_model import ParallelModel, reshard, unwrapped
from .._ranks.channel import different_weights
from .._ranks.replicas import as_bytes
from .._sharding.agreement import reconcile
from .._sharding.reading import wholes
from .._sharding.stamps import stamp_of
from .._sharding.store import Memory, Store
from .._sharding.tensor import ShardedTensor

_WHERE = "collecting the model's weights"


class Outline(NamedTuple):
    """What every rank knows of a value."""

    stage: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a value that is not a tensor.
    holders: dict[range, int]  # Of a sharded tensor: a rank for each run of dimension 0.

    @classmethod
    def of(cls, value: Any, stage: tuple[int, ...]) -> Outline:
        if not isinstance(value, Tensor):
            return cls(stage, (), None, {})
        holders: dict[range, int] = {}
        if isinstance(value, ShardedTensor) and value.dim() and (partition := value.partition):
            for holder, rank in enumerate(partition.ranks):
                for (rows, *_), _ in partition.boxes(value.shape, holder):
                    holders.setdefault(range(rows.start, rows.stop), rank)
        return cls(stage, tuple(value.shape), value.dtype, holders)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The unsharded model's state dict, as CPU copies, on rank 0. Other ranks get an empty one.

    Every rank calls this. Unlike `state_dict()`, it also covers FSDP2 and pipeline stages.
    """
    return dict(WholeState(model))


def local_state(model: nn.Module) -> dict[str, Any]:
    """This rank's own parameters and buffers, under keys that no wrapper has changed."""
    reshard(model)
    state = unwrapped(model).state_dict(keep_vars=True)
    return {uncompiled_key(key): value for key, value in state.items()}


class WholeState:
    """Yields one whole tensor at a time on rank 0. Every rank must make it and exhaust it."""

    def __init__(self, model: nn.Module, local: dict[str, Any] | None = None) -> None:
        """`local` is some of the values of `local_state`, under any keys."""
        parallel, me = ParallelModel.of(model), dist.get_rank()
        parallel.adopt()
        self.layout = layout = parallel.layout
        self.local = local_state(model) if local is None else local
        self._error: Exception | None = None

        # A stage's first rank speaks for it, and a weight that stages share is the first one's.
        stage = next(ranks for ranks in layout.grid.stages if me in ranks)
        own = {key: Outline.of(value, stage) for key, value in self.local.items() if me == stage[0]}
        self.outlines: dict[str, Outline] = {}
        for theirs in layout.from_everyone(own):
            self.outlines |= {key: theirs[key] for key in theirs if key not in self.outlines}

        keys = sorted(key for key, value in self.local.items() if _is_sharded_weight(value))
        at = reconcile(Store.of(layout), [self.local[key] for key in keys])
        sharded = ((k, v) for k, v in self.local.items() if isinstance(v, ShardedTensor))
        self._values = self.local | {key: _named(value, key) for key, value in sharded}
        with layout.failing_together(_WHERE):
            if at is not None:
                raise different_weights(f"`{keys[at]}`")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: outline.shape for key, outline in self.outlines.items()}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for key in self.outlines:
            value = self.brought(key, 0)
            if dist.get_rank() == 0:
                yield key, value
            del value  # Before the next one arrives.
        self.check()

    @torch.no_grad()
    def brought(self, key: str, to: int, rows: range | None = None) -> Any:
        """Gives rank `to` a CPU copy of a value, or of some of its rows. Collective."""
        me, (stage, shape, dtype, holders) = dist.get_rank(), self.outlines[key]
        value: Any = self._values.get(key) if me in stage else None
        if isinstance(value, DTensor):
            on_device: Any = value.to(value.device_mesh.device_type)  # If offloaded.
            value = on_device.full_tensor()
        # Any rank of the stage can read a sharded tensor. Buffers may differ between ranks.
        reader, copy = to if holders and to in stage else stage[0], None
        if me == reader and self._error is None:
            try:
                copy = on_cpu(value[rows.start : rows.stop] if rows else value, at_once=True)
            except Exception as error:  # Such as a lack of memory. Its peer must not wait.
                self._error = error
        if reader == to or me not in (reader, to):
            return copy

        peer, box = reader if me == to else to, [copy]
        if dtype is None:
            move: Any = dist.recv_object_list if me == to else dist.send_object_list
            move(box, peer, self.layout.world)
            return box[0]
        if copy is None:
            copy = torch.empty(
                (len(rows), *shape[1:]) if rows else shape, dtype=dtype, device="cpu"
            )
        if copy.numel():
            (dist.recv if me == to else dist.send)(as_bytes(copy), peer, self.layout.world)
        return copy

    def check(self) -> None:
        """Raises on every rank if `brought` has failed on any. Until then, none may write."""
        error, self._error = self._error, None
        with self.layout.failing_together(_WHERE):
            if error is not None:
                raise error


def _is_sharded_weight(value: Any) -> bool:
    return isinstance(value, ShardedTensor) and isinstance(value, nn.Parameter)


def _named(tensor: ShardedTensor, key: str) -> ShardedTensor:
    """The same memory under a stamp of its own, since `to_local` may have filled a twin."""
    old = tensor.memory
    memory = Memory(old.stored, old.shape, old.partition, stamp_of((old.stamp, key)))
    return ShardedTensor(memory, tensor.window)


def on_cpu(value: Any, *, at_once: bool = False) -> Any:
    """A whole copy. One rank can make it alone. `at_once` is as for `wholes`."""
    if isinstance(value, ShardedTensor):
        return wholes([(value.memory, value.window)], torch.device("cpu"), at_once=at_once)[0]
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
