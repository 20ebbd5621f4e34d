"""Rewrites a model whose source is as it was installed, for that model alone. Writes no file.

Each block gets a subclass of the same name with the rewritten methods. So `isinstance`, class
decorators and lookups by name still hold, and other instances of the class stay as they are.
"""

from __future__ import annotations

import contextlib
import filecmp
import functools
import linecache
import logging
import shlex
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch.distributed as dist
from torch import nn

from .._client import remedy_of, rewritten
from .._errors import ExpertParallelWarning, NoExpertsError, refusal
from .._parallel_model import is_parallel
from .._ranks.layout import Layout
from .blocks import rewritten_parts
from .freshness import IN_MEMORY, source_name
from .recompile import NotAsWritten, Recompiled, functions_in

_recompiled = functools.lru_cache(maxsize=16)(Recompiled)
_announced: set[str] = set()


@contextlib.contextmanager
def rewritten_in_memory(model: nn.Module, layout: Layout) -> Iterator[None]:
    """Does nothing to a model that has a rewritten block. An error inside undoes it. Collective."""
    with layout.failing_together(type(model).__name__):
        rewrite = MemoryRewrite(model)
    if not any(layout.from_everyone(rewrite.has_blocks)):
        rewrite.refuse()
    rewrite.swap()
    try:
        rewrite.warn()
        yield
    except BaseException:
        if not is_parallel(model):
            rewrite.swap()
        raise
    rewrite.announce()


@dataclass
class _File:
    path: str  # Where its settings apply, and where a user would look for it.
    report: dict[str, Any]
    code: Recompiled | None  # None if the rewrite changes nothing.


