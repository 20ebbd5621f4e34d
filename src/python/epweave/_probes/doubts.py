"""The reasons, from code and structure, for which tokens may not be sent to a set of experts.

An expert that is sent tokens runs on its owner, for every rank, and in a batched loop not in its
turn. That changes nothing if it is a function of its arguments, its weights and settings that all
ranks share. Anything that might make it more than that is a doubt.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .._compat.torch import global_call_hooks, submodules
from .._sharding.stacked_weights import StackedWeights
from .._sharding.weights import Weights
from .effects import ANY_ATTRIBUTE, Effects, as_read, effects_of_loops
from .reach import Reach, is_foreign
from .wrappers import calls_any, wrappers_of

_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "barrier")
_OUTSIDE = "Have the experts return that value, and keep it in the block"
_AS_ARGUMENT = "Pass that value as an argument or a result"


class Doubt(NamedTuple):
    cause: str
    remedy: str  # How to have tokens dispatched.


def doubts_of_experts(experts: Reach) -> Iterator[Doubt]:
    for label, table in (*experts.hooks, *(("", table) for table in global_call_hooks())):
        if any(map(is_foreign, table.values())):
            where = f"`{label.lstrip('.')}`" if label else "every module"
            yield Doubt(f"there is a hook on {where}", "Remove it, or move it to the block")
    yield from (Doubt(cause, "Keep that outside the experts") for cause in experts.doubts)
    for name in sorted(experts.effects.changes()):
        yield Doubt(f"the experts change {_shown(name)}", _OUTSIDE)
    if experts.met_apart:
        yield Doubt("one expert can reach another", "Combine them in the block")
    yield from _collectives("the experts", experts)


def doubts_of_stacks(weights: Weights) -> Iterator[Doubt]:
    for name in weights.missing() if isinstance(weights, StackedWeights) else ():
        yield Doubt(f"`{name}` is no longer a weight of its own", "Remove its parametrization")


def doubts_of_gradients(hooks: Iterable[tuple[str, dict[int, Any]]]) -> Iterator[Doubt]:
    """These matter only in training. `_boundary/gradient_hooks.py` says why."""
    for name, table in hooks:
        if any(map(is_foreign, table.values())):
            cause = f"there is a hook on the gradient of `{name}`"
            yield Doubt(cause, "Remove it, and read or change `.grad` after backward()")


class BlockCode:
    """What runs around the calls of listed experts."""

    def __init__(self, block: nn.Module, members: Iterable[Any]) -> None:
        self._block, self._apart = block, set(map(id, members))
        self._wrappers = [function for _, function in wrappers_of(block)]
        self.has_rounds = calls_any(block, "rounds", "stepwise")
        regions = getattr(block, "_ep_regions", ())
        self._holders = {f"self.{attribute}" for *_, attribute in regions}
        self.whole = Reach([self._block], self._apart)
        self.whole.look_at(block)
        for function in (*self._wrappers, *(vars(c).get("forward") for c in type(block).__mro__)):
            self.whole.call(function, "")

    def doubts(self, experts: Reach) -> Iterator[Doubt]:
        yield from (Doubt(cause, "Keep that outside the block") for cause in self.whole.doubts)
        yield from self._shared_with(experts)
        if self.has_rounds:  # A rank that is in a collective serves no expert.
            yield from _collectives("the block", self.whole)
        for wrapper in self._wrappers:
            yield from self._of_loops(wrapper, experts)

    def _shared_with(self, experts: Reach) -> Iterator[Doubt]:
        read = set(experts.effects.read)
        if self.has_rounds:
            read.update(f".{n}" for m in experts.modules for n, _ in m.named_parameters("", False))
        objects = {each for name in read for each in experts.objects.get(name, ())}
        for name in sorted(self.whole.effects.stored):
            if self.has_rounds and name in self._holders:
                yield Doubt(
                    f"the block changes the weights in {_shown(name)}", "Do that outside it"
                )
            is_own = name != as_read(name) and not experts.has_found(self._block)
            is_named = name == ANY_ATTRIBUTE or (as_read(name) in read and not is_own)
            if is_named or not objects.isdisjoint(self.whole.objects.get(as_read(name), ())):
                yield Doubt(f"the block changes {_shown(name)}, which experts read", _AS_ARGUMENT)

    def _of_loops(self, wrapper: FunctionType, experts: Reach) -> Iterator[Doubt]:
        """`rewrite` proved a loop's own statements, and could not see all that they call."""
        loops = effects_of_loops(wrapper.__code__, wrapper.__code__.co_filename)
        if not loops.mentioned:
            return
        called = Reach([self._block], self._apart)
        called.look_at(self._block)
        called.include(Effects(loops.mentioned, imported=loops.imported), wrapper)
        read = called.effects.read | loops.read
        names = [n for n in called.effects.changes() if as_read(n) in read or n[-1] in ")*"]
        names += (name for name in loops.stored if as_read(name) in called.effects.read)
        for name in sorted(names):
            yield Doubt(
                f"code that the loop calls shares {_shown(name)} with the rest of it", _AS_ARGUMENT
            )
        home = wrapper.__qualname__.rpartition(".")[0]
        for function in called.functions:
            holder, _, name = function.__qualname__.rpartition(".")
            if holder not in ("", home) and name in called.effects.changes_argument:
                yield Doubt(
                    f"`{holder}.{name}` changes its argument in the loop",
                    "Have it return a new one",
                )
        for function in filter(inspect.isgeneratorfunction, self.whole.functions):
            if function.__code__.co_filename != wrapper.__code__.co_filename:
                yield Doubt(
                    f"the generator `{function.__name__}` may run in the loop", "Make a list of it"
                )
        is_shared = self.whole.effects.sends_view
        if loops.changes_experts_result and is_shared and _may_return_argument(experts):
            yield Doubt(
                "the loop changes an expert's result in place, and that may be the expert's input",
                "Make that change out of place",
            )


def _may_return_argument(experts: Reach) -> bool:
    is_bare = any(next(module.parameters(), None) is None for module in experts.called)
    return is_bare or experts.effects.returns_argument


def _collectives(who: str, reach: Reach) -> Iterator[Doubt]:
    for name in sorted(name.lstrip(".") for name in reach.effects.read):
        if name.startswith(_COLLECTIVES) or name in ("broadcast", "broadcast_object_list"):
            yield Doubt(f"{who} may call the collective `{name}`", "Call it outside the block")


def _shown(name: str) -> str:
    if name == ANY_ATTRIBUTE:
        return "an attribute whose name is computed"
    return (
        f"what `{name[:-5]}` is given or gives"
        if name[-1] == ")"
        else f"`{as_read(name).lstrip('.')}`"
    )


def stateless_members(holder: nn.Module) -> list[nn.Module]:
    """They have no weights to shard, and run where they are called, in the experts' turn."""
    members = filter(None, submodules(holder).values())
    return [member for member in members if next(member.parameters(), None) is None]
