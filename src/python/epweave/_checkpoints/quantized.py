"""Loads experts that stay quantised: as the checkpoint has them, or in bitsandbytes' four bits."""

from __future__ import annotations

import copy
import functools
import importlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.transformers import kept_in_fp32
from .._parallel_model import ParallelModel
from .._setup.four_bits import quantized
from .._sharding.local import pack_in_place
from .._sharding.packed import Piece
from .._sharding.tensor import ShardedTensor
from .._sharding.weights import LocalShard
from .dequantize import QuantizedFiles
from .reading import Reader, progress_bar
from .recipes import Recipe

Read = Callable[..., Tensor]
Make = Callable[[Read], Tensor]  # One expert's values, from what it reads of the checkpoint.


class QuantizedExperts:
    """The weights that stay quantised. From its creation, the rest of loading passes them over."""

    def __init__(self, reader: Reader, four_bits: Any, device: torch.device) -> None:
        """`four_bits` is a BitsAndBytesConfig, or None to keep the checkpoint's own format."""
        self._reader, self._four_bits, self._device = reader, four_bits, device
        state = reader.model.state_dict(keep_vars=True)
        shards = ParallelModel.of(reader.model).local_shards()
        self._found: list[tuple[Recipe, str, ShardedTensor, LocalShard | None]] = []
        for recipe, keys in reader.made:
            for key in keys:
                weight, shard = state[key], shards.get(id(state[key]))
                if not isinstance(weight, ShardedTensor) or not weight.is_meta:
                    continue
                if four_bits is None:
                    stays = len(keys) == 1 and _can_stay(reader, recipe, key, shard)
                else:
                    stays = _is_matrix(key, weight, shard, four_bits)
                if stays:
                    self._found.append((recipe, key, weight, shard))
                    weight.requires_grad &= four_bits is None
                    weight.note_loading()
                    pack_in_place(weight, (), device)

    @torch.no_grad()
    def read(self, *, progress: bool) -> None:
        """An expert at a time."""
        sizes = [math.prod(w.memory.stored.shape) * w.itemsize for _, _, w, _ in self._found]
        with progress_bar(sum(sizes), progress) as advance:
            for (recipe, key, weight, shard), size in zip(self._found, sizes, strict=True):
                makers = _makers(self._reader, recipe, key, shard)
                pieces = [self._piece(make, weight.dtype) for make in makers]
                # Copies, since those lie in the files, or among the gaps that quantising has left
                # in the heap, which could then be neither joined nor used again.
                pack_in_place(weight, [p.copied_to(self._device) for p in pieces], self._device)
                del pieces
                advance(size)

    def _piece(self, make: Make, dtype: torch.dtype) -> Piece:
        files = self._reader.files
        if self._four_bits is None:
            return _as_stored(files, make)
        return quantized(make(files.read).to(self._device, dtype), self._four_bits)


def _is_matrix(key: str, weight: Tensor, shard: LocalShard | None, four_bits: Any) -> bool:
    """Whether each expert has a matrix there, and the settings do not say to skip it."""
    skipped = four_bits.llm_int8_skip_modules or ()
    if any(re.match(name, key) or f".{name}." in f".{key}." for name in skipped):
        return False
    is_stack = shard is not None and shard.full_shape is not None and shard.rows == 1
    return weight.is_floating_point() and weight.dim() - is_stack == 2


def _is_by_expert(reader: Reader, recipe: Recipe, key: str, shard: LocalShard | None) -> bool:
    """Whether one expert's values can be made without those of the others."""
    if recipe.converter is None or shard is None or shard.full_shape is None:
        return True
    return shard.rows == 1 and recipe.stacks_experts(reader.files.shapes, reader.shapes[key][0])


def _can_stay(reader: Reader, recipe: Recipe, key: str, shard: LocalShard | None) -> bool:
    files = reader.files
    is_quantized = isinstance(files, QuantizedFiles) and files.quantized >= recipe.sources.keys()
    return is_quantized and _is_by_expert(reader, recipe, key, shard)


def _makers(reader: Reader, recipe: Recipe, key: str, shard: LocalShard | None) -> Iterator[Make]:
    shapes = {name: reader.shapes[name] for name in (recipe.target, key)}
    if shard is None:  # Another rank's.
        return
    if shard.full_shape is None:
        yield lambda read: recipe.run(read, shapes)[key]
        return
    is_apart = _is_by_expert(reader, recipe, key, shard)
    whole = None if is_apart else recipe.run(reader.files.read, reader.shapes)[key]

    def make(expert: int, read: Read) -> Tensor:
        rows = slice(expert * shard.rows, (expert + 1) * shard.rows)
        if whole is not None:
            return whole[rows]
        if recipe.converter is None:
            return read(next(iter(recipe.sources)), rows)
        return recipe.run_for_expert(expert, read, shapes)[key]

    yield from (functools.partial(make, expert) for expert in shard.experts)


def _as_stored(files: Any, make: Make) -> Piece:
    """Keeps what `make` reads, still quantised, and runs it whenever the values are needed."""
    sources: list[Piece] = []

    def note(key: str, rows: slice | None = None) -> Tensor:
        sources.append(files.piece(key, rows))
        return torch.empty(files.shapes[key], device="meta")[rows or ...]

    make(note)
    return Piece(tuple(sources), functools.partial(_made_from, make))


def _made_from(make: Make, *sources: Piece) -> Tensor:
    left = iter(sources)
    return make(lambda *_: next(left).decoded())


def quantize_dense(model: Any, four_bits: Any) -> None:
    """Has transformers make the other linear layers what its own `from_pretrained` would."""
    settings = copy.deepcopy(four_bits)
    auto = importlib.import_module("transformers.quantizers").AutoHfQuantizer
    quantizer, before = auto.from_config(settings, pre_quantized=False), dict(model.named_modules())
    holders = {expert_set.weights.module for expert_set in ParallelModel.of(model).sets}
    kept = list(kept_in_fp32(model, only_strictly=False))
    skipped = quantizer.get_modules_to_not_convert(model, settings.llm_int8_skip_modules, kept)
    # Also for whoever loads a saved model, in which the experts are not quantised.
    skipped += [name for name, module in before.items() if module in holders]
    settings.llm_int8_skip_modules = sorted(skipped)
    quantizer.preprocess_model(model, device_map=None)
    for name, new in list(model.named_modules()):
        if (old := before.pop(name)) is not new:
            values = old.weight.data if isinstance(old, nn.Linear) else old.weight.data.T
            new.weight = type(new.weight)(values, False, **vars(new.weight)).to(values.device)
            new.bias, old.weight = old.bias, None
            new.train(old.training)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
