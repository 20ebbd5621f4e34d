"""`save_pretrained`: the ranks write an ordinary checkpoint together, and rank 0 commits it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .._compat.transformers import is_model
from .._errors import refusal
from .._parallel_model import unwrapped
from . import pretrained
from .adapters import has_adapters, save_adapters, save_adapters_alone
from .recipes import Recipe, Shapes, for_saving, unchanged
from .state import WholeState, local_state, on_cpu
from .tensor_files import Draft, Shard
from .unused import note_copy, unused_tensors
from .writers import Job, plan_rounds

_SMALLEST_SHARD_LIMIT = 1 << 20
_WHERE = "save_pretrained"

Gathered = list[tuple[Job, dict[str, Tensor]]]


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_bytes: int = 5_000_000_000
) -> None:
    """Writes safetensors files, and for a transformers model its config, as stock code reads them.

    Every rank calls this, and it returns once the checkpoint is complete. Each rank that sees
    rank 0's folder writes shards, and holds one at a time. An earlier checkpoint in the folder
    stays whole until then. Of a PEFT model it writes the adapters.
    """
    model = unwrapped(model)
    if has_adapters(model):
        save_adapters(model, Path(folder))
        return
    state = WholeState(model)
    layout, leads = state.layout, dist.get_rank() == 0
    draft = Draft(Path(folder))
    try:
        with layout.failing_together(_WHERE):
            recipes = _recipes(model, state.local, list(state.outlines))
            if leads:
                draft.begin()
                if is_model(model):
                    pretrained.write_config(model, draft.staging)
        draft.staging = draft.folder / layout.from_everyone(draft.staging.name)[0]
        everyone = layout.from_everyone((draft.staging.is_dir(), _held_bytes(state)))
        sharing = [rank for rank, (sees, _) in enumerate(everyone) if sees]
        # Small beside what a rank already holds, however small the model.
        limit = max(_SMALLEST_SHARD_LIMIT, *(held // 4 for _, held in everyone))
        limit = max(1, min(max_shard_bytes, limit))
        plan: list[Any] = [None]
        with layout.failing_together(_WHERE):
            if leads:
                plan[0] = plan_rounds(state, list(recipes.values()), sharing, limit)
        dist.broadcast_object_list(plan, 0, group=layout.world)

        # Ranks meet after each round, so that none waits longer than one shard takes.
        for jobs in plan[0]:
            gathered = _gathered(state, jobs)
            with layout.failing_together(_WHERE):
                _write(draft, _converted(state, recipes, gathered), limit)
        shards = [shard for own in layout.from_everyone(draft.shards) for shard in own]
        with layout.failing_together(_WHERE):
            if leads:
                draft.commit(shards + _carried(model, state.shapes(), draft, shards, limit))
                draft.discard()
                note_copy(model, draft.folder)
    finally:
        if leads:
            draft.discard()


def save_alone(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_bytes: int = 5_000_000_000
) -> None:
    """Writes the same from one rank, which reads the others' experts, a shard at a time."""
    model, draft = unwrapped(model), Draft(Path(folder))
    if has_adapters(model):
        save_adapters_alone(model, draft.folder)
        return
    state = local_state(model)
    recipes = _recipes(model, state, list(state)).values()
    shapes = {key: tuple(value.shape) for key, value in state.items()}
    try:
        draft.begin()
        if is_model(model):
            pretrained.write_config(model, draft.staging)
        made = (recipe.run(lambda key: on_cpu(state[key]), shapes) for recipe in recipes)
        _write(draft, (item for tensors in made for item in tensors.items()), max_shard_bytes)
        _carried(model, shapes, draft, draft.shards, max_shard_bytes)
        draft.commit(draft.shards)
        note_copy(model, draft.folder)
    finally:
        draft.discard()


def _carried(
    model: nn.Module, shapes: Shapes, draft: Draft, shards: list[Shard], limit: int
) -> list[Shard]:
    """Writes the tensors that the model's checkpoint had besides its own."""
    before, written = len(draft.shards), {key for shard in shards for key in shard.keys}
    if is_model(model):
        unused = unused_tensors(model, shapes)
        _write(draft, (item for item in unused if item[0] not in written), limit)
    return draft.shards[before:]


def _recipes(
    model: nn.Module, state: dict[str, Any], keys: list[str]
) -> dict[tuple[str, ...], Recipe]:
    """`keys` are those of all pipeline stages."""
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise refusal(
                type(model).__name__,
                f"`{key}` of its state is a {type(value).__name__}, which safetensors cannot hold",
                "Save epweave.full_state_dict(model) with torch.save",
            )
    if is_model(model):
        skipped = pretrained.keys_not_saved(model, state)
        recipes = for_saving(model, [key for key in keys if key not in skipped])
    else:
        recipes = unchanged(keys)
    return {tuple(recipe.sources): recipe for recipe in recipes}


def _held_bytes(state: WholeState) -> int:
    values = (value.detach() for value in state.local.values())
    return sum((v.to_local() if hasattr(v, "to_local") else v).nbytes for v in values)


def _gathered(state: WholeState, jobs: Sequence[Job]) -> Gathered:
    """What this rank needs for its own jobs. Collective."""
    gathered: Gathered = []
    for job in jobs:
        inputs = {key: state.brought(key, job.writer, job.rows) for key in job.sources}
        if job.writer == dist.get_rank():
            gathered.append((job, inputs))
    state.check()
    return gathered


def _converted(
    state: WholeState, recipes: dict[tuple[str, ...], Recipe], gathered: Gathered
) -> Iterator[tuple[str, Tensor]]:
    """The tensors as they go on disk. Each input is let go as soon as it is converted."""
    shapes = state.shapes()
    for job, inputs in gathered:
        recipe = recipes[job.sources]
        if job.rows is None:
            yield from recipe.run(inputs.pop, shapes).items()
        else:
            yield from recipe.run_for_slice(job.rows, inputs.pop(job.sources[0]), shapes)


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
    if shard:
        draft.add_shard(shard)
