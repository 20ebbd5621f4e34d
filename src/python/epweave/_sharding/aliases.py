"""Plain memory that a sharded tensor would share, as after `sharded.data = plain`.

No rank can share it, so the two are made equal before each use of the sharded one, and after each
write to it. That lasts while anything else uses the memory, which is nearly always not for long.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage, nn

from .._compat import subclass
from .._compat.torch import is_in_backward
from .._errors import refusal
from .partition import Partition, Window
from .reading import missing_operand, wholes
from .stamps import stamp_of
from .store import Memory

_BYTES_PER_LOOK = 1 << 12  # Copying so many takes about as long as one look at a buffer.
_FEW = 8  # So many buffers are looked at for each new alias, however small that is.


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a plain tensor lies in its storage. It does not count as a user of that."""

    dtype: torch.dtype
    window: Window

    @classmethod
    def of(cls, plain: Tensor) -> _Place:
        return cls(plain.dtype, Window.of(plain))

    def on(self, storage: UntypedStorage) -> Tensor:
        with torch.inference_mode(False):
            return self.window.over(storage, self.dtype)

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """In bytes. For a view with gaps it is only the first element, as others may fill them."""
        size, stride, offset = self.window
        count = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        count = count if count <= torch.Size(size).numel() else 1
        return offset * self.dtype.itemsize, (offset + count) * self.dtype.itemsize


@dataclasses.dataclass
class _Alias:
    place: _Place
    number: int
    stamps: tuple[int, int]  # Of the sharded side and the plain one, when they were last equal.
    agreed: tuple[int, int]  # Likewise, but only from a time at which every rank had those.
    # A single rank may have such a view, and cannot read while the others step on without it.
    is_from_before_sharding: bool = False


_numbers = itertools.count()  # Puts in order the making of aliases and the dropping of buffers.
# Storages that were written and then dropped. A peer that has not looked at its own since cannot
# give its part of that value, so they are kept until every rank has surely looked.
_spent: weakref.WeakKeyDictionary[Memory, tuple[int, UntypedStorage]] = weakref.WeakKeyDictionary()


class Buffer:
    """A storage, and the sharded tensors that would lie in it."""

    known: ClassVar[weakref.WeakValueDictionary[int, Buffer]] = weakref.WeakValueDictionary()
    bytes_since_look = 0

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = storage
        self.aliases: weakref.WeakKeyDictionary[Memory, _Alias] = weakref.WeakKeyDictionary()
        Buffer.known[id(storage)] = self

    def refresh(self, memory: Memory, *, is_at_edge: bool = False) -> None:
        store = memory.partition.store
        with store.settling:
            if not self.release_if_dropped() and memory in self.aliases:
                is_early = is_in_backward() or (  # A gradient is not finished until its pass ends.
                    store.is_stepping and self.aliases[memory].is_from_before_sharding
                )
                self._update(memory, may_gather=is_at_edge or not is_early)

    def release_if_dropped(self) -> bool:
        if subclass.tensors_on(self.storage) or self._has_overlaps():
            return False
        memories = [*self.aliases]
        for memory in memories:
            self._update(memory, may_gather=False)
        for memory in memories:
            alias, memory.buffer = self.aliases.pop(memory), None
            if alias.stamps != alias.agreed:
                _spent[memory] = next(_numbers), self.storage
        return True

    def _has_overlaps(self) -> bool:
        spans = sorted(alias.place.span for alias in self.aliases.values())
        return any(start < stop for (_, stop), (start, _) in itertools.pairwise(spans))

    def _update(self, memory: Memory, *, may_gather: bool) -> None:
        alias = self.aliases.pop(memory)  # Reading the weight leads here again.
        plain = alias.place.on(self.storage)
        stamp = stamp_of(plain)
        is_changed, is_written = memory.stamp != alias.stamps[0], stamp != alias.stamps[1]
        if is_changed and is_written:
            memory.buffer = None
            raise refusal(
                f"a sharded tensor of the shape {memory.shape}",
                "it shares memory with another tensor through `.data`, and both were changed in "
                "one operation or step, which the ranks cannot merge",
                "Use copy_ or assign a clone. To tie two weights, share the parameter itself",
            )
        try:
            if is_written:
                _take_in(memory, alias, plain, stamp)
            elif is_changed and may_gather:
                _warn_of_gathering()
                plain.copy_(wholes([(memory, None)])[0])
                alias.stamps = alias.agreed = memory.stamp, stamp_of(plain)
        finally:
            self.aliases[memory] = alias


