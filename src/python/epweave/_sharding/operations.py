"""Decides how each operation runs on sharded tensors. One without a rule is gathered, and right."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import subclass
from .._compat.torch import is_in_backward
from .._errors import refusal
from . import aliases, collectives, foreach
from .execution import (
    Args,
    Kwargs,
    Operator,
    copies_of,
    mapped,
    on_meta,
    on_parts,
    on_wholes,
    operands_in,
    operator_for,
    stamp_for,
)
from .partition import Partition, Window
from .reading import combined
from .store import ALL, ANY, MAX, MIN, NORM, SUM, Reduction
from .tensor import ShardedTensor

Rule = Callable[[Operator, Args, Kwargs], Any]

# Elementwise, though torch does not tag them so.
_ELEMENTWISE = ("fill_", "zero_", "fill", "lerp_", "masked_fill", "masked_fill_", "isnan", "isinf")
_REDUCTIONS = {"sum": SUM, "mean": SUM, "linalg_vector_norm": NORM, "any": ANY, "all": ALL}
_REDUCTIONS |= {"amax": MAX, "max": MAX, "amin": MIN, "min": MIN}
_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def dispatch(function: Any, args: Args, kwargs: Kwargs) -> Any:
    rule, operator = _rule_for(function)
    if not aliases.Buffer.known or rule is _view:
        return rule(operator, args, kwargs)
    aliases.refresh_all(operands_in(args, kwargs))
    result = rule(operator, args, kwargs)
    aliases.refresh_all(operator.targets(args, kwargs))
    return result


@functools.cache
def _rule_for(function: Any) -> tuple[Rule, Operator]:
    operator = operator_for(function)
    name, tags, rule = operator.name, set(function.tags), on_wholes
    if function.namespace == "c10d":
        return collectives.run, operator
    if function.namespace != "aten" or operator.is_random or tags & _BY_VALUES:
        return rule, operator
    if name.startswith("quantize"):  # A wrapper cannot be of such a type.
        return rule, operator
    if torch.Tag.inplace_view in tags:
        return _reshape_in_place, operator
    if function.is_view or name in subclass.UNDECLARED_VIEWS:
        return _view, operator
    if name.startswith(subclass.FOREACH):
        return foreach.run, operator
    if name in ("clone", "copy_", subclass.TO_COPY):
        return _copy, operator
    if name.startswith("new_"):
        return _new, operator
    if name == "add":
        return _add, operator
    if torch.Tag.pointwise in tags or name.endswith("_like") or name in _ELEMENTWISE:
        return _elementwise, operator
    if name in ("bmm", "baddbmm", "baddbmm_"):
        return _batched, operator
    is_reduction = name in _REDUCTIONS or "keepdim" in (a.name for a in operator.arguments)
    return _reduction if is_reduction else _by_owner, operator


def _view(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """A view is the same memory under another size and strides, which the meta device works out."""
    source, memory = args[0], args[0].memory
    # In inference mode `to` and `reshape` arrive whole, and they are views only at times.
    if (result := operator.function.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if torch.is_inference_mode_enabled() and not source.is_inference():
        with torch.inference_mode(False), torch.no_grad():  # It must share a version counter.
            return _view(operator, args, kwargs)
    if operator.name in ("detach", "alias"):
        return ShardedTensor(memory, source.window)
    base = torch.empty(memory.shape, dtype=source.dtype, device="meta")
    out = operator.function(Window.of(source).on(base), *args[1:], **kwargs)
    if isinstance(out, Tensor) and (out.dtype != base.dtype or out.is_conj() or out.is_neg()):
        return operator.function(aliases.shared_whole(memory, source.window), *args[1:], **kwargs)

    def wrapped(view: Tensor) -> Tensor:
        window = Window.of(view)
        return ShardedTensor(memory, None if window == Window.of(base) else window)

    return wrapped(out) if isinstance(out, Tensor) else [*map(wrapped, out)]


def _reshape_in_place(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    target = args[0]
    if operator.function is torch.ops.aten.set_.source_Tensor and type(target) is ShardedTensor:
        target.data = args[1]
        return target
    if operator.name.startswith(("set_", "resize_")) or type(target) is not ShardedTensor:
        raise refusal(
            f"`{operator.name}`",
            "it replaces a tensor's memory, and no rank has all of a sharded one",
            "Use copy_, or take `full_tensor()` first",
        )
    base = torch.empty(target.memory.shape, dtype=target.dtype, device="meta")
    window = Window.of(operator.function(Window.of(target).on(base), *args[1:], **kwargs))
    with subclass.without_dispatch():
        target.as_strided_(*window)
    target.window = None if window == Window.of(base) else window
    return target


def _elementwise(operator: Operator, args: Args, kwargs: Kwargs, stamp: int | None = None) -> Any:
    operands, targets = operands_in(args, kwargs), operator.targets(args, kwargs)
    lead = (targets or [t for t in operands if type(t) is ShardedTensor])[0]
    if type(lead) is not ShardedTensor or (partition := lead.partition) is None:
        return on_wholes(operator, args, kwargs)
    if len(operands) == 1:
        return on_parts(operator, args, kwargs, partition, stamp=stamp)
    others = [t for t in operands if type(t) is ShardedTensor and t.partition is not partition]
    plain = [t for t in operands if type(t) is not ShardedTensor]
    # Whoever has a plain operand of the whole size has room for a plain result, and expects one.
    is_ours = targets or partition.store.is_stepping or is_in_backward()
    if (
        (not is_ours and any(tensor.dim() and tensor.numel() >= lead.numel() for tensor in plain))
        or (others and not targets)
        or any(type(t) is not ShardedTensor or t.partition is not partition for t in targets)
        or (targets and lead.shape != torch.broadcast_shapes(*(t.shape for t in operands)))
        or not all(_lines_up(tensor, lead, partition) for tensor in operands)
    ):
        return on_wholes(operator, args, kwargs)
    if others:
        copies = copies_of(others)
        args, kwargs = mapped(lambda tensor: copies.get(id(tensor), tensor), args, kwargs)
    return on_parts(operator, args, kwargs, partition, stamp=stamp)


def _lines_up(tensor: Tensor, lead: Tensor, partition: Partition) -> bool:
    is_cut = type(tensor) is not ShardedTensor or tensor.partition is not partition
    return tensor.layout == torch.strided and all(
        tensor.shape[dim] == lead.shape[dim] or (is_cut and tensor.shape[dim] == 1)
        for dim in partition.dims
        if -dim <= tensor.dim()
    )


def _copy(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """A copy has the stamp of its source, so a weight that is put back is as it was."""
    target, source = args[0], args[operator.name == "copy_"]
    is_same = (
        type(source) is type(target)
        and source.window is target.window is None
        and (source.shape, source.partition) == (target.shape, target.partition)
        and source.dtype == (kwargs.get("dtype") or target.dtype)
        and str(kwargs.get("device")) != "meta"
    )
    return _elementwise(operator, args, kwargs, source.stamp if is_same else None)


def _add(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Autograd sums a weight's gradients. Those that are this rank's own are kept apart."""
    means = [t for t in args[:2] if type(t) is ShardedTensor and t.memory.is_mean]
    if not means or kwargs or args[0].shape != getattr(args[1], "shape", None):
        return _elementwise(operator, args, kwargs)
    own = [t for t in args[:2] if all(t is not mean for mean in means)]
    sides = (*(side for mean in means for side in mean.memory.sides), *own)
    total = ShardedTensor(means[0].memory) if own else _elementwise(operator, args, kwargs)
    total.memory.is_mean, total.memory.sides = True, sides
    return total


