"""Copies a checkpoint into the tensors that this rank has of a model, a piece at a time."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.transformers import is_model
from .._errors import refusal
from .._ranks.layout import Layout
from .._sharding.tensor import ShardedTensor
from .._sharding.weights import LocalShard
from .notices import listed, warn_once_for_all
from .pretrained import may_be_unused
from .recipes import Recipe, Shapes, for_loading, unchanged
from .tensor_files import PIECE_BYTES, TensorFiles
from .unused import is_same_architecture

Span = tuple[str, int, Tensor]  # A key, a row of this rank's tensor, and what starts there.


class _Target:
    """The part of a tensor that is in this rank's memory. Under FSDP2 that is not all of it."""

    def __init__(self, tensor: Tensor, shard: LocalShard | None) -> None:
        self.shard = shard if shard is not None and shard.full_shape is not None else None
        self.local, self.offsets = tensor.detach(), [0] * tensor.dim()
        if isinstance(self.local, DTensor):
            (chunk,) = self.local.__create_chunk_list__()
            self.local, self.offsets = self.local.to_local(), list(chunk.offsets)
        elif isinstance(sharded := self.local, ShardedTensor):
            self.local, self.offsets = sharded.to_local(), _offsets(sharded, self.shard)
        self.rows = (
            range(self.offsets[0], self.offsets[0] + len(self.local)) if self.offsets else ()
        )

    def matched(self, row: int, value: Tensor) -> tuple[Tensor, Tensor]:
        """Where `value` goes, and what of it does. Its rows must be among `rows`."""
        if not self.offsets:
            return self.local, value
        ends = zip(self.offsets, self.local.shape, strict=True)
        within = [slice(offset, offset + length) for offset, length in ends]
        at = row - self.offsets[0]
        return self.local[at : at + len(value)], value[(slice(None), *within[1:])]

    def spans(self, shape: tuple[int, ...]) -> Iterator[tuple[int, slice | None]]:
        """Short runs of rows: where each starts on this rank, and lies in the whole tensor."""
        if not isinstance(self.rows, range):
            yield 0, None
            return
        runs = [(0, 0, shape[0])]
        if (shard := self.shard) is not None:
            runs = [
                (n * shard.rows, e * shard.rows, shard.rows) for n, e in enumerate(shard.experts)
            ]
        step = max(1, PIECE_BYTES // max(1, 4 * torch.Size(shape[1:]).numel()))
        for here, there, length in runs:
            end = min(here + length, self.rows.stop)
            for start in range(max(here, self.rows.start), end, step):
                yield start, slice(there + start - here, there + min(start + step, end) - here)


def _offsets(tensor: ShardedTensor, stack: LocalShard | None) -> list[int]:
    """Where this rank's part starts within its experts' rows."""
    partition, offsets = tensor.memory.partition, [0] * tensor.dim()
    for dim, runs in zip(partition.dims, partition.own or (), strict=True):
        offsets[dim] = runs[0][0] if runs else 0
    if stack is not None and partition.holder in partition.holders:
        expert, within = divmod(offsets[0], stack.rows)
        offsets[0] = stack.experts.index(expert) * stack.rows + within
    return offsets


class Reader:
    """Checks on creation, before any weight is read, that the checkpoint fits the whole model."""

    def __init__(self, model: nn.Module, files: TensorFiles, label: str, shapes: Shapes) -> None:
        self.model, self.files, self.label, self.shapes = model, files, label, shapes
        self.is_transformers = is_model(model)
        if self.is_transformers:
            recipes = for_loading(model, files.shapes, shapes)
        else:
            recipes = unchanged(files.shapes)
        self._unused = [key for r in recipes if r.target not in shapes for key in r.sources]
        self.made = [(r, self._results(r)) for r in recipes if r.target in shapes]
        self.stored = {key for _, keys in self.made for key in keys}

    def misfit(self, cause: str) -> Exception:
        remedy = f"Load a checkpoint of {type(self.model).__name__} with the same settings"
        return refusal(self.label, cause, remedy)

    def check_unused(self, layout: Layout) -> None:
        """A pipeline stage skips the keys of other stages. Collective."""
        unused = set(self._unused)
        if layout.pipelined:
            unused.intersection_update(*layout.from_everyone(self._unused))
        if keys := [key for key in self._unused if key in unused]:
            if not self.is_transformers and not layout.pipelined:
                raise self.misfit(f"the model has no {listed(keys)}")
            text = f"{self.label}: the model does not use {listed(keys)}"
            if not self.is_transformers or not is_same_architecture(self.model, self.files.folder):
                warn_once_for_all(f"{text}, which a save will lack too")
            elif not all(may_be_unused(self.model, key) for key in keys):
                warn_once_for_all(f"{text}, which epweave.save_pretrained will copy")

    @torch.no_grad()
    def read(
        self, state: Mapping[str, Tensor], shards: Mapping[int, LocalShard], *, progress: bool
    ) -> None:
        """Fills the tensors of `state`. `shards` has those that belong to experts, by their ids."""
        state = {key: tensor for key, tensor in state.items() if key in self.stored}
        for tensor in (t for t in state.values() if isinstance(t, ShardedTensor)):
            tensor.note_loading()
        own = (k for k, t in state.items() if id(t) in shards or not isinstance(t, ShardedTensor))
        targets = {key: _Target(state[key], shards.get(id(state[key]))) for key in own}
        total = sum(target.local.nbytes for target in targets.values())
        first: dict[int, str] = {}
        with progress_bar(total, progress) as advance:
            for recipe, made in self.made:
                wanted = {key: targets[key] for key in made if key in targets}
                for key, row, piece in self._pieces(recipe, wanted) if wanted else ():
                    part, value = targets[key].matched(row, piece)
                    if (tied := first.setdefault(id(state[key]), key)) == key:
                        part.copy_(value)
                    elif not torch.equal(part, value.to(part)):
                        cause = f"it has different values for the tied `{tied}` and `{key}`"
                        raise self.misfit(cause)
                    advance(part.nbytes)
                    del piece, value  # Before the next one is made.

    def _results(self, recipe: Recipe) -> list[str]:
        """The keys that a recipe makes, found by running it without data."""
        stored = self.files.shapes
        if recipe.converter is None and len(recipe.sources) > 1:
            raise self.misfit(f"{listed(list(recipe.sources))} are all names for `{recipe.target}`")
        try:
            made = recipe.run(lambda key: torch.empty(stored[key], device="meta"), self.shapes)
        except (RuntimeError, ValueError, LookupError) as error:
            raise self.misfit(f"`{recipe.target}` cannot be made from it ({error})") from None
        for key, tensor in made.items():
            if key not in self.shapes:
                self._unused.append(key)
            elif self.shapes[key] != tensor.shape:
                raise self.misfit(
                    f"it gives `{key}` the shape {tuple(tensor.shape)}, and the model's is "
                    f"{self.shapes[key]}"
                )
        return [key for key in made if key in self.shapes]

    def _pieces(self, recipe: Recipe, targets: Mapping[str, _Target]) -> Iterator[Span]:
        read, (key, target) = self.files.read, next(iter(targets.items()))
        if recipe.converter is None:
            source = next(iter(recipe.sources))
            for here, there in target.spans(self.shapes[key]):
                yield key, here, read(source, there)
        elif _are_alike_by_expert(list(targets.values())) and recipe.stacks_experts(
            self.files.shapes, self.shapes[key][0]
        ):
            assert target.shard is not None
            shapes = {key: self.shapes[key] for key in (recipe.target, *targets)}
            for at in target.rows:
                made = recipe.run_for_expert(target.shard.experts[at], read, shapes)
                yield from ((key, at, made.pop(key)) for key in targets)
        else:
            made = recipe.run(read, self.shapes)
            for key, target in targets.items():
                for here, there in target.spans(self.shapes[key]):
                    yield key, here, made[key][there or ...]


def _are_alike_by_expert(targets: Sequence[_Target]) -> bool:
    """Whether each has one row for each of the same experts."""
    layouts = {t.shard and (t.shard.rows, t.shard.experts, t.rows) for t in targets}
    return len(layouts) == 1 and (only := layouts.pop()) is not None and only[0] == 1


@contextlib.contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callable[[int], Any]]:
    shown = shown and dist.get_rank() == 0
    try:
        tqdm = importlib.import_module("tqdm.auto").tqdm if shown and total else None
    except ImportError:
        tqdm = None
    if tqdm is None:
        yield lambda _: None
        return
    with tqdm(desc="Loading this rank's weights", total=total, unit="B", unit_scale=True) as bar:
        yield bar.update
