"""Finds the state that some of the user's code can reach, by following the names in its source.

The objects are the real ones, so overrides, other files and shared objects are all as they run.
An attribute is followed if any code that has been reached mentions its name.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import gc
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.torch import own_buffers, own_parameters, submodules, without_dispatch_modes
from .names import Names, names_of
from .places import CONTAINERS, MISSING, PLAIN, Attributes, Entry, Items, Place, Values

_LIBRARIES = frozenset(("torch", "numpy", "epweave", *sys.stdlib_module_names))
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_IMPLICIT = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__next__")
_TORCHS = frozenset(vars(nn.Module())) - {"training"}
_MOST_ITEMS = 64  # Of one container.
_MOST_FUNCTIONS = 400
_DEEPEST = 24

Snapshot = list[Any]


def is_users(module_name: Any) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] not in _LIBRARIES


def is_users_class(cls: type) -> bool:
    return is_users(cls.__module__)


def _is_dependency(value: Any, of: str) -> bool:
    """Whether one installed package has this from another, such as its HTTP client."""
    is_named = isinstance(value, type | types.FunctionType)
    home = value.__module__ if is_named else type(value).__module__
    home = vars(value).get("__name__") if isinstance(value, types.ModuleType) else home
    packages = {str(name).partition(".")[0] for name in (home, of)}
    return len(packages) == 2 and is_users(home) and all(map(_is_installed, packages))


@functools.cache
def _is_installed(package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(any(Path(folder).parent.glob("*.dist-info")) for folder in folders)


class _Way(NamedTuple):
    """How the walk came to a value."""

    label: str
    root: Any
    is_read: bool = True
    is_stored: bool = False
    keys: frozenset[Any] = frozenset()  # The items that are read, where not all are.
    is_buffer: bool = False
    depth: int = 0

    def to(self, label: str) -> _Way:
        return self._replace(label=label, depth=self.depth + 1)

    def by(self, name: str, names: Names) -> _Way:
        keys = frozenset(use[1] for use in names.read if type(use) is tuple and use[0] == name)
        label = f"{self.label}{name}".lstrip(".") if name[0] == "." else name
        return _Way(
            label, self.root, name in names.read, name in names.stored, keys, depth=self.depth + 1
        )


class State:
    def __init__(
        self,
        called: Mapping[Any, Any] | None = None,
        *,
        names: Names | None = None,
        variables: Mapping[str, Any] | None = None,
        scope: dict[str, Any] | None = None,
        apart: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        """From objects that are `called`, or from a piece of a function with these `names`.

        That piece has local `variables` and a global `scope`. Nothing that is `apart` is entered.
        """
        self.names = Names()
        self._apart = apart
        self._functions: set[types.CodeType] = set()
        if names is not None:
            self.names.include_attributes(names)
        while True:  # New code brings new names, which lead on from objects already seen.
            known = self._size()
            self._places: dict[Any, Place] = {}
            self._seen: set[Any] = set()
            self.tables: dict[
                int, tuple[Any, frozenset[str]]
            ] = {}  # Of attributes, with their keys.
            for root, value in (called or {}).items():
                self._visit(value, _Way("", root))
            for name in sorted(names.mentioned if names else ()):
                assert names is not None
                if name in (variables or ()):
                    self._visit((variables or {})[name], _Way("", None).by(name, names))
                elif name in (scope or ()):
                    self._entry(scope, name, _Way("", None).by(name, names))
            if self._size() == known:
                break
        self.places = list(self._places.values())
        self.identities = {place: key for key, place in self._places.items()}
        del self._places, self._seen

    def part(self, is_wanted: Callable[[Place], bool]) -> State:
        part = copy.copy(self)
        part.places = list(filter(is_wanted, self.places))
        return part

    def has_grown(self) -> bool:
        """Whether an object has gained an attribute that the code reads."""
        new = (key for table, known in self.tables.values() for key in table.keys() - known)
        return any(f".{key}" in self.names.mentioned for key in new)

    def look(self) -> Snapshot:
        with without_dispatch_modes():
            return [place.look() for place in self.places]

    def changes(self, snapshot: Snapshot) -> list[tuple[Place, Any]]:
        """The places that have changed, each with what was seen there."""
        with without_dispatch_modes():
            pairs = zip(self.places, snapshot, strict=True)
            return [(place, seen) for place, seen in pairs if place.has_changed(seen)]

    @contextlib.contextmanager
    def kept(self) -> Iterator[Snapshot]:
        """Undoes whatever the code inside does to this state."""
        snapshot = self.look()
        try:
            yield snapshot
        finally:
            for place, seen in self.changes(snapshot):
                place.put_back(seen)

    def _size(self) -> int:
        return len(self.names.mentioned) + len(self.names.read) + len(self.names.stored)

    def _add(self, kind: type[Place], holder: Any, key: Any, way: _Way, /, **more: Any) -> None:
        identity = kind, id(holder.owner if isinstance(holder, Attributes) else holder), key
        if (place := self._places.get(identity)) is None:
            place = self._places[identity] = kind(holder, way.label, way.root, **more)
        place.is_read |= way.is_read
        place.is_stored |= way.is_stored
        if place.root != way.root:
            place.root = None

    def _entry(self, table: Any, key: Any, way: _Way) -> None:
        value = table.get(key, MISSING)
        if way.is_stored or not isinstance(value, types.ModuleType | types.FunctionType | type):
            self._add(Entry, table, key, way, key=key, is_buffer=way.is_buffer)
        self._visit(value, way)

    def _visit(self, value: Any, way: _Way) -> None:
        if isinstance(value, PLAIN) or value is MISSING or self._apart(value):
            return
        has_uses = isinstance(value, (Tensor, tuple, *CONTAINERS))
        mark = id(value), way.root, has_uses and (way.is_read, way.is_stored, way.keys)
        if mark in self._seen or way.depth > _DEEPEST:
            return
        self._seen.add(mark)
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                read = way._replace(is_read=way.is_read or bool(way.keys))
                self._add(Values, value, None, read, is_buffer=way.is_buffer)
        elif isinstance(value, (tuple, *CONTAINERS)):
            self._container(value, way)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value, value.__name__, issubclass(value, torch.autograd.Function))
        elif isinstance(value, types.ModuleType):
            if is_users(vars(value).get("__name__")):
                self._table(vars(value), _Way(value.__name__, None, depth=way.depth))
        elif isinstance(value, nn.Module):
            self._module(value, way)
        elif is_users_class(type(value)) or isinstance(value, _NAMESPACES):
            self._object(value, way)
        else:
            for part in _parts_of(value):
                self._visit(part, way.to(way.label))

    def _container(self, value: Any, way: _Way) -> None:
        if not isinstance(value, tuple | dict):
            self._add(Items, value, None, way._replace(is_read=way.is_read or bool(way.keys)))
        if isinstance(value, dict):
            keys = [*itertools.islice(value, _MOST_ITEMS), *sorted(way.keys, key=repr)]
            self._add(Items, value, None, way, entries=frozenset(keys))
            for key in keys:
                item = way.to(f"{way.label}[{key if isinstance(key, PLAIN) else ...!r}]")
                read = way.is_read or key in way.keys
                self._entry(value, key, item._replace(is_read=read, keys=frozenset()))
        elif not isinstance(value, set):
            for at, item in enumerate(itertools.islice(value, _MOST_ITEMS)):
                self._visit(item, way.to(f"{way.label}[{at}]"))
        if is_users_class(type(value)):
            self._object(value, way)

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if (inner := vars(function).get("__wrapped__")) is not None:
            self._visit(inner, _Way("", None))
        if not is_users(scope.get("__name__")):
            return
        if code not in self._functions and len(self._functions) >= _MOST_FUNCTIONS:
            return
        self._functions.add(code)
        names = names_of(code, code.co_filename)
        self.names.include_attributes(names)
        local, home = code.co_varnames + code.co_cellvars, scope["__name__"]
        for name in sorted(names.mentioned):
            way = _Way("", None).by(name, names)
            if name in code.co_freevars and function.__closure__:
                cell = function.__closure__[code.co_freevars.index(name)]
                with contextlib.suppress(ValueError):  # An empty cell.
                    self._add(Entry, Attributes(cell), "cell_contents", way, key="cell_contents")
                    self._visit(cell.cell_contents, way)
            elif name in scope and name not in local and not _is_dependency(scope[name], home):
                self._entry(scope, name, way)
        for default in function.__defaults__ or ():
            self._visit(default, _Way(f"a default of {code.co_name}", None, is_stored=True))

    def _class(self, cls: type, label: str, is_called: bool) -> None:
        for base in filter(is_users_class, cls.__mro__):
            if (mark := (id(base), is_called)) in self._seen:
                continue
            self._seen.add(mark)
            way = _Way(label, None)
            self.tables[id(base)] = vars(base), frozenset(vars(base))
            for key, value in list(vars(base).items()):
                implied = key in _IMPLICIT or (is_called and key in ("forward", "backward"))
                if not implied and (f".{key}" not in self.names.mentioned or key[:2] == "__"):
                    continue
                if key == "forward" and not is_called:
                    continue
                if callable(value) or isinstance(value, property | classmethod):
                    self._visit(value, way)
                else:
                    self._entry(Attributes(base), key, way.by(f".{key}", self.names))

    def _module(self, module: nn.Module, way: _Way) -> None:
        # A block is reached as `self` or by a reference back, and is not run by that.
        is_called = "_ep_boundary" not in vars(module)
        cls = type(module)
        self._class(cls, cls.__name__, is_called)
        own = vars(module).get("forward")
        if is_called and own is not None:
            self._visit(getattr(own, "_ep_replaces", own), way)
        self._table(own_buffers(module), way, are_buffers=True)
        elsewhere = {*own_buffers(module), *own_parameters(module), *submodules(module), *_TORCHS}
        self._table(vars(module), way, is_open=is_users_class(cls), but=elsewhere)
        for key in submodules(module):
            if is_called or f".{key}" in self.names.mentioned:
                self._entry(submodules(module), key, way.to(f"{way.label}.{key}".lstrip(".")))

    def _object(self, value: Any, way: _Way) -> None:
        cls = type(value)
        self._class(cls, cls.__name__, is_called=False)
        if hasattr(value, "__dict__"):
            self._table(vars(value), way, is_open=True)
        for base in cls.__mro__:
            for key, member in vars(base).items():
                is_slot = isinstance(member, types.MemberDescriptorType)
                if is_slot and f".{key}" in self.names.mentioned and key[:2] != "__":
                    self._entry(Attributes(value), key, way.by(f".{key}", self.names))

    def _table(
        self,
        table: dict[str, Any],
        way: _Way,
        *,
        is_open: bool = False,
        are_buffers: bool = False,
        but: Collection[str] = (),
    ) -> None:
        """An open table may later gain the attributes that the code assigns or asks for."""
        keys = [key for key in table if f".{key}" in self.names.mentioned]
        if is_open:
            later = self.names.stored | self.names.optional
            keys += sorted(name[1:] for name in later if name[1:] not in table)
            self.tables[id(table)] = table, frozenset((*table, *keys, *but))
        for key in keys:
            if key != "forward" and not key.startswith(("_ep_", "__")) and key not in but:
                entry = way.by(f".{key}", self.names)
                self._entry(table, key, entry._replace(is_buffer=are_buffers))


def _parts_of(value: Any) -> list[Any]:
    """What a library's wrapper of a function or object leads to."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, types.GeneratorType):
        return list(value.gi_frame.f_locals.values()) if value.gi_frame else []
    if isinstance(value, map | zip | filter | enumerate):
        return gc.get_referents(value)
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    return []
