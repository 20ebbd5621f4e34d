"""One call of a block, during which every decision that it takes from floats is seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import RouterMode, without_dispatch_modes
from .choices import Choices
from .tapes import TapeReader

# With the position of `dim` among the arguments, and its default.
_CHOOSING = {"topk": (2, -1), "max": (1, None), "argmax": (1, None)}
_SELECTING = {*_CHOOSING, "min", "argmin", "sort", "argsort", "kthvalue", "multinomial"}
_COMPARISONS = "gt", "ge", "lt", "le", "eq", "ne"
_TESTING = {*_COMPARISONS, *(f"__{name}__" for name in _COMPARISONS), "bool", "nonzero", "where"}
_DECIDING = {
    getattr(home, name): name
    for home in (torch, Tensor)
    for name in _SELECTING | _TESTING
    if callable(getattr(home, name, None))
}


class Watcher(RouterMode):
    def __init__(
        self,
        experts: int,
        reader: TapeReader | None,
        choices: Choices | None,
        route_for: Callable[[int], Tensor] | None,
    ) -> None:
        super().__init__()
        self._experts, self._reader = experts, reader
        self._choices, self._route_for = choices, route_for

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if self._choices is not None:
            self._choices.note_use((args, kwargs))
        if (name := _DECIDING.get(func)) is None:
            return result
        scores = args[0] if args else kwargs.get("input")
        if type(scores) is not Tensor or not scores.is_floating_point() or not scores.dim():
            return result
        # A test of activations is as large as they are, and chooses no expert.
        if name in _TESTING and scores.dim() > 1 and scores.shape[-1] > 2 * self._experts:
            return result
        with without_dispatch_modes():
            return self._decide(name, scores, result, args, kwargs)

    def _decide(
        self, name: str, scores: Tensor, result: Any, args: Sequence[Any], kwargs: Any
    ) -> Any:
        if type(result) is tuple:  # Of `nonzero` or `where`.
            return tuple(self._first(name, scores, part) for part in result)
        has_values = isinstance(result, tuple)
        live = result[1] if has_values else result
        if not isinstance(live, Tensor) or live.is_floating_point():
            return result
        at, default = _CHOOSING.get(name, (2 if name == "kthvalue" else 1, -1))
        dim = args[at] if len(args) > at else kwargs.get("dim", kwargs.get("axis", default))
        index = self._first(name, scores, live)
        if has_values and index is not live:
            # Autograd has saved this very index, and a checkpoint expects the same graph again.
            live.data.copy_(index)
            result[0].data.copy_(_values(scores.detach(), dim, index))
            index = live
        is_choice = name in _CHOOSING and scores.dim() > 1 and dim in (-1, scores.dim() - 1)
        if is_choice and self._choices is not None:
            index = self._choices.select(scores, index, self._route_for)
        if not has_values:
            return index
        # A copy, since `gather` saves its input and the router may go on to mask that in place.
        return (
            result if index is live else type(result)((_values(scores.clone(), dim, index), index))
        )

    def _first(self, name: str, scores: Tensor, live: Tensor) -> Tensor:
        if self._reader is None:
            return live
        shape = None if name in _TESTING else live.shape
        return self._reader.first((name, scores.shape, shape), live)


def _values(scores: Tensor, dim: int, index: Tensor) -> Tensor:
    if index.dim() == scores.dim():
        return scores.gather(dim, index)
    return scores.gather(dim, index.unsqueeze(dim)).squeeze(dim)
