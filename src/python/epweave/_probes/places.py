"""The kinds of place in which a program keeps state. Each can be looked at, and put back."""

from __future__ import annotations

import contextlib
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import version_of

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "unset"})()
PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)
CONTAINERS = (list, dict, set, deque)

_LARGEST_COPY = 1 << 16  # Of a larger tensor, only the count of changes is kept.


def same(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if isinstance(left, tuple):
        return len(left) == len(right) and all(map(same, left, right))
    return isinstance(left, PLAIN) and bool(left == right)


class Attributes:
    """An object as a table, for classes and for objects that have no `__dict__`."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def get(self, key: str, default: Any) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(key, default)
        return getattr(self.owner, key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self.owner, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self.owner, key)


@dataclass(eq=False)
class Place:
    holder: Any
    label: str  # As the user would write it.
    root: Any  # The one root that leads here, or None if the place is shared.
    is_read: bool = False
    is_stored: bool = False  # Whether the code assigns something of its name.

    def now(self) -> Any:
        """Cheap, and the `same` until the place changes."""
        raise NotImplementedError

    def look(self) -> Any:
        """All that `has_changed` and `put_back` need."""
        return self.now()

    def has_changed(self, seen: Any) -> bool:
        return not same(seen, self.look())

    def put_back(self, seen: Any) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Entry(Place):
    """An attribute, a global variable, or one item of a dict."""

    key: Any = None
    is_buffer: bool = False

    def now(self) -> Any:
        return self.holder.get(self.key, MISSING)

    def put_back(self, seen: Any) -> None:
        if seen is not MISSING:
            self.holder[self.key] = seen
        elif self.now() is not MISSING:
            del self.holder[self.key]


@dataclass(eq=False)
class Items(Place):
    """What a list or set holds, or the items of a dict that are no `Entry` of their own."""

    entries: frozenset[Any] = frozenset()

    def has_only_grown(self, seen: Any) -> bool:
        """As a dict does that caches results."""
        if seen[1] is None:
            return False
        others = (item for item in seen[1].items() if item[0] not in self.entries)
        return all(same(self.holder.get(key, value), value) for key, value in others)

    def now(self) -> Any:
        return tuple(self.holder) if len(self.holder) <= 64 else len(self.holder)

    def look(self) -> Any:
        return tuple(self.holder), dict(self.holder) if isinstance(self.holder, dict) else None

    def has_changed(self, seen: Any) -> bool:
        is_overwritten = seen[1] is not None and not self.has_only_grown(seen)
        return is_overwritten or not same(seen[0], tuple(self.holder))

    def put_back(self, seen: Any) -> None:
        self.holder.clear()
        fill = self.holder.update if isinstance(self.holder, dict | set) else self.holder.extend
        fill(seen[0] if seen[1] is None else seen[1])


@dataclass(eq=False)
class Values(Place):
    """The elements of a tensor."""

    is_buffer: bool = False

    def now(self) -> Any:
        return None if self.holder.is_inference() else version_of(self.holder)

    def look(self) -> Any:
        tensor: Tensor = self.holder
        is_small = tensor.numel() <= _LARGEST_COPY and tensor.layout == torch.strided
        is_plain = type(tensor) is Tensor and not tensor.is_meta
        return self.now(), tensor.detach().clone() if is_small and is_plain else None

    def has_changed(self, seen: Any) -> bool:
        version, copy = seen
        is_counted = version != self.now()
        # A change through `.data` is not counted. Looking for one makes the host wait for a device.
        if copy is None or not (is_counted or self.is_stored or copy.is_cpu):
            return bool(is_counted)
        tensor = self.holder.detach()
        return copy.shape != tensor.shape or not bool(((copy == tensor) | copy.isnan()).all())

    def put_back(self, seen: Any) -> None:
        with contextlib.suppress(RuntimeError):  # It was resized, or belongs to inference mode.
            if seen[1] is not None:
                self.holder.data.copy_(seen[1])


def storage_of(tensor: Tensor) -> int:
    """Equal for a tensor and its views."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)
