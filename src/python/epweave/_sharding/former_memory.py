"""The memory that weights had before `parallelize`, which other tensors may still share."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from .._errors import refusal
from .aliases import Place, share
from .store import Memory

# By its first byte, the place that each weight has left.
_left: weakref.WeakKeyDictionary[UntypedStorage, dict[int, tuple[Place, weakref.ref[Memory]]]]
_left = weakref.WeakKeyDictionary()
_checked: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def note_leaving(memory: Memory, plain: Tensor) -> None:
    """Two weights that were one tensor stay equal.

    Other users are left behind: most are graphs and state dicts, and each step would gather.
    """
    if not plain.data_ptr():
        return
    storage, place = plain.untyped_storage(), Place.of(plain)
    first, reference = _left.setdefault(storage, {}).setdefault(
        place.span[0], (place, weakref.ref(memory))
    )
    if (twin := reference()) is not None and twin is not memory:
        if twin.buffer is None:
            share(twin, first.on(storage))
        share(memory, plain)


def check_not_left_behind(optimizer: Optimizer) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]] if _left else []
    if _checked.get(optimizer, 0) == len(parameters):
        return
    for plain in (p.data for p in parameters if p.layout == torch.strided):
        if type(plain) is not Tensor:
            continue
        start, stop = Place.of(plain).span
        for place, memory in _left.get(plain.untyped_storage(), {}).values():
            if memory() is not None and start < place.span[1] and place.span[0] < stop:
                raise refusal(
                    type(optimizer).__name__,
                    "it steps a tensor that shared an expert's memory before that was sharded, "
                    "so the expert would not follow",
                    "Make a flat buffer after calling parallelize, and give an expert that starts "
                    "from another weight a clone of it",
                )
    _checked[optimizer] = len(parameters)
