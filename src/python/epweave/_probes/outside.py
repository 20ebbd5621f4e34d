"""Notices when the model's own code reads the experts' weights outside their call.

A rank has only some of them, so a penalty or a mean over them is not that of one process.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat.torch import pytree
from .._sharding.references import StoredReferences
from .checks import SetChecks
from .leftovers import is_called_by_runtime
from .places import storage_of
from .state import is_users_class

_WALKERS = frozenset(("parameters", "named_parameters"))
_REMEDY = "Use those weights only inside the experts, or take them from epweave.full_state_dict"


def watch_weights(model: nn.Module, sets: Sequence[SetChecks], stored: StoredReferences) -> None:
    """For a model that has just been sharded."""
    holders = [checks.experts.weights.module for checks in sets]
    blocks = {block for checks in sets for block in checks.experts.blocks}
    stored.replace_in(model, {m for holder in holders for m in holder.modules()} - blocks)
    for checks in sets:
        checks.start()
    _watch_methods(model, sets, stored.holders)


def _watch_methods(model: nn.Module, sets: Sequence[SetChecks], holders: Collection[str]) -> None:
    """Watches the methods that name a set, or one of the `holders` of references to its weights.

    Naming proves nothing: most such methods initialise weights, or are never called.
    """
    around: dict[nn.Module, list[SetChecks]] = {}
    paths = {module: name for name, module in model.named_modules()}
    words = set(holders)
    for checks in sets:
        steps = paths.get(checks.experts.weights.module, "").split(".")
        words.add(next((step for step in reversed(steps) if not step.isdigit()), ""))
        for length in range(len(steps) + 1):
            module = model.get_submodule(".".join(steps[:length]))
            if length < len(steps) or module in checks.experts.blocks:
                around.setdefault(module, []).append(checks)
    for module, inside in around.items():
        is_block = "_ep_boundary" in vars(module)
        cls: Any = type(module)
        methods = _methods_of(cls)
        # What a rewritten method can reach was judged when it was rewritten.
        judged = _reached([n for n, used in methods.items() if "_ep_boundary" in used], methods)
        for name, used in methods.items():
            names_holder = not used.isdisjoint(holders)
            names_set = not used.isdisjoint(words | _WALKERS if is_block else words)
            if not names_holder and (not names_set or name in judged):
                continue
            watch = _MethodWatch(f"{cls.__name__}.{name}", inside)
            if name == "forward":
                module.register_forward_pre_hook(watch.enter)
                module.register_forward_hook(watch.leave, always_call=True)
            elif name not in vars(module) and "_ep_boundary" not in used:
                vars(module)[name] = _WatchedMethod(watch, module, name)


@functools.lru_cache(maxsize=256)
def _methods_of(cls: type) -> dict[str, frozenset[str]]:
    return {
        name: frozenset(_words_in(inspect.unwrap(member).__code__))
        for base in reversed(cls.__mro__)
        if is_users_class(base)
        for name, member in vars(base).items()
        if isinstance(member, FunctionType) and not name.startswith("__")
        if isinstance(inspect.unwrap(member), FunctionType)
    }


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)


def _reached(starts: list[str], methods: dict[str, frozenset[str]]) -> list[str]:
    for name in starts:
        starts += [other for other in methods[name] if other in methods and other not in starts]
    return starts


class _WatchedMethod:
    def __init__(self, watch: _MethodWatch, module: nn.Module, name: str) -> None:
        self._watch, self._module, self.__name__ = watch, module, name

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self._module), self.__name__).__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watch.enter()
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._watch.leave()


class _MethodWatch:
    def __init__(self, name: str, sets: list[SetChecks]) -> None:
        self._name, self._sets = name, sets
        self._open: list[tuple[contextlib.ExitStack, _Uses] | None] = []

    def enter(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._open.append(None)
        if self._sets[0].is_due(self._name):
            stack = contextlib.ExitStack()
            self._open[-1] = stack, stack.enter_context(_Uses(self._sets))

    def leave(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or not self._open or not (opened := self._open.pop()):
            return
        stack, uses = opened
        stack.close()
        if uses.read is None or uses.has_written:  # One that writes them treats each by itself.
            return
        cause = f"`{self._name}` reads the experts' weights, and this rank has only its own"
        uses.read.warn(cause, _REMEDY)


class _Uses(TorchFunctionMode):
    def __init__(self, sets: Sequence[SetChecks]) -> None:
        super().__init__()
        self.read: SetChecks | None = None
        self.has_written = False
        self._shards = {
            id(shard.tensor): (shard.tensor, checks)
            for checks in sets
            for shard in checks.experts.weights.local_shards()
        }

    @torch.compiler.disable
    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        used = [self._shards[id(tensor)] for tensor in tensors if id(tensor) in self._shards]
        if not used or is_called_by_runtime():
            return result
        name, (shard, checks) = getattr(func, "__name__", ""), used[0]
        is_subject = tensors[0] is shard
        in_place = name.endswith("_") and (name[:2] != "__" or name.startswith(("__set", "__i")))
        if in_place and is_subject and name not in ("__iter__", "requires_grad_"):
            self.has_written = True
            return result
        for made in (leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)):
            if is_subject and storage_of(made) == storage_of(shard):
                self._shards[id(made)] = made, checks
            elif not _takes_only_type(name, is_subject):
                self.read = checks
        return result


def _takes_only_type(name: str, is_subject: bool) -> bool:
    if name in ("to", "type_as"):
        return not is_subject
    return name == "__get__" or name.startswith("new_") or name.endswith("_like")
