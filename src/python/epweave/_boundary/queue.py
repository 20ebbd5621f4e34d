"""The expert calls of a batched loop, which wait until one exchange makes them all."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .._compat.torch import pytree, version_of
from .._dispatch.listed_set import versioned
from .aliasing import shared_between
from .proxies import member_of
from .rounds import Invocation


class _Pending(NamedTuple):
    call: Invocation | None
    versions: list[tuple[Tensor, int]]
    keep: Any


class Taken(list[_Pending]):
    """What a loop had queued when it reached its exchange."""

    def calls(self) -> list[Invocation]:
        return [each.call for each in self if each.call is not None]

    def paired(self, results: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        results = iter(results)
        return iter([(each.call and next(results), each.keep) for each in self])


class Queue(abc.ABC):
    def __init__(self) -> None:
        self._pending: list[_Pending] = []

    @abc.abstractmethod
    def exchange(self, adding: Iterable[None] = ()) -> Iterator[tuple[Any, Any]]:
        """Each result with what was kept for it. Consuming `adding` adds the calls."""

    @abc.abstractmethod
    def _refuse(self, cause: str, remedy: str) -> NoReturn: ...

    @torch.compiler.disable
    def add(self, function: Any, /, *args: Any, keep: Any = None, **kwargs: Any) -> None:
        """`function` is an expert, or is given some as arguments. It runs on their owner."""
        versions = []

        def noted(value: Any) -> Any:
            if not isinstance(value, Tensor):  # A copy, since a later pass may change a container.
                return pytree.tree_map_only(Tensor, noted, value)
            if member_of(value) is None:
                value = versioned(value)
                versions.append((value, version_of(value)))
            return value

        call = function, tuple(map(noted, args)), {key: noted(v) for key, v in kwargs.items()}
        self._pending.append(_Pending(call, versions, _pinned(keep)))

    @torch.compiler.disable
    def skip(self, keep: Any) -> None:
        """For a pass of the loop that calls no expert, and has a second half all the same."""
        self._pending.append(_Pending(None, [], _pinned(keep)))

    def _take(self, adding: Iterable[None]) -> Taken:
        for _ in adding:
            pass
        pending, self._pending = self._pending, []
        if any(version_of(t) != version for each in pending for t, version in each.versions):
            self._refuse(
                "an expert's input is changed in place later in the loop, before the expert runs",
                "Pass the expert a copy, or make that change out of place",
            )
        return Taken(pending)

    @torch.compiler.disable
    def map(self, calls: Iterable[tuple[nn.Module, Tensor, Any]]) -> Iterator[tuple[Any, Any]]:
        for expert, x, keep in calls:
            self.add(expert, x, keep=keep)
        return self.exchange()

    @staticmethod
    def snapshot(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    @torch.compiler.disable
    def guard(self, reads: Iterable[Any] = (), writes: Iterable[Any] = ()) -> None:
        reads, writes = ([v for v in values if not member_of(v)] for values in (reads, writes))
        if shared := shared_between(reads, writes):
            self._refuse(
                f"the loop writes to a {shared} that it also reads before calling an expert, so "
                "one expert's output could feed another's input",
                "Accumulate into a separate one (start from `.clone()` or `torch.zeros_like`)",
            )


def _pinned(keep: Any) -> Any:
    """A slice's bounds may be tensors, which a later pass of the loop can change in place."""
    if type(keep) is slice:
        return slice(*map(Queue.snapshot, (keep.start, keep.stop, keep.step)))
    return tuple(map(_pinned, keep)) if type(keep) is tuple else keep
