"""Chooses, alike on all ranks, how each call of a block reaches its experts.

A loop is batched or not from its first statement, so a block with listed experts chooses on entry,
with a header of its own. A stacked module's call can be gathered by itself. Its exchange's own
header tells when that is needed, and only then does the choice come here.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .._dispatch.anchors import tensors_in
from .._dispatch.expert_set import ExpertSet
from .._dispatch.stacked_set import StackedSet
from .._errors import ExpertParallelError, refusal
from .._probes.doubts import Doubt
from .._probes.safety import MustGather, from_all
from .._probes.wrappers import calls_any, wrappers_of
from .._ranks.channel import FORWARD, GroupHeaders, Header, PeersAway
from .gathered import Gathering, sharded_in

if TYPE_CHECKING:
    from .boundary import Boundary

DISPATCH, STEPWISE, GATHER = "dispatch", "stepwise", "gather"
_EXPLAIN = "`epweave explain` says what in its source is in the way"
AS_REWRITTEN = Doubt("its source uses the experts in a way that cannot be split", _EXPLAIN)
_FASTER = Doubt("its loop cannot be batched, and gathering is faster than stepwise", _EXPLAIN)
_PAST_ENTRY = Doubt(
    "it must gather its experts' weights, and a method was called past the block",
    "Call the block, or look the method up on it after parallelize",
)
# Stepwise takes a round trip for each expert. It wins while rows are far fewer than weights.
_WEIGHTS_FOR_EACH_ROW = 128

_log = logging.getLogger("epweave")


class _Vote(NamedTuple):
    checksums: tuple[int, ...]
    doubt: Doubt | None
    recording: bool
    must_gather: bool


class _AllWeights(NamedTuple):
    """What the channel compares before a block's header takes effect."""

    module: nn.Module
    sets: list[ExpertSet]

    def digest(self) -> int:
        return hash(sum(each.weights.digest() for each in self.sets))

    def reconcile(self) -> bool:
        return all(each.weights.reconcile() for each in self.sets)


