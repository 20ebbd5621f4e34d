"""`plain.data = sharded`. torch would give the plain tensor the wrapper's memory, which is none."""

from __future__ import annotations

import functools

from torch import Tensor

from .._compat import subclass
from .._errors import refusal
from .aliases import shared_whole
from .partition import Window
from .tensor import ShardedTensor


@functools.cache
def watch_assignments() -> object:
    """The hook lasts as long as the result does."""
    return subclass.before_data_is_set(_give_it_the_whole)


def _give_it_the_whole(target: Tensor, source: Tensor) -> None:
    if type(source) is not ShardedTensor or type(target) is ShardedTensor:
        return
    blocks = source.memory.partition.store.layout.channel.sets.values()
    weights = (weight for each in blocks for weight in each.weights.module.parameters())
    is_weight = any(getattr(weight, "memory", None) is source.memory for weight in weights)
    plain = None if is_weight else shared_whole(source.memory, source.window)
    if plain is None or Window.of(plain) != Window.of(source):  # It lies in a flat buffer.
        raise refusal(
            f"an expert's tensor of the shape {tuple(source.shape)}",
            "a plain tensor is to share its memory through `.data`, and no rank has all of that",
            "Assign its `full_tensor()`, which is a copy, or share the parameter itself",
        )
    subclass.give_memory(source, plain)
