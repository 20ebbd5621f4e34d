"""Remembers what the probes that decide only speed have said. Any doubt is a no."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from .probe_modules import structure_key
from .safety import Safety

_MOST_OUTLINES = 8


class Shortcuts:
    """One set's. Modules that are alike share a verdict, also across a model's sets."""

    def __init__(self, safety: Safety, findings: dict[Hashable, Any]) -> None:
        self._safety, self._findings = safety, findings
        self._known: dict[Hashable, dict[Hashable, bool]] = {}  # By the settings' outline.

    def allow(
        self, question: Hashable, module: nn.Module, probe: Callable[..., bool], *args: Any
    ) -> bool:
        """What `probe(*args)` says of `module` as things stand."""
        outline, question = self._safety.outline, (probe, question, module.training)
        if outline not in self._known and len(self._known) == _MOST_OUTLINES:
            return False  # A setting keeps changing.
        known = self._known.setdefault(outline, {})
        if (question, module) not in known:
            if (key := (question, outline, structure_key(module))) not in self._findings:
                try:
                    self._findings[key] = probe(*args)
                except Exception:
                    self._findings[key] = False
            known[question, module] = self._findings[key]
        return known[question, module]
