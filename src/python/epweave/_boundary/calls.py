"""What `begin` returns to generated code of format 1: the expert calls of one run of one method."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from .._dispatch.anchors import anchored
from .._dispatch.expert_set import ExpertSet
from .._dispatch.listed_set import ListedSet
from .._errors import refusal
from .queue import Queue
from .ways import Chooser

Result = TypeVar("Result")


class Calls(Queue):
    def __init__(self, expert_set: ExpertSet | None, chooser: Any) -> None:
        """`expert_set` is None for a set that has a boundary of its own, further in."""
        super().__init__()
        self._set = expert_set
        self._chooser: Chooser = chooser
        self._anchors: list[Tensor] = []
        self._joined = False
        if expert_set is not None:
            expert_set.listeners.add(self)

    def exchanged(self, anchor: Tensor | None) -> None:
        self._joined = True
        if anchor is not None:
            self._anchors.append(anchor)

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

    @torch.compiler.disable
    def exchange(self, adding: Iterable[None] = ()) -> Iterator[tuple[Any, Any]]:
        experts, taken = self._set, self._take(adding)
        assert isinstance(experts, ListedSet)
        calls, numbers, sent = taken.calls(), experts.numbers(), []
        for expert, args, kwargs in calls:
            if id(expert) not in numbers:
                self._refuse(
                    f"the loop calls a {type(expert).__name__} that is not one of these experts",
                    "Call only direct members of the expert list in this loop",
                )
            if (number := numbers[id(expert)]) is not None:
                sent.append((number, args, kwargs))
        results = iter(experts.run(sent).results)
        outputs = [
            expert(*args, **kwargs) if numbers[id(expert)] is None else next(results)
            for expert, args, kwargs in calls
        ]
        return taken.paired(outputs)

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        if self._set is None:
            raise refusal("a block whose experts are rewritten blocks", cause, remedy)
        self._set.channel.fail(self._set.label, refusal(self._set.label, cause, remedy))
