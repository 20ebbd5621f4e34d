"""Lets ranks make different numbers of exchanges in one run of a method.

A round is one exchange on each of the block's expert sets. A rank starts one whenever it needs an
expert, and serves the others' calls in it. When its method ends it keeps joining until a round is
empty. Each round is chained to the one before, so backward takes them in one order.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .._compat.torch import checkpoint_hooks, pytree, submodules, version_of
from .._dispatch.anchors import anchored, ending
from .._dispatch.expert_set import ExpertSet
from .._dispatch.listed_set import ExpertCall, ListedSet
from .._errors import refusal
from .._probes.wrappers import expert_code, name_of
from .._sharding.weights import named_tensors
from .proxies import member_of, proxies_for
from .rpc import Modes, OfBlock, OwnArgument, Raised, RunCall, RunNumbered
from .ways import Chooser

Result = TypeVar("Result")
Invocation = tuple[Any, Sequence[Any], dict[str, Any]]  # A callee, its args and its kwargs.

_open: weakref.WeakKeyDictionary[ExpertSet, Rounds] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Numbered:
    """A module that is called with an expert's number, among its other arguments."""

    module: nn.Module
    number: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _StaysHere(Exception):
    """The call needs something that its experts' owner does not have."""


def open_rounds(sets: Sequence[ExpertSet]) -> Rounds | None:
    return next((_open[each] for each in sets if each in _open), None) if _open else None


