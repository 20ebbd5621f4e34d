"""Lets an optimizer that treats each element alone step on this rank's plain parts.

It would be right on the sharded tensors too, but each of its operations would go through Python.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat.torch import without_subclass_functions
from .._sharding.stamps import code_of, stamp_of
from .._sharding.tensor import ShardedTensor, held_as

_ELEMENTWISE = "SGD Adam AdamW Adagrad Adadelta Adamax NAdam RAdam RMSprop Rprop ASGD"
_KINDS = frozenset(getattr(torch.optim, name) for name in _ELEMENTWISE.split())


def is_elementwise(optimizer: Optimizer) -> bool:
    return type(optimizer) in _KINDS  # A subclass may do anything.


class LocalStep:
    """Until `end`, the optimizer holds plain parts in place of its sharded parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._state, self._groups = optimizer.state, optimizer.param_groups
        self._own, self._started = list(self._groups), len(self._state)
        self._swapped: list[tuple[Tensor, ShardedTensor, int]] = []
        # Groups of their own, since a fused kernel cannot mix plain tensors with DTensors.
        groups: list[dict[str, Any]] = []
        with without_subclass_functions(), torch.no_grad():
            for group in self._own:
                rate, parameters = stamp_of(group["lr"]), group["params"]
                due = (p for p in parameters if type(p) is ShardedTensor and p.grad is not None)
                others = [p for p in parameters if type(p) is not ShardedTensor]
                parts = [self._part_of(parameter, rate) for parameter in due]
                groups += (group | {"params": each} for each in (others, parts) if each)
        self._groups[:] = groups

    def _part_of(self, parameter: Any, rate: int) -> Tensor:
        gradient, state = held_like(parameter, parameter.grad), self._state.get(parameter, {})
        state.update({name: held_like(parameter, value) for name, value in state.items()})
        stamp = hash((parameter.stamp, gradient.stamp, rate))
        for tensor in (parameter, *state.values()):
            if type(tensor) is ShardedTensor:
                tensor.memory.begin_write()
        part: Tensor = parameter.part.detach()
        part.grad = gradient.part
        self._state[part] = {n: v.part if type(v) is ShardedTensor else v for n, v in state.items()}
        self._swapped.append((part, parameter, stamp))
        return part

    def end(self) -> None:
        self._groups[:] = self._own
        with without_subclass_functions():
            for part, parameter, stamp in self._swapped:
                memory = parameter.memory
                memory.end_write(stamp)
                torch.autograd.graph.increment_version(parameter)
                for name, value in self._state.pop(part).items():
                    state, own = self._state[parameter], hash((stamp, code_of(name)))
                    if type(state.get(name)) is ShardedTensor and state[name].part is value:
                        state[name].memory.end_write(own)
                    elif isinstance(value, Tensor) and value.shape == part.shape and name != "step":
                        state[name] = ShardedTensor.from_part(
                            value, memory.shape, memory.partition, own
                        )
                    else:
                        state[name] = value
        if len(self._state) > self._started:  # Its order is that of the keys in a saved file.
            for parameter in (p for group in self._own for p in group["params"]):
                if parameter in self._state:
                    self._state[parameter] = self._state.pop(parameter)


def held_like(parameter: ShardedTensor, value: Any) -> Any:
    """A tensor of the parameter's shape, sharded as that is. Anything else is left as it is."""
    if not isinstance(value, Tensor) or not value.dim() or value.shape != parameter.shape:
        return value
    return held_as(value, parameter.memory.partition)
