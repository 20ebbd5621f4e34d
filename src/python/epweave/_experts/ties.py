"""Makes a value depend on exchanges that it did not use, so that backward still enters them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def tie(value: Any, tokens: Sequence[Tensor]) -> tuple[Any, bool]:
    """Ties each floating-point tensor in a pytree, and says whether there was any."""
    if isinstance(value, Tensor):
        if not (value.is_floating_point() or value.is_complex()):
            return value, False
        return _Tie.apply(value, *tokens), True
    leaves, structure = pytree.tree_flatten(value)
    tied = {id(leaf): tie(leaf, tokens) for leaf in leaves if isinstance(leaf, Tensor)}
    if not any(done for _, done in tied.values()):
        return value, False
    leaves = [tied[id(leaf)][0] if id(leaf) in tied else leaf for leaf in leaves]
    return pytree.tree_unflatten(leaves, structure), True


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, *tokens: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.tokens = len(tokens)
        # Neither a copy nor a view, which autograd would not let the caller change in place.
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.tokens
