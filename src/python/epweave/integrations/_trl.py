"""Gives vLLM plain tensors. TRL would send dense weights as they are under our `fully_shard`,
and vLLM would fetch a stack once for each expert that it takes from it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._checkpoints.merged import plain
from .._compat.trainers import filter_weights_for_vllm


def send_whole_weights(generation: Any) -> None:
    """Every rank runs through them, in both of vLLM's modes."""

    def whole(weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return ((name, plain(tensor)) for name, tensor in weights)

    filter_weights_for_vllm(generation, whole)
