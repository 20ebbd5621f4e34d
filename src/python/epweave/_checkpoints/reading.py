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
from .notices import listed, warn_once_for_all
from .pretrained import may_be_unused
from .recipes import Recipe, Shapes, for_loading, unchanged
from .tensor_files import PIECE_BYTES, TensorFiles
from .unused import is_same_architecture

Block = tuple[tuple[slice, ...], Tensor]  # Where it lies in the whole tensor, and its memory.


def _blocks(tensor: Tensor) -> list[Block]:
    """What this rank has of a tensor."""
    if isinstance(tensor, ShardedTensor):
        partition = tensor.memory.partition
        boxes = partition.boxes(tensor.shape, partition.holder)
        return [(there, tensor.part[here]) for there, here in boxes]
    local, offsets = tensor.detach(), [0] * tensor.dim()
    if isinstance(local, DTensor):
        (chunk,) = local.__create_chunk_list__()
        local, offsets = local.to_local(), list(chunk.offsets)
    return [(tuple(slice(a, a + n) for a, n in zip(offsets, local.shape, strict=True)), local)]


def _in_runs(blocks: Sequence[Block], rows: int) -> Iterator[Block]:
    """Cuts them along dimension 0."""
    for there, memory in blocks:
        for start in range(0, len(memory), rows):
            run, first = memory[start : start + rows], there[0].start + start
            yield (slice(first, first + len(run)), *there[1:]), run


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
    def read(self, state: Mapping[str, Tensor], *, progress: bool) -> None:
        """Fills the tensors of `state`."""
        state = {key: tensor for key, tensor in state.items() if key in self.stored}
        for tensor in (t for t in state.values() if isinstance(t, ShardedTensor)):
            tensor.note_loading()
        targets = {key: blocks for key in state if (blocks := _blocks(state[key]))}
        total = sum(memory.nbytes for blocks in targets.values() for _, memory in blocks)
        first: dict[int, str] = {}
        with progress_bar(total, progress) as advance:
            for recipe, made in self.made:
                wanted = {key: targets[key] for key in made if key in targets}
                is_stack = _have_the_same_rows([state[key] for key in wanted])
                for key, part, value in self._pieces(recipe, wanted, is_stack) if wanted else ():
                    if (tied := first.setdefault(id(state[key]), key)) == key:
                        part.copy_(value)
                    elif not torch.equal(part, value.to(part)):
                        cause = f"it has different values for the tied `{tied}` and `{key}`"
                        raise self.misfit(cause)
                    advance(part.nbytes)
                    del value  # Before the next one is made.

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

    def _pieces(
        self, recipe: Recipe, targets: Mapping[str, Sequence[Block]], is_stack: bool
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each with its key, and the memory that it belongs in."""
        read, key = self.files.read, next(iter(targets))
        shape = self.shapes[key]
        if recipe.converter is None and shape:
            rows = max(1, PIECE_BYTES // max(1, 4 * torch.Size(shape[1:]).numel()))
            for there, part in _in_runs(targets[key], rows):
                yield (
                    key,
                    part,
                    read(next(iter(recipe.sources)), there[0])[(slice(None), *there[1:])],
                )
        elif is_stack and recipe.stacks_experts(self.files.shapes, shape[0]):
            shapes = {key: self.shapes[key] for key in (recipe.target, *targets)}
            for alike in zip(*(_in_runs(blocks, 1) for blocks in targets.values()), strict=True):
                made = recipe.run_for_expert(alike[0][0][0].start, read, shapes)
                for key, (there, part) in zip(targets, alike, strict=True):
                    yield key, part, made.pop(key)[(slice(None), *there[1:])]
        else:
            made = recipe.run(read, self.shapes)
            for key, blocks in targets.items():
                yield from ((key, part, made[key][there]) for there, part in blocks)


def _have_the_same_rows(tensors: Sequence[Tensor]) -> bool:
    """Whether all are split along dimension 0, and alike."""
    rows = set()
    for tensor in tensors:
        if (
            not isinstance(tensor, ShardedTensor)
            or -tensor.dim() not in tensor.memory.partition.dims
        ):
            return False
        rows.add((tensor.memory.partition.own or [()])[0])
    return len(rows) == 1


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
