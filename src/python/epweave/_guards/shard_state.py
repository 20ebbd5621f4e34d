"""A shard knows whose it is: saved state names its experts, and loading checks them."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._compat.torch import add_state_dict_hook, plain_torch_function
from .._compat.training import local_tensor
from .._dispatch.expert_set import ExpertSet
from .._errors import ExpertParallelWarning, refusal
from .._parallel_model import reshard, shards_of
from .._sharding.listed_weights import RemoteExpert
from .._sharding.weights import LocalShard, named_tensors
from .replica_checks import ReplicaChecks

# An attribute of a model's saved tensors, and a key of an optimizer's saved groups.
TAG = "epweave_experts"

_guards: weakref.WeakSet[ShardState] = weakref.WeakSet()
_guarded_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class ShardState:
    """The hooks on one set's `state_dict` and `load_state_dict`."""

    def __init__(self, expert_set: ExpertSet, names: Iterable[str], checks: ReplicaChecks) -> None:
        """`names` are those of the tensors that belong to one expert outright, on any rank."""
        self.expert_set = expert_set
        self._names = frozenset(names)
        self._checks = checks
        self._took_whole = False
        # On the blocks too, since PEFT puts its adapters around the experts.
        for module in dict.fromkeys([*expert_set.blocks, expert_set.weights.module]):
            add_state_dict_hook(module, self._mark)
            module.register_load_state_dict_pre_hook(self._before_loading)
            module.register_load_state_dict_post_hook(self._after_loading)
        _guards.add(self)
        _watch_for_optimizers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _guards.add(self)

    def _shards_in(self, module: nn.Module, prefix: str) -> dict[str, LocalShard]:
        shards = {id(shard.tensor): shard for shard in self.expert_set.weights.local_shards()}
        return {prefix + n: shards[id(t)] for n, t in named_tensors(module) if id(t) in shards}

    def _mark(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        if self.expert_set.channel.size == 1:
            return
        for key, shard in self._shards_in(module, prefix).items():
            value = state.get(key)
            # With keep_vars, identity matters.
            if value is not None and value is not shard.tensor:
                value = local_tensor(value)
                state[key] = _marked(value, _tag_of(shard)) if type(value) is Tensor else value

    def _before_loading(
        self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        shards = self._shards_in(module, prefix)
        if module is self.expert_set.weights.module:
            remote = {key: state.pop(key) for key in self._remote_keys(module, state, prefix)}
            tags = [_saved_tag(value) for value in remote.values()]
            if any(tags) and shards and not any(key in state for key in shards):
                self.refuse("the state dict", sorted({tag[0][0] for tag in tags if tag}))
            self._took_whole |= bool(remote)
        for key, shard in shards.items():
            if isinstance(value := state.get(key), Tensor):
                state[key] = self._own_part(shard, value)

    def _remote_keys(self, module: nn.Module, state: dict[str, Any], prefix: str) -> list[str]:
        local = {shard.name for shard in self.expert_set.weights.local_shards()}
        absent = {prefix + name for name in self._names - local}
        # Adapters and extra state were not among the names.
        members = module.named_modules(prefix=prefix.rstrip("."))
        under = tuple(f"{name}." for name, member in members if isinstance(member, RemoteExpert))
        return [key for key in state if key in absent or key.startswith(under)]

    def _own_part(self, shard: LocalShard, value: Tensor) -> Tensor:
        tag, own = _saved_tag(value), _tag_of(shard)
        if tag is not None:
            # An expert of a list is known by its key, and may be given another's weights.
            if (shard.full_shape and tag[0] != own[0]) or tag[1] not in (own[1], []):
                self.refuse("the state dict", tag[0])
            value = unmarked(value)
        elif value.shape == shard.full_shape != shard.tensor.shape:
            value, self._took_whole = shard.cut(value), True
        like = shard.tensor
        if isinstance(like, DTensor) and tag is not None and tag[1]:
            return DTensor.from_local(
                value, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
            )
        return _distributed_as(like, value)

    def _after_loading(self, *_: Any) -> None:
        if self._took_whole:
            self._checks.accept_experts(self.expert_set)
        self._took_whole = False

    def refuse(self, what: str, experts: list[int] | None = None) -> NoReturn:
        expert_set, channel = self.expert_set, self.expert_set.channel
        theirs = f" (experts {experts})" if experts else ""
        error = refusal(
            expert_set.label,
            f"{what} is another rank's part{theirs}, and this rank holds experts "
            f"{list(expert_set.placement.held[channel.rank])}",
            "Load a whole state dict (epweave.full_state_dict), each rank's own file, or an "
            "epweave.TrainingState, which also holds the optimizer",
        )
        # The rank whose part it is has no reason to stop here.
        channel.fail(expert_set.label, error, wait=False)


def take_whole_weights(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`, which gives a DTensor its part of a whole value."""
    reshard(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and _saved_tag(value) is None:
            state[prefix + name] = _distributed_as(parameter, value)


def _distributed_as(like: Tensor, value: Tensor) -> Tensor:
    if not isinstance(like, DTensor) or isinstance(value, DTensor) or value.shape != like.shape:
        return value
    return distribute_tensor(value.detach(), like.device_mesh, like.placements, src_data_rank=None)


def _tag_of(shard: LocalShard) -> list[list[int]]:
    """The experts, and if `fully_shard` divides them, which of how many parts this is."""
    mesh = shard.tensor.device_mesh if isinstance(shard.tensor, DTensor) else None
    part = [] if mesh is None or mesh.size() == 1 else [mesh.get_local_rank(), mesh.size()]
    return [list(shard.experts), part]


def _saved_tag(value: Any) -> list[list[int]] | None:
    return vars(value).get(TAG) if isinstance(value, Tensor) else None


# Optimizers.


@functools.cache
def _watch_for_optimizers() -> None:
    # Only a step tells of an optimizer, and before its first it has no state of its own to save.
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and optimizer not in _guarded_optimizers:
        _check_not_redundant(optimizer)
        _check_groups(optimizer, {"param_groups": optimizer.param_groups})
        _drop_tags(optimizer)
        _guarded_optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_mark_state)
        optimizer.register_load_state_dict_pre_hook(_check_groups)
        optimizer.register_load_state_dict_post_hook(_drop_tags)


def stepped_optimizers() -> list[Optimizer]:
    """Those that have taken a step since the first `parallelize`, and are still alive."""
    return list(_guarded_optimizers)


def _experts_of(optimizer: Optimizer) -> list[dict[int, tuple[ShardState, LocalShard]]]:
    """For each group, by their places in it."""
    known = {
        id(shard.tensor): (guard, shard)
        for guard in _guards
        if guard.expert_set.channel.size > 1
        for shard in shards_of(guard.expert_set)
    }
    return [
        {at: known[id(p)] for at, p in enumerate(group["params"]) if id(p) in known}
        for group in optimizer.param_groups
    ]


def _group_tag(experts: dict[int, tuple[ShardState, LocalShard]]) -> list[int]:
    """For each parameter: its place, its experts, -1, its part, -1."""
    tags = {at: _tag_of(shard) for at, (_, shard) in experts.items()}
    return [n for at, (held, part) in tags.items() for n in (at, *held, -1, *part, -1)]


def _mark_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for experts, group in zip(_experts_of(optimizer), state["param_groups"], strict=False):
        if experts:
            group[TAG] = _marked(torch.tensor(_group_tag(experts), device="cpu"))
        for number in (group["params"][at] for at in experts):
            if number in state["state"]:
                state["state"][number] = {
                    name: _marked(value) if type(value) is Tensor and value.dim() else value
                    for name, value in state["state"][number].items()
                }


def _check_groups(optimizer: Optimizer, state: dict[str, Any]) -> None:
    if any(TAG in group for group in state["param_groups"]):
        for experts, group in zip(_experts_of(optimizer), state["param_groups"], strict=False):
            if experts and TAG in group and group[TAG].tolist() != _group_tag(experts):
                guard, _ = next(iter(experts.values()))
                guard.refuse("the optimizer's loaded state")


def _drop_tags(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group.pop(TAG, None)


def _check_not_redundant(optimizer: Any) -> None:
    """The replica checks would see this only afterwards, and not at all in adapters."""
    package = sys.modules.get("torch.distributed.optim")
    if package is None or not isinstance(optimizer, package.ZeroRedundancyOptimizer):
        return
    ranks = dist.get_process_group_ranks(optimizer.process_group)
    for guard, _ in (found for experts in _experts_of(optimizer) for found in experts.values()):
        if len(set(guard.expert_set.channel.ranks).intersection(ranks)) > 1:
            raise refusal(
                guard.expert_set.label,
                "ZeroRedundancyOptimizer would broadcast one rank's experts over the others'",
                "Give epweave.expert_parameters(model) to an optimizer of their own, or use "
                "epweave.fully_shard",
            )


# The mark.


def _marked(value: Tensor, tag: list[list[int]] | None = None) -> Tensor:
    marked = value.as_subclass(LocalExperts)
    if tag is not None:
        vars(marked)[TAG] = tag
    return marked


def unmarked(value: Any) -> Any:
    """An optimizer that loads a `state_dict()` keeps its tensors, mark and all."""
    return value.as_subclass(Tensor) if isinstance(value, LocalExperts) else value


def _keeping_the_mark(method: Callable[..., Tensor]) -> Any:
    def copy(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _marked(method(self, *args, **kwargs), _saved_tag(self))

    return copy


class LocalExperts(Tensor):
    """An entry of `state_dict()` that holds only this rank's experts. It computes as any tensor.

    torch.distributed.checkpoint takes plain tensors under one key for copies of each other, in
    the optimizer's state too, and keeps any one of them. It asks a subclass what to do instead.
    """

    __torch_function__ = plain_torch_function()

    # The ways in which state is staged for saving.
    clone = _keeping_the_mark(Tensor.clone)
    cpu = _keeping_the_mark(Tensor.cpu)
    detach = _keeping_the_mark(Tensor.detach)
    new_empty = _keeping_the_mark(Tensor.new_empty)
    to = _keeping_the_mark(Tensor.to)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor, which loads without epweave and with `weights_only`."""
        warnings.warn(
            "The state dict that is being pickled has only this rank's experts, so it is not the "
            "model, and loads only on this rank. For the whole, save "
            "epweave.full_state_dict(model) or an epweave.TrainingState.",
            ExpertParallelWarning,
            stacklevel=2,
        )
        plain = self.as_subclass(Tensor)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)

    def _refuse(self, *_: Any) -> NoReturn:
        raise refusal(
            "torch.distributed.checkpoint",
            "the state dict of a parallel model or its optimizer has only this rank's experts",
            'Pass {"state": epweave.TrainingState(model, optimizer)} to dcp.save and dcp.load',
        )

    __create_write_items__ = __create_chunk_list__ = _refuse