class Chooser:
    def __init__(self, boundary: Boundary, *, always: bool, may_gather: bool) -> None:
        """`always` is for a block that was rewritten to gather."""
        self.boundary, self.label, self.block = boundary, boundary.label, boundary.block
        self.channel = boundary.layout.channel
        self.is_inside = False
        self.last: tuple[str, Doubt | None] | None = None  # The last call's way, and why.
        self.loose: list[Tensor] = []  # Anchors that a method's result had no tensor to carry.
        self._always, self._may_gather = always, may_gather
        self._differing: tuple[Any, Doubt] | None = None  # With the checksums that it explains.
        self._is_logged = False
        self._number = self.channel.register(self)
        self._wrappers = dict(reversed(wrappers_of(self.block)))
        is_stacked = all(isinstance(each, StackedSet) for each in self.sets)
        self._on_entry = always or not is_stacked or calls_any(self.block, "rounds", "stepwise")
        for name in {"forward", *self._wrappers} if self._on_entry else ():
            vars(self.block)[name] = _Entry(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loose": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._number = self.channel.register_copy(self, self._number)

    @property
    def sets(self) -> list[ExpertSet]:
        return self.boundary.own_sets

    @property
    def weights(self) -> _AllWeights:
        return _AllWeights(self.block, self.sets)

    def is_stepwise(self, method: str) -> bool:
        own = [self._wrappers[method]] if method in self._wrappers else self._wrappers.values()
        return bool(own) and all("stepwise" in each.__code__.co_names for each in own)

    def doubt(self) -> Doubt | None:
        """This rank's own, as things stand."""
        return self._vote().doubt

    def is_gathering(self) -> bool:
        """Whether the next call in training is likely to."""
        if self.last is None:
            return self.doubt() is not None or (self._may_gather and self.is_stepwise("forward"))
        return self._may_gather and self.last[0] != DISPATCH

    def enter(self, method: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a method of the block."""
        if gathered := self._choose_on_entry(method, function, args, kwargs):
            return gathered[0]
        self.is_inside = True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_inside = False

    def check_entered(self) -> None:
        """A method that was bound before `parallelize` comes to the experts past its `_Entry`."""
        if self._on_entry and not self.is_inside:
            vote = self._vote()
            vote = vote._replace(doubt=vote.doubt and _PAST_ENTRY)
            self._gather_if_needed(vote, functools.partial(_refuse, self.label, *_PAST_ENTRY), ())

    def call(self, experts: StackedSet, whole: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a stacked module."""
        if not self.is_inside:
            self.last = DISPATCH, None
        try:
            return experts.call(args, kwargs)
        except (MustGather, PeersAway) as obstacle:
            doubt, is_alone = getattr(obstacle, "doubt", None), isinstance(obstacle, PeersAway)
        function = functools.partial(whole, *args, **kwargs)
        return self._instead(experts, doubt, is_alone, function, (args, kwargs))

    def join(self, experts: ExpertSet, after: Tensor | None = None) -> bool:
        """Takes part in the others' calls. Returns whether there was any."""
        try:
            return experts.exchange(after=after).anyone
        except MustGather as obstacle:
            self._instead(experts, obstacle.doubt, False, lambda: None, ())
            return True

    @torch.compiler.disable
    def _choose_on_entry(self, method: str, function: Any, args: Any, kwargs: Any) -> list[Any]:
        vote, way = self._vote(), STEPWISE if self.is_stepwise(method) else DISPATCH
        is_slower = way == STEPWISE and self._may_gather and not self._is_small((args, kwargs))
        vote = vote._replace(doubt=vote.doubt or (_FASTER if is_slower else None))
        self.last = way, None
        call = functools.partial(function, *args, **kwargs)
        return self._gather_if_needed(vote, call, (args, kwargs))

    def _instead(
        self, experts: ExpertSet, doubt: Doubt | None, is_alone: bool, function: Any, given: Any
    ) -> Any:
        """Gathers in place of an exchange. A doubt is one that the others do not know of yet."""
        try:
            if doubt is not None and isinstance(experts, StackedSet):
                experts.call_off(self._goes_back(given))
        except PeersAway:
            is_alone = True
        experts.tell_listeners(None)
        if is_alone:
            return self._run_alone(function)
        vote = self._vote()
        vote = vote._replace(doubt=doubt or vote.doubt, must_gather=True)
        return self._gather_if_needed(vote, function, given, experts)[0]

    def assist(self, headers: GroupHeaders) -> None:
        with torch.no_grad():
            if self._must_gather(headers):
                self._gathering().serve()

    def _gather_if_needed(
        self, vote: _Vote, function: Callable[[], Any], given: Any, within: ExpertSet | None = None
    ) -> list[Any]:
        """The function's result in a list, which is empty if it has not been run."""
        header = Header(FORWARD, self._number, 0, self._goes_back(given), details=vote)
        try:
            headers = self.channel.sync_header(header)
        except PeersAway:
            return [self._run_alone(function)]
        if not self._must_gather(headers):
            return []
        for step in self.boundary.on_entry if within is None else ():
            step()
        present = [header for header in headers.headers if header is not None]
        if not any(header.backward for header in present):
            return [self._gathering().run(function)]
        if not all(header.details.recording for header in present):  # type: ignore[attr-defined]
            cause = "the ranks disagree on whether gradients are enabled"
            raise refusal(self.label, cause, "Run the model the same way on every rank")
        result, anchor, is_tied = self._gathering().run_recorded(function, given)
        if within is not None:
            within.tell_listeners(anchor)
        elif not is_tied:
            self.loose.append(anchor)
        return [result]

    def _goes_back(self, given: Any) -> bool:
        if not torch.is_grad_enabled():
            return False
        used = itertools.chain(tensors_in(given), self.block.parameters())
        return any(tensor.requires_grad for tensor in used)

    def _must_gather(self, headers: GroupHeaders) -> bool:
        votes: list[Any] = [header.details for header in headers.headers if header]
        if len(votes) < self.channel.size:
            votes += from_all(self.channel, self._number, self._vote())
        doubt = next((vote.doubt for vote in votes if vote.doubt), None)
        checksums = {vote.checksums for vote in votes}
        if doubt is None and len(checksums) == 1 and not any(vote.must_gather for vote in votes):
            return False
        if doubt is None:
            if self._differing is None or self._differing[0] != checksums:
                self._differing = checksums, self._what_differs()
            doubt = self._differing[1]
        if not self._may_gather:
            raise not_gathered(self.label, doubt)
        self.last = GATHER, doubt
        self.channel.exchanges += 1
        if not self._is_logged:
            self._is_logged = True
            level = logging.INFO if torch.distributed.get_rank() else logging.WARNING
            text = "%s gathers its experts' weights, which is exact but slower, since %s. %s."
            _log.log(level, text, self.label, *doubt)
        return True

    def _what_differs(self) -> Doubt:
        own = [pair for each in self.sets for pair in each.safety.settings()]
        told = self.channel.sync_header(Header("naming a setting", self._number, body=own)).headers
        everyone = [set(header.body) for header in told if header]
        odd = sorted(set.union(*everyone) - set.intersection(*everyone))
        cause = f"the experts read `{odd[0][0]}`, which" if odd else "what the experts read"
        remedy = "Set it alike on all ranks, or pass it to the experts as an argument"
        return Doubt(f"{cause} differs between ranks", remedy)

    def _vote(self) -> _Vote:
        if self._always:
            return _Vote((), AS_REWRITTEN, torch.is_grad_enabled(), False)
        for each in self.sets:
            each.safety.look()
        checksums = tuple(each.safety.checksum for each in self.sets)
        doubt = next((each.safety.doubt for each in self.sets if each.safety.doubt), None)
        return _Vote(checksums, doubt, torch.is_grad_enabled(), False)

    def _is_small(self, given: Any) -> bool:
        """Never in training, whose first pass may lack gradients and must go like its second."""
        if torch.is_grad_enabled() or self.block.training:
            return False
        rows = max(map(Tensor.numel, tensors_in(given)), default=0)
        weights = sum(held.entry.tensor.numel() for held, *_ in sharded_in(self.sets))
        return rows * len(self.sets[0].placement.owners) * _WEIGHTS_FOR_EACH_ROW <= weights

    def _gathering(self) -> Gathering:
        return Gathering(self.label, self._number, self.sets, self._bypassed)

    def _run_alone(self, function: Callable[[], Any]) -> Any:
        """Without gradients, when the other ranks are elsewhere."""
        with self._bypassed(), contextlib.ExitStack() as stack:
            for each in self.sets:
                stack.enter_context(each.weights.fetched())
            return function()

    @contextlib.contextmanager
    def _bypassed(self) -> Iterator[None]:
        state = vars(self.block)
        before, state["ep_enable"] = state["ep_enable"], False
        try:
            yield
        finally:
            state["ep_enable"] = before


def not_gathered(label: str, doubt: Doubt) -> ExpertParallelError:
    cause = f"it would have to gather its experts' weights, since {doubt.cause}"
    return refusal(label, cause, f"{doubt.remedy}. Or leave out gather=False")


def _refuse(label: str, cause: str, remedy: str) -> NoReturn:
    raise refusal(label, cause, remedy)


class _Entry:
    """Stands for a method on its block. No closure, so that a deep copy calls the copy."""

    def __init__(self, chooser: Chooser, name: str) -> None:
        block = chooser.block
        self._chooser, self._name = chooser, name
        self._ep_replaces = vars(block).get(name)
        self.__wrapped__ = getattr(block, name)
        self.__name__, self.__doc__ = name, self.__wrapped__.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        chooser, method = self._chooser, self.__wrapped__
        if chooser.is_inside or not chooser.block.ep_enable:
            return method(*args, **kwargs)
        return chooser.enter(self._name, method, args, kwargs)
