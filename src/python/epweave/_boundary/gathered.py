"""One call of a block with all its experts' weights in place, which is plain data parallelism.

The weights are fetched on entry and let go on exit. Where autograd saves one, it gets a note of
the place instead, and backward fetches them all again. So a model holds one block's at a time.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import subclass
from .._compat.torch import (
    after_backward,
    without_dispatch_modes,
)
from .._dispatch.all_gather import Weight, all_gather, reduce_scatter
from .._dispatch.anchors import anchored, ending, tensors_in
from .._dispatch.backward import first_order
from .._dispatch.expert_set import ExpertSet
from .._ranks.channel import Header
from .._sharding.local import Entry, is_quantized, local_rows, replaced
from .._sharding.tensor import ShardedTensor
from .._sharding.weights import Held
from .gradient_hooks import take_over_hooks, through_hooks
from .places import saving_places_in

Bypass = Callable[[], contextlib.AbstractContextManager[None]]  # Turns the block's toggle off.


def sharded_in(sets: Sequence[ExpertSet]) -> list[list[Held]]:
    """Each sharded weight's places, in one order on all ranks. Tied ones have several."""
    found: dict[int, list[Held]] = {}
    for held in (held for each in sets for held in each.weights.held()):
        if type(tensor := held.entry.tensor) is ShardedTensor:
            found.setdefault(id(tensor), []).append(held)
    return list(found.values())


