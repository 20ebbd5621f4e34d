"""Operations on lists of tensors, as clipping and optimizers make them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._compat import subclass
from .._compat.torch import pytree
from .execution import Args, Kwargs, Operator, Recipes, Writing, on_wholes, operands_in
from .partition import Partition
from .reading import combined
from .stamps import stamp_of
from .store import MAX, NORM, Reduction
from .tensor import ShardedTensor

# Functions of torch for which a layer above has a rule.
SPECIAL: dict[Any, Callable[..., Any]] = {}


def run(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """One call for all the rows whose tensors are held alike. A row is one tensor of each list."""
    count = len(args[0])
    lists = [at for at, a in enumerate(args) if type(a) in (list, tuple) and len(a) == count]
    shared = [a for at, a in enumerate(args) if at not in lists]
    is_shared = any(type(tensor) is ShardedTensor for tensor in operands_in(shared, kwargs))
    if is_shared or "out" in kwargs or operator.name in subclass.FOREACH_REDUCTIONS:
        return on_wholes(operator, args, kwargs)
    rows = list(zip(*(args[at] for at in lists), strict=True))

    def given(chosen: Any) -> list[Any]:
        columns = dict(zip(lists, map(list, zip(*chosen, strict=True)), strict=True))
        return [columns.get(at, value) for at, value in enumerate(args)]

    if operator.name == subclass.FOREACH_NORM:
        return _norms(operator, args, kwargs)
    partitions = [_partition_of(row) for row in rows]
    common = hash((operator.code, stamp_of(shared), stamp_of([*kwargs.items()])))
    results: dict[int, Any] = {}
    sharded, here = [], []
    for at, (row, partition) in enumerate(zip(rows, partitions, strict=True)):
        if partition is not None:
            sharded.append(at)
        elif any(type(value) is ShardedTensor for value in row):
            results[at] = (on_wholes(operator, given([row]), kwargs) or [None])[0]
            continue
        here.append(at)

    stamps, targets, recipes = {}, [], {}
    for at in sharded:
        own = (v.stamp if type(v) is ShardedTensor else stamp_of(v) for v in rows[at])
        stamps[at], single, partition = hash((common, *own)), given([rows[at]]), partitions[at]
        written = [t for t in operator.targets(single, {}) if type(t) is ShardedTensor]
        targets += [(at, n, target) for n, target in enumerate(written)]
        operands = operands_in(rows[at], {})
        recipes[at] = Recipes.of(operator, single, kwargs, partition, operands, written)
    with Writing([t for *_, t in targets], [hash((stamps[at], n)) for at, n, _ in targets]):
        # A rank that holds nothing of a row has empty parts, which cost little and give the dtype.
        parts = [[v.part if type(v) is ShardedTensor else v for v in rows[at]] for at in here]
        out = operator.function(*given(parts), **kwargs) if parts else []
    for at, n, target in targets:
        recipes[at].give(target.memory, n)
    if operator.name == subclass.UNSCALE:
        _share_overflow(args[1], [rows[at][0] for at in sharded])
    if operator.written:
        return None
    results.update(zip(here, out, strict=True))
    for at in sharded:
        shape = rows[at][0].shape
        results[at] = ShardedTensor.from_part(results[at], shape, partitions[at], stamps[at])
        recipes[at].give(results[at].memory, 0)
    return [results[at] for at in range(count)]


def _partition_of(row: tuple[Any, ...]) -> Any:
    """That of all its tensors but the scalars, if they are sharded alike and have one shape."""
    first = row[0]
    partition = first.partition if type(first) is ShardedTensor else None
    for value in row[1:] if partition else ():
        if type(value) is ShardedTensor:
            if value.partition is not partition or value.shape != first.shape:
                return None
        elif isinstance(value, Tensor) and value.dim():
            return None
    return partition


def _norms(operator: Operator, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """One read for the whole list."""
    tensors, given = args[0], operator.given(args, kwargs)
    order, dtype = given["ord"], given["dtype"]
    groups: dict[Any, list[int]] = {}
    for at, tensor in enumerate(tensors):
        partition = tensor.partition if type(tensor) is ShardedTensor else None
        is_real = tensor.is_floating_point() and not tensor.is_meta
        key: Any = (partition.ranks, tensor.device) if partition and is_real else None
        groups.setdefault(key, []).append(at)
    norms: dict[int, Tensor] = {}
    for key, places in groups.items():
        chosen = [tensors[at] for at in places]
        if key is None:
            norms.update(zip(places, on_wholes(operator, (chosen, *args[1:]), kwargs), strict=True))
            continue
        partitions: list[Partition] = [tensor.partition for tensor in chosen]
        held = [n for n, each in enumerate(partitions) if each.holder in each.holders]
        own = torch.zeros(len(chosen), dtype=torch.float64, device=key[1])
        if held:
            is_double = any(tensor.dtype == torch.float64 for tensor in chosen)
            wide = torch.float64 if is_double else torch.float32
            parts = [chosen[n].part for n in held]
            own[held] = torch.stack(operator.function(parts, order, wide)).double()
        found = combined([t.value for t in chosen], partitions, own, Reduction(NORM, float(order)))
        cast = {kind: found.to(kind).unbind() for kind in {dtype or t.dtype for t in chosen}}
        norms.update((at, cast[dtype or tensors[at].dtype][n]) for n, at in enumerate(places))
    return [norms[at] for at in range(len(tensors))]


def _share_overflow(found: Tensor, gradients: list[ShardedTensor]) -> None:
    """A GradScaler must skip the step on every rank if any has a gradient that is not finite."""
    for first in {t.memory.partition.ranks: t.memory.partition for t in gradients}.values():
        everyone = Partition(first.store, first.ranks, (), [()] * len(first.ranks))
        key = hash(tuple(t.stamp for t in gradients if t.memory.partition.ranks == first.ranks))
        value = gradients[0].value._replace(stamp=key, partition=everyone, window=None, recipe=None)
        own = found.reshape(1).double()
        found.copy_(combined([value], [everyone], own, Reduction(MAX)).view_as(found))


@functools.cache
def interception(function: Any) -> Callable[..., Any] | None:
    """DTensor would dispatch first, and knows nothing of sharded tensors."""
    name = getattr(function, "__name__", "")
    if function in SPECIAL:
        return SPECIAL[function]
    if name in ("__get__", "__set__", "__hash__"):
        return None
    return _apart_from_dtensors if name.startswith(subclass.FOREACH) else _with_whole_dtensors


def _with_whole_dtensors(function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not any(type(tensor) is DTensor for tensor in operands_in(args, kwargs)):
        return function(*args, **kwargs)
    if type(args[0]) is DTensor and function.__name__.rstrip("_") != function.__name__:
        args = args[0], *pytree.tree_map_only(ShardedTensor, ShardedTensor.full_tensor, args[1:])
    else:
        args, kwargs = pytree.tree_map_only(DTensor, DTensor.full_tensor, (args, kwargs))
    return function(*args, **kwargs)


def _apart_from_dtensors(function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not any(type(tensor) is DTensor for tensor in operands_in(args, kwargs)):
        return function(*args, **kwargs)
    count = len(args[0])
    results: dict[int, Any] = {}
    for is_theirs in (True, False):
        places = [at for at, t in enumerate(args[0]) if (type(t) is DTensor) == is_theirs]
        chosen = [
            [value[at] for at in places] if type(value) in (list, tuple) and value else value
            for value in args
        ]
        if places:
            out = (
                function(*chosen, **kwargs)
                if is_theirs
                else _with_whole_dtensors(function, chosen, kwargs)
            )
            results.update(zip(places, out or (), strict=False))
    return [results[at] for at in range(count)] if results else None