class MemoryRewrite:
    """Works out what to change. The model is untouched until `swap`."""

    def __init__(self, model: nn.Module, records: str | None = None) -> None:
        self._model, self._records = model, records
        self._files: dict[str, _File | None] = {}
        self._subclasses: dict[type, type] = {}
        self._used: dict[str, list[str]] = {}  # By file: the classes that the model has of it.
        self._rewritten: dict[str, list[str]] = {}
        self._changes: list[tuple[nn.Module, str, Any]] = []
        on_disk = any(map(rewritten_parts, model.modules()))
        for module in () if on_disk else model.modules():
            self._prepare(module)
        self.has_blocks = on_disk or bool(self._changes)

    def swap(self) -> None:
        """Makes the changes, or takes them back."""
        for at, (module, name, value) in enumerate(self._changes):
            self._changes[at] = module, name, getattr(module, name)
            object.__setattr__(module, name, value)

    def refuse(self) -> None:
        """Says why there is no block."""
        label = type(self._model).__name__
        cause = "no block of this model has been rewritten"
        for where, finding in self._findings():
            raise refusal(label, f"{cause}; {where}: {finding['cause']}", remedy_of(finding))
        files = list(filter(None, self._files.values()))
        if not files:
            remedy = "If it has experts, define its classes in a file or a notebook"
            raise refusal(label, f"{cause}, and it has no source to read", remedy, NoExpertsError)
        for file in files:
            if file.report["status"] == "excluded":
                raise refusal(
                    label, f"{cause}; settings exclude {file.path}", "Take it out of `exclude`"
                )
            for block in file.report["blocks"]:
                if block["class"] in self._used[file.path] and block["state"] == "current":
                    raise refusal(
                        label,
                        f"{cause}; {file.path} was imported before it was rewritten",
                        "Start Python again",
                    )
        name = source_name(type(self._model))
        path = next((file for file in files if name in self._used[file.path]), files[0]).path
        raise refusal(
            label,
            f"{cause}, and none of its classes calls experts in a way that epweave knows",
            "If it has experts, name them in a `boundary` entry of the settings. "
            f"Run `epweave rewrite --diff {shlex.quote(path)}` to see the effect",
            NoExpertsError,
        )

    def warn(self) -> None:
        for where, finding in self._findings() if dist.get_rank() == 0 else ():
            text = f"{where}: {finding['cause']}. {remedy_of(finding)}."
            warnings.warn(text, ExpertParallelWarning, stacklevel=5)

    def announce(self) -> None:
        for path, names in self._rewritten.items():
            text = (
                f"epweave: rewrote {', '.join(names)} in memory, for this model only. "
                f"`epweave rewrite --diff {shlex.quote(path)}` shows how."
            )
            if dist.get_rank() == 0 and text not in _announced:
                _announced.add(text)
                logging.getLogger("epweave").warning(text)

    def _findings(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for file in filter(None, self._files.values()):
            for finding in file.report["findings"]:
                if finding["class"] in self._used.get(file.path, ()):
                    place = f"{file.path}:{finding['line']}"
                    yield f"{finding['class']} ({place}, {finding['code']})", finding

    def _prepare(self, module: nn.Module) -> None:
        cls = type(module)
        subclass = self._subclass(cls)
        if subclass is not cls:
            self._changes.append((module, "__class__", subclass))
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                function = self._bound_anew(value.__func__, cls, subclass)
                if function is not value.__func__:
                    self._changes.append((module, name, MethodType(function, module)))

    def _bound_anew(self, function: Any, cls: type, subclass: type) -> Any:
        method = getattr(function, "__name__", "")
        if getattr(cls, method, None) is function:
            return getattr(subclass, method)
        for file in self._files_of([function], method):
            with _as_written(file, method):
                if file.code is not None and (wrapper := file.code.in_place_of(function)):
                    vars(wrapper)[IN_MEMORY] = True
                    self._note(file, method)
                    return wrapper
        return function

    def _subclass(self, cls: type) -> type:
        """`cls` itself if neither it nor a parent is rewritten."""
        if cls not in self._subclasses:
            # A rewritten parent comes just before its original, which is where `super()` looks.
            parents = [new for old in cls.__bases__ if (new := self._subclass(old)) is not old]
            attributes = self._attributes(cls)
            self._subclasses[cls] = cls
            if parents or attributes:
                attributes |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
                attributes |= {"__doc__": cls.__doc__, IN_MEMORY: True}
                # A registry of subclasses must not take this one for the original.
                quiet = type("InMemory", (), {"__init_subclass__": lambda _cls, **_: None})
                make: Any = type(cls)
                self._subclasses[cls] = make(cls.__name__, (quiet, cls, *parents), attributes)
        return self._subclasses[cls]

    def _attributes(self, cls: type) -> dict[str, Any]:
        name = source_name(cls)
        if cls.__module__.partition(".")[0] in ("torch", "builtins"):
            return {}
        for file in self._files_of(vars(cls).values(), name, sys.modules.get(cls.__module__)):
            with _as_written(file, name):
                if file.code is not None and (attributes := file.code.attributes_of(cls, name)):
                    self._note(file, name)
                    return attributes
        return {}

    def _note(self, file: _File, name: str) -> None:
        if name not in self._rewritten.setdefault(file.path, []):
            self._rewritten[file.path].append(name)

    def _files_of(self, values: Any, name: str, module: Any = None) -> Iterator[_File]:
        """Functions know their file, also in a notebook, where classes do not."""
        functions: list[FunctionType] = [f for value in values for f in functions_in(value)]
        sources = {f.__code__.co_filename: f.__globals__ for f in functions}
        if getattr(module, "__file__", None):  # A patch may have replaced every function.
            sources.setdefault(module.__file__, vars(module))
        for filename, namespace in sources.items():
            if filename not in self._files:
                self._files[filename] = self._read(filename, namespace)
            if (file := self._files[filename]) is not None:
                self._used.setdefault(file.path, []).append(name)
                yield file

    def _read(self, filename: str, namespace: dict[str, Any]) -> _File | None:
        linecache.checkcache(filename)
        if not (text := "".join(linecache.getlines(filename, namespace))):
            return None
        path = _home(filename, getattr(self._model, "name_or_path", None))
        after, report = rewritten(path, text, self._records)
        code = None if after == text else _recompiled(filename, text, after)
        return _File(path, report, code)


def _home(filename: str, model_folder: Any) -> str:
    """transformers imports a copy of the code in a model's folder."""
    if model_folder and isinstance(model_folder, str):
        own = Path(model_folder, Path(filename).name)
        if own.is_file() and Path(filename).is_file() and filecmp.cmp(own, filename, shallow=False):
            return str(own)
    return filename


@contextlib.contextmanager
def _as_written(file: _File, name: str) -> Iterator[None]:
    try:
        yield
    except NotAsWritten as error:
        raise refusal(
            name,
            f"its `{error}` cannot be rewritten in memory: it is not the function in {file.path}, "
            "or an object that is not a function wraps it",
            "Load the model without patches to this block, start Python again if the file has "
            "changed, or rewrite a copy with `epweave rewrite --out`",
        ) from None