def _new(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Sharded if it is an empty twin of the source, or an optimizer's statistic of each expert."""
    source, size, *rest = args
    partition, shape = source.partition, source.shape
    is_state = source.memory.partition.store.is_stepping and len(size) == len(shape) > 0
    is_alike = operator.name == "new_empty" and tuple(size) == shape
    fits = partition and (is_state or is_alike) and "strided" not in operator.name
    if fits and all(size[dim] == shape[dim] for dim in partition.dims):
        local = partition.shape_of(size, partition.holder)
        made = operator.function(source.part, local, *rest, **kwargs)
        return ShardedTensor.from_part(made, size, partition, stamp_for(operator, args, kwargs))
    if partition and [*size] == [*shape] and "strided" in operator.name:  # For a gradient.
        return torch.empty_like(source, dtype=kwargs.get("dtype"), device=kwargs.get("device"))
    return operator.function(source.memory.local, *args[1:], **kwargs)


def _shared_partition(operands: Sequence[Tensor]) -> Partition | None:
    partitions = {t.partition if type(t) is ShardedTensor else None for t in operands}
    return partitions.pop() if len(partitions) == 1 else None


def _batched(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    partition = _shared_partition(operands_in(args, kwargs))
    if partition is not None and partition.dims == (-3,):
        return on_parts(operator, args, kwargs, partition)
    return _by_owner(operator, args, kwargs)


def _by_owner(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """If one rank holds every operand, it can run anything. The others need only the shapes."""
    partition = _shared_partition(operands_in(args, kwargs))
    if (
        partition is None
        or partition.dims
        or (operator.written and not operator.name.endswith("_"))
    ):
        return on_wholes(operator, args, kwargs)
    try:
        results = operands_in([on_meta(operator, args, kwargs)], {})
    except (RuntimeError, TypeError):  # The real one may still work, or will say what is wrong.
        results = []
    if results and all(r.dim() and r.layout == torch.strided for r in results):
        return on_parts(operator, args, kwargs, partition)
    return on_wholes(operator, args, kwargs)


def _reduction(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source, given = args[0], operator.given(args, kwargs)
    if len(operands_in(args, kwargs)) > 1 or (partition := source.partition) is None:
        return on_wholes(operator, args, kwargs)
    dims, count = given.get("dim"), source.dim()
    dims = range(count) if dims in (None, []) else [dims] if isinstance(dims, int) else dims
    dims = {dim - count if dim >= 0 else dim for dim in dims}
    is_empty = not all(all(part) for part in partition.parts if part)
    if len(dims) < count and not dims.intersection(partition.dims) and not is_empty:
        gone = set() if given.get("keepdim") else dims
        left = [dim + sum(other > dim for other in gone) for dim in partition.dims]
        return on_parts(operator, args, kwargs, partition, partition.along(left))

    like = on_meta(operator, args, kwargs) if operator.name in _REDUCTIONS else None
    is_real = source.is_floating_point() or (
        operator.name in ("any", "all") and not source.is_complex()
    )
    if len(dims) < count or not isinstance(like, Tensor) or not is_real or source.is_meta:
        return on_wholes(operator, args, kwargs)
    if given.get("dtype") not in (None, source.dtype, torch.float32):
        return on_wholes(operator, args, kwargs)
    reduction = Reduction(_REDUCTIONS[operator.name], float(given.get("ord") or 0))
    part = source.part if partition.holder in partition.holders else source.part.new_zeros(1)
    total = combined([source.value], [partition], reduction.of(part)[None], reduction)[0]
    total = total / math.prod(source.shape) if operator.name == "mean" else total
    return total.to(like.dtype).reshape(like.shape).clone()


ShardedTensor.dispatch = staticmethod(dispatch)
