"""What `rounds` gives to generated code of format 2: the expert calls of one run of one method."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from .._errors import refusal
from .queue import Queue
from .rounds import Numbered, Rounds

Result = TypeVar("Result")


class Batch(Queue):
    def __init__(self, label: str, rounds: Rounds | None, *, is_outermost: bool) -> None:
        """With no `rounds`, the experts that the method calls are on this rank."""
        super().__init__()
        self._label = label
        self._rounds = rounds
        self._own = rounds if is_outermost else None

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
    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """As `add`, but at once."""
        if self._rounds is None:
            return function(*args, **kwargs)
        return self._rounds.run(function, *args, **kwargs)

    @staticmethod
    def numbered(module: nn.Module, number: Any) -> Numbered:
        return Numbered(module, operator.index(number))

    @torch.compiler.disable
    def finish(self, value: Result) -> Result:
        return value if self._own is None else self._own.finish(value)

    @torch.compiler.disable
    def exchange(self, adding: Iterable[None] = ()) -> Iterator[tuple[Any, Any]]:
        taken = self._take(adding)
        if self._rounds is None:
            return taken.paired([call(*args, **kwargs) for call, args, kwargs in taken.calls()])
        return taken.paired(self._rounds.run_all(taken.calls(), is_batch=True))

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        if self._rounds is None:
            raise refusal(self._label, cause, remedy)
        self._rounds.refuse(cause, remedy)
