"""The launch boundary: the one place where a tool can watch a kernel run. It knows no tool.

boundary = LaunchBoundary(config, counters, argument_count=2, graph=describe)   # once
with boundary.launch("forward", x, weights) as call:                            # each time
    kernel(call.runtime_config, call.counters, x, weights, call.observer)
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, Protocol

DIRECTIONS = ("forward", "backward")


class LaunchGraph(NamedTuple):
    """What a kernel says about itself."""

    layer: str
    stages: tuple[str, ...]
    owners: tuple[int, ...] = ()  # The global rank that holds each expert.
    ranks: tuple[int, ...] = ()  # The global ranks that launch it together.


class Metadata(NamedTuple):
    graph: LaunchGraph
    stage_names: tuple[str, ...]
    owner_labels: tuple[str, ...]


class Observer:
    """What a kernel tells about one call. A tool overrides the parts that it has a use for."""

    wants_tensors = False

    def enter(self, stage: str, expert: int | None = None, rows: int = 0, size: int = 0) -> None:
        """A stage begins, and the one before it ends. `size` is in bytes."""

    def note(self, serial: int, loads: list[int] | None = None) -> None:
        """The call's number, which all ranks share, and this rank's rows for each expert."""

    def see(
        self,
        stage: str,
        name: str,
        tensor: Any,
        expert: int | None = None,
        source: int | None = None,
        pick: Callable[[Any], Any] | None = None,
    ) -> None:
        """A tensor, or the part that `pick` takes, for the batch of global rank `source`."""

    def complete(self) -> None:
        pass

    def cancel(self) -> None:
        pass


class LaunchCall:
    """One launch. Leaving it as a context completes it, or on an exception cancels it."""

    __slots__ = ("counters", "observer", "runtime_config")

    def __init__(self, runtime_config: Any, counters: Any, observer: Observer | None) -> None:
        self.runtime_config = runtime_config
        self.counters = counters
        self.observer = observer  # None if no tool captures the call, and once it has ended.

    def complete(self) -> None:
        observer, self.observer = self.observer, None
        if observer is not None:
            try:
                observer.complete()
            except BaseException:
                observer.cancel()
                raise

    def cancel(self) -> None:
        observer, self.observer = self.observer, None
        if observer is not None:
            observer.cancel()

    def __enter__(self) -> LaunchCall:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.complete()
        else:
            self.cancel()


class Tool(Protocol):
    name: str
    capturing: bool

    def open_call(
        self, boundary: LaunchBoundary, direction: str, arguments: tuple[Any, ...]
    ) -> LaunchCall: ...


class _Socket:
    tool: Tool | None = None  # For the process, since autograd may run backward on any thread.


def attach(tool: Tool) -> None:
    if _Socket.tool is not None:
        raise RuntimeError(
            f"{tool.name} cannot start while {_Socket.tool.name} is open. Use one tool at a time."
        )
    _Socket.tool = tool


def detach(tool: Tool) -> None:
    if _Socket.tool is tool:
        _Socket.tool = None


class LaunchBoundary:
    """Stands before a kernel, so that `epweave.profile` and `epweave.dump` can watch it.

    `graph` is a `LaunchGraph` or a function that makes one, and `owner_label` names an expert
    from its number. Neither is called before the first capture.
    """

    def __init__(
        self,
        runtime_config: Any,
        counters: Any = None,
        *,
        argument_count: int,
        graph: LaunchGraph | Callable[[], LaunchGraph],
        owner_label: Callable[[int], str] | None = None,
    ) -> None:
        self.runtime_config = runtime_config
        self.counters = counters
        self._argument_count = argument_count
        self._graph = graph
        self._owner_label = owner_label
        self._ordinary = LaunchCall(runtime_config, counters, None)

    @property
    def is_active(self) -> bool:
        """Whether a tool would capture a launch now."""
        tool = _Socket.tool
        return tool is not None and tool.capturing

    @functools.cached_property
    def metadata(self) -> Metadata:
        graph = self._graph() if callable(self._graph) else self._graph
        label = self._owner_label or "Expert {}".format
        return Metadata(graph, graph.stages, tuple(map(label, range(len(graph.owners)))))

    def launch(self, direction: str, *arguments: Any) -> LaunchCall:
        tool = _Socket.tool
        if tool is None or not tool.capturing:
            return self._ordinary
        if direction not in DIRECTIONS:
            raise ValueError(f"A launch's direction is forward or backward, not {direction!r}.")
        if len(arguments) != self._argument_count:
            raise TypeError(
                f"This kernel takes {self._argument_count} arguments, not {len(arguments)}."
            )
        return tool.open_call(self, direction, arguments)
