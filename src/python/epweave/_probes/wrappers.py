"""Finds the code that `rewrite` generated for a block."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn


def name_of(function: Any) -> str:
    code = function.__code__ if isinstance(function, FunctionType) else function
    return f"{code.co_name}:{code.co_firstlineno}"


def wrappers_of(block: nn.Module) -> list[tuple[str, FunctionType]]:
    """Each with the name of its method. A subclass's come first."""
    return _wrappers(*_code_of(block))


def calls_any(block: nn.Module, *methods: str) -> bool:
    """Whether a wrapper calls one of these methods of the boundary."""
    return any(not {*methods}.isdisjoint(f.__code__.co_names) for _, f in wrappers_of(block))


def expert_code(block: nn.Module) -> dict[str, FunctionType]:
    """The functions that the wrappers define for experts' owners to run.

    They capture nothing, so an owner can make its own, even if it never ran the wrapper.
    """
    return _expert_code(*_code_of(block))


def _code_of(block: nn.Module) -> tuple[Any, Any]:
    """A function that is bound to it as `forward`, and its class."""
    own: Any = vars(block).get("forward")
    return getattr(inspect.unwrap(own, stop=inspect.ismethod), "__func__", None), type(block)


@functools.lru_cache(maxsize=64)
def _wrappers(bound: Any, cls: type) -> list[tuple[str, FunctionType]]:
    tables = [vars(base) for base in cls.__mro__ if "_ep_regions" in vars(base)]
    return [
        (name, function)
        for table in ({"forward": bound}, *tables)
        for name, member in table.items()
        for function in _beneath_decorators(member, set())
        if "_ep_boundary" in function.__code__.co_names
    ]


@functools.lru_cache(maxsize=64)
def _expert_code(bound: Any, cls: type) -> dict[str, FunctionType]:
    return {
        name_of(code): FunctionType(code, wrapper.__globals__)
        for _, wrapper in reversed(_wrappers(bound, cls))
        for code in wrapper.__code__.co_consts
        if isinstance(code, CodeType) and "run_expert" in code.co_name and not code.co_freevars
    }


def _beneath_decorators(value: Any, seen: set[int]) -> Iterator[FunctionType]:
    if id(value) in seen or not callable(value) or isinstance(value, type):
        return
    seen.add(id(value))
    inner = [getattr(value, "__wrapped__", None)]
    if isinstance(value, FunctionType):
        yield value
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # A cell may be empty.
                inner.append(cell.cell_contents)
    for each in inner:
        yield from _beneath_decorators(each, seen)
