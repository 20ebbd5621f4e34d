"""The object that generated source reaches as `self._ep_boundary`. Format 1 has:

    boundary.call(self.experts, *args, **kwargs)    # in place of self.experts(*args, **kwargs)
    calls = boundary.begin(self.experts)            # for loops and conditional calls: see Calls
    boundary.declared(self._forward_impl, *args, **kwargs)    # a declared boundary's whole forward

Format 2 adds:

    with boundary.rounds() as calls:                # any use of experts: see Batch
    boundary.stepwise(self._forward_impl, *args, **kwargs)    # the original, within rounds
    boundary.inline(run_experts, *args)             # code over the block's own stacked weights

Format 3 adds:

    boundary.gathered(self._forward_impl, *args, **kwargs)    # the original, on whole weights

Rewritten files outlive this package's versions, so these names and their meaning are fixed.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._dispatch.anchors import anchored
from .._dispatch.expert_set import ExpertSet
from .._dispatch.stacked_set import StackedSet
from .._errors import refusal
from .._probes.wrappers import name_of
from .._ranks.layout import Layout
from .batch import Batch
from .calls import Calls
from .declared import Declared
from .rounds import Rounds, open_rounds
from .rpc import serving
from .ways import Chooser


class Boundary:
    def __init__(
        self, label: str, block: nn.Module, layout: Layout, sets: dict[nn.Module, ExpertSet | None]
    ) -> None:
        self.label = label
        self.block = block
        self.layout = layout
        self.sets = sets  # None where the module is or holds a rewritten block of its own.
        self.on_entry: list[Callable[[], None]] = []  # Run before each use of a set.
        self.contract: Declared | None = None
        self.chooser: Chooser | None = None  # None if no set is used outside its contract.

    @property
    def own_sets(self) -> list[ExpertSet]:
        return list(dict.fromkeys(filter(None, self.sets.values())))

    @torch.compiler.disable
    def call(self, experts: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(experts, experts, args, kwargs)

    @torch.compiler.disable
    def inline(self, code: Callable[..., Tensor], /, *args: Any) -> Any:
        def whole(_name: str, *args: Any) -> Tensor:
            return code(self.block, *args)

        return self._call(self.block, whole, (name_of(code), *args), {})

    @torch.compiler.disable
    def begin(self, experts: nn.Module | None) -> Calls | Batch:
        expert_set = None if experts is None else self._find(experts)
        if expert_set is not None and (serving.get() or open_rounds([expert_set])):
            return self.rounds()
        if expert_set is not None and self.chooser is not None:
            self.chooser.check_entered()
        return Calls(expert_set, self.chooser)

    @torch.compiler.disable
    def rounds(self) -> Batch:
        if serving.get() or self.chooser is None:
            return Batch(self.label, None, is_outermost=False)
        if (rounds := open_rounds(self.chooser.sets)) is not None:
            return Batch(self.label, rounds, is_outermost=False)
        self.chooser.check_entered()
        for step in self.on_entry:
            step()
        return Batch(self.label, Rounds(self.chooser), is_outermost=True)

    @torch.compiler.disable
    def stepwise(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.rounds() as calls:
            return calls.finish(original(*args, **kwargs))

    @torch.compiler.disable
    def gathered(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.chooser is None:
            return original(*args, **kwargs)
        return self.chooser.enter("forward", original, args, kwargs)

    @torch.compiler.disable
    def declared(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The toggle may be on for another method's region, or this may be a parent's forward.
        if self.contract is None or self.contract.is_running:
            return original(*args, **kwargs)
        for step in self.on_entry:
            step()
        return self.contract(original.__self__, self.own_sets, original, (args, kwargs))

    def anchor_loose_ends(self, block: nn.Module, args: Any, output: Any) -> Any:
        """A forward hook, for helper methods that leave their result in an argument."""
        if self.chooser is None or not self.chooser.loose:
            return output
        anchors, self.chooser.loose = self.chooser.loose, []
        return anchored(output, anchors)[0]

    def _call(self, experts: nn.Module, whole: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        expert_set = self._find(experts)
        if not isinstance(expert_set, StackedSet) or self.chooser is None:
            return whole(*args, **kwargs)
        call = functools.partial(self.chooser.call, expert_set, whole, args, kwargs)
        rounds = open_rounds([expert_set])
        return call() if rounds is None else rounds.run_stacked(expert_set, call)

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
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> NoReturn:
        raise refusal(
            self.label,
            "a parallel model cannot be pickled, since it holds process groups",
            "Save its state_dict()",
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
