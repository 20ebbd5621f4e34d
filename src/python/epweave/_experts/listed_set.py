"""Serves experts that are separate modules.

They are opaque, so each call is made as it was, unless a probe shows that an expert treats its
rows independently. Then all ranks' rows go through it together.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._compat.torch import submodules, version_of
from .._dispatch.exchange import TokenChunk
from .._dispatch.watch import COMPUTE, Watch
from .._errors import refusal
from .._probes.listed import is_watched, treats_rows_apart
from .._probes.probe_modules import structure_key
from .._sharding.listed_weights import ListedWeights
from .expert_set import CallSettings, ExpertSet


class ListedSet(ExpertSet):
    weights: ListedWeights

    def numbers(self) -> dict[int, int | None]:
        """Each member's expert number by its id, or None for one that every rank has."""
        members = submodules(self.weights.module)
        numbers: dict[int, int | None] = {id(member): None for member in members.values()}
        numbers.update((id(members[key]), e) for e, key in enumerate(self.weights.keys))
        return numbers

    def serve(
        self, settings: CallSettings, chunks: Sequence[TokenChunk], watch: Watch
    ) -> list[Tensor]:
        groups: dict[int, list[int]] = {}
        for at, chunk in enumerate(chunks):
            assert chunk.expert is not None
            groups.setdefault(chunk.expert, []).append(at)
        outputs: dict[int, Tensor] = {}
        for number, places in groups.items():
            expert = self.weights[self.weights.keys[number]]
            served = [chunks[at] for at in places]
            watch.enter(COMPUTE, number, sum(chunk.rows for chunk in served))
            inputs = [self._input_of(chunk) for chunk in served]
            if self._may_join(settings, expert, inputs):
                pieces = self.call(expert, torch.cat(inputs)).split([len(x) for x in inputs])
                # This rank's own pieces reach the caller, who may change them in place.
                results = tuple(
                    piece.clone() if chunks[at].peer == self.channel.rank else piece
                    for at, piece in zip(places, pieces, strict=True)
                )
            else:
                results = tuple(self.call(expert, x) for x in inputs)
            if watch.call.observer is not None:
                self._show(watch, served, inputs, results)
            outputs.update(zip(places, results, strict=True))
        return [outputs[at] for at in range(len(chunks))]

    def _input_of(self, chunk: TokenChunk) -> Tensor:
        """As with rows that travelled, its gradient is that of this one call."""
        x = chunk.tensors[0]
        return x.view_as(x) if chunk.peer == self.channel.rank and x.requires_grad else x

    def _show(
        self,
        watch: Watch,
        served: Sequence[TokenChunk],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        observer, expert = watch.call.observer, served[0].expert
        assert observer is not None
        rows = sum(chunk.rows for chunk in served)
        for chunk, x, y in zip(served, inputs, outputs, strict=True):
            observer.see(COMPUTE, "input", x, expert, self.channel.ranks[chunk.peer])
            observer.see(COMPUTE, "output", y, expert, self.channel.ranks[chunk.peer])
            if y.grad_fn is not None:  # Where autograd comes to this expert.
                y.grad_fn.register_prehook(lambda _: watch.enter(COMPUTE, expert, rows))

    def _may_join(
        self, settings: CallSettings, expert: nn.Module, inputs: Sequence[Tensor]
    ) -> bool:
        if len(inputs) < 2 or inputs[0].dim() != 2:
            return False
        kinds = {(x.shape[1:], x.dtype, x.requires_grad) for x in inputs}
        if len(kinds) > 1 or is_watched(expert):
            return False
        key = settings, inputs[0].shape[1:], inputs[0].dtype, structure_key(expert)
        if key not in self.findings:
            self.findings[key] = treats_rows_apart(expert, inputs[0])
        return bool(self.findings[key])

    def predict(
        self, settings: CallSettings, outgoing: Sequence[TokenChunk], backward: bool
    ) -> None:
        return None

    def call(self, expert: nn.Module, x: Tensor) -> Tensor:
        x = versioned(x)
        version = version_of(x)
        y = expert(x)
        if not isinstance(y, Tensor):
            raise refusal(
                self.label,
                f"{type(expert).__name__} returned a {type(y).__name__}, not a tensor",
                "Have each expert return one tensor",
            )
        if version_of(x) != version:
            raise refusal(
                self.label,
                f"{type(expert).__name__} changed its input in place, which its caller cannot see "
                "from another rank",
                "Make that operation out of place (inplace=False)",
            )
        return y


def versioned(x: Tensor) -> Tensor:
    """`x`, or a copy if it was made in inference mode, where changes are not counted."""
    if not x.is_inference():
        return x
    with torch.inference_mode(False):
        return x.clone()
