"""Tensors of a block that always gathers. They are only stored in parts, so any split is right."""

from __future__ import annotations

from torch import Tensor

from .._errors import ExpertParallelError
from .stacked_weights import StackedWeights


class GatheredWeights(StackedWeights):
    def _lengths(self, tensors: dict[str, Tensor], named: list[int]) -> tuple[list[int], set[int]]:
        try:
            lengths, flat = super()._lengths(tensors, [count for count in named if count > 1])
        except ExpertParallelError:
            if not tensors:
                raise
            return [len(max(tensors.values(), key=Tensor.numel))], set()
        return lengths, flat | {len(tensor) for tensor in tensors.values() if tensor.dim() > 2}
