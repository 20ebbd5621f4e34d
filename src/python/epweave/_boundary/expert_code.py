"""Finds the functions that a block's wrappers define for experts' owners to run.

They capture nothing, so an owner can make its own from the wrapper's code, even if it never ran it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn


def name_of(function: Any) -> str:
    code = function.__code__ if isinstance(function, FunctionType) else function
    return f"{code.co_name}:{code.co_firstlineno}"


def expert_code(block: nn.Module) -> dict[str, FunctionType]:
    own = getattr(vars(block).get("forward"), "__func__", None)
    return _defined_by(own, *type(block).__mro__)


@functools.lru_cache(maxsize=64)
def _defined_by(*parts: Any) -> dict[str, FunctionType]:
    found: dict[str, FunctionType] = {}
    for part in parts:
        if "_ep_regions" not in getattr(part, "__dict__", ()):
            continue
        seen: set[int] = set()
        for member in vars(part).values() if isinstance(part, type) else [part]:
            for function in _beneath_decorators(member, seen):
                for code in function.__code__.co_consts:
                    is_ours = isinstance(code, CodeType) and "run_expert" in code.co_name
                    if is_ours and not code.co_freevars:
                        found.setdefault(name_of(code), FunctionType(code, function.__globals__))
    return found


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
