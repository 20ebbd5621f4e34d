"""What the tools share: a place at the launch boundary, and a schedule of windows."""

from __future__ import annotations

import abc
import os
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

import torch.distributed as dist

from .. import _launch

Self = TypeVar("Self", bound="Session")


class Session(abc.ABC):
    """Each cycle skips `wait` steps, discards `warmup`, and keeps a window of `active`.

    There are `repeat` cycles, or with 0 no end of them. Without `active`, the window stays open.
    """

    name: str
    captures_warmup: bool

    def __init__(
        self,
        folder: str | os.PathLike[str],
        wait: int,
        warmup: int,
        active: int | None,
        repeat: int,
    ) -> None:
        counts = {"wait": (wait, 0), "warmup": (warmup, 0), "repeat": (repeat, 0)}
        for key, (value, least) in (
            counts | {"active": (1 if active is None else active, 1)}
        ).items():
            if type(value) is not int or value < least:
                raise ValueError(
                    f"{self.name}: {key} is a whole number from {least}, not {value!r}."
                )
        self.folder = Path(folder).absolute()
        self.capturing = False
        self._schedule = wait, warmup, active, repeat
        self._step = 0
        self._rank, self._world = 0, 1
        self._window: int | None = None  # The open window's cycle.
        self._state = "new"

    def step(self) -> None:
        """Says that a step has ended."""
        if self._state != "open":
            raise RuntimeError(f"{self.name}: call step() inside its `with` block.")
        self._step += 1
        self._follow_schedule()

    def __enter__(self: Self) -> Self:
        if self._state == "closed":
            raise RuntimeError(f"This {self.name} has ended. Make a new one.")
        _launch.attach(self)
        self._state = "open"
        if dist.is_available() and dist.is_initialized():
            self._rank, self._world = dist.get_rank(), dist.get_world_size()
        try:
            self._follow_schedule()
        except BaseException:
            self._detach()
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._detach()
        if self._window is not None:
            self._window = None
            self._close_window(failed=kind is not None)

    def _detach(self) -> None:
        self._state, self.capturing = "closed", False
        _launch.detach(self)

    def _follow_schedule(self) -> None:
        wait, warmup, active, repeat = self._schedule
        cycle, at = (
            (0, self._step) if active is None else divmod(self._step, wait + warmup + active)
        )
        running = not repeat or cycle < repeat
        window = cycle if running and at >= wait + warmup else None
        self.capturing = window is not None or (self.captures_warmup and running and at >= wait)
        if window != self._window:
            previous, self._window = self._window, window
            if previous is not None:
                self._close_window(failed=False)
            if window is not None:
                self._open_window()

    @abc.abstractmethod
    def open_call(
        self, boundary: _launch.LaunchBoundary, direction: str, arguments: tuple[Any, ...]
    ) -> _launch.LaunchCall: ...

    @abc.abstractmethod
    def _open_window(self) -> None: ...

    @abc.abstractmethod
    def _close_window(self, *, failed: bool) -> None: ...
