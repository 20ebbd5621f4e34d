"""Follows what PEFT does to a model that is already parallel."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._compat.torch import mark_as_managed, submodules
from .._parallel_model import ParallelModel, is_parallel
from .._ranks.replicas import copy_from_first_rank
from .._sharding.adapters import added_tensors
from .._sharding.stacked_weights import sharded_by


def follow_adapters(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Called just before `parent` adopts `child`."""
    present = submodules(parent).get(name)
    weights = sharded_by(child)
    if weights is not None and weights.module is present:  # The experts are wrapped or unwrapped.
        weights.module = child
        mark_as_managed(child)
    # A PEFT model adopts its tuner once that has put all the layers in.
    is_tuner = name == "base_model" and hasattr(type(child), "inject_adapter")
    if is_tuner and present is None and is_parallel(child):
        _start(child)


@torch.no_grad()
def _start(tuner: nn.Module) -> None:
    """Gives every rank the first one's new adapters, as DDP would. Collective."""
    parallel = ParallelModel.of(tuner)
    added = [t.data for t in added_tensors(tuner) if type(t.data) is Tensor and not t.is_meta]
    copy_from_first_rank(type(tuner).__name__, added, parallel.layout.data)
    parallel.adopt()
