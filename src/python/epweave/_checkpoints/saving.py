"""`save_pretrained`: streams the whole model through rank 0 into an ordinary checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .._compat.transformers import is_model
from .._errors import refusal
from .._guards.wrappers import unwrapped
from . import pretrained
from .adapters import has_adapters, save_adapters
from .recipes import for_saving, unchanged
from .state import WholeState
from .tensor_files import Draft

_SMALLEST_SHARD_LIMIT = 1 << 20
_PLAIN = (Tensor, nn.Parameter)


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_bytes: int = 5_000_000_000
) -> None:
    """Writes safetensors files, and for a transformers model its config, as stock code reads them.

    Every rank calls this, and it returns once the checkpoint is complete. Only rank 0 writes, and
    it holds one shard at a time. An earlier checkpoint in the folder stays whole until then.
    Of a PEFT model it writes the adapters.
    """
    model = unwrapped(model)
    if has_adapters(model):
        save_adapters(model, Path(folder))
        return
    state = WholeState(model)
    draft = Draft(Path(folder))
    is_writer = dist.get_rank() == 0
    try:
        with state.layout.failing_together("save_pretrained"):
            if is_writer:
                draft.begin()
                if is_model(model):
                    pretrained.write_config(model, draft.staging)
        tensors = iter(state)
        with state.layout.failing_together("save_pretrained"):
            try:
                if is_writer:
                    limit = min(max_shard_bytes, _shard_limit(state))
                    _write(draft, _stored(model, state, tensors), limit)
                    draft.commit()
            finally:
                for _ in tensors:  # The others send here, and must not be left waiting.
                    pass
    finally:
        draft.discard()


def _shard_limit(state: WholeState) -> int:
    """Small beside what this rank already holds, however small the model."""
    held = sum(value.nbytes for value in state.local.values() if type(value) in _PLAIN)
    return max(held // 4, _SMALLEST_SHARD_LIMIT)


def _stored(
    model: nn.Module, state: WholeState, tensors: Iterator[tuple[str, Any]]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors as they go on disk, each as soon as all that it is made of has arrived."""
    shapes = state.shapes()
    if is_model(model):
        skipped = pretrained.keys_not_saved(model, state.local)
        recipes = for_saving(model, [key for key in shapes if key not in skipped])
    else:
        recipes = unchanged(shapes)
    recipe_of = {key: recipe for recipe in recipes for key in recipe.sources}
    waiting: dict[str, Tensor] = {}
    for key, value in tensors:
        if not isinstance(value, Tensor):
            raise refusal(
                type(model).__name__,
                f"`{key}` of its state is a {type(value).__name__}, which safetensors cannot hold",
                "Save epweave.full_state_dict(model) with torch.save",
            )
        if key in recipe_of:
            waiting[key] = value
            if all(source in waiting for source in recipe_of[key].sources):
                yield from recipe_of[key].run(waiting.pop, shapes).items()
        del value  # Before the next one arrives.


def _write(draft: Draft, tensors: Iterator[tuple[str, Tensor]], limit: int) -> None:
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            draft.add_shard(shard)
            shard, size = {}, 0
        # A view would keep the whole of a stacked tensor alive, and safetensors refuses views.
        is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
        shard[key] = (tensor.clone() if is_view else tensor).contiguous()
        size += tensor.nbytes
        del tensor
    draft.add_shard(shard)
