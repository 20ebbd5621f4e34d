"""A stacked weight with LoRA's factors, which are applied to the rows and never multiplied out."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._compat.torch import grouped_product
from .lazy import Lazy

_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)
_ALIGNMENT = 16  # Of the rows in a grouped product, in bytes.


class LowRank(Lazy):
    """Stands for `base + left @ right`."""

    def __init__(self, base: Tensor, left: Tensor, right: Tensor) -> None:
        """They are (experts, m, n), (experts, m, rank) and (experts, rank, n), or one of each."""
        self.base, self.left, self.right = base, left, right

    @classmethod
    def of(cls, base: Tensor, left: Tensor, right: Tensor, scaling: float) -> LowRank:
        padding = -left.shape[-1] % (_ALIGNMENT // left.itemsize)
        left, right = functional.pad(left, (0, padding)), functional.pad(right, (0, 0, 0, padding))
        return cls(base, left.contiguous(), right.contiguous() * scaling)

    def computed(self) -> Tensor:
        with torch.autocast(self.base.device.type, enabled=False):
            return self.base + self.left @ self.right

    def __getitem__(self, index: Any) -> Any:
        is_number = isinstance(index, int) or getattr(index, "dtype", None) == torch.long
        if not (is_number and self.base.dim() == 3):
            return self.computed()[index]
        return type(self)(self.base[index], self.left[index], self.right[index])

    def transpose(self, first: int, second: int) -> Any:
        dims = self.base.dim()
        if {first % dims, second % dims} != {dims - 2, dims - 1}:
            return self.computed().transpose(first, second)
        return type(self)(self.base.mT, self.right.mT, self.left.mT)

    def t(self) -> Any:
        return self.transpose(0, 1)

    def to(self, *args: Any, **kwargs: Any) -> LowRank:
        return type(self)(*(x.to(*args, **kwargs) for x in (self.base, self.left, self.right)))

    def __getattr__(self, name: str) -> Any:
        if name == "mT" or (name == "T" and self.base.dim() == 2):
            return self.transpose(-2, -1)
        return super().__getattr__(name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first, second, *rest = (*args, None, None)[: max(2, len(args))]
        is_plain = not rest and all(v is None for k, v in kwargs.items() if k != "offs")
        product = functools.partial(function, **kwargs)
        if isinstance(first, Tensor) and isinstance(second, LowRank):
            if function is functional.linear:
                update = function(function(first, second.right), second.left)
                return product(first, second.base, *rest) + update
            if is_plain and function in (*_PRODUCTS, grouped_product()) and first.dim() > 1:
                update = product(product(first, second.left), second.right)
                return product(first, second.base) + update
        is_product = is_plain and function in _PRODUCTS and getattr(second, "ndim", 0) > 1
        if is_product and isinstance(first, LowRank) and isinstance(second, Tensor):
            return product(first.base, second) + product(first.left, product(first.right, second))
        return super().__torch_function__(function, _, args, kwargs)
