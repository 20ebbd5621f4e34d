"""Refuses a stacked weight that was swapped for one of another length, such as the whole."""

from __future__ import annotations

from typing import Any

from .._compat.torch import own_buffers, own_parameters
from .._dispatch.stacked_set import StackedSet


class LengthCheck:
    """Runs on every call, so it looks closely only when some shape has changed."""

    def __init__(self, expert_set: StackedSet) -> None:
        self._set = expert_set
        self._tables: list[dict[str, Any]] = []
        self._shapes: list[Any] | None = None

    def __call__(self) -> None:
        if self._shapes != self._read():
            expert_set = self._set
            with expert_set.channel.sharing_errors(expert_set.label):
                expert_set.weights.check_lengths()
            modules = expert_set.weights.module.modules()
            self._tables = [own(m) for m in modules for own in (own_parameters, own_buffers)]
            self._shapes = self._read()

    def _read(self) -> list[Any]:
        return [t.shape for table in self._tables for t in table.values() if t is not None]
