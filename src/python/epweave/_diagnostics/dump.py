"""`epweave.dump`: saves the tensors that pass the launch boundary, and their gradients.

A tensor is named by whose batch it comes from and which expert it is for, and not by where it was
computed. So dumps of the same batches line up, whatever their EP size, placement and executor.
"""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._compat.torch import without_dispatch_modes
from .._dispatch.timeline import COMBINE, COMPUTE, DISPATCH
from .._errors import refusal
from .._launch import DIRECTIONS, LaunchBoundary, LaunchCall, Observer
from .session import Session

if TYPE_CHECKING:
    from .dump_window import DumpWindow

_STAGES = {"boundary": (DISPATCH, COMBINE), "task": (DISPATCH, COMPUTE, COMBINE)}
# A gradient goes the other way, so it is dispatched where its tensor was combined.
_BACKWARD_STAGES = {DISPATCH: COMBINE, COMBINE: DISPATCH}

ManifestEntry = dict[str, Any]
Pick = Callable[[Tensor], Tensor] | None


def dump(
    folder: str | os.PathLike[str],
    *,
    level: str = "task",
    layers: Iterable[str | int] | None = None,
    experts: Iterable[int] | None = None,
    stages: Iterable[str] | None = None,
    directions: Iterable[str] | None = None,
    ranks: Iterable[int] | None = None,
    max_bytes: int | None = 4 << 30,
    wait: int = 0,
    warmup: int = 0,
    active: int | None = None,
    repeat: int = 0,
) -> Dump:
    """A context that saves this rank's tensors to `folder`, for `python -m epweave compare`.

    Level "boundary" saves what enters and leaves a block's experts, and "task" adds each expert's
    own input and output. A layer is a pattern for a block's name, or a number in that name.
    """
    if level not in _STAGES:
        raise ValueError(f"{Dump.name}: level is one of {list(_STAGES)}, not {level!r}.")
    if max_bytes is not None and max_bytes < 0:
        raise ValueError(f"{Dump.name}: max_bytes cannot be negative.")
    filters = {
        "level": level,
        "layers": _listed("layers", layers, (str, int)),
        "experts": _listed("experts", experts, (int,)),
        "stages": _listed("stages", stages, (str,), _STAGES[level]),
        "directions": _listed("directions", directions, (str,), DIRECTIONS),
        "ranks": _listed("ranks", ranks, (int,)),
    }
    return Dump(filters, max_bytes, folder, wait, warmup, active, repeat)


def _listed(
    name: str, given: Any, kinds: tuple[type, ...], choices: tuple[str, ...] = ()
) -> list[Any] | None:
    if given is None:
        return None
    values = [given] if isinstance(given, str | int) else list(given)
    for value in values:
        if type(value) not in kinds or (choices and value not in choices):
            wanted = list(choices) or " or ".join(kind.__name__ for kind in kinds)
            raise ValueError(f"{Dump.name}: {name} takes {wanted}, not {value!r}.")
    return values


class _Recorder(Observer):
    def __init__(self, session: Dump, boundary: LaunchBoundary, direction: str) -> None:
        self._session = session
        self._boundary = boundary
        self._direction = direction
        self._place = session.place_of(boundary.metadata.graph.layer, direction)
        self.wants_tensors = session.wants_layer(self._place["layer"])
        self._taken: list[tuple[ManifestEntry, Tensor]] = []
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._hooks: list[Any] = []
        self.gradients: list[ManifestEntry] = []  # Their turn is that of the backward launch.

    def note(self, serial: int, loads: list[int] | None = None) -> None:
        key = self._boundary, serial
        if self._direction == "forward":
            self._session.awaiting_backward[key] = self.gradients
            return
        for entry in self._session.awaiting_backward.pop(key, ()):
            entry["turn"] = self._place["turn"]

    def see(
        self,
        stage: str,
        name: str,
        tensor: Tensor,
        expert: int | None = None,
        source: int | None = None,
        pick: Pick = None,
    ) -> None:
        if not self.wants_tensors:
            return
        session = self._session
        key = stage, name, expert, source
        entry = self._place | {"stage": stage, "name": name, "expert": expert}
        entry["part"] = self._seen[key]
        if source is not None:
            entry["source"] = source
        self._seen[key] += 1
        if session.wants(entry):
            self._taken += session.take(entry, tensor, pick)

        stage = _BACKWARD_STAGES.get(stage, stage)
        later = entry | {"direction": "backward", "stage": stage}
        recorded = tensor.requires_grad and torch.is_grad_enabled()
        if self._direction == "forward" and recorded and session.wants(later):
            self.gradients.append(later)

            def on_gradient(gradient: Tensor | None) -> None:
                hook.remove()  # A leaf would keep it for every later backward pass.
                if gradient is not None and gradient.numel():  # An empty one may as well be None.
                    session.pending += session.take(later, gradient, pick)

            hook = tensor.register_hook(on_gradient)
            self._hooks.append(hook)

    def complete(self) -> None:
        session = self._session
        session.pending += self._taken
        session.hooks += self._hooks
        self._taken = []
        session.flush()

    def cancel(self) -> None:
        self._session.give_back(self._taken)
        self._taken = []
        for hook in self._hooks:
            hook.remove()


