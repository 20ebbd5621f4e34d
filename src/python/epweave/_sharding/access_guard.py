"""Hides a rank's slices of stacked weights while their block runs.

The rewriter refuses a block that it sees read them. It cannot see a helper that is handed the
block, or a subclass in another file, and those would take the slice for the whole.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from .._compat.torch import pytree
from .._errors import ExpertParallelError, RemoteAttributeError, refusal

_SAME_ON_EVERY_RANK = frozenset(
    ("dtype", "device", "is_cpu", "is_cuda", "is_meta", "layout", "ndim", "requires_grad")
)


class _Hidden:
    def __init__(self, label: str, name: str, owner: nn.Module, shape: tuple[int, ...]) -> None:
        self.shape = torch.Size(shape)
        self.owner, self.key = owner, name.rpartition(".")[2]
        self._message = str(
            refusal(
                label,
                f"its block reads `{name}`, of which this rank has only its own experts' part",
                "Use that weight only inside the experts module",
            )
        )

    def __getattr__(self, name: str) -> Any:
        if name not in _SAME_ON_EVERY_RANK:
            raise RemoteAttributeError(vars(self).get("_message"))
        return getattr(self.owner.__getattr__(self.key), name)

    def _refuse(self, *_: Any) -> NoReturn:
        raise ExpertParallelError(self._message)

    __getitem__ = __len__ = __neg__ = __pow__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _refuse

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls))._refuse()


class ShardAccessGuard:
    """An instance's own attributes are found before a module's parameters and buffers."""

    def __init__(self, label: str, module: nn.Module, shapes: dict[str, tuple[int, ...]]) -> None:
        self._drawn = False
        self._hidden = [
            _Hidden(label, name, module.get_submodule(name.rpartition(".")[0]), shape)
            for name, shape in shapes.items()
        ]

    def cover(self, block: nn.Module) -> None:
        block.register_forward_pre_hook(self.draw)
        block.register_forward_hook(self.lift, prepend=True, always_call=True)

    @torch.compiler.disable
    def draw(self, *_: Any) -> None:
        self._drawn = True
        for hidden in self._hidden:
            vars(hidden.owner).setdefault(hidden.key, hidden)

    @torch.compiler.disable
    def lift(self, *_: Any) -> None:
        self._drawn = False
        for hidden in self._hidden:
            if vars(hidden.owner).get(hidden.key) is hidden:
                del vars(hidden.owner)[hidden.key]

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        was_drawn = self._drawn
        self.lift()
        try:
            yield
        finally:
            if was_drawn:
                self.draw()
