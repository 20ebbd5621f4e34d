"""What a pass decided, kept on its activation checkpoint for the recomputation.

The checkpoint itself holds the tapes. So each micro-batch finds its own, in any order, and they are
freed with the graph.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor

from .._compat.checkpoint import first_passes, recomputation

_KEPT = "_ep_tapes"


@dataclass
class Tape:
    decisions: defaultdict[Hashable, list[Tensor]] = field(
        default_factory=lambda: defaultdict(list)
    )
    route: Tensor | None = None  # What `replay_routing` had the pass choose.


class TapeReader:
    """One pass's place on a tape."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._read: Counter[Hashable] = Counter()

    def first(self, kind: Hashable, decision: Tensor) -> Tensor:
        """The first pass's decision at this place. In that pass, it is `decision` itself."""
        kept = self.tape.decisions[kind]
        self._read[kind] += 1
        if self._read[kind] <= len(kept):
            return kept[self._read[kind] - 1].clone()
        kept.append(decision.clone())
        return decision


def tape_for(caller: Hashable) -> Tape | None:
    """The tape of this call: a new one, or its first pass's. None if nothing will be recomputed."""
    tape = None
    if (again := recomputation()) is not None and (tapes := tapes_left(caller)):
        tape = tapes.pop(0)
        if again.is_last:
            vars(again.checkpoint)[_KEPT][caller].pop(0)
    for checkpoint in first_passes():
        tape = tape or Tape()
        vars(checkpoint).setdefault(_KEPT, {}).setdefault(caller, []).append(tape)
    return tape


def tapes_left(caller: Hashable) -> list[Tape]:
    """Those that the recomputation under way has not come to. A block may be called many times."""
    again = recomputation()
    if again is None or not hasattr(again.checkpoint, _KEPT):
        return []
    state = vars(again.checkpoint)
    if state.get("_ep_run") != again.run:
        state["_ep_run"] = again.run
        state["_ep_left"] = {key: [*tapes] for key, tapes in state[_KEPT].items()}
    left: list[Tape] = state["_ep_left"].get(caller, [])
    return left
