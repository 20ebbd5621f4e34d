"""Fills a model whose parameters are on the meta device from a checkpoint, a piece at a time."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.torch import own_buffers, own_parameters
from .._compat.transformers import init_weights, is_model
from .._errors import refusal
from .._ranks.placement import Placement
from .._setup.blocks import find_blocks, rewritten_parts
from .._sharding.stacked_weights import StackedWeights
from .._sharding.weights import LocalShard, named_tensors
from . import pretrained
from .recipes import Recipe, for_loading, unchanged
from .tensor_files import PIECE_BYTES, TensorFiles

_TABLE_ELEMENTS = 1 << 14
_KEYS_SHOWN = 4

Piece = tuple[str, Any, Tensor]  # A key, an index into this rank's tensor, and what goes there.


class Reader:
    """Checks on creation, before any weight is read, that the checkpoint fits the whole model."""

    def __init__(
        self, model: nn.Module, files: TensorFiles, label: str, device: torch.device, is_stage: bool
    ) -> None:
        self.model, self.files, self.label, self.device = model, files, label, device
        state = self._state()
        self.shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
        self.is_transformers = is_model(model)
        if self.is_transformers:
            recipes = for_loading(model, files.shapes, self.shapes)
        else:
            recipes = unchanged(files.shapes)
        self.made = [(r, self._results(r)) for r in recipes if r.target in self.shapes]
        if not is_stage:
            self._check_unused([k for r in recipes if r.target not in state for k in r.sources])

        is_dense = is_stage and not any(map(rewritten_parts, model.modules()))
        blocks = [] if is_dense else find_blocks(model)
        weights = [found.weights for block in blocks for found in block.sets.values() if found]
        experts = {id(t) for w in weights for _, t, _ in w.claims(Placement.even(w.runs, 1))}
        stacked = (w.module for w in weights if isinstance(w, StackedWeights))
        tables = {id(t) for module in stacked for _, t in named_tensors(module) if _is_table(t)}
        self.tables = {key for key, tensor in state.items() if id(tensor) in tables}

        stored = {id(state[key]) for _, keys in self.made for key in keys}
        self.missing = [key for key, tensor in state.items() if id(tensor) not in stored]
        self._check_missing([key for key in self.missing if id(state[key]) in experts])
        for name, buffer in model.named_buffers():
            if buffer.is_meta and id(buffer) not in stored:
                raise refusal(
                    self.label,
                    f"the buffer `{name}` was made on the meta device and is not stored",
                    "Build the model as usual; from_pretrained puts its parameters on meta",
                )

    @torch.no_grad()
    def read_tables(self) -> None:
        """Small tables beside stacked experts are read whole, as sharding keeps a copy of them."""
        state = self._state()
        self._allocate(state[key] for key in self.tables)
        self._read({key: t for key, t in self._state().items() if key in self.tables}, {}, None)

    @torch.no_grad()
    def read_rest(self, shards: dict[int, LocalShard], progress: bool) -> list[Tensor]:
        """After sharding. Returns the tensors that the checkpoint lacks, newly initialised."""
        sliced = {
            key: shard
            for key, tensor in self._state().items()
            if (shard := shards.get(id(tensor))) and shard.full_shape is not None
        }
        self._allocate(tensor for _, tensor in named_tensors(self.model))
        state = self._state()
        self._initialise(state)
        wanted = {key: tensor for key, tensor in state.items() if key not in self.tables}
        total = sum(wanted[key].nbytes for _, keys in self.made for key in keys if key in wanted)
        with _progress_bar(total, progress and dist.get_rank() == 0) as advance:
            self._read(wanted, sliced, advance)
        return [state[key] for key in self.missing]

    def _state(self) -> dict[str, Tensor]:
        state = self.model.state_dict(keep_vars=True)
        return {key: value for key, value in state.items() if isinstance(value, Tensor)}

    def _results(self, recipe: Recipe) -> list[str]:
        """The keys that a recipe makes, found by running it without data."""
        stored = self.files.shapes
        try:
            made = recipe.run(lambda key: torch.empty(stored[key], device="meta"), self.shapes)
        except (RuntimeError, ValueError, LookupError) as error:
            raise self._misfit(f"`{recipe.target}` cannot be made from it ({error})") from None
        for key, tensor in made.items():
            if self.shapes.get(key, tensor.shape) != tensor.shape:
                raise self._misfit(
                    f"it gives `{key}` the shape {tuple(tensor.shape)}, and the model's is "
                    f"{self.shapes[key]}"
                )
        return [key for key in made if key in self.shapes]

    def _check_unused(self, keys: list[str]) -> None:
        if keys and not self.is_transformers:
            raise self._misfit(f"the model has no {_listed(keys)}")
        if keys := [key for key in keys if not pretrained.may_be_unused(self.model, key)]:
            self._warn(f"the model does not use {_listed(keys)}")

    def _check_missing(self, of_experts: list[str]) -> None:
        if keys := (of_experts if self.is_transformers else self.missing):
            raise self._misfit(f"it lacks {_listed(keys)}")
        if keys := [k for k in self.missing if not pretrained.may_be_missing(self.model, k)]:
            self._warn(f"it lacks {_listed(keys)}, which will be newly initialised")

    def _misfit(self, cause: str) -> Exception:
        remedy = f"Load a checkpoint of {type(self.model).__name__} with the same settings"
        return refusal(self.label, cause, remedy)

    def _warn(self, text: str) -> None:
        if dist.get_rank() == 0:
            warnings.warn(f"{self.label}: {text}", stacklevel=5)

    def _allocate(self, tensors: Iterable[Tensor]) -> None:
        """Gives each memory on the device, under every name that it has."""
        new: dict[int, Tensor] = {}
        for old in tensors:
            if id(old) in new:
                continue
            data = torch.empty_like(old, device=self.device) if old.is_meta else old.to(self.device)
            if isinstance(old, nn.Parameter):
                data = nn.Parameter(data, old.requires_grad)
                vars(data).update(vars(old))
            new[id(old)] = data
        tables = [t for m in self.model.modules() for t in (own_parameters(m), own_buffers(m))]
        for table in tables:
            table.update({name: new[id(old)] for name, old in table.items() if id(old) in new})

    def _initialise(self, state: dict[str, Tensor]) -> None:
        """Before reading, since the model's rule also overwrites a module's stored tensors."""
        model: Any = self.model
        keys = [key for key in self.missing if isinstance(state[key], nn.Parameter)]
        for key in keys:
            state[key].fill_(torch.nan if state[key].is_floating_point() else 0)
        for name in dict.fromkeys(key.rpartition(".")[0] for key in keys):
            init_weights(model, model.get_submodule(name))
        if untouched := [key for key in keys if state[key].isnan().any()]:
            raise self._misfit(f"it lacks {_listed(untouched)}, which the model cannot initialise")

    def _read(
        self,
        state: dict[str, Tensor],
        sliced: dict[str, LocalShard],
        advance: Callable[[int], Any] | None,
    ) -> None:
        first: dict[int, str] = {}
        for recipe, made in self.made:
            keys = [key for key in made if key in state]
            for key, where, value in self._pieces(recipe, keys, sliced) if keys else ():
                part = state[key][where]
                if (tied := first.setdefault(id(state[key]), key)) == key:
                    part.copy_(value)
                elif not torch.equal(part, value.to(part)):
                    raise self._misfit(f"it has different values for the tied `{tied}` and `{key}`")
                if advance is not None:
                    advance(part.nbytes)

    def _pieces(
        self, recipe: Recipe, keys: Sequence[str], sliced: dict[str, LocalShard]
    ) -> Iterator[Piece]:
        read, shards = self.files.read, [sliced.get(key) for key in keys]
        if recipe.converter is None:
            source = next(iter(recipe.sources))
            for here, there in _spans(self.shapes[keys[0]], shards[0]):
                yield keys[0], here or ..., read(source, there)
        elif (
            shards[0] is not None
            and all(s and s.rows == 1 and s.experts == shards[0].experts for s in shards)
            and recipe.stacks_experts(self.files.shapes, self.shapes[keys[0]][0])
        ):
            shapes = {key: self.shapes[key] for key in (recipe.target, *keys)}
            for at, expert in enumerate(shards[0].experts):
                made = recipe.run_for_expert(expert, read, shapes)
                yield from ((key, slice(at, at + 1), made[key]) for key in keys)
        else:
            made = recipe.run(read, self.shapes)
            for key, shard in zip(keys, shards, strict=True):
                for here, there in _spans(self.shapes[key], shard):
                    yield key, here or ..., made[key][there or ...]


def _spans(shape: tuple[int, ...], shard: LocalShard | None) -> Iterator[tuple[Any, Any]]:
    """Short runs of rows: where each lies on this rank, and where in the whole tensor."""
    if not shape:
        yield None, None
        return
    runs = [(0, 0, shape[0])]
    if shard is not None:
        runs = [(at * shard.rows, e * shard.rows, shard.rows) for at, e in enumerate(shard.experts)]
    step = max(1, PIECE_BYTES // max(1, 4 * torch.Size(shape[1:]).numel()))
    for here, there, length in runs:
        for start in range(0, length, step):
            end = min(start + step, length)
            yield slice(here + start, here + end), slice(there + start, there + end)


def _is_table(tensor: Tensor) -> bool:
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    return not is_weight and tensor.numel() <= _TABLE_ELEMENTS


def _listed(keys: Sequence[str]) -> str:
    shown = ", ".join(f"`{key}`" for key in keys[:_KEYS_SHOWN])
    return shown if len(keys) <= _KEYS_SHOWN else f"{shown} and {len(keys) - _KEYS_SHOWN} more"


@contextlib.contextmanager
def _progress_bar(total: int, shown: bool) -> Iterator[Callable[[int], Any] | None]:
    try:
        tqdm = importlib.import_module("tqdm.auto").tqdm if shown else None
    except ImportError:
        tqdm = None
    if tqdm is None:
        yield None
        return
    with tqdm(desc="Loading this rank's weights", total=total, unit="B", unit_scale=True) as bar:
        yield bar.update
