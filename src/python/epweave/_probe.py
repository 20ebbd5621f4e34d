"""Tests, once and on one rank's own, that a stacked module can be taken apart.

The user's module is opaque. So a copy of it, with made-up weights, is run whole and then through
the very steps of an exchange: sliced, renumbered, top-k split, and with two batches joined. Only
a reading of the call that gives the same result both ways is used. The made-up experts are
overlapping windows on one buffer, so they all differ yet take the memory of one.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ._errors import refusal
from ._forms import readings
from ._forms.base import Call, Form, Noise, Run, UnsupportedCallError
from ._placement import Placement
from ._stacked_weights import StackedWeights

_MOST_READINGS = 16
_CROWD = 66  # Rows piled on one expert, to set off a capacity limit.
_WINDOW_STEP = 64
_PERIOD = 1_000_003  # Prime, so that repeating noise never lines up with a row.


def prove(weights: StackedWeights, kind: str, call: Call) -> Form:
    """The form of `call`. Raises if there is none in which the module can be sharded."""
    device = next((v.device for v in call.values() if isinstance(v, Tensor) and v.dim() > 1), None)
    causes = []
    with _without_side_effects(device):
        for reading in itertools.islice(readings(kind, call, weights.count), _MOST_READINGS):
            for compact in (True, False):  # Some modules reshape weights, which windows forbid.
                try:
                    return _Trial(weights, call[reading.x].device, compact).complete(reading)
                except UnsupportedCallError as error:
                    causes.append(str(error))
                    break
                except Exception as error:
                    if not compact:
                        causes.append(f"it fails on a slice ({type(error).__name__}: {error})")
    shapes = ", ".join(
        f"{v.dtype}{list(v.shape)}" if isinstance(v, Tensor) else type(v).__name__
        for v in call.values()
    )
    cause = causes[0] if causes else f"its arguments ({shapes}) fit no known kind of call"
    raise refusal(
        weights.label,
        f"{type(weights.module).__name__} cannot be split over {weights.count} experts: {cause}",
        "Move whatever looks across experts or tokens into the block, so that the module only "
        "applies each chosen expert to its row and returns one tensor",
    )


class _Trial:
    def __init__(self, weights: StackedWeights, device: torch.device, compact: bool) -> None:
        self.weights = weights
        self.noise = Noise(device)
        self.compact = compact
        self.tensors: dict[str, Tensor] = {}
        self.whole = self._runner(range(weights.count))
        # Offsets of one and of a half expose anything that depends on an expert's number.
        owners = [min(e, 1) + (e > weights.count // 2) for e in range(weights.count)]
        self.placement = Placement(tuple(owners), max(owners) + 1)
        self.slices = [self._runner(held) for held in self.placement.held]

    def complete(self, reading: Form) -> Form:
        tokens = 2 * self.weights.count + 6
        limits = [
            value
            for module in self.weights.module.modules()
            for name, value in vars(module).items()
            if "capacity" in name and type(value) is int and value < 1 << 16
        ]
        crowd = max([_CROWD, *(2 * limit + 2 for limit in limits)])
        cause = "its result has no row for each token"
        for form in reading.completions(self.noise, tokens, self.whole):
            calls = [form.sample(self.noise, tokens, False), form.sample(self.noise, crowd, True)]
            expected = [self.whole(call) for call in calls]
            if all(map(_close, self._exchanged(form, calls), expected)):
                return form
            cause = (
                "its result changes when it is given some of the experts, one choice a row, or "
                "other ranks' rows too (normalised weights, a capacity limit, or a rule that "
                "depends on an expert's number would each do that)"
            )
        raise UnsupportedCallError(cause)

    def _exchanged(self, form: Form, calls: Sequence[Call]) -> list[Tensor]:
        splits = [form.split(call, self.placement, per_expert=False) for call in calls]
        replies: dict[int, Tensor] = {}
        for rank, run in enumerate(self.slices):
            parcels = [p for split in splits for p in split.parcels if p.peer == rank]
            served = form.serve(parcels, self.placement, rank, run)
            replies.update(zip(map(id, parcels), served, strict=True))
        return [split.merge([replies[id(p)] for p in split.parcels]) for split in splits]

    def _runner(self, experts: Sequence[int]) -> Run:
        module = self._copy(self.weights.module, "", experts)

        def run(call: Call) -> Tensor:
            with self.weights.recounted(module, experts):
                return checked_call(lambda args, kwargs: module.forward(*args, **kwargs), call)

        return run

    def _copy(self, module: nn.Module, prefix: str, experts: Sequence[int]) -> nn.Module:
        """The same module without its hooks, holding made-up weights for `experts`."""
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
        forward = state.pop("forward", None)
        forward = forward if prefix else self.weights.own_forward
        if isinstance(forward, types.MethodType):
            state["forward"] = types.MethodType(forward.__func__, copy)
        for table in ("_parameters", "_buffers"):
            state[table] = {
                name: tensor if tensor is None else self._stand_in(prefix + name, tensor, experts)
                for name, tensor in state[table].items()
            }
        state["_modules"] = {
            name: child if child is None else self._copy(child, f"{prefix}{name}.", experts)
            for name, child in module._modules.items()
        }
        return copy

    def _stand_in(self, name: str, real: Tensor, experts: Sequence[int]) -> Tensor:
        shape, rows = self.weights.stacked.get(name, (tuple(real.shape), 0))
        if name not in self.tensors:
            if name in self.weights.tables:
                whole = self.weights.tables[name].to(real.device, real.dtype, copy=True)
            elif rows or (isinstance(real, nn.Parameter) and real.is_floating_point()):
                # Not the real values, which may all be zero at the start of training.
                whole = self._made_up(shape, real.dtype, windows=bool(rows) and self.compact)
            else:
                whole = real.detach().clone()
            self.tensors[name] = whole
        whole = self.tensors[name]
        return whole[experts[0] * rows : (experts[-1] + 1) * rows] if rows else whole

    def _made_up(self, shape: tuple[int, ...], dtype: torch.dtype, windows: bool) -> Tensor:
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        if windows:
            strides[0] = min(strides[0], _WINDOW_STEP)
        length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        values = self.noise.uniform(min(length, _PERIOD))
        if not dtype.is_floating_point:
            values = values * 2 if dtype == torch.bool else values * 100
            values = values.floor()
        elif len(shape) > 1:
            values = (values - 0.5) * 4 / math.sqrt(max(shape[1:]))
        else:
            values = values + 0.5
        return values.to(dtype).repeat(-(-length // len(values))).as_strided(shape, strides)


def checked_call(function: Any, call: Call) -> Tensor:
    """Calls `function(args, kwargs)`, which must return a tensor and leave its inputs alone."""
    tensors = [v for v in call.values() if isinstance(v, Tensor) and not v.is_inference()]
    versions = [tensor._version for tensor in tensors]
    args = [call[key] for key in sorted(key for key in call if isinstance(key, int))]
    result = function(args, {key: value for key, value in call.items() if isinstance(key, str)})
    if not isinstance(result, Tensor):
        raise UnsupportedCallError(f"it returns a {type(result).__name__}, not a tensor")
    if versions != [tensor._version for tensor in tensors]:
        raise UnsupportedCallError("it changes its input in place")
    return result


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    kind = actual.device.type
    coarsest = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else actual.dtype
    # The floor leaves room for TF32. What this looks for is of the order of the result itself.
    tolerance = max(4 * torch.finfo(coarsest).eps, 2e-3)
    error = (actual.float() - expected.float()).abs().max()
    return bool(error <= tolerance * expected.float().abs().max())


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and "dropout" in getattr(func, "__name__", ""):
            return args[0]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _without_side_effects(device: torch.device | None) -> Iterator[None]:
    fork = functools.partial(torch.random.fork_rng, devices=[])
    if device is not None and device.type != "cpu":
        fork = functools.partial(torch.random.fork_rng, [device], device_type=device.type)
    # Dispatch modes are off because selective checkpointing counts on seeing the same ops twice.
    no_modes = _disable_current_modes()
    with fork(), torch.inference_mode(False), torch.no_grad(), no_modes, _NoDropout():
        yield
