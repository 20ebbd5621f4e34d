"""`epweave.profile`: times each stage of each launch, and writes a Chrome trace for the rank."""

from __future__ import annotations

import functools
import json
import os
import time
import warnings
from itertools import pairwise
from typing import Any

import torch

from .._compat.torch import is_in_backward, is_profiling
from .._launch import LaunchBoundary, LaunchCall, Metadata, Observer
from .session import Session
from .traces import FORMAT, KIND, trace_path

_MOST_PENDING = 4096  # Calls held in memory before they are written.
_dumps = json.JSONEncoder(separators=(",", ":")).encode
_quoted = functools.lru_cache(maxsize=4096)(_dumps)


def profile(
    folder: str | os.PathLike[str],
    *,
    wait: int = 0,
    warmup: int = 0,
    active: int | None = None,
    repeat: int = 0,
) -> Profiler:
    """A context that writes this rank's trace to `folder`, for `python -m epweave report`.

    With no schedule it captures everything. Otherwise call `step()` on it after each step.
    """
    return Profiler(folder, wait, warmup, active, repeat)


class _HostClock:
    """Marks are resolved to microseconds since the epoch, which ranks on one host share."""

    def __init__(self) -> None:
        self._offset = time.time_ns() - time.perf_counter_ns()

    def mark(self) -> Any:
        return time.perf_counter_ns()

    def resolve(self, marks: list[Any]) -> list[int]:
        return [(mark + self._offset) // 1000 for mark in marks]


class _DeviceClock(_HostClock):
    """Marks are events in the device's stream, so taking one does not wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._anchor = self.mark()
        self._anchor.synchronize()
        self._anchor_time = time.time_ns() // 1000

    def mark(self) -> Any:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def resolve(self, marks: list[Any]) -> list[int]:
        marks[-1].synchronize()
        # Elapsed times are 32-bit floats, so lengths are measured from a mark close by.
        start = self._anchor_time + round(1000 * self._anchor.elapsed_time(marks[0]))
        return [start + round(1000 * marks[0].elapsed_time(mark)) for mark in marks]


class _Timer(Observer):
    def __init__(
        self, profiler: Profiler, metadata: Metadata, direction: str, clock: _HostClock, step: int
    ) -> None:
        self._profiler = profiler
        self._metadata = metadata
        self._clock = clock
        self._spans: list[list[Any]] = []  # Stage, expert, rows and bytes.
        self._marks = [clock.mark()]  # The call's start, each span's, and the end.
        self._direction = direction
        self._launch: dict[str, Any] = {"step": step}
        if direction == "forward" and is_in_backward():
            self._launch["recomputed"] = True
        self._range: Any = None  # The open span, as torch.profiler knows it.

    def enter(self, stage: str, expert: int | None = None, rows: int = 0, size: int = 0) -> None:
        if self._spans and self._spans[-1][:3] == [stage, expert, rows] and not size:
            return  # An executor and its experts may both announce one span.
        self._spans.append([stage, expert, rows, size])
        self._marks.append(self._clock.mark())
        self._end_range()
        if is_profiling():
            where = f"{self._metadata.graph.layer} {self._direction}"
            self._range = torch.profiler.record_function(
                f"epweave: {self._title(stage, expert)} ({where})"
            ).__enter__()

    def note(self, serial: int, loads: list[int] | None = None) -> None:
        self._launch["serial"] = serial
        if loads:
            self._launch["loads"] = loads

    def complete(self) -> None:
        self._marks.append(self._clock.mark())
        self._end_range()
        self._profiler.keep(self)

    def cancel(self) -> None:
        self._end_range()

    def events(self, rank: int, number: int) -> str:
        """JSON, with a comma before each. Through `json` it would cost more than capturing."""
        start, *times = self._clock.resolve(self._marks)
        layer, direction = self._metadata.graph.layer, self._direction
        place = f'"ph":"X","pid":{rank},"tid":0'
        facts = f'"layer":{_quoted(layer)},"direction":"{direction}","launch":{number}'
        text = (
            f',\n{{"name":{_quoted(f"{layer} {direction}".strip())},"cat":"launch",{place},'
            f'"ts":{start},"dur":{times[-1] - start},"args":{{{facts},{_dumps(self._launch)[1:]}}}'
        )
        for (stage, expert, rows, size), (begin, end) in zip(
            self._spans, pairwise(times), strict=True
        ):
            text += (
                f',\n{{"name":{_quoted(self._title(stage, expert))},"cat":{_quoted(stage)},{place},'
                f'"ts":{begin},"dur":{end - begin},"args":{{{facts},'
                f'"expert":{"null" if expert is None else expert},"rows":{rows},"bytes":{size}}}}}'
            )
        return text

    def _title(self, stage: str, expert: int | None) -> str:
        labels = self._metadata.owner_labels
        if expert is None:
            return stage
        return f"{stage}, {labels[expert] if expert < len(labels) else expert}"

    def _end_range(self) -> None:
        if self._range is not None:
            self._range.__exit__(None, None, None)
            self._range = None


class Profiler(Session):
    name = "epweave.profile"
    captures_warmup = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._host = _HostClock()
        self._devices: dict[torch.device, _DeviceClock] = {}
        self._layers: dict[str, Metadata] = {}
        self._pending: list[_Timer] = []
        self._launches = 0
        self._written = 0  # The length of the file without its closing part.
        self._broken = False

    def open_call(
        self, boundary: LaunchBoundary, direction: str, arguments: tuple[Any, ...]
    ) -> LaunchCall:
        metadata = boundary.metadata
        self._layers.setdefault(metadata.graph.layer, metadata)
        timer = _Timer(self, metadata, direction, self._clock_for(arguments), self._step)
        return LaunchCall(boundary.runtime_config, boundary.counters, timer)

    def keep(self, timer: _Timer) -> None:
        if self._window is not None and not self._broken:
            self._pending.append(timer)
            if len(self._pending) >= _MOST_PENDING:
                self._write()

    def _clock_for(self, arguments: tuple[Any, ...]) -> _HostClock:
        for argument in arguments:
            device = argument.device if isinstance(argument, torch.Tensor) else argument
            if isinstance(device, torch.device) and device.type != "cpu":
                if device not in self._devices:
                    self._devices[device] = _DeviceClock(device)
                return self._devices[device]
        return self._host

    def _open_window(self) -> None:
        pass

    def _close_window(self, *, failed: bool) -> None:
        """What ran before a failure is kept, since it may show the cause."""
        if failed and self._devices:
            self._pending.clear()  # The device may never reach their events.
        if not self._broken:
            self._write()

    def _write(self) -> None:
        """Adds to the trace by writing over its closing part, so it is whole after each window."""
        timers, self._pending = self._pending, []
        numbered = enumerate(timers, self._launches)
        text = "".join(timer.events(self._rank, number) for number, timer in numbered)
        self._launches += len(timers)
        if not self._written:
            title = {"ph": "M", "name": "process_name", "pid": self._rank, "tid": 0}
            title["args"] = {"name": f"rank {self._rank}"}
            text = '{"traceEvents":[' + json.dumps(title) + text
        about = {"format": FORMAT, "kind": KIND, "rank": self._rank, "world_size": self._world}
        about["layers"] = {
            layer: {"ranks": graph.ranks, "owners": graph.owners, "labels": labels}
            for layer, (graph, _, labels) in self._layers.items()
        }
        path = trace_path(self.folder, self._rank)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("r+b" if self._written else "wb") as file:
                file.seek(self._written)
                self._written += file.write(text.encode())
                file.write(f'],\n"epweave":{json.dumps(about)}}}\n'.encode())
                file.truncate()
        except OSError as error:
            self._broken = True
            warnings.warn(f"{self.name} cannot write {path}, and stops: {error}", stacklevel=2)
