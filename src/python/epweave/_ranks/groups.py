"""Opens process groups, and breaks one on which ranks would wait for ever."""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._compat.torch import devices_of, timeout_of
from .._errors import refusal

_UNUSED_TAG = 1 << 30


def own_group(
    groups: Sequence[Sequence[int]], timeout: timedelta | None, backend: str | None = None
) -> dist.ProcessGroup:
    _pause_at_exit()
    timeout = timeout or timeout_of(dist.group.WORLD)  # New groups do not inherit it.
    partition = [list(ranks) for ranks in groups]
    make: Any = dist.new_subgroups_by_enumeration
    try:
        group: dist.ProcessGroup = make(partition, timeout=timeout, backend=backend)[0]
    except RuntimeError as error:
        if backend != "gloo":
            raise
        raise refusal(
            "parallelize",
            f"the ranks could not connect over gloo, which carries their headers ({error})",
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines; gloo does "
            "not read NCCL_SOCKET_IFNAME",
        ) from error
    return group


@functools.cache
def _pause_at_exit() -> None:
    """A gloo worker needs the GIL to let go of a finished collective's tensors, and aborts the
    process if Python is shutting down by then. A model keeps its groups and their workers alive
    past `destroy_process_group`, and nothing tells when they are idle, so they get a moment.
    """
    atexit.register(time.sleep, 0.1)


def abort(group: Any) -> None:
    """Ends what this rank waits for on `group`, with an error. Any thread may call this."""
    if any(device.type != "cpu" for device in devices_of(group)):
        group.abort()
    if group.size() > 1 and any(device.type == "cpu" for device in devices_of(group)):
        with contextlib.suppress(RuntimeError):  # Gloo closes all its connections on a timeout.
            peer = (group.rank() + 1) % group.size()
            waiting = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
            waiting.wait(timedelta(milliseconds=1))


def reopened(group: dist.ProcessGroup, timeout: timedelta | None) -> dist.ProcessGroup:
    """Only the ranks of `group` call this."""
    ranks = dist.get_process_group_ranks(group)
    new: dist.ProcessGroup = dist.new_group(ranks, timeout, use_local_synchronization=True)
    return new
