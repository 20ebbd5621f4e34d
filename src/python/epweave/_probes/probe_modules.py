"""Copies of a user's module on which the runtime can experiment without being noticed."""

from __future__ import annotations

import contextlib
import functools
import io
import random
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat.torch import (
    drop_hooks,
    own_buffers,
    own_parameters,
    submodules,
    without_dispatch_modes,
)
from .._sharding.adapters import beneath, walk, wraps_a_weight

MOST_ELEMENTS = 1 << 24  # In the hidden states of a probe's batch.

_MODULE_STATE = frozenset(vars(nn.Module())) - {"training"}


def bare_copy(
    module: nn.Module, tensor_for: Callable[[str, Tensor], Tensor], prefix: str = ""
) -> nn.Module:
    """The same module without hooks, and with `tensor_for(name, tensor)` for each of its own.

    Adapters on a weight are left out, since a probe makes up the weight's value anyway.
    """
    module = beneath(module)
    copy = object.__new__(type(module))
    state = vars(copy)
    for key, value in vars(module).items():
        if isinstance(value, Tensor):
            state[key] = value.clone()
        else:
            state[key] = value.copy() if type(value) in (list, dict, OrderedDict, set) else value
    drop_hooks(copy)
    state.pop("forward", None)
    if isinstance(forward := own_forward(module), types.MethodType):
        state["forward"] = types.MethodType(forward.__func__, copy)
    for table in (own_parameters(copy), own_buffers(copy)):
        table.update({n: tensor_for(prefix + n, t) for n, t in table.items() if t is not None})
    for name, child in submodules(module).items():
        if child is not None:
            submodules(copy)[name] = bare_copy(child, tensor_for, f"{prefix}{name}.")
    return copy


def own_forward(module: nn.Module) -> Any:
    """What the user set as this instance's `forward`, beneath any guard of ours."""
    forward = vars(module).get("forward")
    return getattr(forward, "_ep_replaces", forward)


def structure_key(root: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that can differ only in their weights' values, so one probe serves all."""
    return tuple(
        (
            path,
            type(module),
            _Same(own_forward(module)),
            *((n, p.shape, p.dtype) for n, p in own_parameters(module).items() if p is not None),
            *((name, _Same(buffer)) for name, buffer in own_buffers(module).items()),
            *(
                (name, _frozen(value))
                for name, value in vars(module).items()
                if name not in _MODULE_STATE and name != "forward"
                if not name.startswith(("_ep_", "__"))  # Marks of ours, and of torch's wrappers.
            ),
        )
        for path, _, module in walk(root)
        if not wraps_a_weight(module)
    )


def _frozen(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, dict):
        return tuple((key, _frozen(item)) for key, item in value.items())
    return value if isinstance(value, int | float | str) else _Same(value)


class _Same:
    """Compares by identity, and keeps the object alive so that its id cannot be reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and "dropout" in getattr(func, "__name__", ""):
            return args[0]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def without_side_effects(device: torch.device) -> Iterator[None]:
    fork = functools.partial(torch.random.fork_rng, devices=[])
    if device.type != "cpu":
        fork = functools.partial(torch.random.fork_rng, [device], device_type=device.type)
    numpy_random = sys.modules.get("numpy.random")
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy_random is not None:
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        # Activation checkpointing counts the tensors that are saved, and must not see these.
        unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        quiet = contextlib.redirect_stdout(io.StringIO())
        outer = fork(), torch.inference_mode(False), without_dispatch_modes(), unseen, quiet
        for context in outer:
            stack.enter_context(context)
        with torch.no_grad(), _NoDropout():
            yield
