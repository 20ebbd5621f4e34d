"""Runs a small model on made-up batches, the same way in one process and on a rank."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import is_dropout, pytree

Tensors = dict[str, Tensor | None]


def prepare(model: nn.Module, *, randomise: bool) -> nn.Module:
    """Dropout in an expert draws from its owner's stream, so it could never match."""
    model.float()
    for module in model.modules():
        if is_dropout(module):
            module.p = 0.0
    with torch.no_grad():
        for parameter in model.parameters():
            # Zeros or uninitialised memory would make the comparison empty.
            unusable = not parameter.isfinite().all() or not parameter.any()
            if parameter.is_floating_point() and (unusable or (randomise and parameter.dim() > 1)):
                parameter.normal_(0, parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.1)
    return model


def likely_batches(model: nn.Module) -> Iterator[Callable[[int], Any]]:
    """Guesses at what the model takes. Each gives a batch whose length depends on the seed."""

    def random(seed: int) -> torch.Generator:
        return torch.Generator().manual_seed(seed)

    accepted = inspect.signature(model.forward).parameters
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    if tables:
        words = min(max(table.num_embeddings for table in tables), 100)

        def ids(seed: int) -> Tensor:
            return torch.randint(min(3, words - 1), words, (2, 7 + seed), generator=random(seed))

        if "input_ids" in accepted:
            names = [name for name in ("input_ids", "decoder_input_ids") if name in accepted]
            plain = {"use_cache": False} if "use_cache" in accepted else {}
            yield lambda seed: {name: ids(seed) for name in names} | plain
            return
        yield ids
    for width in dict.fromkeys(p.shape[-1] for p in model.parameters() if p.dim() > 1):
        for lead in ((), (2,)):
            yield lambda seed, shape=(lead, width): torch.randn(  # type: ignore[misc]
                *shape[0], 13 + seed, shape[1], generator=random(seed)
            )


def forward(model: nn.Module, batch: Any, seed: int) -> Tensors:
    """The floating-point outputs, by name."""
    batch = pytree.tree_map_only(Tensor, Tensor.clone, batch)
    torch.manual_seed(seed)
    if isinstance(batch, dict):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, (tuple, list)) else model(batch)
    named = dict(output) if isinstance(output, dict) else output
    return {
        f"output{pytree.keystr(path)}": leaf
        for path, leaf in pytree.tree_leaves_with_path(named)
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
    }


def backward(outputs: Tensors) -> None:
    """Weighs every element differently, so that rows in the wrong order change the gradients."""
    values = [value.flatten() for value in outputs.values() if value is not None]
    loss = sum(
        ((value * (torch.arange(len(value)) % 997).cos()).sum() for value in values),
        torch.zeros(()),
    )
    if loss.requires_grad:
        loss.backward()


def enlarged(batch: Any, rows: int) -> Any:
    """Repeats the batch until it has about that many tokens. That also crowds its experts."""
    first = next((x for x in pytree.tree_leaves(batch) if isinstance(x, Tensor) and x.dim()), None)
    if first is None:
        return batch
    tokens = first.shape[:-1].numel() if first.is_floating_point() else first.numel()
    times = max(2, rows // max(tokens, 1))
    return pytree.tree_map_only(
        Tensor, lambda x: torch.cat([x] * times) if x.shape[:1] == first.shape[:1] else x, batch
    )


def in_bfloat16(batch: Any) -> Any:
    return pytree.tree_map_only(
        Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, batch
    )


@torch.no_grad()
def descend(model: nn.Module, rate: float) -> None:
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.sub_(parameter.grad, alpha=rate)
    model.zero_grad()
