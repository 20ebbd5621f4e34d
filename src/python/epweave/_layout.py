"""The process groups that a parallel model uses. A mesh or a plan supplies its own `Layout`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ._channel import Channel
from ._errors import refusal


@dataclass(frozen=True)
class Layout:
    channel: Channel  # The ranks that together hold one copy of every expert.
    replicas: dist.ProcessGroup | None  # The ranks that hold the same experts as this one.
    data: dist.ProcessGroup  # The ranks with the same dense weights, whose losses are averaged.


# Groups cost sockets and threads, so models share them for as long as the world lasts.
_layouts: weakref.WeakKeyDictionary[Any, dict[Any, Layout]] = weakref.WeakKeyDictionary()


def world_layout(ep_size: int | None, timeout: timedelta | None) -> Layout:
    """Cuts the world into expert groups of `ep_size` neighbouring ranks. Collective."""
    if not dist.is_initialized():
        raise refusal(
            "parallelize",
            "torch.distributed is not initialised",
            "Start the script with torchrun and call torch.distributed.init_process_group() first",
        )
    world = dist.get_world_size()
    size = world if ep_size is None else ep_size
    if not isinstance(size, int) or size < 1 or world % size:
        raise refusal(
            "parallelize",
            f"ep_size={ep_size!r} does not divide the world of {world} ranks",
            "Choose one of " + ", ".join(str(n) for n in range(1, world + 1) if world % n == 0),
        )
    everyone: Any = dist.group.WORLD
    known = _layouts.setdefault(everyone, {})
    if (size, timeout) not in known:
        groups = [range(start, start + size) for start in range(0, world, size)]
        peers = [range(start, world, size) for start in range(size)]
        known[size, timeout] = Layout(
            open_channel(groups, timeout),
            own_group(peers, timeout) if size < world else None,
            own_group([range(world)], timeout),
        )
    return known[size, timeout]


def open_channel(groups: Sequence[Sequence[int]], timeout: timedelta | None) -> Channel:
    """Opens this rank's channel. Every rank of the world must list all the expert groups.

    The groups are new ones: DDP and FSDP2 issue collectives from gradient hooks, in an order
    that differs between ranks relative to ours.
    """
    rows = own_group(groups, timeout)
    on_gloo = dist.get_backend(rows) == "gloo"
    return Channel(rows, rows if on_gloo else own_group(groups, timeout, "gloo"))


def own_group(
    groups: Sequence[Sequence[int]], timeout: timedelta | None, backend: str | None = None
) -> dist.ProcessGroup:
    group: dist.ProcessGroup
    group, _ = dist.new_subgroups_by_enumeration(  # type: ignore[no-untyped-call, unused-ignore]
        [list(ranks) for ranks in groups], timeout=timeout or _world_timeout(), backend=backend
    )
    return group


def _world_timeout() -> timedelta | None:
    """What the user gave `init_process_group`, which new groups do not inherit."""
    world: Any = dist.group.WORLD
    try:
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None
    return timeout
