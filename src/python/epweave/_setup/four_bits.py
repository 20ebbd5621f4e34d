"""Experts in bitsandbytes' four bits. It is imported only if the model or the user has it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._compat.torch import drop_call_hooks_from
from .._errors import refusal
from .._parallel_model import ParallelModel
from .._ranks.layout import Layout
from .._ranks.replicas import copy_from_first_rank
from .._sharding.local import pack_in_place
from .._sharding.packed import Piece
from .._sharding.tensor import ShardedTensor


def _library() -> Any:
    return importlib.import_module("bitsandbytes.functional")


def quantized(values: Tensor, settings: Any) -> Piece:
    """`settings` is a BitsAndBytesConfig."""
    stored = _library().quantize_4bit(
        values.contiguous(),
        compress_statistics=settings.bnb_4bit_use_double_quant,
        quant_type=settings.bnb_4bit_quant_type,
    )
    return Piece(tuple(stored), _library().dequantize_4bit)


@contextlib.contextmanager
def keeping_four_bits(model: nn.Module, layout: Layout) -> Iterator[None]:
    """Surrounds the sharding of stacks that `replace_parameter_4bit` has quantised. Collective.

    Meanwhile each is a weight of its true shape without values. Any that stay whole are put back.
    """
    found: list[tuple[nn.Module, str, Any, Any]] = [
        (module, name, chain.original, chain[0])
        for module in model.modules()
        if parametrize.is_parametrized(module)
        for name, chain in cast(Any, module.parametrizations).items()
        if len(getattr(getattr(chain[0], "quant_state", None), "shape", ())) > 2
    ]
    if not found:
        yield
        return
    for _, name, _, step in found:
        shape, block = step.quant_state.shape, step.quant_state.blocksize
        if shape[1:].numel() % block:
            raise refusal(
                f"`{name}`",
                f"it was quantised in blocks of {block}, which straddle its experts",
                f"Choose a blocksize that divides {shape[1:].numel()}",
            )
    stored = [t for *_, codes, step in found for t in (codes.data, *_statistics(step.quant_state))]
    copy_from_first_rank(type(model).__name__, stored, layout.batch)
    del stored
    for module, name, _, step in found:
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
        blank = torch.empty(step.quant_state.shape, dtype=step.quant_state.dtype, device="meta")
        setattr(module, name, nn.Parameter(blank, requires_grad=False))
    try:
        yield
    finally:
        shards = None
        while found:  # Each whole stack is let go as soon as it is cut.
            module, name, codes, step = found.pop()
            if isinstance(weight := getattr(module, name), ShardedTensor):
                shards = shards or ParallelModel.of(model).local_shards()
                pieces = _cut(codes.data, step.quant_state, shards[id(weight)].experts)
                pack_in_place(weight, pieces, codes.device)
                drop_call_hooks_from(module, "bitsandbytes")  # They cached the whole stack.
            else:
                setattr(module, name, codes)
                parametrize.register_parametrization(module, name, step, unsafe=True)


def _statistics(state: Any) -> list[Tensor]:
    return [state.absmax, *((state.state2.absmax, state.offset) if state.nested else ())]


def _cut(codes: Tensor, state: Any, experts: tuple[int, ...]) -> Iterator[Piece]:
    library, scales, (count, *shape) = _library(), state.absmax, state.shape
    if state.nested:  # Blocks of scales straddle the experts.
        scales = (library.dequantize_blockwise(scales, state.state2) + state.offset).float()
    for expert in experts:
        own = library.QuantState(
            scales.view(count, -1)[expert].clone(),
            torch.Size(shape),
            state.code,
            state.blocksize,
            state.quant_type,
            state.dtype,
        )
        yield Piece((codes.view(count, -1, 1)[expert].clone(), own), library.dequantize_4bit)
