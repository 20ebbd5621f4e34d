"""The two ways to run an operation on sharded tensors: on the ranks' parts, or on whole copies."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.subclass import TO_COPY, schema_of
from .._compat.torch import is_in_backward, version_of
from .packed import Packed
from .partition import Partition
from .reading import Value, missing_operand, wholes
from .stamps import code_of, compact, stamp_of
from .store import Memory, PartRecipe
from .tensor import ShardedTensor

Args = Sequence[Any]
Kwargs = dict[str, Any]

_DEEPEST_RECIPE = 24
_SMALL = 1 << 12  # A recipe keeps a plain operand of so many elements alive.
_OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_")


class Operator:
    def __init__(self, function: Any) -> None:
        self.function = function
        self.name, self.arguments = schema_of(function)
        self.code = code_of(str(function))
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self.overwrites = self.name in _OVERWRITING  # The old value of its target does not matter.
        self.written = [(at, a.name) for at, a in enumerate(self.arguments) if a.is_written]

    def targets(self, args: Args, kwargs: Kwargs) -> list[Any]:
        given = (args[at] if at < len(args) else kwargs.get(name) for at, name in self.written)
        return operands_in(given, {})

    def given(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """All its arguments by name."""
        defaults = {argument.name: argument.default for argument in self.arguments}
        return defaults | dict(zip(defaults, args, strict=False)) | kwargs


operator_for = functools.cache(Operator)


def operands_in(args: Any, kwargs: Kwargs) -> list[Any]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += operands_in(value, {})
    return found


def mapped(
    function: Callable[[Any], Any], args: Args, kwargs: Kwargs, kinds: Any = Tensor
) -> tuple[list[Any], Kwargs]:
    def each(value: Any) -> Any:
        if isinstance(value, kinds):
            return function(value)
        return [each(item) for item in value] if type(value) in (list, tuple) else value

    return [each(value) for value in args], {key: each(value) for key, value in kwargs.items()}


def stamp_for(operator: Operator, args: Args, kwargs: Kwargs) -> int:
    def each(value: Any) -> int:
        if type(value) is ShardedTensor:
            return value.stamp
        return hash(tuple(map(each, value))) if type(value) in (list, tuple) else stamp_of(value)

    if operator.overwrites and args[0].window is None:
        args = (args[0].shape, args[0].dtype, *args[1:])
    return hash((operator.code, *map(each, args), *map(each, kwargs.items())))


def on_parts(
    operator: Operator,
    args: Args,
    kwargs: Kwargs,
    partition: Partition,
    result: Partition | None = None,
    stamp: int | None = None,
) -> Any:
    """Each holder runs it on its part of every operand. The results are held as `result` says."""
    stamp = stamp or stamp_for(operator, args, kwargs)
    operands, targets = operands_in(args, kwargs), operator.targets(args, kwargs)
    recipes = Recipes.of(operator, args, kwargs, partition, operands, targets)
    if (packed := _packed_copy(operator, args[0], kwargs)) is not None:
        recipes.give(memory := Memory(packed, args[0].shape, partition, stamp), 0)
        return ShardedTensor(memory)
    for target in targets:
        target.memory.unpack()

    def part(tensor: Tensor) -> Tensor:
        return tensor.part if type(tensor) is ShardedTensor else cut(tensor, partition)

    local = None if partition.own is None else mapped(part, args, kwargs)
    if targets:
        with Writing(targets, stamp):
            if local is not None:
                operator.function(*local[0], **local[1])
        for at, target in enumerate(targets):
            if operator.overwrites and target.window is None:
                target.memory.sides = ()
            recipes.give(target.memory, at)
        return targets[0] if len(targets) == 1 else tuple(targets)

    lead = next(tensor for tensor in operands if type(tensor) is ShardedTensor)
    result = result or partition
    out = operator.function(*local[0], **local[1]) if local else on_meta(operator, args, kwargs)

    def wrapped(at: int, tensor: Tensor) -> Tensor:
        shape = list(tensor.shape)
        if local is None:
            tensor = torch.empty(0, dtype=tensor.dtype, device=kwargs.get("device") or lead.device)
        for dim, source in zip(result.dims, partition.dims, strict=True):
            shape[dim] = lead.shape[source]
        made = ShardedTensor.from_part(tensor, shape, result, hash((stamp, at)) if at else stamp)
        recipes.give(made.memory, at)
        if all(operand.is_contiguous() for operand in operands):
            return made
        return _with_strides_of(operands_in([on_meta(operator, args, kwargs)], {})[at], made)

    return (
        wrapped(0, out)
        if isinstance(out, Tensor)
        else type(out)(map(wrapped, range(len(out)), out))
    )


def _packed_copy(operator: Operator, source: Any, kwargs: Kwargs) -> Packed | None:
    """A quantised weight stays so when it is copied, moved or cast, as by `model.to`."""
    if operator.name not in ("clone", TO_COPY) or source.window is not None:
        return None
    stored, device, dtype = source.memory.stored, kwargs.get("device"), kwargs.get("dtype")
    stays = str(device) != "meta" and (dtype is None or dtype.is_floating_point)
    return stored.to(device, dtype) if stays and isinstance(stored, Packed) else None


def _with_strides_of(like: Tensor, made: Tensor) -> Tensor:
    """They decide whether a later `reshape` or `contiguous` copies it."""
    if like.is_contiguous():
        return made
    order = sorted(range(like.dim()), key=like.stride().__getitem__, reverse=True)
    stored = made.permute(order).clone(memory_format=torch.contiguous_format)
    return stored.permute(sorted(range(like.dim()), key=order.__getitem__))


def cut(plain: Tensor, partition: Partition) -> Tensor:
    return partition.cut(plain, partition.holder) if partition.dims else plain


class Writing:
    """Surrounds a write to the parts of these tensors, and gives them new stamps."""

    def __init__(self, targets: Sequence[ShardedTensor], stamp: int | Sequence[int]) -> None:
        self._memories = [target.memory for target in targets]
        self._old = [memory.stamp for memory in self._memories]
        if isinstance(stamp, int):
            stamp = [hash((stamp, at)) if at else stamp for at in range(len(targets))]
        self._new = stamp

    def __enter__(self) -> None:
        for memory in self._memories:
            memory.begin_write()

    def __exit__(self, kind: object, *_: object) -> None:
        for memory, stamp in zip(self._memories, self._old if kind else self._new, strict=True):
            # Several views of one memory may have been written.
            memory.end_write(hash((memory.stamp, stamp)) if memory.stamp and not kind else stamp)


class Recipes:
    """How to repeat an operation on another holder's part, should that rank not have made it."""

    def __init__(self, run: Callable[[int, int], Tensor] | None, depth: int) -> None:
        self._run, self._depth = run, depth

    @classmethod
    def of(
        cls,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        partition: Partition,
        operands: Sequence[Tensor],
        targets: Sequence[ShardedTensor],
    ) -> Recipes:
        is_blank = "empty" in operator.name  # Someone is about to fill it, perhaps unseen.
        if partition.store.is_stepping or len(partition.ranks) == 1 or is_blank:
            return cls(None, 0)
        is_fresh = operator.overwrites and targets[0].window is None
        sharded = [t for t in operands[is_fresh:] if type(t) is ShardedTensor]
        depth = 1 + max((tensor.memory.depth for tensor in sharded), default=0)
        if depth > _DEEPEST_RECIPE:
            return cls(None, 0)
        values = {id(t): t.value for t in operands if type(t) is ShardedTensor}
        kept = mapped(lambda t: values.get(id(t)) or _Plain(t), args, kwargs)
        written = [values[id(target)] for target in targets]
        return cls(functools.partial(_repeat, operator, kept, partition, written, is_fresh), depth)

    def give(self, memory: Memory, at: int) -> None:
        if self._run is not None:
            recipe: PartRecipe = functools.partial(self._run, at)
            memory.recipe, memory.depth = recipe, self._depth
            memory.partition.store.young.add(memory)


