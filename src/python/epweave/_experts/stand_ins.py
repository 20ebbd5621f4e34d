"""Copies of a user's module on which the runtime can experiment without being noticed."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

_WINDOW_STEP = 64
_PERIOD = 1_000_003  # Prime, so that repeating noise never lines up with a row.
_MODULE_STATE = frozenset(vars(nn.Module())) - {"training"}


class Noise:
    """Made-up values, from a generator of its own so that the user's streams do not move."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device)

    def rows(self, shape: tuple[int, ...], dtype: torch.dtype, *, signed: bool) -> Tensor:
        values = self.uniform(*shape)
        if not dtype.is_floating_point:
            return (values < 0.7).to(dtype)
        return (4 * values - 2 if signed else values + 0.25).to(dtype)

    def weight(self, shape: tuple[int, ...], dtype: torch.dtype, *, windows: bool) -> Tensor:
        """With `windows`, entries of dimension 0 overlap: all differ, in the memory of one."""
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        if windows:
            strides[0] = min(strides[0], _WINDOW_STEP)
        length = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        values = self.uniform(min(length, _PERIOD))
        if not dtype.is_floating_point:
            values = (values * (2 if dtype == torch.bool else 100)).floor()
        elif len(shape) > 1:
            values = (values - 0.5) * 4 / math.sqrt(max(*shape[1:], 1))
        else:
            values = values + 0.5
        return values.to(dtype).repeat(-(-length // len(values))).as_strided(shape, strides)

    def instead_of(self, real: Tensor) -> Tensor:
        """Weights are made up, because real ones may all be zero when training starts."""
        if isinstance(real, nn.Parameter) and real.is_floating_point():
            return self.weight(tuple(real.shape), real.dtype, windows=False)
        return real.detach().clone()


def bare_copy(
    module: nn.Module, tensor_for: Callable[[str, Tensor], Tensor], prefix: str = ""
) -> nn.Module:
    """The same module without hooks, and with `tensor_for(name, tensor)` for each of its own."""
    copy = object.__new__(type(module))
    state = vars(copy)
    for key, value in vars(module).items():
        if key.endswith("_hooks"):
            state[key] = type(value)()
        elif isinstance(value, Tensor):
            state[key] = value.clone()
        else:
            state[key] = value.copy() if type(value) in (list, dict, set) else value
    state.pop("_compiled_call_impl", None)
    state.pop("forward", None)
    if isinstance(forward := own_forward(module), types.MethodType):
        state["forward"] = types.MethodType(forward.__func__, copy)
    for table in ("_parameters", "_buffers"):
        state[table] = {
            name: tensor if tensor is None else tensor_for(prefix + name, tensor)
            for name, tensor in state[table].items()
        }
    state["_modules"] = {
        name: child if child is None else bare_copy(child, tensor_for, f"{prefix}{name}.")
        for name, child in module._modules.items()
    }
    return copy


def own_forward(module: nn.Module) -> Any:
    """What the user set as this instance's `forward`, beneath any guard of ours."""
    forward = vars(module).get("forward")
    return getattr(forward, "_ep_replaces", forward)


def likeness(root: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that can differ only in their weights' values, so one probe serves all."""
    return tuple(
        (
            path,
            type(module),
            _Same(own_forward(module)),
            *((n, p.shape, p.dtype) for n, p in module._parameters.items() if p is not None),
            *((name, _Same(buffer)) for name, buffer in module._buffers.items()),
            *(
                (name, _frozen(value))
                for name, value in vars(module).items()
                if name not in _MODULE_STATE and name != "forward"
            ),
        )
        for path, module in root.named_modules()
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


def close(actual: Tensor, expected: Tensor, module: nn.Module) -> bool:
    """Whether two results of `module` differ by no more than rounding could explain."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    dtypes = {actual.dtype, *(parameter.dtype for parameter in module.parameters())}
    if torch.is_autocast_enabled(actual.device.type):
        dtypes.add(torch.get_autocast_dtype(actual.device.type))
    rounding = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    # The floor leaves room for TF32. What a probe looks for is of the order of the result itself.
    tolerance = min(max(4 * rounding, 2e-3), 4e-2)
    error = (actual.float() - expected.float()).abs().max()
    return bool(error <= tolerance * expected.float().abs().max())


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
    # Dispatch modes are off because selective checkpointing counts on seeing the same ops twice.
    no_modes = _disable_current_modes()
    with fork(), torch.inference_mode(False), torch.no_grad(), no_modes, _NoDropout():
        yield
