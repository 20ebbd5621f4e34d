"""What a module is given in place of a tensor that it may never need whole."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat.torch import pytree

_METADATA = ("device", "dim", "dtype", "element_size", "ndim", "numel", "shape", "size")


class Lazy(abc.ABC):
    """What a subclass has no rule for gets `computed()`.

    It is no tensor, so a kernel that reads memory cannot take something else for its values.
    """

    base: Tensor  # Has its shape, dtype and device.

    @abc.abstractmethod
    def computed(self) -> Tensor: ...

    def __len__(self) -> int:
        return len(self.base)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_metadata = name in _METADATA or name.startswith("new_")
        return getattr(self.base if is_metadata else self.computed(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda each: each.computed(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _computing(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.computed(), name)(*args)


_OPERATORS = """
    abs add eq floordiv ge gt le lt matmul mod mul ne neg pow radd rmatmul rmul rpow rsub rtruediv
    sub truediv
"""
for _name in _OPERATORS.split():
    setattr(Lazy, f"__{_name}__", _computing(f"__{_name}__"))
