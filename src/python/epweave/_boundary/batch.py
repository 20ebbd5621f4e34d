"""What `rounds` gives to generated code of format 2: the expert calls of one run of one method."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .._compat.torch import pytree, version_of
from .._dispatch.listed_set import versioned
from .._errors import refusal
from .aliasing import shared_between
from .calls import CHANGED_INPUT, SHARED_MEMORY, Calls, pinned
from .proxies import member_of
from .rounds import Invocation, Numbered, Rounds

Result = TypeVar("Result")


class _Pending(NamedTuple):
    call: Invocation | None
    versions: list[tuple[Tensor, int]]
    keep: Any


class Batch:
    def __init__(self, label: str, rounds: Rounds | None, *, is_outermost: bool) -> None:
        """With no `rounds`, the experts that the method calls are on this rank."""
        self._label = label
        self._rounds = rounds
        self._own = rounds if is_outermost else None
        self._pending: list[_Pending] = []

    @torch.compiler.disable
    def __enter__(self) -> Batch:
        if self._own is not None:
            self._own.open()
        return self

    @torch.compiler.disable
    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._own is not None:
            self._own.close(error)

    @torch.compiler.disable
    def add(self, function: Any, /, *args: Any, keep: Any = None, **kwargs: Any) -> None:
        """`function` is an expert, or is given some as arguments. It runs on their owner."""
        versions = []

        def note(tensor: Tensor) -> Tensor:
            if member_of(tensor) is None:
                tensor = versioned(tensor)
                versions.append((tensor, version_of(tensor)))
            return tensor

        # Containers are copied, since a later pass of the loop may change them.
        args, kwargs = pytree.tree_map_only(Tensor, note, (args, kwargs))
        self._pending.append(_Pending((function, args, kwargs), versions, pinned(keep)))

    @torch.compiler.disable
    def skip(self, keep: Any) -> None:
        """For a pass of the loop that calls no expert, and has a second half all the same."""
        self._pending.append(_Pending(None, [], pinned(keep)))

    @torch.compiler.disable
    def exchange(self, adding: Iterable[None] = ()) -> Iterator[tuple[Any, Any]]:
        """Each result with what was kept for it. Consuming `adding` adds the calls."""
        for _ in adding:
            pass
        pending, self._pending = self._pending, []
        if any(version_of(t) != version for each in pending for t, version in each.versions):
            self._refuse(*CHANGED_INPUT)
        calls = [each.call for each in pending if each.call is not None]
        if self._rounds is None:
            results = iter([function(*args, **kwargs) for function, args, kwargs in calls])
        else:
            results = iter(self._rounds.run_all(calls, is_batch=True))
        return iter([(each.call and next(results), each.keep) for each in pending])

    @torch.compiler.disable
    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """As `add`, but at once."""
        if self._rounds is None:
            return function(*args, **kwargs)
        return self._rounds.run(function, *args, **kwargs)

    def map(self, calls: Iterable[tuple[nn.Module, Tensor, Any]]) -> Iterator[tuple[Any, Any]]:
        """For a method of format 1 that is called within rounds."""
        for expert, x, keep in calls:
            self.add(expert, x, keep=keep)
        return self.exchange()

    @staticmethod
    def numbered(module: nn.Module, number: Any) -> Numbered:
        return Numbered(module, operator.index(number))

    snapshot = staticmethod(Calls.snapshot)

    @torch.compiler.disable
    def guard(self, reads: Iterable[Any] = (), writes: Iterable[Any] = ()) -> None:
        reads, writes = ([v for v in values if not member_of(v)] for values in (reads, writes))
        if shared := shared_between(reads, writes):
            self._refuse(SHARED_MEMORY[0].format(shared), SHARED_MEMORY[1])

    @torch.compiler.disable
    def finish(self, value: Result) -> Result:
        return value if self._own is None else self._own.finish(value)

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        if self._rounds is None:
            raise refusal(self._label, cause, remedy)
        self._rounds.refuse(cause, remedy)
