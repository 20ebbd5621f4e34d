"""Puts the ranks' experts back together under the keys and shapes of the original model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._channel import Channel, Header
from ._parallel_model import ParallelModel
from ._replicas import as_bytes


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The unsharded model's state dict, as CPU copies, on rank 0. Other ranks get an empty one.

    Every rank calls this.
    """
    return dict(gather_state(model))


def gather_state(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields one whole tensor at a time on the first rank. Every rank must exhaust it."""
    layout, sets = ParallelModel.of(model)
    channel = layout.channel
    shares = {id(share.tensor): share for s in sets for share in s.weights.shares()}
    state = model.state_dict(keep_vars=True)
    # For each key: its shape and dtype, whose rows it has, and the whole that it is a slice of.
    mine = {
        key: (tuple(value.shape), value.dtype, *shares[id(value)][2:])
        for key, value in state.items()
        if id(value) in shares
    }
    private = [(list(state), mine), *[None] * (channel.size - 1)]
    told = channel.meet(Header("full_state_dict"), private).private
    if channel.ranks[0] != dist.get_global_rank(layout.data, 0):
        return  # Another expert group has the same weights.
    if channel.rank > 0:
        wanted = channel.meet(Header("full_state_dict"), [None] * channel.size).private[0]
        for key in wanted:
            sent = as_bytes(state[key].detach().cpu().contiguous())
            dist.send(sent, channel.ranks[0], group=channel.control)
        return

    keys = _merged([order for order, _ in told])
    held = [theirs for _, theirs in told]
    asks = [[key for key in keys if key in theirs and 0 not in theirs[key][0]] for theirs in held]
    channel.meet(Header("full_state_dict"), asks)
    for key in keys:
        holders = [(rank, theirs[key]) for rank, theirs in enumerate(held) if key in theirs]
        if holders:
            yield key, _assemble(channel, state.get(key), holders)
        elif key in state:
            yield key, _copied(state[key])


def _assemble(channel: Channel, own: Any, holders: list[tuple[int, Any]]) -> Tensor:
    whole = None
    for rank, (shape, dtype, experts, full_shape, rows) in holders:
        part: Tensor = _copied(own) if rank == 0 else torch.empty(shape, dtype=dtype, device="cpu")
        if rank > 0 and part.numel():
            dist.recv(as_bytes(part), channel.ranks[rank], group=channel.control)
        if full_shape is None:
            return part
        if whole is None:
            whole = part.new_empty(full_shape)
        for at, expert in enumerate(experts):
            whole[expert * rows : (expert + 1) * rows] = part[at * rows : (at + 1) * rows]
    assert whole is not None
    return whole


def _copied(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _merged(orders: list[list[str]]) -> list[str]:
    """All ranks' keys, each rank's own experts following the common key that precedes them."""
    common = set(orders[0]).intersection(*orders)
    following: dict[str | None, list[str]] = {}
    for order in orders:
        last = None
        for key in order:
            if key in common:
                last = key
            else:
                following.setdefault(last, []).append(key)
    merged = following.get(None, [])
    for key in orders[0]:
        if key in common:
            merged += [key, *following.get(key, [])]
    return list(dict.fromkeys(merged))
