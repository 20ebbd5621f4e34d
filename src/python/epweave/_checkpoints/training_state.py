"""A model's and its optimizers' state for torch.distributed.checkpoint, whatever the placement.

That loads only into tensors that are already there, and a new optimizer has none. So the keys are
fitted to the checkpoint when its planner first sees both.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.torch import is_extra_state, pytree
from .._errors import refusal
from .._parallel_model import ParallelModel, unwrapped
from .._sharding.tensor import ShardedTensor
from .state import local_state

FORMAT = 2
_WHERE = "TrainingState"
_NOT_SETTINGS = ("params", "param_names")

# By the tensor under `format`, which stays in a state dict however that is copied or nested.
_owners: Any = WeakIdKeyDictionary()


class TrainingState:
    """What `dcp.save`, `dcp.async_save` and `dcp.load` take for a model and its optimizers.

    A run can resume at another EP size or under another plan, with optimizers that are new.
    """

    def __init__(self, model: nn.Module, *optimizers: Optimizer) -> None:
        _fit_before_loading()
        self._model = unwrapped(model)
        self._optimizers = {
            f"optimizer{number}_{depth}".removesuffix("_0"): each
            for number, optimizer in enumerate(optimizers)
            for depth, each in enumerate(_with_state(optimizer))
        }
        self._fitted: dict[str, Any] = {}  # `dcp.load` may give back a dict without its new keys.
        self._filled: dict[str, Tensor] = {}  # What the checkpoint is being read into.

    def state_dict(self) -> dict[str, Any]:
        """Its tensors are the live ones, so loading fills them in place."""
        ParallelModel.of(self._model).adopt()
        state: dict[str, Any] = {"format": torch.tensor(FORMAT, device="cpu")}
        _owners[state["format"]] = self
        for key, value in self._weights().items():
            state[f"model.{key}"] = value.detach() if isinstance(value, Tensor) else (value,)
        for label, optimizer in self._optimizers.items():
            state[f"{label}.settings"] = tuple(
                {name: value for name, value in group.items() if name not in _NOT_SETTINGS}
                for group in optimizer.param_groups
            )
        for prefix, optimizer, _, parameter in self._optimized():
            values = optimizer.state.get(parameter, {})
            state[f"{prefix}.started"] = bool(values)
            for name, value in values.items():
                # In a tuple, or the checkpoint would flatten a dict or a list into more keys.
                state[f"{prefix}.{name}"] = value if _is_divisible(value) else (value,)
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_fitted = self._fitted.get("format") is state["format"]
        state, filled = (self._fitted, self._filled) if is_fitted else (state, {})
        self._fitted, self._filled = {}, {}
        if (found := int(state["format"])) > FORMAT:
            cause = f"it was saved by a newer epweave (format {found}; this one reads {FORMAT})"
            raise refusal(_WHERE, cause, "Upgrade epweave")
        extra = {}
        for key, value in self._weights().items():
            if isinstance(value, Tensor) and f"model.{key}" not in filled:
                value.copy_(state[f"model.{key}"])
            if is_extra_state(key):
                extra[key] = value if isinstance(value, Tensor) else state[f"model.{key}"][0]
        if extra:
            self._model.load_state_dict(extra, strict=False)

        for label, optimizer in self._optimizers.items():
            _load_settings(optimizer, state[f"{label}.settings"])
        read = {k: v for k, v in state.items() if not k.endswith("]") and not isinstance(v, dict)}
        stored = _by_prefix(read | filled)
        for prefix, optimizer, group, parameter in self._optimized():
            values, live = stored[prefix], optimizer.state.pop(parameter, {})
            if not values.pop("started"):
                continue
            if not values:
                cause = f"`{prefix}` has state in the checkpoint, and it was not read"
                raise refusal(_WHERE, cause, "Load with DefaultLoadPlanner's set_up_planner")
            for name, value in values.items():
                if not isinstance(value, Tensor):
                    moved = functools.partial(Tensor.to, device=parameter.device)
                    values[name] = pytree.tree_map_only(Tensor, moved, value[0])
                elif f"{prefix}.{name}" not in filled:
                    about = live.get(name), value.shape, value.dtype
                    values[name] = _room(parameter, group, name, *about).copy_(value)
            optimizer.state[parameter] = values

    def _fit(self, state: dict[str, Any], stored: dict[str, Any]) -> None:
        """Gives `state` the keys that a checkpoint has. `stored` is its metadata for them.

        `dcp.load` lets no key be deleted, but it reads nothing for an empty dict.
        """
        self._fitted = state
        if not hasattr(stored.get("format"), "size"):
            state["format"] = 1
        kinds = {key.removesuffix("[0]"): kind for key, kind in stored.items()}
        ours = _by_prefix(dict(state))
        theirs = _by_prefix({key: kind for key, kind in kinds.items() if not key.endswith("]")})
        self._filled = {
            f"model.{key}": state[f"model.{key}"]
            for key, value in self._weights().items()
            if isinstance(value, Tensor) and f"model.{key}" in state
        }
        for prefix, _, group, parameter in self._optimized():
            for name in ours[prefix].keys() - {"started"}:
                state[f"{prefix}.{name}"] = {}
            for name, kind in theirs[prefix].items():
                key = f"{prefix}.{name}"
                if hasattr(kind, "size"):
                    shape = kind.size if key in stored else parameter.shape
                    about = ours[prefix].get(name), shape, kind.properties.dtype
                    self._filled[key] = _room(parameter, group, name, *about)
                state[key] = self._filled.get(key)
        for key, whole in self._filled.items():
            if f"{key}[0]" in stored:
                state[key] = {}
                state.update(_by_expert(key, whole, stored[f"{key}[0]"].size))

    def _weights(self) -> dict[str, Any]:
        return local_state(self._model)

    def _optimized(self) -> Iterator[tuple[str, Optimizer, dict[str, Any], Tensor]]:
        keys = {id(value): key for key, value in reversed(local_state(self._model).items())}
        for label, optimizer in self._optimizers.items():
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    started = bool(optimizer.state.get(parameter))
                    if id(parameter) in keys and (started or parameter.requires_grad):
                        yield f"{label}.{keys[id(parameter)]}", optimizer, group, parameter
                    elif started:
                        raise refusal(
                            _WHERE,
                            "an optimizer trains a parameter that is not in the model",
                            "Pass a module that holds everything which is trained",
                        )


class OptimizerState(TrainingState):
    """A trainer stores the weights in its usual form, and under LoRA most of them not at all."""

    def _weights(self) -> dict[str, Any]:
        return {}


@functools.cache
def _fit_before_loading() -> None:
    """Nothing else shows a `Stateful` what a checkpoint holds."""
    from torch.distributed.checkpoint import DefaultLoadPlanner  # It takes a while.

    stock = DefaultLoadPlanner.set_up_planner

    @functools.wraps(stock)
    def set_up_planner(self: Any, state_dict: Any, metadata: Any = None, *a: Any, **k: Any) -> None:
        for prefix, state in list(_training_states(state_dict, "")) if metadata else ():
            everything = metadata.state_dict_metadata.items()
            stored = {key[len(prefix) :]: v for key, v in everything if key.startswith(prefix)}
            _owners[state["format"]]._fit(state, stored)
        stock(self, state_dict, metadata, *a, **k)

    DefaultLoadPlanner.set_up_planner = set_up_planner  # type: ignore[method-assign]


def _training_states(value: Any, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and value.get("format") in _owners:
        yield prefix, value
    elif isinstance(value, Mapping | list):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _training_states(inner, f"{prefix}{key}.")


def _with_state(optimizer: Any) -> list[Optimizer]:
    """It and the optimizers inside it. A wrapper, as of Fabric or accelerate, has no state."""
    held = (v if isinstance(v, list | tuple) else [v] for v in vars(optimizer).values())
    inner = (each for values in held for each in values if isinstance(each, Optimizer))
    found = [each for outer in inner for each in _with_state(outer)]
    state = getattr(optimizer, "state", None)
    is_wrapper = state is None or any(each.state is state for each in found)
    return found if is_wrapper else [optimizer, *found]


def _is_divisible(value: Any) -> bool:
    """Any other subclass, such as quantised state, is pickled as it is."""
    return type(value) is Tensor or isinstance(value, nn.Parameter | DTensor | ShardedTensor)


def _by_prefix(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in state.items():
        prefix, _, name = str(key).rpartition(".")
        found[prefix][name] = value
    return found


def _load_settings(optimizer: Optimizer, settings: Any) -> None:
    if len(settings) != len(optimizer.param_groups):
        raise refusal(
            _WHERE,
            f"the saved optimizer has {len(settings)} parameter groups and this one has "
            f"{len(optimizer.param_groups)}",
            "Build the optimizer as it was built before",
        )
    for group, saved in zip(optimizer.param_groups, settings, strict=True):
        group.update(saved)


def _room(
    parameter: Tensor, group: Any, name: str, live: Any, shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    """For one value of a parameter's state: the live tensor, or one where torch would put it."""
    if isinstance(live, Tensor) and (live.shape, live.dtype) == (shape, dtype):
        return live
    if not shape and (parameter.dim() or name == "step"):
        is_on_host = name == "step" and not (group.get("fused") or group.get("capturable"))
        return torch.empty((), dtype=dtype, device="cpu" if is_on_host else parameter.device)
    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype)
    if isinstance(parameter, ShardedTensor) and len(shape) >= parameter.dim():
        partition = parameter.memory.partition  # A statistic of each expert stays with that.
        if all(shape[dim] == parameter.shape[dim] for dim in partition.dims):
            part = parameter.part.new_empty(
                partition.shape_of(shape, partition.holder), dtype=dtype
            )
            return ShardedTensor.from_part(part, shape, partition, parameter.stamp + 1)
    return parameter.new_empty(shape, dtype=dtype)


def _by_expert(key: str, whole: Tensor, piece: torch.Size) -> Iterator[tuple[str, Tensor]]:
    """Format 1 has a key for each expert's rows, or its columns of LoRA's second factor."""
    count = whole.numel() // piece.numel()
    for e in range(count):
        is_rows = piece[1:] == whole.shape[1:]
        yield (
            f"{key}[{e}]",
            whole.narrow(0, e * piece[0], piece[0]) if is_rows else whole[:, e::count],
        )