class Gathering:
    def __init__(self, label: str, block: int, sets: Sequence[ExpertSet], bypass: Bypass) -> None:
        """`block` is the number in its headers."""
        self.label, self.channel, self._bypass = label, sets[0].channel, bypass
        self._before_backward = sets[0].before_backward
        self._header = Header("gathering its experts", block, self.channel.exchanges)
        self._places = sharded_in(sets)
        self._sharded = [held.entry.tensor for held, *_ in self._places]
        with without_dispatch_modes():
            self.rows = {
                at: local_rows(entry, partition, sets[0].weights.scale)
                for at, ((entry, partition), *_) in enumerate(self._places)
                # A hook must run on every rank.
                if (entry.tensor.requires_grad and take_over_hooks(entry.tensor))
                or partition.own is not None
            }
        self.trained = [tensor.requires_grad for tensor in self._sharded]
        self._weights: list[Weight] = []
        self._again: list[Tensor] | None = None  # The weights, while backward is in the block.
        self._leaves: list[Tensor] = []
        self._in_place = contextlib.ExitStack()

    def serve(self) -> list[Tensor]:
        """All that a rank must do for the others' calls."""
        # Under FSDP2, only a holder knows the type in which a weight is used, and the device.
        own = tuple(self.rows.get(at, tensor).dtype for at, tensor in enumerate(self._sharded))
        told: Sequence[Any] = self.channel.sync_header(self._header._replace(details=own)).headers
        for at, ((entry, partition), *_) in enumerate(self._places):
            dtype = told[next(iter(partition.holders), 0)].details[at]
            device = next(iter(self.rows.values()), entry.tensor).device
            rows = self.rows.get(at, torch.empty(0, dtype=dtype, device=device))
            local = subclass.as_instance_of(Tensor, rows.detach())
            self._weights.append(Weight(tuple(entry.tensor.shape), dtype, partition, local))
        return self._fetch()

    def run(self, function: Callable[[], Any]) -> Any:
        """Without a backward pass."""
        return self._call(function, self.serve())

    def run_recorded(self, function: Callable[[], Any], given: Any) -> tuple[Any, Tensor, bool]:
        """Returns the result, an anchor, and whether the result had a tensor to tie to that."""
        fetched = self.serve()
        start = torch.empty(0, device=fetched[0].device if fetched else None, requires_grad=True)
        inputs = [tensor for tensor in tensors_in(given) if tensor.requires_grad]
        start, *fetched = _Start.apply(self, fetched, *self.rows.values(), start, *inputs)
        copies = {
            at: whole for at, whole in enumerate(fetched) if not self._weights[at].is_all_here
        }
        with saving_places_in(copies, self.fetch_again):
            result = self._call(function, fetched)
        end = ending([start], self.put_in_place_again)
        result, is_tied = anchored(result, [end])
        return result, end, is_tied

    def _fetch(self) -> list[Tensor]:
        with torch.inference_mode(False), torch.no_grad(), without_dispatch_modes():
            return all_gather(self.channel, self._header, self._weights) if self._weights else []

    @contextlib.contextmanager
    def _placed(self, fetched: Sequence[Tensor]) -> Iterator[None]:
        entries: list[Entry] = []
        tensors: list[Tensor] = []
        for places, whole in zip(self._places, fetched, strict=True):
            # A frozen weight keeps its class and attributes, which a quantised one needs.
            tensor = whole if whole.requires_grad else places[0].entry.like_local(whole)
            entries += (held.entry for held in places)
            tensors += [tensor] * len(places)
        with self._bypass(), replaced(entries, tensors):
            yield

    def _call(self, function: Callable[[], Any], fetched: Sequence[Tensor]) -> Any:
        """Afterwards, what the block wrote to this rank's experts is in their own memory."""
        with self._placed(fetched):
            result = function()
            with without_dispatch_modes():
                for at in self.rows:
                    (entry, partition), local = self._places[at][0], self._weights[at].local
                    # A quantised layer may have rearranged its copy.
                    if not is_quantized(self._sharded[at]):
                        part = partition.cut(entry.tensor.data, partition.holder)
                        if part.data_ptr() != local.data_ptr():
                            local.data.copy_(part)
        return result

    def fetch_again(self) -> list[Tensor]:
        """Collective the first time in a backward pass, which every rank comes to in one order."""
        if self._again is None:
            for callback in self._before_backward:
                callback()
            self.channel.sync_header(self._header._replace(stage="backward of gathering"))
            self._again = self._fetch()
            # The pass may not come to this call's start, and drops its callbacks if it fails.
            weakref.finalize(ending := lambda: self.release(), self.release)  # noqa: PLW0108
            after_backward(ending)
        return self._again

    def put_in_place_again(self) -> None:
        """For code that backward runs, as it does what the block has checkpointed."""
        pairs = zip(self.fetch_again(), self.trained, strict=True)
        self._leaves = [whole.detach().requires_grad_(trains) for whole, trains in pairs]
        self._in_place.enter_context(self._placed(self._leaves))

    def summed(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        self.fetch_again()
        totals = list(gradients)
        for at, leaf in enumerate(self._leaves):
            if leaf.grad is not None:
                totals[at] = leaf.grad if (total := totals[at]) is None else leaf.grad + total
        self.release()
        for at, (weight, total) in enumerate(zip(self._sharded, totals, strict=True)):
            totals[at] = None if total is None else through_hooks(weight, total)
        header = self._header._replace(stage="summing its experts' gradients")
        with torch.no_grad(), without_dispatch_modes():
            sums = reduce_scatter(self.channel, header, self._weights, totals)
        return [sums[at] for at in self.rows]

    def release(self) -> None:
        self._in_place.close()
        self._again, self._leaves = None, []


class _Start(torch.autograd.Function):
    """It takes the block's inputs too, so that a backward pass for those alone comes here."""

    @staticmethod
    def forward(ctx: Any, gathering: Gathering, fetched: list[Tensor], *given: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gathering, ctx.others = gathering, len(given) - len(gathering.rows)
        pairs = zip(fetched, gathering.trained, strict=True)
        ctx.mark_non_differentiable(*(whole for whole, trains in pairs if not trains))
        return given[len(gathering.rows)].new_empty(0), *fetched

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> Any:
        gathering: Gathering = ctx.gathering
        sums = gathering.summed(gradients)
        guarded = first_order(gathering.channel, gathering.label, sums, gradients)
        return None, None, *guarded, *[None] * ctx.others
