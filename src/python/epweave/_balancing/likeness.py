"""Which listed experts can change places: those that differ only in what is sent along."""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import own_buffers, own_parameters, submodules

_PLAIN = (bool, int, float, str, type(None))
_DEPTH = 6
_UUID = re.compile(r"[0-9a-f-]{36}")  # torch makes up names with one, anew in each process.
# Their hooks and helpers treat every expert alike.
_ALIKE_FOR_ALL = ("epweave.", "torch.distributed.")

Path = tuple[str, ...]  # An attribute, or one and a key of the dict that it holds.


def plain_attributes(module: nn.Module) -> dict[Path, Any]:
    """These move with an expert."""
    return {path: value for path, value in _attributes(module) if type(value) in _PLAIN}


def set_plain_attributes(module: nn.Module, values: Mapping[Path, Any]) -> None:
    for (name, *key), value in values.items():
        if key:
            vars(module)[name][key[0]] = value
        else:
            vars(module)[name] = value


def _attributes(module: nn.Module) -> Iterator[tuple[Path, Any]]:
    tables = own_parameters(module), own_buffers(module), submodules(module)
    for name, value in vars(module).items():
        if any(value is table for table in tables):
            continue
        if "hooks" in name and isinstance(value, Mapping):  # Their keys only tell them apart.
            yield (name,), list(value.values())
        elif type(value) is dict and all(isinstance(key, str) for key in value):
            # Such as PEFT's options, which name their layer.
            yield from (((name, key), item) for key, item in value.items())
        else:
            yield (name,), value


def likeness(modules: Iterable[nn.Module], tensors: Iterable[Any]) -> str:
    """A digest that is the same on every rank. `tensors` describes the weights."""
    parts: list[Any] = list(tensors)
    for module in modules:
        tables = own_parameters(module), own_buffers(module), submodules(module)
        parts += [_name(type(module)), *map(list, tables)]
        parts += sorted(
            _UUID.sub("", repr((path, type(value) in _PLAIN or [_described(value, _DEPTH)])))
            for path, value in _attributes(module)
        )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _name(defined: Any) -> str:
    return f"{getattr(defined, '__module__', '')}.{getattr(defined, '__qualname__', '')}"


def _described(value: Any, depth: int) -> Any:
    """Without addresses, which differ between ranks."""
    inner = functools.partial(_described, depth=depth - 1)
    if type(value) in _PLAIN:
        return value
    if not depth or isinstance(value, nn.Module) or _name(type(value)).startswith(_ALIKE_FOR_ALL):
        return _name(type(value))
    if isinstance(value, Tensor):  # One with a history is left over from a call.
        return None if value.grad_fn else (value.shape, value.double().sum().item())
    if isinstance(value, Mapping):
        return sorted(repr((inner(key), inner(item))) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(item)) for item in value)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return inner([value.__func__, value.__self__])
    if inspect.isfunction(value) and not _name(value).startswith(_ALIKE_FOR_ALL):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        code = value.__code__.co_firstlineno, value.__code__.co_code
        return _name(value), code, inner([value.__defaults__, value.__kwdefaults__, cells])
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return _name(value), value.__name__
    if isinstance(value, torch.device):
        return value.type
    return (_name(type(value)), inner(vars(value))) if hasattr(value, "__dict__") else repr(value)
