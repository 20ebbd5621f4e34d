"""Keeps the number of compilations from growing with the layers.

The graph breaks at the experts, so `torch.compile` takes one layer at a time, and reuses that for
the others. It cannot where a module finds its part of a cache by the layer's number.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn


def leave_caches_uncompiled(model: nn.Module) -> None:
    """Numbered modules beside the blocks run eagerly when given a cache of transformers."""
    caches = sys.modules.get("transformers.cache_utils")
    if caches is None or "_ep_boundary" in vars(model):
        return
    state, has_block = vars(model), any("_ep_boundary" in vars(each) for each in model.modules())
    if isinstance(state.get("layer_idx"), int) and not has_block and "forward" not in state:
        cls: Any = type(model)
        state["forward"] = MethodType(_forward_of(cls, caches.Cache), model)
    for child in model.children():
        leave_caches_uncompiled(child)


@functools.cache
def _forward_of(cls: Any, cache: type) -> Callable[..., Any]:
    @functools.wraps(cls.forward, ("__doc__",))  # By its module, pickling knows it for ours.
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = *args, *kwargs.values()
        if torch.compiler.is_compiling() and any(isinstance(value, cache) for value in given):
            return _eagerly(self, args, kwargs)
        return type(self).forward(self, *args, **kwargs)

    return forward


@torch.compiler.disable
def _eagerly(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)
