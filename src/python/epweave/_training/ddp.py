"""Works out what DistributedDataParallel will do in the next backward pass."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from .._compat.torch import running_ddp
from .wrappers import reduced_by


class DdpWatch:
    def __init__(self) -> None:
        self._ddp: weakref.ref[Any] | None = None  # What the last forward pass came through.
        self._armed = False  # Whether that asked for a reduction, which has yet to come.

    def __deepcopy__(self, _: Any) -> DdpWatch:
        return DdpWatch()

    def note_forward(self) -> None:
        ddp = running_ddp()
        if ddp is not None:
            self._ddp = weakref.ref(ddp)
            self._armed = self._armed or ddp.require_backward_grad_sync
        elif not self._armed:
            self._ddp = None

    def _last(self) -> Any:
        return self._ddp and self._ddp()

    @property
    def defers(self) -> bool:
        """Whether backward is running inside DDP's `no_sync`."""
        ddp = self._last()
        return ddp is not None and not self._armed and not ddp.require_backward_grad_sync

    def note_backward(self) -> tuple[list[nn.Parameter], bool]:
        """The parameters to leave to DDP, and whether it has surely averaged them by now.

        After a forward pass in `no_sync`, that is for its caller to say, as a pipeline does.
        """
        ddp, armed = self._last(), self._armed
        if armed:
            self._ddp, self._armed = None, False
        if ddp is None:
            return [], False
        return reduced_by(ddp), armed and ddp.require_backward_grad_sync
