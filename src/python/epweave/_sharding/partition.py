"""Which rank holds which elements of a tensor, and what that means for a view of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .store import Store

Runs = tuple[tuple[int, int], ...]  # Ascending ranges of indices along one dimension.
Part = tuple[Runs, ...] | None  # For each split dimension. None for a rank that holds nothing.


class Window(NamedTuple):
    """A view of a contiguous tensor, as `as_strided` takes it."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Window:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def on(self, base: Tensor) -> Tensor:
        return base.as_strided(self.size, self.stride, base.storage_offset() + self.offset)

    def over(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
        """As `on`, with the offset counted from the start of the storage."""
        empty = torch.empty(0, dtype=dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.size, self.stride)


class Partition:
    """Holder h, whose rank in the world is `ranks[h]`, has the elements that `parts[h]` lists.

    `dims` count from the end, so that they keep their meaning under broadcasting. With none, one
    holder has the whole. Equal partitions are one object.
    """

    store: Store
    ranks: tuple[int, ...]
    dims: tuple[int, ...]
    parts: tuple[Part, ...]
    holder: int  # This rank.
    code: int  # The same on every rank.

    def __new__(
        cls, store: Store, ranks: Sequence[int], dims: Sequence[int], parts: Sequence[Part]
    ) -> Partition:
        ranks, dims, parts = tuple(ranks), tuple(dims), tuple(parts)
        self = store.partitions.get((ranks, dims, parts))
        if self is None:
            self = store.partitions[ranks, dims, parts] = super().__new__(cls)
            self.store, self.ranks, self.dims, self.parts = store, ranks, dims, parts
            self.holder = ranks.index(store.rank)
            self.code = hash((dims, *(-1 if part is None else part for part in parts)))
        return self

    def __deepcopy__(self, _: Any) -> Partition:
        return self

    def along(self, dims: Sequence[int]) -> Partition:
        return Partition(self.store, self.ranks, dims, self.parts)

    @property
    def own(self) -> Part:
        return self.parts[self.holder]

    @functools.cached_property
    def holders(self) -> list[int]:
        """Those that have any element."""
        return [h for h, part in enumerate(self.parts) if part is not None and all(part)]

    def shape_of(self, shape: Sequence[int], holder: int) -> tuple[int, ...]:
        """That of a holder's part of a tensor of this shape."""
        if (part := self.parts[holder]) is None:
            return (0,)
        lengths = list(shape)
        for dim, runs in zip(self.dims, part, strict=True):
            lengths[dim] = sum(stop - start for start, stop in runs)
        return tuple(lengths)

    def cut(self, whole: Tensor, holder: int) -> Tensor:
        """A holder's part, which may be a view. Dimensions that would broadcast are left alone."""
        if (part := self.parts[holder]) is None:
            return whole.new_empty(0)
        for dim, runs in zip(self.dims, part, strict=True):
            if -dim <= whole.dim() and whole.shape[dim] != 1:
                pieces = [whole.narrow(dim, a, b - a) for a, b in runs or [(0, 0)]]
                whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
        return whole

    def boxes(self, shape: Sequence[int], holder: int) -> Iterator[tuple[Any, Any]]:
        """A holder's part as blocks: the slices of each in the whole, and in the part."""
        if holder not in self.holders:
            return
        everything = [slice(0, length) for length in shape]
        found = [(everything, everything)]
        for dim, runs in zip(self.dims, self.parts[holder] or (), strict=True):
            at, pairs = 0, []
            for start, stop in runs:
                pairs.append((slice(start, stop), slice(at, at + stop - start)))
                at += stop - start
            found = [
                (_replaced(there, dim, outer), _replaced(here, dim, inner))
                for there, here in found
                for outer, inner in pairs
            ]
        yield from ((tuple(there), tuple(here)) for there, here in found)

    def place(self, whole: Tensor, holder: int, part: Tensor) -> None:
        for there, here in self.boxes(whole.shape, holder):
            whole[there] = part[here]


def runs_of(indices: Iterable[int], width: int = 1) -> Runs:
    """Index i stands for the `width` indices from i * width."""
    runs: list[tuple[int, int]] = []
    for start in (index * width for index in indices):
        first = runs.pop()[0] if runs and runs[-1][1] == start else start
        runs.append((first, start + width))
    return tuple(runs)


def sliced(runs: Runs, first: int, count: int) -> Runs:
    """The `count` indices of `runs` from its `first`."""
    kept, at = [], 0
    for start, stop in runs:
        low, high = max(start, start + first - at), min(stop, start + first + count - at)
        kept += [(low, high)] if low < high else []
        at += stop - start
    return tuple(kept)


def _replaced(values: list[slice], at: int, value: slice) -> list[slice]:
    copy = list(values)
    copy[at] = value
    return copy


class View(NamedTuple):
    partition: Partition
    windows: tuple[Window | None, ...]  # By holder, on its part of the base.


class _Digit(NamedTuple):
    """A split dimension of the base, or the neighbouring dimensions between two of those."""

    stride: int
    length: int
    split: int | None  # Its place in `Partition.dims`.


def view_of(partition: Partition, shape: tuple[int, ...], window: Window) -> View | None:
    """How a view of a tensor is held. None if a holder's part of it is no view of its own part."""
    return partition.store.view_of(partition, shape, window)


def find_view(partition: Partition, shape: tuple[int, ...], window: Window) -> View | None:
    if 0 in window.size:
        return None
    digits: list[_Digit] = []
    for dim in range(-1, -len(shape) - 1, -1):
        split = partition.dims.index(dim) if dim in partition.dims else None
        stride, length = math.prod(shape[len(shape) + dim + 1 :]), shape[dim]
        if split is None and digits and digits[-1].split is None:
            stride, length = digits[-1].stride, length * digits.pop().length
        digits.append(_Digit(stride, length, split))

    # For each digit: where the view starts in it, and the view's dimensions with their steps.
    starts = [window.offset // digit.stride % digit.length for digit in digits]
    steps: list[dict[int, int]] = [{} for _ in digits]
    for dim, (length, stride) in enumerate(zip(window.size, window.stride, strict=True)):
        if length > 1 and stride:
            at = max(n for n, digit in enumerate(digits) if digit.stride <= stride)
            if stride % digits[at].stride:
                return None
            steps[at][dim] = stride // digits[at].stride
    for digit, start, along in zip(digits, starts, steps, strict=True):
        last = start + sum((window.size[dim] - 1) * step for dim, step in along.items())
        if last >= digit.length or (digit.split is not None and len(along) > 1):
            return None

    kept = (along for digit, along in zip(digits, steps, strict=True) if digit.split is not None)
    dims = sorted(dim for along in kept for dim in along)
    try:
        held = [_held(part, window, digits, starts, steps) for part in partition.parts]
    except _Scattered:
        return None
    parts = [each and tuple(each[0][dim] for dim in dims) for each in held]
    from_end = [dim - len(window.size) for dim in dims]
    windows = tuple(each and each[1] for each in held)
    return View(Partition(partition.store, partition.ranks, from_end, parts), windows)


class _Scattered(Exception):
    pass


def _held(
    part: Part,
    window: Window,
    digits: Sequence[_Digit],
    starts: Sequence[int],
    steps: Sequence[dict[int, int]],
) -> tuple[dict[int, Runs], Window] | None:
    """One holder's runs along the view's dimensions, and where they lie in its part."""
    if part is None:
        return None
    size, stride, offset, unit = list(window.size), [0] * len(window.size), 0, 1
    found = {}
    for digit, first, strides in zip(digits, starts, steps, strict=True):
        length, start, along = digit.length, first, strides
        if digit.split is not None:
            dim, step = next(iter(along.items()), (None, 1))
            count = 1 if dim is None else size[dim]
            runs, places = _among(part[digit.split], start, step, count)
            if not places:
                return None
            length, start = sum(b - a for a, b in part[digit.split]), places.start
            if dim is not None:
                found[dim], size[dim] = runs, len(places)
            along = {} if dim is None else {dim: places.step}
        offset += start * unit
        for dim, step in along.items():
            stride[dim] = step * unit
        unit *= length
    return found, Window(tuple(size), tuple(stride), offset)


def _among(runs: Runs, start: int, step: int, count: int) -> tuple[Runs, range]:
    """Which of `count` evenly spaced indices are in `runs`, and at which places there."""
    found: list[tuple[int, int]] = []
    pieces, at = [], 0
    for low, high in runs:
        first, stop = max(0, -((start - low) // step)), min(count, -((start - high) // step))
        if first < stop:
            place = at + start + first * step - low
            pieces.append(range(place, place + (stop - first) * step, step))
            found.append((found.pop()[0] if found and found[-1][1] == first else first, stop))
        at += high - low
    total = sum(map(len, pieces))
    if total < 2:
        return tuple(found), pieces[0] if pieces else range(0)
    gap = (pieces[-1][-1] - pieces[0][0]) // (total - 1)
    places, at = range(pieces[0][0], pieces[0][0] + total * gap, gap), 0
    for piece in pieces:
        if piece != places[at : at + len(piece)]:
            raise _Scattered
        at += len(piece)
    return tuple(found), places