class _Plain:
    """A recipe's plain operand. A large one is kept alive only for a backward pass."""

    def __init__(self, tensor: Tensor) -> None:
        self._version = None
        few = compact(tensor) if tensor.layout == torch.strided else tensor
        if few.numel() <= _SMALL or tensor.is_inference():
            copy = few.clone().expand(tensor.shape) if few.numel() <= _SMALL else None
            self._get: Callable[[], Tensor | None] = lambda: copy
        else:
            self._get = (lambda: tensor) if is_in_backward() else weakref.ref(tensor)
            self._version = version_of(tensor)

    def get(self) -> Tensor:
        tensor = self._get()
        if tensor is None or (self._version is not None and version_of(tensor) != self._version):
            missing_operand()
        return tensor.detach()


def _repeat(
    operator: Operator,
    kept: tuple[Args, Kwargs],
    partition: Partition,
    written: Sequence[Value],
    is_fresh: bool,
    at: int,
    holder: int,
) -> Tensor:
    bases = {}
    for value in written:
        shape = value.partition.shape_of(value.shape, holder)
        base = torch.empty(shape, dtype=value.dtype, device=value.device)
        bases[id(value)] = (
            base if is_fresh else base.copy_(value._replace(window=None).part_now(holder))
        )

    def part(operand: Value | _Plain) -> Tensor:
        if isinstance(operand, _Plain):
            return partition.cut(operand.get(), holder) if partition.dims else operand.get()
        if id(operand) not in bases:
            return operand.part_now(holder)
        window = operand.window_of(holder)
        return window.on(bases[id(operand)]) if window else bases[id(operand)]

    out: Any = None
    if partition.parts[holder] is not None:
        args, kwargs = mapped(part, *kept, Value | _Plain)
        out = operator.function(*args, **kwargs)
    if written:
        return bases[id(written[at])]
    result: Tensor = out if isinstance(out, Tensor) else out[at]
    return result.contiguous()


