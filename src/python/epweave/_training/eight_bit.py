"""Lets the optimizers of bitsandbytes step on this rank's parts. It is not imported here.

Their kernels treat each block of 256 elements alone. A weight whose parts do not end at the edges
of blocks is gathered for its update, as for any operation without a rule.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._sharding import foreach
from .._sharding.execution import Args, Kwargs, Writing, mapped, operator_for, stamp_for
from .._sharding.partition import Partition
from .._sharding.tensor import ShardedTensor, held_as

_BLOCK = 256
_KERNELS = ("optimizer_update_32bit", "optimizer_update_8bit_blockwise")


def is_of_bitsandbytes(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("bitsandbytes.optim.")


def shard_state(optimizer: Any) -> None:
    """Before a step. The library makes and loads some of its state whole."""
    _add_rules()
    if not optimizer.initialized:
        optimizer.check_overrides()
    for number, group in enumerate(optimizer.param_groups):
        for at, parameter in enumerate(group["params"]):
            if type(parameter) is not ShardedTensor or parameter.grad is None:
                continue
            if not (state := optimizer.state[parameter]):
                # Paged memory would be of the whole size, and is never freed.
                is_paged, optimizer.is_paged = optimizer.is_paged, False
                optimizer.init_state(group, parameter, number, at)
                optimizer.is_paged = is_paged
            for name, partition in _partitions(parameter).items():
                if name in state and partition is not None:
                    state[name] = held_as(state[name], partition)


def _partitions(parameter: ShardedTensor) -> dict[str, Partition | None]:
    """By the names of the state, which are those of the kernels' arguments too."""
    own = parameter.memory.partition
    blocks = _of_blocks(own, parameter.shape)
    return dict.fromkeys(("p", "g", "state1", "state2"), own) | {
        "absmax1": blocks,
        "absmax2": blocks,
    }


@functools.lru_cache(maxsize=4096)
def _of_blocks(partition: Partition, shape: Sequence[int]) -> Partition | None:
    """Who holds each block's scale."""
    if partition.dims != (-len(shape),):
        return None if partition.dims else partition
    row, parts = math.prod(shape[1:]), partition.parts
    if any(start * row % _BLOCK for part in parts if part for start, _ in part[0]):
        return None
    blocks = [
        part and (tuple((a * row // _BLOCK, -(-b * row // _BLOCK)) for a, b in part[0]),)
        for part in parts
    ]
    return Partition(partition.store, partition.ranks, (-1,), blocks)


@functools.cache
def _add_rules() -> None:
    for kernel in filter(None, (getattr(torch.ops.bitsandbytes, name, None) for name in _KERNELS)):
        foreach.SPECIAL[kernel] = foreach.SPECIAL[kernel.default] = _update


def _update(function: Any, args: Args, kwargs: Kwargs) -> Any:
    operator = operator_for(getattr(function, "default", function))
    given = operator.given(args, kwargs)
    sharded = {name: value for name, value in given.items() if type(value) is ShardedTensor}
    wanted = _partitions(given["p"]) if "p" in sharded else {}
    if (
        given.get("max_unorm")  # It scales by the norm of the whole update.
        or sharded.keys() != {name for name in wanted if given.get(name) is not None}
        or any(t.window is not None or t.partition is not wanted[n] for n, t in sharded.items())
    ):
        return function(*args, **kwargs)
    with Writing(list(sharded.values()), stamp_for(operator, args, kwargs)):
        if given["p"].part.numel():
            args, kwargs = mapped(lambda tensor: tensor.part, args, kwargs, ShardedTensor)
            function(*args, **kwargs)
    return None
