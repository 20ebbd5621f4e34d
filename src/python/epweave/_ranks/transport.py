"""Carries rows between the ranks of a group. Only this chooses between sockets and the group."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from .._compat.torch import timeout_of
from . import groups, sockets


class Transport:
    def __init__(self, group: dist.ProcessGroup, control: dist.ProcessGroup) -> None:
        """`control` has the same ranks, on gloo. Collective."""
        self.group, self._control = group, control
        self.is_broken = False  # It may have lost or left over some bytes.
        # Not the headers' own, or an error's text could be read as rows.
        self._sockets = sockets.connect(control)

    @property
    def is_one_machine(self) -> bool:
        return self._sockets is not None or self.group.size() == 1

    def all_to_all(
        self, inbox: Tensor, outbox: Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        """The boxes are contiguous bytes, and the sizes count along dimension 0. Collective."""
        if self._sockets is None or not outbox.is_cpu:
            dist.all_to_all_single(inbox, outbox, list(received), list(sent), group=self.group)
            return
        width = outbox.shape[1:].numel()
        sizes = ([rows * width for rows in each] for each in (received, sent))
        self._sockets.all_to_all(_memory_of(inbox), _memory_of(outbox), *sizes)

    def abort(self) -> None:
        """Ends what this rank waits for, with an error. Any thread may call this."""
        if self._sockets is not None:
            self._sockets.abort()
        groups.abort(self.group)

    def mend(self) -> None:
        """Collective."""
        self.group = groups.reopened(self.group, timeout_of(self._control))
        self._sockets, self.is_broken = sockets.connect(self._control), False


def _memory_of(box: Tensor) -> memoryview:
    return memoryview((ctypes.c_ubyte * box.numel()).from_address(box.data_ptr())).cast("B")
