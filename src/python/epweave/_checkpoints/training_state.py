"""A model's and its optimizers' state for torch.distributed.checkpoint, whatever the placement."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat.torch import is_extra_state
from .._errors import refusal
from .._parallel_model import ParallelModel, unwrapped
from .._sharding.tensor import ShardedTensor
from .._sharding.weights import LocalShard
from .state import local_state

FORMAT = 1
_NOT_SETTINGS = ("params", "param_names")


class _State(dict[str, Any]):
    """Remembers the optimizer state made for it, so that loading need not allocate it twice."""

    blanks: dict[str, dict[str, Any]]


class TrainingState:
    """What `dcp.save`, `dcp.async_save` and `dcp.load` take in place of a parallel model.

    Each expert has keys of its own, so a run can resume at another EP size or under another plan.
    """

    def __init__(self, model: nn.Module, *optimizers: Optimizer) -> None:
        self._model = unwrapped(model)
        self._optimizers = [*map(_inside_wrappers, optimizers)]

    def state_dict(self) -> dict[str, Any]:
        """Its tensors are the live ones or views of them, so loading fills them in place."""
        shards = ParallelModel.of(self._model).local_shards()
        state = _State(format=FORMAT)
        state.blanks = {}
        for key, value in local_state(self._model).items():
            state.update(_entries(f"model.{key}", value, shards.get(id(value))))
        for number, optimizer in enumerate(self._optimizers):
            state[f"optimizer{number}.settings"] = tuple(
                {name: value for name, value in group.items() if name not in _NOT_SETTINGS}
                for group in optimizer.param_groups
            )
        for prefix, optimizer, group, parameter in self._optimized():
            # An expert that has been idle so far has no state, but the loader needs the same keys.
            values = optimizer.state.get(parameter)
            state[f"{prefix}.started"] = bool(values)
            if not values:
                values = state.blanks[prefix] = _blank_state(optimizer, group, parameter)
            for name, value in values.items():
                shard = _shard_of(name, value, shards.get(id(parameter)))
                state.update(_entries(f"{prefix}.{name}", value, shard))
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise refusal(
                "TrainingState",
                f"it was saved by a newer epweave (format {state['format']}; this one reads "
                f"{FORMAT})",
                "Upgrade epweave",
            )
        shards = ParallelModel.of(self._model).local_shards()
        extra = {}
        for key, value in local_state(self._model).items():
            loaded = _loaded(state, f"model.{key}", value, shards.get(id(value)))
            if is_extra_state(key):
                extra[key] = loaded
        if extra:
            self._model.load_state_dict(extra, strict=False)

        for number, optimizer in enumerate(self._optimizers):
            settings = state[f"optimizer{number}.settings"]
            if len(settings) != len(optimizer.param_groups):
                raise refusal(
                    "TrainingState",
                    f"the saved optimizer has {len(settings)} parameter groups and this one has "
                    f"{len(optimizer.param_groups)}",
                    "Build the optimizer as it was built before",
                )
            for group, saved in zip(optimizer.param_groups, settings, strict=True):
                group.update(saved)
        for prefix, optimizer, group, parameter in self._optimized():
            values = optimizer.state.pop(parameter, None) or getattr(state, "blanks", {}).get(
                prefix
            )
            if state[f"{prefix}.started"]:
                shard = shards.get(id(parameter))
                optimizer.state[parameter] = {
                    name: _loaded(state, f"{prefix}.{name}", value, _shard_of(name, value, shard))
                    for name, value in (values or _blank_state(optimizer, group, parameter)).items()
                }

    def _optimized(self) -> Iterator[tuple[str, Optimizer, dict[str, Any], Tensor]]:
        """Leaves out what an optimizer made before `parallelize` has of other ranks' experts."""
        keys = {id(value): key for key, value in reversed(local_state(self._model).items())}
        for number, optimizer in enumerate(self._optimizers):
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    started = bool(optimizer.state.get(parameter))
                    if id(parameter) in keys and (started or parameter.requires_grad):
                        prefix = f"optimizer{number}.{keys[id(parameter)]}"
                        yield prefix, optimizer, group, parameter
                    elif started:
                        raise refusal(
                            "TrainingState",
                            "an optimizer trains a parameter that is not in the model",
                            "Pass a module that holds everything which is trained",
                        )


def _inside_wrappers(optimizer: Optimizer) -> Optimizer:
    """A wrapper, as of Fabric or accelerate, has no state of its own."""
    inner = (value for value in vars(optimizer).values() if isinstance(value, Optimizer))
    same = next((each for each in inner if each.state is optimizer.state), None)
    return optimizer if same is None else _inside_wrappers(same)


def _entries(key: str, value: Any, shard: LocalShard | None) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Tensor):
        yield key, (value,)  # Or the checkpoint would flatten a dict or a list into more keys.
    elif shard is None or shard.full_shape is None:
        yield key, value.detach()
    else:
        count, value = value.shape[shard.interleaved] // shard.rows, value.detach()
        for e in range(count):
            rows = (
                value[:, e::count]
                if shard.interleaved
                else value.narrow(0, e * shard.rows, shard.rows)
            )
            yield f"{key}[{e}]", rows


def _loaded(state: dict[str, Any], key: str, value: Any, shard: LocalShard | None) -> Any:
    if not isinstance(value, Tensor):
        return state[key][0]
    for name, view in _entries(key, value, shard):
        view.copy_(state[name])
    return value


def _shard_of(name: str, value: Any, shard: LocalShard | None) -> LocalShard | None:
    """How a value of an optimizer's state is sliced, given how its parameter is."""
    if shard is None or shard.full_shape is None or not getattr(value, "ndim", 0):
        return None
    if value.shape != shard.tensor.shape:
        raise refusal(
            "TrainingState",
            f"the optimizer's `{name}` for `{shard.name}` cannot be divided by expert",
            "Use an optimizer that treats each element alone, such as AdamW or SGD",
        )
    return shard


def _blank_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """State of the right keys and shapes, from one step of a copy on a stand-in."""
    stand_in = torch.zeros_like(parameter).requires_grad_()
    stand_in.grad = torch.zeros_like(parameter)
    trial = copy.copy(optimizer)
    vars(trial).update(
        {name: value for name, value in vars(optimizer).items() if name != "step"},
        state=defaultdict(dict),
        param_groups=[group | {"params": [stand_in]}],
        _optimizer_step_pre_hooks=OrderedDict(),
        _optimizer_step_post_hooks=OrderedDict(),
        _optimizer_state_dict_post_hooks=OrderedDict(),
        _optimizer_load_state_dict_pre_hooks=OrderedDict(),
        _optimizer_load_state_dict_post_hooks=OrderedDict(),
    )
    trial.step()
    state: dict[str, Any] = trial.state[stand_in]
    return {
        name: value.clone() if isinstance(value, ShardedTensor) else value
        for name, value in state.items()
    }
