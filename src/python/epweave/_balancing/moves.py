"""Moves experts between the ranks of a group, with their gradients and optimizer state.

Each rank keeps its number of experts, and so every tensor keeps its shape and its identity: an
arriving expert takes the memory of a leaving one. Optimizers and wrappers need not know.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from .._compat.torch import submodules
from .._dispatch.expert_set import ExpertSet
from .._errors import refusal
from .._ranks.placement import Placement
from .._ranks.replicas import as_bytes, comm_device
from .._sharding.listed_weights import ListedWeights
from .._sharding.stacked_weights import StackedWeights
from .._sharding.weights import LocalShard
from .likeness import likeness, plain_attributes, set_plain_attributes


class Move(abc.ABC):
    """One set's move, in steps. Only `commit` changes anything, and it allocates nothing large."""

    def __init__(self, expert_set: ExpertSet, optimizers: Sequence[Optimizer]) -> None:
        self.set, self.optimizers = expert_set, optimizers
        self.rank = expert_set.channel.rank
        self.all_kinds: Sequence[Any] = ()  # By expert, once the ranks have told each other.
        self._staged: list[Any] = []
        self._messages: list[tuple[Any, Tensor, int]] = []

    @abc.abstractmethod
    def kinds(self) -> dict[int, Any]:
        """For this rank's experts. Only those of one kind can change places. Raises if none can."""

    def manifest(self, old: Placement, new: Placement) -> Any:
        """What other ranks must know to receive this one's experts."""
        return None

    @abc.abstractmethod
    def prepare(self, old: Placement, new: Placement, manifests: Sequence[Any]) -> None:
        """Makes room for what arrives."""

    def transfer(self) -> None:
        group, ranks = self.set.channel.group, self.set.channel.ranks
        operations = [
            dist.P2POp(function, as_bytes(tensor), ranks[peer], group)
            for function, tensor, peer in self._messages
            if tensor.numel()
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        self._messages.clear()

    @abc.abstractmethod
    def commit(self, old: Placement, new: Placement) -> None: ...

    def _changes(self, old: Placement, new: Placement) -> tuple[list[int], list[int]]:
        """The experts that leave this rank, and those that arrive."""
        before, after = old.held[self.rank], new.held[self.rank]
        return [e for e in before if e not in after], [e for e in after if e not in before]

    def _send(self, tensor: Tensor, peer: int) -> None:
        device = comm_device(self.set.channel.group, tensor.device)
        self._messages.append((dist.isend, tensor.to(device).contiguous(), peer))

    def _receive(self, shape: Sequence[int], dtype: torch.dtype, near: Tensor, peer: int) -> Tensor:
        device = comm_device(self.set.channel.group, near.device)
        room = torch.empty(shape, dtype=dtype, device=device)
        self._messages.append((dist.irecv, room, peer))
        return room


def can_move(expert_set: ExpertSet) -> bool:
    """Not weights that the block uses itself, nor lists that each have a part of every expert."""
    weights = expert_set.weights
    if not isinstance(weights, ListedWeights):
        return type(weights) is StackedWeights
    sets = (s for block in expert_set.blocks for s in vars(block)["_ep_boundary"].sets.values())
    lists = {s for s in sets if s is not None and isinstance(s.weights, ListedWeights)}
    return len(lists) == 1 and not isinstance(weights.module, nn.ParameterList | nn.ParameterDict)


def move_for(expert_set: ExpertSet, optimizers: Sequence[Optimizer]) -> Move:
    is_listed = isinstance(expert_set.weights, ListedWeights)
    return (ListedMove if is_listed else StackedMove)(expert_set, optimizers)


class StackedMove(Move):
    """Rows change places, in every tensor that has a part for each expert."""

    def kinds(self) -> dict[int, Any]:
        list(self._sliced())
        runs = [at for at, count in enumerate(self.set.weights.runs) for _ in range(count)]
        return {expert: runs[expert] for expert in self.set.placement.held[self.rank]}

    def manifest(self, old: Placement, new: Placement) -> Any:
        return [(name, tensor.dtype) for name, _, tensor in self._sliced()]

    def _sliced(self) -> Iterator[tuple[str, LocalShard, Tensor]]:
        for shard in {id(s.tensor): s for s in self.set.weights.local_shards()}.values():
            yield shard.name, shard, shard.tensor
            if shard.tensor.grad is not None:
                yield f"{shard.name}.grad", shard, shard.tensor.grad
            for optimizer in self.optimizers:
                for name, value in sorted(optimizer.state.get(shard.tensor, {}).items()):
                    if isinstance(value, Tensor) and value.shape == shard.tensor.shape:
                        yield f"{shard.name}.{name}", shard, value
                    elif getattr(value, "ndim", 0) or isinstance(value, list | tuple | dict):
                        raise refusal(
                            self.set.label,
                            f"the optimizer's `{name}` for `{shard.name}` cannot be divided by "
                            "expert",
                            "Use an optimizer that treats each element alone, such as AdamW or SGD",
                        )

    def prepare(self, old: Placement, new: Placement, manifests: Sequence[Any]) -> None:
        leaving, arriving = self._changes(old, new)
        peers = {old.owners[expert] for expert in arriving}
        if any(manifests[peer] != manifests[self.rank] for peer in peers):
            raise refusal(
                self.set.label,
                "the ranks differ in which gradients or optimizer state its experts have",
                "Call rebalance after the optimizer's step, with the same optimizers on every rank",
            )
        self._staged = []
        for _, shard, tensor in self._sliced() if leaving else ():
            whole = _gathered(tensor)
            rows = dict(zip(shard.experts, shard.by_expert(whole), strict=True))
            for expert in (e for e in leaving if e in rows):
                self._send(rows[expert], new.owners[expert])
            # Experts of a later run lack some weights.
            count = len(shard.by_expert(torch.empty(shard.full_shape or (), device="meta")))
            shape = shard.by_expert(whole).shape[1:]
            arrived = {
                expert: self._receive(shape, whole.dtype, whole, old.owners[expert])
                for expert in arriving
                if expert < count
            }
            self._staged.append((shard, tensor, whole, arrived))

    def commit(self, old: Placement, new: Placement) -> None:
        held = new.held[self.rank]
        for shard, tensor, whole, arrived in self._staged:
            rows = shard.by_expert(whole)
            stay = [(at, held.index(e)) for at, e in enumerate(shard.experts) if e in held]
            # Those that stay keep their order, so none is overwritten before it has moved.
            down, up = [s for s in stay if s[1] < s[0]], [s for s in stay if s[1] > s[0]]
            for source, target in (*down, *reversed(up)):
                rows[target] = rows[source]
            for expert, values in arrived.items():
                rows[held.index(expert)] = values
            if isinstance(tensor, DTensor):
                mesh, placements = tensor.device_mesh, tensor.placements
                part = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                _local(tensor).copy_(part.to_local())
        self._staged.clear()
        weights: Any = self.set.weights
        weights.hold(held)


class _Spec(NamedTuple):
    """A tensor that follows the manifest."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_distributed: bool


class ListedMove(Move):
    """A leaving expert's modules are filled with an arriving one's values, and take its key."""

    def kinds(self) -> dict[int, Any]:
        groups = {
            id(parameter): (number, at)
            for number, optimizer in enumerate(self.optimizers)
            for at, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        tensors = self._tensors()
        return {
            expert: likeness(
                self._modules(expert),
                ((t.shape, t.dtype, t.requires_grad, groups.get(id(t))) for t in tensors[expert]),
            )
            for expert in tensors
        }

    def _tensors(self) -> dict[int, list[Tensor]]:
        found: dict[int, list[Tensor]] = {}
        for shard in self.set.weights.local_shards():
            found.setdefault(shard.experts[0], []).append(shard.tensor)
        return found

    def _modules(self, expert: int) -> list[nn.Module]:
        weights: Any = self.set.weights
        return list(weights[weights.keys[expert]].modules())

    def manifest(self, old: Placement, new: Placement) -> Any:
        manifest, tensors = {}, self._tensors()
        for expert in self._changes(old, new)[0]:
            entries = []
            for tensor in tensors[expert]:
                states = [optimizer.state.get(tensor, {}) for optimizer in self.optimizers]
                tables = [{"data": tensor, "grad": tensor.grad}, *states]
                entries.append([self._leaving(table, new.owners[expert]) for table in tables])
            manifest[expert] = entries, [*map(plain_attributes, self._modules(expert))]
        return manifest

    def _leaving(self, table: dict[str, Any], peer: int) -> dict[str, Any]:
        described = dict(table)
        for name, value in table.items():
            # A step count goes with the manifest, since it may have to stay on the CPU.
            if isinstance(value, Tensor) and not (name == "step" and value.is_cpu):
                part = _local(value)
                self._send(part, peer)
                described[name] = _Spec(part.shape, part.dtype, isinstance(value, DTensor))
        return described

    def prepare(self, old: Placement, new: Placement, manifests: Sequence[Any]) -> None:
        leaving, arriving = self._changes(old, new)
        tensors = self._tensors()
        self._staged = []
        for expert in arriving:
            vessel = next(e for e in leaving if self.all_kinds[e] == self.all_kinds[expert])
            leaving.remove(vessel)
            entries, attributes = manifests[old.owners[expert]][expert]
            arrived = [
                [self._arriving(table, tensor, old.owners[expert]) for table in tables]
                for tensor, tables in zip(tensors[vessel], entries, strict=True)
            ]
            self._staged.append((expert, vessel, tensors[vessel], arrived, attributes))

    def _arriving(self, table: dict[str, Any], near: Tensor, peer: int) -> dict[str, Any]:
        return {
            name: (value, self._receive(value.shape, value.dtype, _local(near), peer))
            if isinstance(value, _Spec)
            else (None, value)
            for name, value in table.items()
        }

    def commit(self, old: Placement, new: Placement) -> None:
        weights: Any = self.set.weights
        for expert, vessel, tensors, arrived, attributes in self._staged:
            for module, values in zip(self._modules(vessel), attributes, strict=True):
                set_plain_attributes(module, values)
            for tensor, tables in zip(tensors, arrived, strict=True):
                own, *states = ({n: _beside(tensor, *v) for n, v in t.items()} for t in tables)
                _local(tensor).copy_(_local(own["data"]))
                tensor.grad = own["grad"]
                for optimizer, state in zip(self.optimizers, states, strict=True):
                    optimizer.state.pop(tensor, None)
                    optimizer.state.update({tensor: state} if state else {})
            (here, first), (there, second) = (_slot(weights, n) for n in (expert, vessel))
            here[first], there[second] = there[second], here[first]
        self._staged.clear()
        weights.shard(new, self.rank, set())


def _slot(weights: Any, expert: int) -> tuple[dict[str, Any], str]:
    path, _, key = weights.keys[expert].rpartition(".")
    return submodules(weights.module.get_submodule(path)), key


def _beside(parameter: Tensor, spec: _Spec | None, value: Any) -> Any:
    """What has arrived, on the parameter's device and distributed as it is."""
    if spec is None:
        return value
    value = value.to(_local(parameter).device)
    if not spec.is_distributed:
        return value
    made = torch.empty_like(parameter, dtype=spec.dtype)
    _local(made).copy_(value)
    return made


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _gathered(tensor: Tensor) -> Tensor:
    """All of this rank's experts: the tensor itself, or a copy if their replicas share them."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    on_device: Any = tensor.to(tensor.device_mesh.device_type)
    whole: Tensor = on_device.full_tensor()
    return whole
