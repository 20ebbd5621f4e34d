"""Finds all that some of the user's code can reach, by following the names in its source.

The objects are the real ones, so overrides, other files and shared objects are all as they run.
An attribute is followed if any code that has been reached mentions its name.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sized
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.torch import call_hooks, own_buffers, own_parameters, submodules
from .effects import ANY_ATTRIBUTE, Effects, as_read, effects_of

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "unset"})()
CONTAINERS = (list, tuple, dict, set, frozenset, deque)

_LIBRARIES = frozenset(("torch", "numpy", "epweave", *sys.stdlib_module_names))
# What these store, such as a compiled kernel or a parametrization, changes no result.
_STATELESS = frozenset(("transformers", "peft", "bitsandbytes", "torchao"))
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_IMPLICIT = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__next__")
_OF_ALL_MODULES = frozenset(vars(nn.Module()))


def package_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        home = value.__name__
    elif isinstance(value, types.FunctionType):
        home = value.__globals__.get("__name__", "")
    else:
        home = (value if isinstance(value, type) else type(value)).__module__
    return str(home).partition(".")[0]


def is_foreign(hook: Any) -> bool:
    return package_of(hook) != "epweave"


@functools.cache
def _is_installed(package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(any(Path(folder).parent.glob("*.dist-info")) for folder in folders)


def _is_dependency(value: Any, of: str) -> bool:
    """Whether it is from another installed package, such as einops, whose caches are its affair."""
    home = package_of(next(reversed(functions_of(value)), value))
    return home != of and home not in _LIBRARIES and _is_installed(home)


class Place(NamedTuple):
    """An attribute, a variable, or an item of one."""

    label: str  # As the user would write it.
    name: str  # As `Effects` spells it.
    read: Callable[[], Any]


class Reach:
    def __init__(self, blocks: Collection[nn.Module], apart: Collection[int] = ()) -> None:
        """The objects whose ids are `apart` are not entered, unless `call` is given them.

        `blocks` can be reached by a reference back, and are not run by that.
        """
        self._blocks = blocks
        self.effects = Effects()
        self.doubts: list[str] = []
        self.functions: list[types.FunctionType] = []  # But for those of stateless packages.
        self.places: list[Place] = []
        self.tables: list[Sized] = []  # If one changes its length, there is more to find.
        self.hooks: list[tuple[str, dict[int, Any]]] = []
        self.called: list[nn.Module] = []  # Those that `call` was given.
        self.modules: list[nn.Module] = []  # Those that may be called.
        # By name: each tensor and container of that name, and each table that has the name.
        self.objects: dict[str, set[Hashable]] = {}
        self.caches: set[str] = set()  # The names that stateless packages store.
        self.met_apart = False
        self._apart = apart
        self._seen: dict[int, Any] = {}
        self._waiting: dict[str, list[tuple[Callable[[], Any], str]]] = {}

    def has_found(self, value: Any) -> bool:
        return id(value) in self._seen

    def call(self, value: Any, label: str) -> None:
        self._seen[id(value)] = value
        self.called += [value] if isinstance(value, nn.Module) else ()
        self._enter(value, label, "")

    def look_at(self, module: nn.Module) -> None:
        """For a module of which only the parts that the code names are used."""
        self._seen[id(module)] = module
        self._module(module, "", is_called=False)

    def include(self, effects: Effects, function: types.FunctionType) -> None:
        """Follows the names in a function, or in a part of it."""
        package, scope = package_of(function), function.__globals__
        if package in _STATELESS:
            self.caches.update(map(as_read, effects.stored))
            effects = Effects(effects.mentioned - {ANY_ATTRIBUTE}, effects.read)
        self.effects.include(effects)
        self.mention(effects.mentioned)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name in sorted(name for name in effects.mentioned if name[0] != "."):
            read: Callable[[], Any] = functools.partial(scope.get, name, MISSING)
            if name in cells:
                read = functools.partial(_contents, cells[name])
            if (value := read()) is MISSING or _is_dependency(value, package):
                continue
            if package not in _STATELESS:
                self._place(read, name, name)
            elif isinstance(value, types.FunctionType):
                self._visit(value, name, name)
        for name in sorted(effects.imported):
            module = sys.modules.get(importlib.util.resolve_name(name, scope.get("__package__")))
            if (
                module is not None
                and package not in _STATELESS
                and not _is_dependency(module, package)
            ):
                self._visit(module, name, name)

    def mention(self, names: Iterable[str]) -> None:
        names = sorted(names)
        self.effects.mentioned.update(names)
        for name in list(self._waiting) if ANY_ATTRIBUTE in names else names:
            for read, label in self._waiting.pop(name, ()):
                self._follow_if_named(read, label, name)

    def _place(self, read: Callable[[], Any], label: str, name: str) -> None:
        self.places.append(Place(label.lstrip("."), name, read))
        self._visit(read(), label, name)

    def _follow_if_named(self, read: Callable[[], Any], label: str, name: str) -> None:
        mentioned = self.effects.mentioned
        if name in mentioned or (ANY_ATTRIBUTE in mentioned and not functions_of(read())):
            self._place(read, label, name)
        else:
            self._waiting.setdefault(name, []).append((read, label))

    def _table(self, table: Any, label: str, but: Collection[str] = ()) -> None:
        self.tables.append(table)
        for key in list(table):
            if key not in but and not key.startswith(("_ep_", "__")) and key != "ep_enable":
                self.objects.setdefault(f".{key}", set()).add((id(table), key))
                read = functools.partial(table.get, key, MISSING)
                self._follow_if_named(read, f"{label}.{key}", f".{key}")

    def _visit(self, value: Any, label: str, name: str) -> None:
        if isinstance(value, (Tensor, *CONTAINERS)) and not isinstance(value, tuple):
            self.objects.setdefault(name, set()).add(id(value))
        if id(value) in self._apart:
            self.met_apart = True
        elif id(value) not in self._seen and not isinstance(value, int | float | str | Tensor):
            self._seen[id(value)] = value
            self._enter(value, label, name)

    def _enter(self, value: Any, label: str, name: str) -> None:
        is_users = package_of(value) not in _LIBRARIES
        if isinstance(value, CONTAINERS):
            self._container(value, label, name)
        if isinstance(value, types.FunctionType):
            self._function(value, is_users)
        elif isinstance(value, type):
            self._class(value, is_called=issubclass(value, torch.autograd.Function))
        elif isinstance(value, nn.Module):
            self._module(value, label, is_called=all(value is not b for b in self._blocks))
        elif isinstance(value, types.ModuleType):
            self._table(vars(value) if is_users else {}, value.__name__)
        elif is_users or isinstance(value, _NAMESPACES):
            self._class(type(value), is_called=False)
            self._table(getattr(value, "__dict__", {}), label)
            for key, member in (
                pair for base in type(value).__mro__ for pair in vars(base).items()
            ):
                if isinstance(member, types.MemberDescriptorType) and key[:2] != "__":
                    read = functools.partial(getattr, value, key, MISSING)
                    self._follow_if_named(read, f"{label}.{key}", f".{key}")
        for part in _wrapped(value):
            self._visit(part, label, name)

    def _container(self, value: Any, label: str, name: str) -> None:
        if isinstance(value, set | frozenset):
            self.places.append(Place(f"{label}[:]", name, functools.partial(frozenset, value)))
            return
        self.tables.append(value)
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            shown = repr(key) if isinstance(key, int | str | tuple) else "..."
            self._place(functools.partial(_item, value, key), f"{label}[{shown}]", name)

    def _function(self, function: Any, is_users: bool, has_context: bool = False) -> None:
        if not is_users:
            return
        if package_of(function) not in _STATELESS:
            self.functions.append(function)
        code = function.__code__
        effects = effects_of(code, code.co_filename, has_context=has_context)
        if effects is not None:
            self.include(effects, function)
        elif package_of(function) not in _STATELESS:
            self.doubts.append(f"there is no source for `{function.__qualname__}`")
        for at, default in enumerate(function.__defaults__ or ()):
            self._visit(default, f"{function.__qualname__}[{at}]", "")
            if isinstance(default, list | dict | set):
                self.effects.given_state.add(code.co_name)

    def _class(self, cls: type, *, is_called: bool) -> None:
        for base in cls.__mro__:
            mark = ~id(base) if is_called else id(base) + 1
            if package_of(base) in _LIBRARIES or mark in self._seen:
                continue
            self._seen[mark] = base
            run = (*_IMPLICIT, *(("forward", "backward", "setup_context") if is_called else ()))
            for key in filter(vars(base).__contains__, run):
                if issubclass(base, torch.autograd.Function):
                    for inner in functions_of(vars(base)[key]):
                        self._function(inner, package_of(inner) not in _LIBRARIES, True)
                else:
                    self._place(functools.partial(vars(base).get, key), base.__name__, key)
            unused = [*run, "forward"]
            if package_of(base) in _STATELESS and not issubclass(cls, nn.Module):  # A config.
                unused += (k for k, v in vars(base).items() if not isinstance(v, property))
            self._table(vars(base), base.__name__, unused)

    def _module(self, module: nn.Module, label: str, *, is_called: bool) -> None:
        state, is_torchs = vars(module), package_of(module) == "torch"
        self._class(type(module), is_called=is_called)
        self._table(own_buffers(module), label)
        self._table(state, label, but={*_OF_ALL_MODULES, "forward"})
        self.tables += submodules(module), own_parameters(module)
        if not is_called:
            self._table(submodules(module), label)
            return
        self.modules.append(module)
        for table in call_hooks(module):
            self.hooks.append((label, table))
            for hook in list(table.values()):
                self._visit(hook, label, "")
        if is_torchs and any(buffer is not None for buffer in own_buffers(module).values()):
            self.doubts.append(f"`{label}` is a {type(module).__name__}, which updates its buffers")
        if is_torchs:  # Its source is not read, so any of its attributes may matter.
            names = {f".{key}" for key in state.keys() - _OF_ALL_MODULES}
            self.effects.read |= names
            self.mention(names)
        own = state.get("forward")
        self._visit(getattr(own, "_ep_replaces", own), label, "")
        for key in list(submodules(module)):
            read = functools.partial(submodules(module).get, key)
            self._place(read, f"{label}.{key}", f".{key}")


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    return container[key] if key < len(container) else MISSING


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is empty.
        return MISSING


def functions_of(value: Any) -> list[Any]:
    own = [value] if isinstance(value, types.FunctionType) else []
    return own + [function for part in _wrapped(value) for function in functions_of(part)]


def _wrapped(value: Any) -> list[Any]:
    """What a library's wrapper of a function or object leads to."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    inner = getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None
    return [] if inner is None else [inner]
