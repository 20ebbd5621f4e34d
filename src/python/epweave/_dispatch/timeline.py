"""One exchange's passages through the launch boundary: forward, and later backward."""

from __future__ import annotations

import torch

from .._launch import LaunchBoundary, LaunchCall

WAIT, DISPATCH, COMPUTE, COMBINE = STAGES = ("wait", "dispatch", "compute", "combine")


class Timeline:
    def __init__(self, boundary: LaunchBoundary, call: LaunchCall) -> None:
        self.boundary = boundary
        self.call = call

    @property
    def is_dumped(self) -> bool:
        """A dump goes by owners and needs each expert's own rows, so no shortcut is taken."""
        return self.call.observer is not None and self.call.observer.wants_tensors

    def enter(self, stage: str, expert: int | None = None, rows: int = 0, size: int = 0) -> None:
        if self.call.observer is not None:
            self.call.observer.enter(stage, expert, rows, size)

    def begin_backward(self, device: torch.device, serial: int) -> None:
        """Backward spans several autograd nodes, so the last of them completes `call`."""
        self.call = self.boundary.launch("backward", device)
        if self.call.observer is not None:
            self.call.observer.note(serial)


class Untimed(Timeline):
    """For a transfer that is part of a launch whose backward another one opens and completes."""

    def __init__(self) -> None:
        self.call = LaunchCall(None, None, None)

    def begin_backward(self, device: torch.device, serial: int) -> None:
        pass
