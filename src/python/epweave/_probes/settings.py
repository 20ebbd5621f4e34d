"""The settings of a set of experts: what their code reads, and leaves to others to change.

An expert runs with its owner's settings, and a probe holds only for those that it saw. So each
exchange looks at them, which takes one dict look-up for each.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import without_dispatch_modes
from .places import MISSING, PLAIN, Entry, Items, Place, Values, same
from .state import State

_OF_THE_PROCESS = re.compile(r"rank|device|training$", re.IGNORECASE)
_FEW = 8


def is_due(count: int) -> bool:
    """True at first, and then ever more rarely."""
    return count <= 3 or (count.bit_count() == 1 and count.bit_length() % 2 == 1)


def summary(value: Any) -> Hashable:
    """Equal on two ranks for equal values. Reading a tensor waits for its device."""
    if isinstance(value, enum.Enum) or value is MISSING:
        return repr(value)
    if isinstance(value, PLAIN):
        return value if isinstance(value, int | None) else repr(value)[:80]
    if isinstance(value, tuple):
        return tuple(map(summary, value))
    if type(value) is Tensor and not value.is_meta and value.layout == torch.strided:
        with without_dispatch_modes():
            sample = value.detach().flatten()[:4096].cpu().abs().double()
            total = (sample * torch.arange(1, len(sample) + 1, device="cpu")).nansum().item()
        return f"a tensor of shape {tuple(value.shape)} and checksum {total:.5g}"
    return getattr(value, "__name__", None) if callable(value) else type(value).__name__


def _magnitude(value: Any) -> Hashable:
    """A number that a schedule changes at every step is new only when it has doubled."""
    if type(value) is float or (type(value) is int and abs(value) > 64):
        return value > 0, value < 0, math.frexp(value)[1] if value else 0
    if isinstance(value, tuple):
        return tuple(map(_magnitude, value))
    return None if isinstance(value, Tensor) else summary(value)


def _is_weight(place: Place) -> bool:
    """Experts' own buffers and submodules differ between ranks as their parameters do."""
    is_module = isinstance(place, Entry) and isinstance(place.now(), nn.Module | nn.Parameter)
    return is_module or (place.root is not None and getattr(place, "is_buffer", False))


class Settings:
    def __init__(self, state: State, *, are_alike: bool) -> None:
        """`are_alike` says that every rank has all of the state's roots."""
        self._are_alike = are_alike
        self._changes: dict[Any, int] = {}
        self.outline: Hashable = ()  # Differs whenever a probe should be repeated.
        self._known: set[Hashable] | None = None
        self.follow(state)

    def follow(self, state: State) -> None:
        """Takes the places of a state that was found anew."""
        self._places = [
            place
            for place in state.places
            if place.is_read and not place.is_stored and not _OF_THE_PROCESS.search(place.label)
            if not (isinstance(place, Items) and len(place.holder) > 64)
        ]
        by_lookup = [p for p in self._places if isinstance(p, Entry)]
        self._rest = [p for p in self._places if not isinstance(p, Entry)]
        self._places = by_lookup + self._rest
        self._getters = [functools.partial(p.holder.get, p.key, MISSING) for p in by_lookup]
        self._values = [place.now() for place in self._places]
        self._state = state
        self._tables = [table for table, _ in state.tables.values()]
        self._lengths = [*map(len, self._tables)]
        known, self._known = self._known, set(map(self._key, self._places))
        if known is not None and (new := self._known - known):
            self._changes.update({key: self._changes.get(key, 1) for key in new})
            self._note_outline()
        self._rest_values = self._values[len(by_lookup) :]

    def look(self) -> bool:
        """Notes any changes. True if one leads to other objects, which are yet to be found."""
        if (lengths := [*map(len, self._tables)]) != self._lengths:
            self._lengths = lengths
            if self._state.has_grown():
                self._compare()
                return True
        if all(map(operator.is_, [get() for get in self._getters], self._values)) and (
            not self._rest or all(map(same, [p.now() for p in self._rest], self._rest_values))
        ):
            return False
        return self._compare()

    def _compare(self) -> bool:
        changed = moved = False
        for at, place in enumerate(self._places):
            old, new = self._values[at], place.now()
            self._values[at] = new
            if not same(old, new):
                key = self._key(place)
                self._changes[key] = self._changes.get(key, 0) + 1
                changed = True
                moved |= not isinstance(place, Values) and not isinstance(new, (*PLAIN, Tensor))
        self._rest_values = self._values[len(self._getters) :]
        if changed:
            self._note_outline()
        return moved

    def _note_outline(self) -> None:
        self.outline = tuple((p.label, self._outline_of(p)) for p in self._changed_places())

    def to_compare(self, stand_ins: Mapping[Any, Mapping[str, Any]]) -> dict[str, Hashable]:
        """Values by name, for other ranks. `stand_ins` has what was assigned to remote experts."""
        values: dict[str, Hashable] = {}
        own: dict[str, dict[Any, Hashable]] = {}
        changed = {self._name(place) for place in self._changed_places()}
        changed.update(*stand_ins.values())
        for place in self._places:
            if _is_weight(place):
                continue
            if place.root is None or self._are_alike:
                values[self._name(place)] = self._summary_of(place)
            elif self._name(place) in changed:
                own.setdefault(self._name(place), {})[place.root] = self._summary_of(place)
        for root, assigned in stand_ins.items():
            for name in own.keys() & assigned.keys():
                own[name][root] = summary(assigned[name])
        for name, by_root in own.items():
            if len(set(by_root.values())) > 1:
                values.update({f"{root}.{name}": value for root, value in by_root.items()})
            else:
                values[f"*.{name}"] = next(iter(by_root.values()))
        return values

    def own_value(self, name: str) -> tuple[Hashable] | None:
        """For a name that another rank compares: the one value that it has here, if any."""
        root, _, plain = name.partition(".")
        found = {
            self._summary_of(place)
            for place in self._places
            if self._name(place) == plain and place.root is not None and root in ("*", place.root)
        }
        return (found.pop(),) if len(found) == 1 and not self._are_alike else None

    def _changed_places(self) -> Iterable[Place]:
        return (place for place in self._places if self._key(place) in self._changes)

    def _outline_of(self, place: Place) -> Hashable:
        changes = self._changes[self._key(place)]
        value = None if isinstance(place, Values) else _magnitude(place.now())
        return value, changes if changes < _FEW else _FEW + changes.bit_length()

    def _summary_of(self, place: Place) -> Hashable:
        if isinstance(place, Items) and isinstance(place.holder, set | dict):
            # Each process hashes strings differently, and so has an order of its own.
            return tuple(sorted(map(summary, place.holder), key=repr))
        return summary(place.holder if isinstance(place, Values) else place.now())

    def _key(self, place: Place) -> Hashable:
        return type(place).__name__, place.root, place.label

    def _name(self, place: Place) -> str:
        return place.label if isinstance(place, Entry) else f"{place.label}[:]"
