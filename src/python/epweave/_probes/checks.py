"""Checks the real calls of one set of experts for what neither source nor a probe can show.

docs/guarantees.md lists them. Each exchange pays for one look at the experts' settings. The rest
happens on the first exchanges, and then ever more rarely.
"""

from __future__ import annotations

import functools
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from .._compat.torch import pytree, without_dispatch_modes
from .._errors import ExpertParallelWarning
from .._ranks.channel import Channel, Header
from .._sharding.stacked_weights import StackedWeights
from . import leftovers
from .listed import remembers_rows, rows_to_probe, treats_rows_apart
from .names import Names
from .places import MISSING, Entry, Items, Place
from .probe_modules import structure_key
from .settings import Settings, is_due
from .state import State


class Checked(Protocol):
    label: str
    weights: Any
    channel: Channel
    blocks: list[nn.Module]
    findings: dict[Hashable, Any]
    stamp: int


class SetChecks:
    state: State  # All that this rank's experts can reach.
    settings: Settings

    def __init__(self, experts: Checked) -> None:
        self.experts = experts
        self.returns_input = False  # Whether an expert here has returned its own argument.
        self._found_for: tuple[Any, Any] = None, None
        self._counts: Counter[Hashable] = Counter()
        self._is_watching = False
        self._watched: set[int | None] = set()
        self._outline: Hashable = None
        # By expert: what a watched call left for later ones, until something changes it.
        self._carried: dict[int | None, dict[Place, Any]] = {}
        self._was_reset: set[Any] = set()
        self._joins: dict[Hashable, dict[int, bool]] = {}  # Verdicts by number of rows.

    def __getstate__(self) -> tuple[Checked]:
        """A copy of the model has other objects, which its checks must find for themselves."""
        return (self.experts,)

    def __setstate__(self, state: tuple[Checked]) -> None:
        SetChecks.__init__(self, *state)

    def is_due(self, what: Hashable) -> bool:
        key = what, self.experts.weights.module.training
        count = self._counts[key] = self._counts[key] + 1
        return is_due(count)

    def members(self) -> list[nn.Module]:
        """The experts and their holder, which are no part of their block's own state."""
        weights = self.experts.weights
        listed = [weights[key] for key in getattr(weights, "keys", ())]
        return [
            each
            for each in (weights.module, *listed)
            if all(each is not b for b in self.experts.blocks)
        ]

    def is_first_use(self, place: Place, seen: Any) -> bool:
        """A value that is computed once, when it is first needed, is the same for everyone."""
        if seen is not None and seen is not MISSING:
            return False
        self._counts[place.label, place.root, "set"] += 1
        return self._counts[place.label, place.root, "set"] == 1

    def warn(self, cause: str, remedy: str) -> None:
        """Once for all of a model's layers."""
        if (cause, remedy) not in self.experts.findings:
            self.experts.findings[cause, remedy] = True
            message = f"{self.experts.label}: {cause}. {remedy}."
            warnings.warn(message, ExpertParallelWarning, stacklevel=2)

    def start(self) -> None:
        """Notes the settings as they are, so that later changes show."""
        weights = self.experts.weights
        self._found_for = weights.module, weights.local
        self._carried, self._was_reset = {}, set()
        self._find()
        self.settings = Settings(self.state, are_alike=isinstance(weights, StackedWeights))

    def start_once(self) -> None:
        """A copy of a model is not started until it is used."""
        if self._found_for[0] is None:
            self.start()

    def before_exchange(self) -> None:
        weights = self.experts.weights
        if weights.module is not self._found_for[0] or weights.local is not self._found_for[1]:
            self.start()
        if self.settings.look():
            self._find()
            self.settings.follow(self.state)
        if self.settings.outline is not self._outline:
            if self.settings.outline != self._outline and self.experts.channel.size > 1:
                values = sorted(self._to_compare().items())
                self.experts.stamp = 1 + zlib.crc32(repr(values).encode())
            if self.settings.outline != self._outline:
                self._joins = {}
            self._outline = self.settings.outline
        for which in list(self._carried):
            self._was_reset.update(place.root for place in self._take_changed(which))
        self._is_watching = self.is_due("exchange")
        if self._is_watching:  # In case a setting has changed that the source does not name.
            self._joins = {}

    def compare_settings(self, stamps: Sequence[int | None]) -> None:
        """Some rank's settings have changed. Collective, unless all have changed alike."""
        self.experts.stamp = 0
        if len(set(stamps)) == 1:
            return
        self.start_once()
        channel, ours = self.experts.channel, self._to_compare()
        headers = channel.sync_header(Header("comparing the experts' settings", body=ours)).headers
        for rank, header in zip(channel.ranks, headers, strict=True):
            for name, theirs in header.body.items() if header and header.body != ours else ():
                own = (ours[name],) if name in ours else self.settings.own_value(name)
                if own is not None and own[0] != theirs:
                    self._warn_of_setting(
                        name.removeprefix("*."), f"{own[0]} here and {theirs}", rank
                    )

    def run(self, expert: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Each expert's first call is watched, however late it comes.
        number = expert.args[-1] if type(expert) is functools.partial else None  # An errand's.
        which = id(expert) if isinstance(expert, nn.Module) else number
        if self._was_reset and number is not None:
            tensors = [value for value in args if isinstance(value, Tensor)]
            self._check_memory(self.experts.weights.expert(number), tensors, kwargs)
        elif self._was_reset:
            self._check_memory(expert, args, kwargs)
        if not self._is_watching and which in self._watched:
            result = expert(*args, **kwargs)
            if which in self._carried:
                self._take_changed(which)  # Its own changes are no reset.
            return result
        self.start_once()
        self._is_watching = True
        self._watched.add(which)
        snapshot = self._changeable.look()
        result = expert(*args, **kwargs)
        with without_dispatch_modes():
            for place, seen in self._changeable.changes(snapshot):
                self._check_change(which, place, seen)
        given = {id(leaf) for leaf in pytree.tree_leaves((args, kwargs))}
        self.returns_input |= any(
            isinstance(leaf, Tensor) and id(leaf) in given for leaf in pytree.tree_leaves(result)
        )
        return result

    def may_join(self, expert: nn.Module, call: Hashable, inputs: Sequence[Tensor]) -> bool:
        """Whether a listed expert may be given these inputs at once."""
        self.start_once()
        if (known := self._joins.get((expert, call))) is None:
            key = call, self.settings.outline, structure_key(expert)
            known = self._joins[expert, call] = self.experts.findings.setdefault(key, {})
        if (rows := rows_to_probe(inputs)) not in known:
            larger = any(size > rows and verdict for size, verdict in known.items())
            known[rows] = rows > 0 and (
                larger or treats_rows_apart(expert, inputs[0], rows, self.state)
            )
        return known[rows]

    def _find(self) -> None:
        weights = self.experts.weights
        if isinstance(weights, StackedWeights):
            roots = {"": weights.module}
        else:
            roots = {str(number): weights.expert(number) for number in weights.local}
        self.state = State(roots)
        self._joins = {}
        self._read_by_blocks: set[Any] | None = None
        # With one expert on a rank, nothing else shows that an object is shared.
        held = {id(value) for block in self.experts.blocks for value in vars(block).values()}
        shared = tuple(
            place.label + step
            for place in self.state.places
            if isinstance(place, Entry) and id(place.now()) in held
            for step in ".["
        )
        for place in self.state.places:
            if place.label.startswith(shared) or id(place.holder) in held:
                place.root = None
        self._changeable = self.state.part(
            lambda place: place.is_stored or type(place) is not Entry or place.label.endswith("]")
        )

    def _to_compare(self) -> dict[str, Hashable]:
        return self.settings.to_compare({})

    def _take_changed(self, which: int | None) -> list[Place]:
        carried = self._carried.pop(which)
        with without_dispatch_modes():
            kept = {place: seen for place, seen in carried.items() if not place.has_changed(seen)}
        if kept:
            self._carried[which] = kept
        return [place for place in carried if place not in kept]

    def _check_change(self, which: int | None, place: Place, seen: Any) -> None:
        if not place.is_stored:  # The source did not show that the experts change it.
            place.is_stored = True
            self.settings.follow(self.state)
        is_own = place.root is not None
        is_stacked = isinstance(self.experts.weights, StackedWeights)
        if not place.is_read:
            is_tally = f".{getattr(place, 'key', '')}" in self.state.names.tallied
            is_exact = getattr(place, "is_buffer", False) or (
                is_own and is_tally and not is_stacked
            )
            report = functools.partial(self._warn_of_leftover, place.label)
            leftovers.mark(place, seen, lambda t: t.requires_grad or not is_exact, report)
        elif is_own and not is_stacked:
            self._carried.setdefault(which, {})[place] = place.look()
        is_cache = isinstance(place, Items) and place.has_only_grown(seen)
        if is_own or is_cache or self.is_first_use(place, seen):
            return
        if place.is_read or self._is_read_by_block(place):
            self.warn(
                f"an expert changes `{place.label}`, which is then read, and experts run on "
                "different ranks",
                "Have the expert return that value, and pass it on as an argument",
            )

    def _is_read_by_block(self, place: Place) -> bool:
        if self._read_by_blocks is None:
            self._read_by_blocks = {
                identity
                for block in self.experts.blocks
                for state in [_state_of_block(block, self.members())]
                for found, identity in state.identities.items()
                if found.is_read
            }
        return self.state.identities[place] in self._read_by_blocks

    def _check_memory(self, expert: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        weights = self.experts.weights
        for root in [root for root in self._was_reset if weights.expert(int(root)) is expert]:
            self._was_reset.discard(root)
            if remembers_rows(expert, args, kwargs, self.state):
                self.warn(
                    f"{type(expert).__name__} keeps something of its input until it is reset, so "
                    "one rank's rows meet what another rank's left",
                    "Compute that in the block, and pass it to the expert as an argument",
                )

    def _warn_of_setting(self, name: str, values: str, rank: int) -> None:
        if (name, "differs") not in self.experts.findings:
            self.experts.findings[name, "differs"] = True
            self.warn(
                f"the experts read `{name}`, which is {values} on rank {rank}, and each expert "
                "serves every rank with its own rank's value",
                "Set it alike on all ranks, or pass it to the experts as an argument",
            )

    def _warn_of_leftover(self, label: str) -> None:
        self.warn(
            f"`{label}` is used outside the experts, but they left it only on their own ranks, "
            "computed from every rank's rows",
            "Have the experts return that value, or compute it in the block",
        )


def _state_of_block(block: nn.Module, members: list[nn.Module]) -> State:
    names = Names({"self", "forward"}, {"self"})
    variables = {"self": block, "forward": type(block).forward}
    apart = set(map(id, members))
    return State(names=names, variables=variables, apart=lambda value: id(value) in apart)
