"""A backward anchor is an empty tensor from which autograd reaches an exchange.

Tying a value to one makes backward enter the exchange, even on a rank that did not use it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import pytree


def anchored(value: Any, anchors: Sequence[Tensor]) -> tuple[Any, bool]:
    """Ties each floating-point tensor in a pytree, and says whether there was any.

    The attributes of a dataclass, or of an object that is the whole value, are tied in place.
    """
    if isinstance(value, Tensor):
        if not (value.is_floating_point() or value.is_complex()):
            return value, False
        return _Anchored.apply(value, *anchors), True
    leaves, structure = pytree.tree_flatten(value)
    if structure.is_leaf():
        attributes, is_tied = anchored(_attributes_of(value), anchors)
        for name, attribute in attributes.items() if is_tied else ():
            object.__setattr__(value, name, attribute)
        return value, is_tied
    inner = (leaf for leaf in leaves if isinstance(leaf, Tensor) or dataclasses.is_dataclass(leaf))
    tied = {key: anchored(leaf, anchors) for key, leaf in {id(x): x for x in inner}.items()}
    if not any(done for _, done in tied.values()):
        return value, False
    leaves = [tied[id(leaf)][0] if id(leaf) in tied else leaf for leaf in leaves]
    return pytree.tree_unflatten(leaves, structure), True


def _attributes_of(value: Any) -> dict[str, Any]:
    if callable(value):  # A module or a class.
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def ending(anchors: Sequence[Tensor], on_entry: Callable[[], None] | None = None) -> Tensor:
    """One anchor for all of a block's. Backward comes to it before any node of the block.

    Checkpointing recomputes when a saved tensor is first needed, and stops at the last one. This
    saves one, so every rank repeats the whole block before any of it goes backward.
    """
    end: Tensor = _End.apply(on_entry, *anchors)
    return end


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, on_entry: Any, *anchors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.on_entry, ctx.anchors = on_entry, len(anchors)
        ctx.save_for_backward(anchors[-1].new_empty(0))
        return anchors[-1].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[None, ...]:
        _ = ctx.saved_tensors
        if ctx.on_entry is not None:
            ctx.on_entry()
        return (None,) * (1 + ctx.anchors)


class _Anchored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, *anchors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.anchors = len(anchors)
        # Neither a copy nor a view, which autograd would not let the caller change in place.
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.anchors
