"""Rows that are copies of tokens, and are made only if the module does more than pick from them.

Most modules start with `x[index]`. Picking from the tokens gives the same values without the copy,
and its backward fills a tensor that is several times smaller: once for each expert, in a loop.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._sharding.lazy import Lazy
from .rows import RowMap


class NeedsTensor(Exception):
    """The rows are read where gradients are off. An autograd function would give them none."""


class Expanded(Lazy):
    def __init__(self, tokens: Tensor, row_map: RowMap) -> None:
        """`tokens` are (T, ...) and need a gradient. This stands for `row_map.expand(tokens)`."""
        self._tokens, self._row_map = tokens, row_map
        self._rows: Tensor | None = None
        self.base = tokens.new_empty(()).expand(len(row_map.sources), *tokens.shape[1:])

    def computed(self) -> Tensor:
        tokens = self._recorded()
        if self._rows is None:
            self._rows = self._row_map.expand(tokens)
        return self._rows

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, Tensor) and index.dim() == 1:
            return self._recorded()[self._row_map.sources[index]]
        return self.computed()[index]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.zeros_like, torch.empty_like) and args:
            return function(args[0].base, **kwargs or {})
        return super().__torch_function__(function, _, args, kwargs)

    def _recorded(self) -> Tensor:
        if not torch.is_grad_enabled():
            raise NeedsTensor
        return self._tokens
