"""Runs work once, after everything else in the outermost backward pass."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from .._compat.torch import after_backward
from .._compat.training import backward_pass_id, running_node

_lock = threading.Lock()  # Autograd has a thread for each device.
_queued: dict[int, dict[int, Callable[[], None]]] = {}  # By backward pass.


def at_end_of_backward(order: int, work: Callable[[], None]) -> bool:
    """Work that is asked for twice runs once. `order` keeps several models' alike on all ranks.

    Returns whether this is the first time in this pass.
    """
    current = backward_pass_id()
    if current < 0:
        return False
    with _lock:
        if current not in _queued:
            _queued[current] = {}
            # Queued again from the queue, which puts it behind DDP's and FSDP2's.
            after_backward(lambda: after_backward(lambda: _finish(current)))
        is_new = order not in _queued[current]
        _queued[current][order] = work
    return is_new


def forget_failed_passes() -> None:
    """A backward pass that raises never ends."""
    if backward_pass_id() < 0:
        _queued.clear()


def _finish(finished: int) -> None:
    works = sorted(_queued.pop(finished, {}).items())
    outer = running_node()
    if outer is None:
        for _, work in works:
            work()
        return

    # Reentrant checkpointing started this pass from a node of another, which is still running.
    def hand_over(*_: Any) -> None:
        while works:
            at_end_of_backward(*works.pop())

    outer.register_hook(hand_over)