def _take_in(memory: Memory, alias: _Alias, plain: Tensor, stamp: int) -> None:
    partition = memory.partition
    memory.begin_write()
    if partition.own is not None:
        with torch.inference_mode():  # The part may have been made in that mode.
            memory.local.copy_(partition.cut(plain, partition.holder))
    # A value that is put back gets its name back, since a peer may not have looked in between.
    memory.end_write(alias.agreed[0] if stamp == alias.agreed[1] else stamp)
    alias.stamps, memory.sides = (memory.stamp, stamp), ()
    storage = weakref.ref(plain.untyped_storage())
    memory.recipe = functools.partial(_part_of, storage, alias.place, stamp, partition)
    partition.store.young.add(memory)
    # Every rank made this write, and so had looked at the buffers before it made the alias.
    for earlier in [m for m, (number, _) in _spent.items() if number < alias.number]:
        del _spent[earlier]


def _part_of(storage: Any, place: _Place, stamp: int, partition: Partition, holder: int) -> Tensor:
    if (alive := storage()) is None or stamp_of(plain := place.on(alive)) != stamp:
        missing_operand()
    return partition.cut(plain, holder).clone(memory_format=torch.contiguous_format)


@functools.cache
def _warn_of_gathering() -> None:
    if not torch.distributed.get_rank():
        logging.getLogger("epweave").warning(
            "A tensor that shares an expert's memory, as through `.data`, is still in use, so the "
            "experts are gathered into it after each change, which is slow. Use copy_ instead."
        )


def share(
    memory: Memory,
    plain: Tensor,
    stamp: int | None = None,
    *,
    is_from_before_sharding: bool = False,
) -> None:
    """`plain` has the memory's whole value, and keeps it from now on. `stamp` is its own."""
    if not plain.data_ptr():
        return
    # Or a loop that assigns to every weight would keep them all whole.
    Buffer.bytes_since_look += plain.nbytes
    if Buffer.bytes_since_look >= _BYTES_PER_LOOK * (len(Buffer.known) - _FEW):
        Buffer.bytes_since_look = 0
        for buffer in [*Buffer.known.values()]:
            buffer.release_if_dropped()
    storage = plain.untyped_storage()
    memory.buffer = buffer = Buffer.known.get(id(storage)) or Buffer(storage)
    stamps = memory.stamp, stamp or stamp_of(plain)
    buffer.aliases[memory] = _Alias(
        _Place.of(plain), next(_numbers), stamps, stamps, is_from_before_sharding
    )


def share_if_used(memory: Memory, parameter: Tensor) -> None:
    """For one that is about to be sharded, and whose memory nothing else has, as a rule."""
    storage = parameter.untyped_storage()
    if subclass.tensors_on(storage) > 1 or id(storage) in Buffer.known:
        share(memory, parameter.data, is_from_before_sharding=True)


def shared_whole(memory: Memory, window: Window | None) -> Tensor:
    """A plain tensor that acts as if it had this memory."""
    memory.refresh()
    if memory.buffer is None:
        with torch.inference_mode(False):
            share(memory, whole := wholes([(memory, None)])[0])
    else:
        whole = memory.buffer.aliases[memory].place.on(memory.buffer.storage)
    if window and not whole.is_contiguous():
        raise refusal(
            f"a view of a sharded tensor of the shape {memory.shape}",
            "that was given a tensor with gaps or in another order as its `.data`",
            "Assign a contiguous clone",
        )
    return window.on(whole) if window else whole


def refresh_all(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if Buffer.known else ():
        if isinstance(memory := getattr(tensor, "memory", None), Memory):
            memory.refresh()


def refresh_weights(block: nn.Module) -> None:
    refresh_all(block.parameters())


@torch.compiler.disable
def update_aliases(*_: object) -> None:
    """For the edges of passes and steps, within which the parts are used directly."""
    for buffer in [*Buffer.known.values()] if Buffer.known else ():
        for memory in [*buffer.aliases]:
            buffer.refresh(memory, is_at_edge=True)


def after_step(*_: object) -> None:
    update_aliases()
    _spent.clear()
