"""Hooks for `load_state_dict`: each rank takes its part of whole state, or its own stored part.

Releases before 0.2 stored a part for each rank. Their format 2 names the part's experts.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from .._dispatch.expert_set import ExpertSet
from .._errors import refusal
from .._parallel_model import ParallelModel, reshard
from .._sharding.stamps import stamp_of
from .._sharding.tensor import ShardedTensor
from .local_step import held_like

TAG = "epweave_experts"  # An attribute of a part's tensors, and a key of its optimizer's groups.


def take_whole_weights(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    reshard(model)
    named = {prefix + name: p for name, p in model.named_parameters(remove_duplicate=False)}
    _complete_part(model, named, state)
    for key, parameter in named.items():
        value: Any = state.get(key)
        if isinstance(parameter, DTensor) and value is not None:
            state[key] = _distributed_like(parameter, value)


def _distributed_like(parameter: DTensor, value: Any) -> Any:
    if type(value) not in (Tensor, nn.Parameter) or value.shape != parameter.shape:
        return value
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)


def _complete_part(model: nn.Module, named: dict[str, Any], state: dict[str, Any]) -> None:
    sharded = {key: p for key, p in named.items() if type(p) is ShardedTensor}
    given = {key: state[key] for key in sharded if isinstance(state.get(key), Tensor)}
    own = {key for key, parameter in sharded.items() if parameter.memory.partition.own is not None}
    is_tagged = any(TAG in vars(value) for value in given.values())
    is_part = any(given[key].shape != sharded[key].shape for key in given) or own != sharded.keys()
    is_part = is_part and given.keys() == own and all(k in state for k in named.keys() - sharded)
    if not is_tagged and not (is_part and all(_fits(sharded[key], given[key]) for key in own)):
        return
    shards = ParallelModel.of(model).local_shards()
    for key, value in given.items():
        shard = shards.get(id(sharded[key]))
        experts = vars(value).get(TAG, [shard and list(shard.experts)])[0]
        if shard is None or experts != list(shard.experts) or not _fits(sharded[key], value):
            _refuse("the state dict", sharded[key])
    for key, parameter in sharded.items():
        if key in given or key not in own:
            state[key] = _from_part(parameter, given.get(key), "")


def take_whole_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Before the optimizer moves it to its device, where there may be no room for the whole."""
    if len(state["param_groups"]) != len(optimizer.param_groups):
        return
    state["state"], groups = dict(state["state"]), []
    for group, stored in zip(optimizer.param_groups, state["param_groups"], strict=True):
        groups.append(saved := {key: value for key, value in stored.items() if key != TAG})
        parameters = group["params"]
        if len(saved["params"]) < len(parameters):
            _complete_group(parameters, saved, state["state"])
        for number, parameter in zip(saved["params"], parameters, strict=False):
            if type(parameter) in (ShardedTensor, DTensor) and number in state["state"]:
                values = state["state"][number].items()
                state["state"][number] = {n: _cut(parameter, n, value) for n, value in values}
        if TAG in stored and not _is_own_tag(parameters, stored[TAG].tolist()):
            _refuse(
                "the optimizer's state", next(p for p in parameters if type(p) is ShardedTensor)
            )
    state["param_groups"] = groups


def _cut(parameter: Any, name: str, value: Any) -> Any:
    if isinstance(parameter, DTensor):
        return _distributed_like(parameter, value)
    is_part = type(value) is Tensor and value.dim() and _fits(parameter, value)
    if is_part and value.shape != parameter.shape:
        return _from_part(parameter, value, name)
    return held_like(parameter, value)


def _complete_group(parameters: list[Any], saved: dict[str, Any], state: dict[Any, Any]) -> None:
    """A part lacks the listed experts of other ranks. They get state like that of this rank's."""
    is_own = [
        type(p) is not ShardedTensor or p.memory.partition.own is not None for p in parameters
    ]
    if sum(is_own) != len(saved["params"]):
        return
    stored = iter(saved["params"])
    numbers = (-id(parameter) for parameter in parameters)  # No stored one is negative.
    saved["params"] = [next(stored) if own else n for n, own in zip(numbers, is_own, strict=True)]
    saved.pop("param_names", None)
    pairs = [
        (n, p) for n, p in zip(saved["params"], parameters, strict=True) if type(p) is ShardedTensor
    ]
    like: dict[str, Any] = next((state[number] for number, _ in pairs if state.get(number)), {})
    for number, parameter in pairs if like else ():
        if number in state or parameter.memory.partition.own is None:
            state[number] = {
                name: _from_part(parameter, value if number in state else None, name)
                if getattr(value, "ndim", 0)
                else value
                for name, value in state.get(number, like).items()
            }


def _is_own_tag(parameters: list[Any], tag: list[int]) -> bool:
    """It has each parameter's place, its experts, -1, its part, and -1. The first will do."""
    first = next(
        p for p in parameters if type(p) is ShardedTensor and p.memory.partition.own is not None
    )
    known = first.memory.partition.store.layout.channel.sets.values()
    sets = (each for each in known if isinstance(each, ExpertSet))
    shards = (shard for each in sets for shard in each.weights.local_shards())
    shard = next(shard for shard in shards if shard.tensor is first)
    return tag[1 : tag.index(-1)] == list(shard.experts)


def _fits(parameter: ShardedTensor, value: Tensor) -> bool:
    return value.shape == parameter.part.shape


def _from_part(parameter: ShardedTensor, part: Tensor | None, name: str) -> ShardedTensor:
    memory, stamp = parameter.memory, stamp_of(("a rank's part", name, parameter.stamp))
    local = memory.local if part is None else part.detach().clone()
    return ShardedTensor.from_part(local, memory.shape, memory.partition, stamp)


def _refuse(what: str, parameter: ShardedTensor) -> NoReturn:
    error = refusal(
        what,
        "it is another rank's part, as releases before 0.2 stored one for each rank",
        "Have each rank load its own file, with the same ep_size and plan, and save it again",
    )
    # The rank whose part it is has no reason to stop here.
    parameter.memory.partition.store.layout.channel.fail(what, error, wait=False)