class Rounds:
    def __init__(self, chooser: Chooser) -> None:
        self._chooser, self._label = chooser, chooser.label
        block, sets = chooser.block, chooser.sets
        self._block: nn.Module = block
        self._sets: list[ExpertSet] = sets
        self._modes = Modes.now()
        self._hooks = checkpoint_hooks()
        self._anchors: list[Tensor] = []
        self._fetched: list[tuple[Tensor, int, str]] = []
        self._failure: Exception | None = None
        self._is_over = False
        some = next(block.parameters(), None)
        self.device = torch.device("cpu") if some is None else some.device
        self._slots = [
            (table, key, table[key], proxy)
            for each in sets
            if isinstance(each, ListedSet)
            for table, key, proxy in proxies_for(self, each)
        ]

    def open(self) -> None:
        for each in self._sets:
            _open[each] = self
            each.listeners.add(self)
        self._put(proxies=True)

    def close(self, error: BaseException | None) -> None:
        """Tells the other ranks of an error that ends this one's method, or they would wait."""
        self._put(proxies=False)
        for each in self._sets:
            del _open[each]
            each.listeners.discard(self)
        was_over, self._is_over = self._is_over, True
        self._slots, self._anchors, self._fetched = [], [], []
        if isinstance(error, Exception) and not was_over and self._failure is None:
            self._sets[0].channel.fail(self._label, error)

    def exchanged(self, anchor: Tensor | None) -> None:
        if anchor is not None:
            self._anchors.append(anchor)

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.run_all([(function, args, kwargs)])[0]

    def run_all(self, calls: Sequence[Invocation], *, is_batch: bool = False) -> list[Any]:
        """In one round, but for calls that no one owner can make. Those run here, in order."""
        modes = Modes.now()
        by_set: dict[ExpertSet, dict[int, ExpertCall]] = {}
        for at, call in enumerate(calls):
            with contextlib.suppress(_StaysHere):
                experts, sent = self._prepared(call, modes, is_batch)
                by_set.setdefault(experts, {})[at] = sent
        results: dict[int, Any] = {}

        def take_part(experts: ExpertSet) -> None:
            assert isinstance(experts, ListedSet)
            replies = experts.run(list(by_set[experts].values()), self._last_anchor()).results
            results.update(zip(by_set[experts], replies, strict=True))

        if by_set:
            if modes.grad and not self._modes.grad:
                self.refuse(
                    "it turns gradients on around an expert's call, and they are off outside",
                    "Turn them on around the whole block",
                )
            self._round(by_set, take_part)
        return [
            _received(results[at], modes, (args, kwargs))
            if at in results
            else function(*args, **kwargs)
            for at, (function, args, kwargs) in enumerate(calls)
        ]

    def run_stacked(self, experts: ExpertSet, call: Callable[[], Any]) -> Any:
        results, modes = [], Modes.now()

        def take_part(_: ExpertSet) -> None:
            with modes.applied():
                results.append(call())

        self._round([experts], take_part)
        return results[0]

    def finish(self, value: Result) -> Result:
        while self._round((), None):
            pass
        for fetched, version, name in self._fetched:
            if version_of(fetched) != version:
                raise refusal(
                    self._label,
                    f"it changes {name} in place, and has only a copy from that expert's rank",
                    "Make that change inside the expert's `forward`",
                )
        self._is_over = True
        if not self._anchors or not self._modes.grad:
            return value
        with self._modes.applied():
            end = ending(self._anchors)
            value, is_tied = anchored(value, [end])
        if not is_tied:
            self._chooser.loose.append(end)
        return value

    def watch(self, fetched: Tensor, name: str) -> None:
        if not fetched.is_inference():
            # It shares the count of changes, and then gives up the memory.
            counter = fetched.detach()
            counter.data = counter.new_empty(0)
            self._fetched.append((counter, version_of(counter), name))

    def refuse(self, cause: str, remedy: str) -> NoReturn:
        error = refusal(self._label, cause, remedy)
        if self._is_over or self._failure is not None:
            raise error
        self._failure = error
        self._sets[0].channel.fail(self._label, error)

    def _last_anchor(self) -> Tensor | None:
        return self._anchors[-1] if self._anchors else None

    def _put(self, *, proxies: bool) -> None:
        for table, key, real, proxy in self._slots:
            table[key] = proxy if proxies else real

    def _round(self, ours: Any, take_part: Callable[[ExpertSet], None] | None) -> bool:
        """Returns whether another rank brought a call to a set for which this one has none."""
        if self._failure is not None:
            raise self._failure  # The block may have caught it, but the ranks are out of step.
        if self._is_over:
            self.refuse(
                "an expert is used after the method that reached it has returned",
                "Use experts only while the block runs, and checkpoint the whole block or "
                "`checkpoint(expert, rows)`",
            )
        if take_part is not None and checkpoint_hooks() not in (None, self._hooks):
            self.refuse(
                "it checkpoints code that runs stepwise, which one rank cannot repeat alone",
                "Checkpoint the whole block, or write `checkpoint(expert, rows)`",
            )
        anyone = False
        with self._exchanging():
            for experts in self._sets:
                if take_part is not None and experts in ours:
                    take_part(experts)
                else:
                    anyone |= self._chooser.join(experts, self._last_anchor())
        return anyone

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        self._put(proxies=False)
        try:
            with self._modes.applied():
                yield
        except Exception as error:
            self._failure = error
            raise
        finally:
            self._put(proxies=True)

    def _prepared(
        self, call: Invocation, modes: Modes, is_batch: bool
    ) -> tuple[ListedSet, ExpertCall]:
        function, args, kwargs = call
        given = [function, *args, *kwargs.values()]
        members = [member for member in map(member_of, given) if member is not None]
        nested = sum(member_of(leaf) is not None for leaf in pytree.tree_leaves(given))
        if nested != len(members) or any(member.number is None for member in members):
            raise _StaysHere
        rpc = RunCall(modes, not is_batch)
        if isinstance(function, Numbered):
            experts, number = self._set_within(function.module), function.number
            rpc = RunNumbered(modes, not is_batch)
        elif members:
            experts, number = members[0].experts, members[0].number or 0
        else:
            raise _StaysHere
        number = range(len(experts.placement.owners))[number]
        if any(member.owner != experts.placement.owners[number] for member in members):
            raise _StaysHere
        if not modes.grad:
            args, kwargs = pytree.tree_map_only(Tensor, _detached, (args, kwargs))
        is_plain = len(members) == 1 and member_of(function) and not members[0].steps
        # Only a batch may be joined with other ranks' rows: stepwise, each call is as it was.
        if is_batch and is_plain and modes == self._modes:
            return experts, (number, args, kwargs)
        args = [self._portable(value, experts) for value in (function, *args)]
        kwargs = {key: self._portable(value, experts) for key, value in kwargs.items()}
        return experts, (number, (rpc, *args), kwargs)

    def _set_within(self, module: nn.Module) -> ListedSet:
        for experts in self._sets:
            if isinstance(experts, ListedSet) and experts.weights.module in module.modules():
                return experts
        raise _StaysHere

    def _portable(self, value: Any, experts: ListedSet) -> Any:
        if (member := member_of(value)) is not None:
            return member.reference()
        if not callable(value):
            return value
        block, at = self._block, experts.blocks.index(self._block)
        if isinstance(value, FunctionType):
            known = expert_code(block).get(name_of(value))
            if known is not None and known.__code__ is value.__code__:
                return OfBlock(at, name_of(value), is_code=True)
        if isinstance(value, Numbered):
            value = value.module
        elif isinstance(value, nn.Module) and any(True for _ in named_tensors(value)):
            raise _StaysHere  # Its state would change, and its gradient arise, on another rank.
        for name, attribute in (*submodules(block).items(), *vars(block).items()):
            if attribute is value:
                return OfBlock(at, name)
        if isinstance(value, nn.Module) or "<" in getattr(value, "__qualname__", ""):
            raise _StaysHere
        if isinstance(getattr(value, "__self__", None), nn.Module):
            raise _StaysHere
        return value


def _detached(tensor: Tensor) -> Tensor:
    return tensor if member_of(tensor) else tensor.detach()


def _received(result: Any, modes: Modes, given: Any) -> Any:
    if isinstance(result, Raised):
        raise result.error
    if not modes.grad:
        result = pytree.tree_map_only(Tensor, Tensor.detach, result)
    if any(isinstance(leaf, OwnArgument) for leaf in pytree.tree_leaves(result)):
        sent = [x for x in pytree.tree_leaves(given) if isinstance(x, Tensor) and not member_of(x)]
        result = pytree.tree_map_only(OwnArgument, lambda argument: sent[argument.at], result)
    return result