class Dump(Session):
    name = "epweave.dump"
    captures_warmup = False

    def __init__(self, filters: dict[str, Any], max_bytes: int | None, *args: Any) -> None:
        super().__init__(*args)
        try:
            from .dump_window import DumpWindow
        except ModuleNotFoundError as error:
            raise refusal(self.name, f"it needs {error.name}", "Install that with pip") from None
        self._new_window = DumpWindow
        self._filters = filters
        self._room = max_bytes
        self._full = False
        self._open: DumpWindow | None = None
        self._calls: Counter[tuple[int, str, str]] = Counter()
        self._turns = 0
        self._first_step = 0
        self.pending: list[tuple[ManifestEntry, Tensor]] = []
        self.hooks: list[Any] = []
        self.awaiting_backward: dict[tuple[LaunchBoundary, int], list[ManifestEntry]] = {}

    def open_call(
        self, boundary: LaunchBoundary, direction: str, arguments: tuple[Any, ...]
    ) -> LaunchCall:
        return LaunchCall(
            boundary.runtime_config, boundary.counters, _Recorder(self, boundary, direction)
        )

    def place_of(self, layer: str, direction: str) -> ManifestEntry:
        """What all tensors of a new launch have in common."""
        call = self._calls[self._step, layer, direction]
        self._calls[self._step, layer, direction] += 1
        self._turns += 1
        place = {"step": self._step, "turn": self._turns, "layer": layer, "call": call}
        return place | {"direction": direction, "source": self._rank}

    def wants_layer(self, layer: str) -> bool:
        patterns = self._filters["layers"]
        if self._open is None or self._full:
            return False
        return patterns is None or any(
            str(p) in layer.split(".") if isinstance(p, int) else fnmatchcase(layer, p)
            for p in patterns
        )

    def wants(self, entry: ManifestEntry) -> bool:
        if entry["stage"] == COMPUTE and self._filters["level"] == "boundary":
            return False
        chosen = {key: self._filters[key + "s"] for key in ("expert", "stage", "direction")}
        return all(values is None or entry[key] in values for key, values in chosen.items())

    def take(
        self, entry: ManifestEntry, tensor: Tensor, pick: Pick
    ) -> list[tuple[ManifestEntry, Tensor]]:
        """A copy on the host, or nothing once there is no room."""
        if self._open is None or self._full:
            return []
        # Selective checkpointing must not count these operations.
        with without_dispatch_modes():
            part = pick(tensor.detach()) if pick else tensor.detach()
            if self._room is not None:
                if part.nbytes > self._room:
                    self._full = True
                    self._warn("has reached max_bytes, and saves no more")
                    return []
                self._room -= part.nbytes
            return [(entry, part.to("cpu", copy=True, memory_format=torch.contiguous_format))]

    def give_back(self, taken: list[tuple[ManifestEntry, Tensor]]) -> None:
        if self._room is not None:
            self._room += sum(tensor.nbytes for _, tensor in taken)

    def flush(self) -> None:
        tensors, self.pending = self.pending, []
        if tensors and self._open is not None:
            try:
                with without_dispatch_modes():
                    self._open.add(tensors)
            except OSError as error:
                self._abandon(error)

    def _open_window(self) -> None:
        ranks = self._filters["ranks"]
        self._first_step = self._step
        if not self._full and (ranks is None or self._rank in ranks):
            try:
                self._open = self._new_window(self.folder / f"step-{self._step}.rank-{self._rank}")
            except OSError as error:
                self._abandon(error)

    def _close_window(self, *, failed: bool) -> None:
        for hook in self.hooks:
            hook.remove()
        if failed:
            self._abandon(None)
        self.flush()
        if self._open is not None and not (self._calls or self._first_step == 0):
            self._abandon(None)  # The last step() opened it, and nothing followed.
        if self._open is not None:
            about = {"rank": self._rank, "world_size": self._world, "filters": self._filters}
            try:
                self._open.publish(about | {"truncated": self._full})
            except OSError as error:
                self._abandon(error)
        self._open, self.hooks, self.awaiting_backward, self._calls = None, [], {}, Counter()

    def _abandon(self, error: OSError | None) -> None:
        if self._open is not None:
            self._open.discard()
            self._open = None
        if error is not None:
            self._warn(f"saves nothing from the window at step {self._first_step}: {error}")

    def _warn(self, text: str) -> None:
        warnings.warn(f"{self.name} on rank {self._rank} {text}", stacklevel=3)
