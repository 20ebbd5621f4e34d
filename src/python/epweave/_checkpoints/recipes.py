"""How tensors under one set of keys are made from tensors under another.

transformers 5 stores many models in a layout other than the one in memory. Its own converters do
the work here, but on one group of keys at a time and, where that is the same, one expert at a time.
"""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._compat.transformers import conversions_of, renamed_on_load, set_conversions

Shapes = Mapping[str, tuple[int, ...]]

# Operations that move values only along the dimensions which their attributes name.
_ALONG_DIMENSIONS = ("Chunk", "Concatenate", "Interleave", "Transpose")


@dataclass
class Recipe:
    target: str  # The key that it makes, or the first of several.
    sources: dict[str, str | None] = field(default_factory=dict)  # With the pattern that each fits.
    converter: Any = None  # None if the one source is only renamed.
    config: Any = None
    rename: Callable[[str], str] = str  # Applied to the keys that it makes.

    def run(self, read: Callable[[str], Tensor], shapes: Shapes) -> dict[str, Tensor]:
        """`shapes` are those of the model's tensors, which some converters consult."""
        return self._convert({key: read(key) for key in self.sources}, shapes)

    def stacks_experts(self, stored: Shapes, count: int) -> bool:
        """Whether row e of each result depends only on what is stored for expert e."""
        operations = self.converter.operations
        if self._merges_a_list():
            operations, patterns = operations[1:], list(self.sources.values())
            if any(patterns.count(pattern) != count for pattern in set(patterns)):
                return False
        elif any(stored[key][:1] != (count,) for key in self.sources):
            return False
        return all(map(_keeps_experts_apart, operations))

    def run_for_expert(
        self, expert: int, read: Callable[..., Tensor], shapes: Shapes
    ) -> dict[str, Tensor]:
        """Results with one row. Valid where `stacks_experts`."""
        if self._merges_a_list():
            by_pattern: dict[str | None, list[str]] = {}
            for key, pattern in self.sources.items():
                by_pattern.setdefault(pattern, []).append(key)
            inputs = {keys[expert]: read(keys[expert]) for keys in by_pattern.values()}
        else:
            inputs = {key: read(key, slice(expert, expert + 1)) for key in self.sources}
        return self._convert(inputs, {key: (1, *shape[1:]) for key, shape in shapes.items()})

    def keys_by_expert(self, shapes: Shapes) -> list[list[str]] | None:
        """For a recipe that takes one stacked tensor apart: the keys that each expert gets."""
        if self.converter is None:
            return None
        *others, last = self.converter.operations
        is_split = type(last).__name__ == "SplitModulelist" and last.dim == 0
        if not is_split or not all(map(_keeps_experts_apart, others)):
            return None
        (source,) = self.sources
        whole = torch.empty(shapes[source], device="meta")
        keys = sorted(self._convert({source: whole}, shapes), key=_core().dot_natural_key)
        first = list(self._of_one_expert(whole[:1], shapes))
        if keys[: len(first)] != first or len(keys) != len(whole) * len(first):
            return None
        return [keys[at : at + len(first)] for at in range(0, len(keys), len(first))]

    def run_for_slice(
        self, experts: Sequence[int], rows: Tensor, shapes: Shapes
    ) -> Iterator[tuple[str, Tensor]]:
        """Valid where there are `keys_by_expert`."""
        keys = self.keys_by_expert(shapes) or []
        for expert, row in zip(experts, rows.split(1), strict=True):
            yield from zip(keys[expert], self._of_one_expert(row, shapes).values(), strict=True)

    def _of_one_expert(self, row: Tensor, shapes: Shapes) -> dict[str, Tensor]:
        (source,) = self.sources
        made = self._convert({source: row}, {source: (1, *shapes[source][1:])})
        return {key: made[key] for key in sorted(made, key=_core().dot_natural_key)}

    def _merges_a_list(self) -> bool:
        first = self.converter.operations[0]
        return type(first).__name__ == "MergeModulelist" and first.dim == 0

    def _convert(self, inputs: dict[str, Tensor], shapes: Shapes) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.rename(self.target): next(iter(inputs.values()))}
        converter = copy.deepcopy(self.converter)
        for key, tensor in inputs.items():
            converter.add_tensor(self.target, key, self.sources[key], tensor)
        made = converter.convert(self.target, model=_Unsharded(shapes), config=self.config)
        return {self.rename(k): v[0] if isinstance(v, list) else v for k, v in made.items()}