_shapes: dict[Any, Any] = {}


def on_meta(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """The results' shapes, strides and dtypes. They are remembered, as meta kernels are slow."""

    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype
        if type(value) in (list, tuple):
            return tuple(map(outline, value))
        return float if type(value) is float else (type(value), value)

    key = operator, outline(args), outline([*kwargs.items()])
    if key not in _shapes:
        if len(_shapes) > 4096:
            _shapes.clear()
        args, kwargs = mapped(_on_meta_device, args, kwargs)
        kwargs.update({"device": torch.device("meta")} if "device" in kwargs else {})
        _shapes[key] = operator.function(*args, **kwargs)
    return _shapes[key]


def _on_meta_device(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def on_wholes(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Right for any operation. Its results are plain, and what it writes goes back to the parts."""
    targets = [t for t in operator.targets(args, kwargs) if type(t) is ShardedTensor]
    stamp = stamp_for(operator, args, kwargs) if targets and not operator.is_random else None
    operands = operands_in(args, kwargs)
    copies = copies_of(operands, targets if operator.overwrites else ())
    for tensor in operands:
        if type(tensor) is ShardedTensor and not tensor.is_contiguous():
            copies[id(tensor)] = _laid_out_like(tensor, operator).copy_(copies[id(tensor)])
    args, kwargs = mapped(lambda tensor: copies.get(id(tensor), tensor), args, kwargs)
    out = operator.function(*args, **kwargs)
    for at, target in enumerate(targets):
        write(target, copies[id(target)], stamp and hash((stamp, at)))
    originals = {id(copies[id(target)]): target for target in targets}
    if isinstance(out, tuple):
        return tuple(originals.get(id(each), each) for each in out)
    return originals.get(id(out), out)


def _laid_out_like(view: Tensor, operator: Operator) -> Tensor:
    """Strides decide those of the results, and with the gaps, which random number goes where."""
    like = _on_meta_device(view)
    if not operator.is_random or 0 in view.stride():
        like = torch.empty_like(like)
    return torch.empty_strided(like.shape, like.stride(), dtype=view.dtype, device=view.device)


def copies_of(tensors: Sequence[Tensor], unread: Sequence[Tensor] = ()) -> dict[int, Tensor]:
    """Whole copies of those that are sharded, by their ids. The `unread` ones are left blank."""
    blank = {id(t): torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in unread}
    read = {id(t): t for t in tensors if type(t) is ShardedTensor and id(t) not in blank}
    return blank | dict(
        zip(read, wholes([(t.memory, t.window) for t in read.values()]), strict=True)
    )


def write(target: ShardedTensor, whole: Tensor, stamp: int | None = None) -> None:
    """Every rank gives the same values, and keeps its own part."""
    if (partition := target.partition) is None:
        assert target.window is not None
        view, target = target.window, ShardedTensor(target.memory)
        base = target.full_tensor()
        view.on(base).copy_(whole)
        partition, whole = target.memory.partition, base
    on_parts(
        operator_for(torch.ops.aten.copy_.default), (target, whole), {}, partition, stamp=stamp
    )
