"""Runs work once, after everything else in the outermost backward pass."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .._compat.torch import after_backward
from .._compat.training import backward_pass_id, running_node

_lock = threading.Lock()  # Autograd has a thread for each device.
_queued: dict[int, dict[int, Work]] = {}  # By backward pass.


class Work(NamedTuple):
    finish: Callable[[], None]
    abandon: Callable[[], None]  # In its place, if the pass raises.


def at_end_of_backward(order: int, work: Work) -> bool:
    """Work that is asked for twice runs once. `order` keeps several models' alike on all ranks.

    Returns whether this is the first time in this pass.
    """
    current = backward_pass_id()
    if current < 0:
        return False
    with _lock:
        if current not in _queued:
            _queued[current] = {}
            finish = functools.partial(_finish, current)
            # Autograd drops its callbacks when the pass ends, also if that is by an error.
            weakref.finalize(finish, _abandon, current).atexit = False
            # Queued again from the queue, which puts it behind DDP's and FSDP2's.
            after_backward(functools.partial(after_backward, finish))
        is_new = order not in _queued[current]
        _queued[current][order] = work
    return is_new


def _abandon(ended: int) -> None:
    for work in _queued.pop(ended, {}).values():
        work.abandon()


def _finish(finished: int) -> None:
    works = sorted(_queued.pop(finished, {}).items())
    outer = running_node()
    if outer is None:
        for _, work in works:
            work.finish()
        return

    # Reentrant checkpointing started this pass from a node of another, which is still running.
    def hand_over(*_: Any) -> None:
        while works:
            at_end_of_backward(*works.pop())

    outer.register_hook(hand_over)