def _keeps_experts_apart(operation: Any) -> bool:
    dimensions = (getattr(operation, name, 1) for name in ("dim", "dim0", "dim1"))
    return type(operation).__name__ in _ALONG_DIMENSIONS and all(dim > 0 for dim in dimensions)


@dataclass
class _Unsharded:
    """Stands in for the model, whose expert tensors have other shapes on this rank."""

    shapes: Shapes

    def get_parameter(self, key: str) -> Tensor:
        return torch.empty(self.shapes[key], device="meta")


def unchanged(keys: Iterable[str]) -> list[Recipe]:
    return [Recipe(key, {key: None}) for key in keys]


def for_loading(
    model: Any, stored: Iterable[str], wanted: Shapes, *, remember: bool = True
) -> list[Recipe]:
    """As transformers' `from_pretrained` would read these keys. A save undoes what it remembers."""
    if (core := _core()) is None:
        return [Recipe(_renamed_in_4(model, key, wanted), {key: None}) for key in stored]
    transforms = _mapping(model)
    renamings, converters = _by_type(core, transforms)
    prefix = model.base_model_prefix

    def rename(key: str) -> tuple[str, str | None]:
        found = core.rename_source_key(key, renamings, converters, prefix, wanted)
        if found[0] not in wanted and key in wanted:
            found = core.rename_source_key(key, [], [], prefix, wanted)
        return found[0], found[1]

    recipes = _grouped(core, stored, rename, converters, model.config)
    if remember:
        set_conversions(model, [transform for transform in transforms if transform.was_used()])
    return recipes


def for_saving(model: Any, keys: Iterable[str]) -> list[Recipe]:
    """As transformers' `save_pretrained` would write these keys of `model`."""
    if (core := _core()) is None:
        return unchanged(keys)
    transforms = conversions_of(model)
    if transforms is None:
        usual = _mapping(model, add_legacy=False)
        transforms = [each for each in usual if not isinstance(each, core.PrefixChange)]
    renamings, converters = _by_type(core, [each.reverse_transform() for each in transforms[::-1]])

    # Loading renames and then converts, so this converts and then renames.
    def converted(key: str) -> Any:
        return core.rename_source_key(key, [], converters)

    def renamed(key: str) -> Any:
        return core.rename_source_key(key, renamings, [])[0]

    recipes = _grouped(core, keys, converted, converters, model.config)
    return [replace(recipe, rename=renamed) for recipe in recipes]


def _core() -> Any:
    """None in transformers 4, where layouts on disk and in memory differ only in names."""
    if importlib.import_module("transformers").__version__.startswith("4."):
        return None
    return importlib.import_module("transformers.core_model_loading")


def _mapping(model: Any, **options: bool) -> Any:
    module = importlib.import_module("transformers.conversion_mapping")
    return module.get_model_conversion_mapping(model, **options)


def _by_type(core: Any, transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    return (
        [each for each in transforms if isinstance(each, core.WeightRenaming)],
        [each for each in transforms if isinstance(each, core.WeightConverter)],
    )


def _grouped(
    core: Any,
    keys: Iterable[str],
    rename: Callable[[str], tuple[str, str | None]],
    converters: list[Any],
    config: Any,
) -> list[Recipe]:
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    recipes: dict[str, Recipe] = {}
    for key in sorted(keys, key=core.dot_natural_key):
        target, pattern = rename(key)
        recipe = recipes.setdefault(target, Recipe(target, {}, by_pattern.get(pattern), config))
        recipe.sources[key] = pattern
    return list(recipes.values())


def _renamed_in_4(model: Any, key: str, wanted: Shapes) -> str:
    if key in wanted:
        return key
    key = renamed_on_load(model, key)
    prefix = f"{model.base_model_prefix}."
    spellings = (key, key.removeprefix(prefix), prefix + key)
    return next((spelling for spelling in spellings if spelling in wanted), key)
