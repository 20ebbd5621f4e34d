"""What `begin` returns to generated code of format 1: the expert calls of one run of one method."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .._compat.torch import version_of
from .._dispatch.anchors import anchored
from .._dispatch.expert_set import ExpertSet
from .._dispatch.listed_set import ExpertCall, ListedSet, versioned
from .._errors import refusal
from .aliasing import shared_between
from .ways import Chooser

Result = TypeVar("Result")

# Causes, with their remedies.
CHANGED_INPUT = (
    "an expert's input is changed in place later in the loop, before the expert runs",
    "Pass the expert a copy, or make that change out of place",
)
SHARED_MEMORY = (
    "the loop writes to a {} that it also reads before calling an expert, so one expert's output "
    "could feed another's input",
    "Accumulate into a separate one (start from `.clone()` or `torch.zeros_like`)",
)


class _PendingCall(NamedTuple):
    expert: nn.Module
    number: int | None
    x: Tensor
    version: int
    keep: Any


def pinned(keep: Any) -> Any:
    """A slice's bounds may be tensors, which a later pass of the loop can change in place."""
    if type(keep) is slice:
        return slice(*map(Calls.snapshot, (keep.start, keep.stop, keep.step)))
    return tuple(map(pinned, keep)) if type(keep) is tuple else keep


class Calls:
    def __init__(self, expert_set: ExpertSet | None, chooser: Any) -> None:
        """`expert_set` is None for a set that has a boundary of its own, further in."""
        self._set = expert_set
        self._chooser: Chooser = chooser
        self._numbers = expert_set.numbers() if isinstance(expert_set, ListedSet) else {}
        self._pending: list[_PendingCall] = []
        self._anchors: list[Tensor] = []
        self._joined = False
        if expert_set is not None:
            expert_set.listeners.add(self)

    def exchanged(self, anchor: Tensor | None) -> None:
        self._joined = True
        if anchor is not None:
            self._anchors.append(anchor)

    @torch.compiler.disable
    def add(self, expert: nn.Module, x: Tensor, keep: Any = None) -> None:
        if id(expert) not in self._numbers:
            self._refuse(
                f"the loop calls a {type(expert).__name__} that is not one of these experts",
                "Call only direct members of the expert list in this loop",
            )
        if not isinstance(x, Tensor):
            self._refuse(
                f"an expert is called on a {type(x).__name__}, not a tensor",
                "Pass each expert one tensor",
            )
        x = versioned(x)
        self._pending.append(
            _PendingCall(expert, self._numbers[id(expert)], x, version_of(x), pinned(keep))
        )

    @torch.compiler.disable
    def exchange(self) -> Iterator[tuple[Tensor, Any]]:
        experts = self._set
        assert isinstance(experts, ListedSet)
        calls, self._pending = self._pending, []
        if any(version_of(call.x) != call.version for call in calls):
            self._refuse(*CHANGED_INPUT)
        sharded: list[ExpertCall] = [(c.number, (c.x,), {}) for c in calls if c.number is not None]
        results = iter(experts.run(sharded).results)
        pairs = [(c.expert(c.x) if c.number is None else next(results), c.keep) for c in calls]
        return iter(pairs)

    @torch.compiler.disable
    def map(self, calls: Iterable[tuple[nn.Module, Tensor, Any]]) -> Iterator[tuple[Tensor, Any]]:
        for expert, x, keep in calls:
            self.add(expert, x, keep)
        return self.exchange()

    @staticmethod
    def snapshot(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    @torch.compiler.disable
    def guard(self, reads: Iterable[Any] = (), writes: Iterable[Any] = ()) -> None:
        if shared := shared_between(reads, writes):
            self._refuse(SHARED_MEMORY[0].format(shared), SHARED_MEMORY[1])

    @torch.compiler.disable
    def finish(self, value: Result) -> Result:
        if self._set is None:
            return value
        if not self._joined:
            self._chooser.join(self._set)
        self._set.listeners.discard(self)
        anchors, self._anchors = self._anchors, []
        if anchors and torch.is_grad_enabled():
            value, tied = anchored(value, anchors)
            if not tied:
                self._chooser.loose += anchors
        return value

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        if self._set is None:
            raise refusal("a block whose experts are rewritten blocks", cause, remedy)
        self._set.channel.fail(self._set.label, refusal(self._set.label, cause, remedy))
