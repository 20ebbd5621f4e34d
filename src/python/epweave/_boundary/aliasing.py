"""Finds what two collections of values have in common, where a write to one changes the other."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def shared_between(reads: Iterable[Any], writes: Iterable[Any]) -> str | None:
    """The kind of the first storage or mutable container that both can reach."""
    read = _reachable(reads)
    return next((kind for key, kind in _reachable(writes).items() if key in read), None)


def _reachable(values: Iterable[Any]) -> dict[object, str]:
    found: dict[object, str] = {}
    stack = list(values)
    while stack:
        value = stack.pop()
        if isinstance(value, Tensor):
            if value.numel():
                dense = value.layout == torch.strided
                address = value.untyped_storage().data_ptr() if dense else 0
                found[(value.device, address) if address else id(value)] = "tensor"
        elif isinstance(value, tuple | frozenset):
            stack += value
        elif isinstance(value, list | dict | set | deque) and id(value) not in found:
            found[id(value)] = type(value).__name__
            stack += value.values() if isinstance(value, dict) else value
    return found
