"""Watches real runs of a batched loop for a dependence that its source did not show.

Batching runs every first half, then the experts, then every second half. So a first half must not
change what the experts or an earlier second half read, and a second half must not change what the
experts or a later first half read.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._compat.torch import pytree, version_of, without_dispatch_modes
from .names import Names, definition_of, names_in
from .places import Items, Values, storage_of
from .state import Snapshot, State

if TYPE_CHECKING:
    from .checks import SetChecks

_REMEDY = "Pass that value as an argument or a result, or keep it in a variable of the loop"


def watch_if_due(
    sets: Sequence[SetChecks], is_stand_in: Callable[[Any], Any] | None = None
) -> LoopWatch | None:
    """For the first `add` of a loop."""
    frame = inspect.currentframe()
    while frame is not None and "_ep_boundary" not in frame.f_code.co_names:
        frame = frame.f_back
    if frame is None or not sets[0].is_due((frame.f_code, frame.f_lineno)):
        return None
    halves = _halves(frame.f_code, frame.f_code.co_filename, frame.f_lineno)
    return None if halves is None else LoopWatch(sets, frame, *halves, is_stand_in)


class LoopWatch:
    def __init__(
        self,
        sets: Sequence[SetChecks],
        frame: FrameType,
        first: Names,
        second: Names,
        is_stand_in: Callable[[Any], Any] | None,
    ) -> None:
        for checks in sets:
            checks.start_once()
        self._sets, self._checks = sets, sets[0]
        self._where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._second_names = second
        self._inputs: list[Any] = []
        # The source has proved all about the variables that the loop itself assigns or changes.
        variables = {
            name: None if name in first.stored | second.stored else value
            for name, value in frame.f_locals.items()
        }
        members = {id(member) for checks in sets for member in checks.members()}
        self._apart = lambda value: id(value) in members or bool(is_stand_in and is_stand_in(value))
        self._first, self._second = (
            State(names=names, variables=variables, scope=frame.f_globals, apart=self._apart)
            for names in (first, second)
        )
        self._waiting = [
            ("the code after its expert call", self._second, self._second.look()),
            *(("an expert", checks.state, checks.state.look()) for checks in sets),
        ]

    def added(self, given: Any, keep: Any) -> None:
        self._inputs.append(given)
        names = Names()
        names.include_attributes(self._second_names)
        names.mentioned.add(label := "a kept value")
        names.read.add(label)
        kept = State(names=names, variables={label: keep}, apart=self._apart)
        self._waiting.append(("the code after its expert call", kept, kept.look()))

    def before_exchange(self) -> None:
        for reader, state, snapshot in self._waiting:
            self._compare("the code before an expert call", reader, state, snapshot)
        self._waiting = []
        self._read_later = self._second.look()

    def second_halves(self, pairs: Sequence[Any]) -> Iterator[Any]:
        """`pairs` has each call's result and kept values."""
        self._steps = self._between(pairs)
        return self

    def __iter__(self) -> Iterator[Any]:
        return self

    @torch.compiler.disable
    def __next__(self) -> Any:
        return next(self._steps)

    def _between(self, pairs: Sequence[Any]) -> Iterator[Any]:
        self._compare("an expert", "the code after its call", self._second, self._read_later)
        readers = [("an expert", checks.state) for checks in self._sets]
        readers.append(("the code before a later call", self._first))
        snapshots = [state.look() for _, state in readers]
        shared = {storage_of(p.holder): p for p in self._first.places if isinstance(p, Values)}
        for at, (given, pair) in enumerate(zip(self._inputs[:-1], pairs, strict=False)):
            passed_on = [
                (result, version_of(result), shared[storage_of(x)])
                for x in _tensors(given)
                if storage_of(x) in shared
                for result in _tensors(pair[0])
                if self._may_be(result, x)
            ]
            yield pair
            for result, version, place in passed_on:
                if version_of(result) != version:
                    self._warn(
                        "a change in place to an expert's result", place.label, "a later one"
                    )
            if at in (0, len(pairs) - 2):  # Twice, to tell a value that is set only once.
                for (reader, state), snapshot in zip(readers, snapshots, strict=True):
                    self._compare("the code after an expert call", reader, state, snapshot)
                    snapshot[:] = state.look()
        yield from pairs[-1:]

    def _may_be(self, result: Tensor, x: Tensor) -> bool:
        """Whether one process would have got `x` itself from the expert."""
        if result.is_inference() or result.shape != x.shape or result.dtype != x.dtype:
            return False
        if storage_of(result) == storage_of(x):
            return True
        with without_dispatch_modes():
            return (
                x.is_inference() or any(checks.returns_input for checks in self._sets)
            ) and torch.equal(result, x)

    def _compare(self, writer: str, reader: str, state: State, snapshot: Snapshot) -> None:
        for place, seen in state.changes(snapshot):
            is_cache = isinstance(place, Items) and place.has_only_grown(seen)
            if place.is_read and not is_cache and not self._checks.is_first_use(place, seen):
                self._warn(writer, place.label, reader)

    def _warn(self, writer: str, label: str, reader: str) -> None:
        self._checks.warn(
            f"in the loop at {self._where}, {writer} changes `{label}`, which {reader} reads; "
            "the loop is batched, so they no longer take turns",
            _REMEDY,
        )


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if type(leaf) is Tensor]


def _calls(node: ast.AST, *methods: str) -> bool:
    function = node.func if isinstance(node, ast.Call) else None
    return isinstance(function, ast.Attribute) and function.attr in methods


def _spans(node: Any, line: int) -> bool:
    """By its parts: in code that was rewritten in memory, a statement's own end is not known."""
    return any(getattr(part, "lineno", None) == line for part in ast.walk(node))


@functools.lru_cache(maxsize=256)
def _halves(code: CodeType, _file: str, line: int) -> tuple[Names, Names] | None:
    """The names in the two halves of the generated loop that is at `line`."""
    definition = definition_of(code)
    found = None
    for node in ast.walk(definition) if definition else ():
        for part in ("body", "orelse", "finalbody"):
            block = getattr(node, part, None)
            pairs = itertools.pairwise(block) if isinstance(block, list) else ()
            for loop, rest in pairs:
                is_rest = isinstance(rest, ast.For) and _calls(rest.iter, "exchange")
                if is_rest and _spans(loop, line):
                    found = names_in([loop]), names_in([rest.target, *rest.body])
        clauses = getattr(node, "generators", None)
        if clauses and _calls(clauses[0].iter, "map", "exchange") and _spans(node, line):
            element = [getattr(node, part) for part in node._fields if part != "generators"]
            found = names_in(clauses[0].iter.args), names_in([clauses[0].target, *element])
    return found
