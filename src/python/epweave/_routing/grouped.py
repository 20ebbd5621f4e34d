"""Runs listed experts that are alike as one: their weights are stacked, and `vmap` turns each of
the first one's products into a batched product.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._sharding.local import Entry, replaced


def run_together(
    first: nn.Module,
    entries: Sequence[Entry],
    weights: Sequence[Sequence[Tensor]],
    inputs: Sequence[Sequence[Tensor]],
) -> Sequence[Tensor]:
    """A result for each input, in order. Expert e has `weights[e]` where `first` has `entries`,
    and is called on each of `inputs[e]`, which are (rows, width).
    """
    flat = [x for each in inputs for x in each]
    rows, sizes = torch.cat(flat), [len(x) for x in flat]
    lengths = torch.tensor([sum(map(len, each)) for each in inputs], device="cpu")[:, None]
    steps = torch.arange(int(lengths.max()), device="cpu")
    # Short experts repeat their last row, since zeros can give a gradient that is no number.
    sources = lengths.cumsum(0) - lengths + steps.minimum(lengths - 1)
    real = (steps < lengths).flatten().nonzero().flatten()
    sources, real = (index.to(rows.device, non_blocking=True) for index in (sources, real))
    stacks = [torch.stack(alike) for alike in zip(*weights, strict=True)]

    def one(x: Tensor, *tensors: Tensor) -> Any:
        with replaced(entries, tensors):
            return first.forward(x)

    padded = rows.index_select(0, sources.flatten()).unflatten(0, sources.shape)
    outputs = torch.vmap(one, randomness="different")(padded, *stacks)
    split: Any = torch.split_with_sizes_copy  # Callers may change each result in place.
    results: Sequence[Tensor] = split(outputs.flatten(0, 1).index_select(0, real), sizes)
    _keep_unused_none(results, rows, stacks, [*map(len, inputs)])
    return results


def _keep_unused_none(
    results: Sequence[Tensor], rows: Tensor, stacks: Sequence[Tensor], calls: Sequence[int]
) -> None:
    """What only unused results depend on gets no gradient, where a stack would give it zeros."""
    by_call: list[bool] = []
    by_expert: list[bool] = []

    def note(grads: Sequence[Tensor | None]) -> None:
        by_call[:] = (grad is not None for grad in grads)
        ends = itertools.pairwise(itertools.accumulate(calls, initial=0))
        by_expert[:] = (any(by_call[start:end]) for start, end in ends)

    if results[0].grad_fn is not None:
        results[0].grad_fn.register_prehook(note)
    for joined, used in ((rows, by_call), *((stack, by_expert) for stack in stacks)):
        if joined.grad_fn is not None:
            joined.grad_fn.register_hook(
                lambda grads, _, used=used: tuple(
                    grad if is_used else None for grad, is_used in zip(grads, used, strict=True)
                )
            )
