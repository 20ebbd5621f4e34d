"""Marks the tensors that an expert's call leaves behind, to notice if other code uses them.

They are made on the expert's rank from every rank's rows, so they are not what one process would
find there. Many are never read, such as an activation that is kept for debugging.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import pytree, without_subclass_functions
from .places import Entry, Items, Place

# What saving, moving and inspecting a module do to its tensors.
_IDLE = frozenset(
    ("__get__", "__repr__", "size", "numel", "dim", "to", "detach", "is_floating_point")
)
_RUNTIME = frozenset(
    f"epweave._{name}" for name in ("experts", "checkpoints", "training", "setup", "balancing")
)


class Leftover(Tensor):
    report: Callable[[], None]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") not in _IDLE and not is_called_by_runtime():
            for leaf in pytree.tree_leaves((args, kwargs)):
                if isinstance(leaf, cls):
                    leaf.report()
        with without_subclass_functions():
            return function(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def is_called_by_runtime() -> bool:
    """As the experts are, and the code that saves, moves or trains their weights."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__package__") in _RUNTIME:
            return True
        frame = frame.f_back
    return False


def mark(
    place: Place, seen: Any, matters: Callable[[Tensor], bool], report: Callable[[], None]
) -> None:
    """Marks what has come into `place` since it held `seen`."""

    def marked(value: Any) -> Any:
        if type(value) is Tensor and matters(value):
            value = value.as_subclass(Leftover)
            value.report = report
        elif type(value) in (tuple, list):
            return _marked_items(value, marked)
        elif type(value) is dict:
            value.update({key: marked(item) for key, item in value.items()})
        return value

    holder = place.holder
    if isinstance(place, Entry) and (value := marked(place.now())) is not place.now():
        holder[place.key] = value
    elif isinstance(place, Items) and isinstance(holder, list | deque | dict):
        old = set(map(id, seen[0] if seen[1] is None else seen[1].values()))
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            if id(holder[key]) not in old:
                holder[key] = marked(holder[key])


def _marked_items(items: Any, marked: Callable[[Any], Any]) -> Any:
    if type(items) is tuple:
        return tuple(map(marked, items))
    items[:] = map(marked, items)
    return items
