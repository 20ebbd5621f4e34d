"""Puts the ranks' tensors back together under the keys and shapes of the original model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.torch import uncompiled_key
from .._parallel_model import ParallelModel, reshard, unwrapped
from .._ranks.layout import Layout
from .._ranks.replicas import as_bytes
from .._sharding.moving import part_under
from .._sharding.reading import wholes
from .._sharding.tensor import ShardedTensor
from .._sharding.weights import LocalShard


class _Part(NamedTuple):
    """What one rank has under a key."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None for a value that is not a tensor.
    shard: LocalShard | None = None  # For a slice; without its tensor.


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
        parallel = ParallelModel.of(model)
        self.layout: Layout = parallel.layout
        self.local = local_state(model) if local is None else local
        self._shards = parallel.local_shards()
        self._error: Exception | None = None
        self._experts = {  # What this rank's expert group holds of each, were it not for FSDP2.
            id(entry.tensor): partition
            for expert_set in parallel.sets
            for entry, partition in expert_set.weights.held()
        }

        # In each stage, the first expert group speaks for the experts, and its first rank for
        # the rest. A weight that stages share comes from the first of them.
        me, grid = dist.get_rank(), self.layout.grid
        groups = [next(g for g in grid.experts if g[0] == stage[0]) for stage in grid.stages]
        offer = None
        if any(me in group for group in groups):
            offer = {key: self._offered(value) for key, value in self.local.items()}
        offers = self.layout.from_everyone(offer)
        self.holders: dict[str, dict[int, _Part]] = {}
        self._own_stage: set[str] = set()
        for stage, group in zip(grid.stages, groups, strict=True):
            for key in offers[group[0]]:
                if key not in self.holders:
                    self.holders[key] = {r: offers[r][key] for r in group if offers[r].get(key)}
                    if me in stage:
                        self._own_stage.add(key)

    def _offered(self, value: Any) -> _Part | None:
        if id(value) not in self._experts or not isinstance(value, ShardedTensor):
            is_tensor = isinstance(value, Tensor)
            part = _Part(tuple(value.shape), value.dtype) if is_tensor else _Part()
            return part if self.layout.channel.rank == 0 else None
        if (shard := self._shards.get(id(value))) is None:
            return None
        partition = self._experts[id(value)]
        shape = partition.shape_of(value.shape, partition.holder)
        return _Part(shape, value.dtype, shard._replace(tensor=None, entry=None))  # type: ignore[arg-type]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        parts = {key: next(iter(holders.values())) for key, holders in self.holders.items()}
        return {key: (p.shard and p.shard.full_shape) or p.shape for key, p in parts.items()}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for key in self.holders:
            value = self.moved(key, self.own(key), 0)
            if dist.get_rank() == 0:
                yield key, value
            del value  # Before the next one arrives.
        self.check()  # Also since replicas may be reading this rank's part until now.

    @torch.no_grad()
    def own(self, key: str) -> Any:
        """This rank's value, with FSDP2 and tensor parallelism undone. Collective."""
        value: Any = self.local.get(key) if key in self._own_stage else None
        if isinstance(value, ShardedTensor):
            with self._deferring_errors():
                if id(value) not in self._experts:  # A quantiser's scales.
                    return value.full_tensor()
                return part_under(value.memory, self._experts[id(value)])
            return None
        if isinstance(value, DTensor):
            on_device: Any = value.to(value.device_mesh.device_type)  # If offloaded.
            return on_device.full_tensor()
        return value

    @torch.no_grad()
    def moved(self, key: str, own: Any, to: int, only: int | None = None) -> Any:
        """Gives rank `to` a CPU copy of the whole value, or of the part that rank `only` has."""
        me, holders = dist.get_rank(), self.holders[key]
        if only is not None:
            holders = {only: holders[only]._replace(shard=None)}
        if me == to:
            return self._assemble(own, holders)
        if me in holders and holders[me].dtype is None:
            dist.send_object_list([own], to, group=self.layout.world)
        elif me in holders and 0 not in holders[me].shape:
            data = None
            with self._deferring_errors():
                data = own.detach().cpu().contiguous()
            if data is None:
                data = torch.empty(holders[me].shape, dtype=holders[me].dtype, device="cpu")
            dist.send(as_bytes(data), to, group=self.layout.world)
        return None

    @contextlib.contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """A rank that runs out of memory must finish its transfers, or its peers would wait."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def check(self) -> None:
        """Raises on every rank if `own` or `moved` has failed on any. Collective."""
        error, self._error = self._error, None
        with self.layout.failing_together("collecting the model's weights"):
            if error is not None:
                raise error

    def _assemble(self, own: Any, holders: dict[int, _Part]) -> Any:
        whole = None
        for rank, part in holders.items():
            value: Any = None if rank == dist.get_rank() else self._receive(rank, part)
            with self._deferring_errors():
                value = on_cpu(own) if rank == dist.get_rank() else value
            if part.shard is None or part.shard.full_shape is None:
                return value
            with self._deferring_errors():
                if whole is None:
                    whole = value.new_empty(part.shard.full_shape)
                part.shard.by_expert(whole)[list(part.shard.experts)] = part.shard.by_expert(value)
        return whole

    def _receive(self, rank: int, part: _Part) -> Any:
        if part.dtype is None:
            box = [None]
            dist.recv_object_list(box, rank, group=self.layout.world)
            return box[0]
        value = torch.empty(part.shape, dtype=part.dtype, device="cpu")
        if value.numel():
            dist.recv(as_bytes(value), rank, group=self.layout.world)
        return value


def on_cpu(value: Any) -> Any:
    """A whole copy. One rank can make it alone."""
    if isinstance(value, ShardedTensor):
        return wholes([(value.memory, value.window)], torch.device("cpu"))[0]
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
