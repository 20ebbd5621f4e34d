"""The object that generated source reaches as `self._ep_boundary` (format 1).

    boundary.call(self.experts, *args, **kwargs)    # in place of self.experts(*args, **kwargs)
    calls = boundary.begin(self.experts)            # for loops and conditional calls: see Calls
    boundary.declared(self._forward_impl, *args, **kwargs)    # a declared boundary's whole forward

Rewritten files outlive this package's versions, so these names and their meaning are fixed.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._dispatch.anchors import anchored
from .._errors import refusal
from .._experts.expert_set import ExpertSet
from .._experts.stacked_set import StackedSet
from .._ranks.layout import Layout
from .calls import Calls
from .declared import Declared


class Boundary:
    def __init__(self, label: str, layout: Layout, sets: dict[nn.Module, ExpertSet | None]) -> None:
        self.label = label
        self.layout = layout
        self.sets = sets  # None where the module is or holds a rewritten block of its own.
        self.on_entry: list[Callable[[], None]] = []  # Run before each use of a set.
        self.contract: Declared | None = None
        self._loose: list[Tensor] = []  # Anchors that a method's result had no tensor to carry.

    @torch.compiler.disable
    def call(self, experts: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        expert_set = self._find(experts)
        if isinstance(expert_set, StackedSet):
            with expert_set.weights.guard.lifted():
                return expert_set.call(args, kwargs)
        return experts(*args, **kwargs)

    @torch.compiler.disable
    def begin(self, experts: nn.Module | None) -> Calls:
        return Calls(None if experts is None else self._find(experts), self._loose)

    @torch.compiler.disable
    def declared(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The toggle may be on for another method's region, or this may be a parent's forward.
        if self.contract is None or self.contract.is_running:
            return original(*args, **kwargs)
        for step in self.on_entry:
            step()
        sets = [expert_set for expert_set in self.sets.values() if expert_set is not None]
        return self.contract(original.__self__, sets, original, (args, kwargs))

    def anchor_loose_ends(self, block: nn.Module, args: Any, output: Any) -> Any:
        """A forward hook, for helper methods that leave their result in an argument."""
        if not self._loose:
            return output
        anchors = self._loose.copy()
        self._loose.clear()
        return anchored(output, anchors)[0]

    def _find(self, experts: nn.Module) -> ExpertSet | None:
        known = self.sets.get(experts)
        if known is None or known.weights.module is not experts:  # PEFT wraps and unwraps stacks.
            self.sets = {
                found.weights.module if isinstance(found, StackedSet) else module: found
                for module, found in self.sets.items()
            }
        if experts not in self.sets:
            raise refusal(
                self.label,
                f"its experts were replaced by a {type(experts).__name__} after parallelize",
                "Wrap or replace the whole block, or do it before calling parallelize",
            )
        for step in self.on_entry:
            step()
        return self.sets[experts]

    def __deepcopy__(self, memo: dict[int, Any]) -> Boundary:
        twin = memo[id(self)] = object.__new__(Boundary)
        vars(twin).update(copy.deepcopy(vars(self) | {"_loose": []}, memo))
        return twin

    def __reduce__(self) -> NoReturn:
        raise refusal(
            self.label,
            "a parallel model cannot be pickled, as this rank has only some experts",
            "Save epweave.full_state_dict(model)",
        )


def local_experts(block: nn.Module) -> tuple[int, ...]:
    """The numbers of the block's experts that this rank holds, ascending.

    For a `local_compute_fn`: row i of a sliced weight belongs to the i-th of these.
    """
    boundary = vars(block).get("_ep_boundary")
    for expert_set in filter(None, boundary.sets.values() if boundary else ()):
        return tuple(expert_set.placement.held[expert_set.channel.rank])
    raise refusal(
        type(block).__name__,
        "it has no sharded experts",
        "Pass a block of a parallel model, whose boundary names its `experts`",
    )
