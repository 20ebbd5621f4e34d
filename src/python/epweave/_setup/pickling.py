"""A parallel model is pickled as the plain one, so that `torch.save(model)` works as before."""

from __future__ import annotations

import copyreg
from typing import Any

from torch import nn

from .._compat.subclass import is_called_by
from .freshness import IN_MEMORY

_TOGGLE = "ep_enable"


def pickle_as_plain(model: nn.Module) -> None:
    for module in model.modules():
        if _has_ours(module):
            copyreg.pickle(type(module), _reduced)


def _reduced(module: nn.Module) -> Any:
    reduced: Any = module.__reduce_ex__(2)
    if is_called_by("copy") or not _has_ours(module):  # A copy stays parallel.
        return reduced
    state = {}
    for name, value in reduced[2].items():
        if name.endswith("hooks") and isinstance(value, dict):
            state[name] = type(value)(item for item in value.items() if not _is_ours(*item))
        elif not _is_ours(name, value):
            state[name] = value
    cls = type(module)
    return object.__new__, (cls.__bases__[1] if IN_MEMORY in vars(cls) else cls,), state


def _has_ours(module: nn.Module) -> bool:
    state = vars(module)
    hooks = (value for name, value in state.items() if name.endswith("hooks"))
    tables = state, *(table for table in hooks if isinstance(table, dict))
    found = (_is_ours(*item) for table in tables for item in table.items())
    return IN_MEMORY in vars(type(module)) or any(found)


def _is_ours(name: object, value: Any) -> bool:
    if str(name).startswith("_ep_") or name == _TOGGLE:
        return True
    inner = getattr(value, "func", None) or getattr(value, "hook", value)  # Wrappers of functions.
    return callable(value) and str(getattr(inner, "__module__", "")).startswith("epweave.")
