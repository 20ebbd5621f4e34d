"""Weights that are one tensor under several names, or views of one, must stay so."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._compat.subclass import base_of
from .._compat.torch import pytree
from .._errors import refusal
from .._ranks.layout import Layout
from .._ranks.placement import Placement
from .._ranks.replicas import checksums
from .._sharding.partition import Window
from .._sharding.tensor import ShardedTensor
from .blocks import FoundSet

_TORCHS = frozenset(vars(nn.Module()))
_UNTIE = "Untie them, or keep the shared weight on the block"


def check_ties(placed: Sequence[tuple[FoundSet, Placement]]) -> None:
    claimed: dict[int, tuple[str, object]] = {}
    for found, placement in placed:
        label, owners = found.weights.label, placement.owners
        if len(owners) != sum(found.weights.runs) or not set(owners) <= set(range(placement.size)):
            raise refusal(
                label,
                f"the placement {list(owners)} is not one for {sum(found.weights.runs)} experts "
                f"on {placement.size} ranks",
                "Make the plan again for this model",
            )
        for name, tensor, target in found.weights.claims(placement):
            if type(tensor.detach().data) is not Tensor:
                raise refusal(
                    label,
                    f"`{name}` is already a {type(tensor).__name__}",
                    "Call parallelize before fully_shard or quantising, and leave the experts out "
                    "of any tensor-parallel plan",
                )
            first, first_target = claimed.setdefault(id(tensor), (name, target))
            if target != first_target:
                cause = f"`{name}` is tied to `{first}`, which is placed on other ranks"
                raise refusal(label, cause, _UNTIE)


class StoredViews:
    """Views of experts' weights that the modules keep. Made before sharding, and used after it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._sources: dict[int, list[tuple[Any, int]]] = {}
        for parameter in parameters:
            if not parameter.is_meta and parameter.numel() and parameter.is_contiguous():
                sources = self._sources.setdefault(parameter.untyped_storage().data_ptr(), [])
                sources.append((parameter, int(parameter.storage_offset())))

    def replace_in(self, model: nn.Module) -> None:
        """Left alone they would be stale copies, and hold the memory that was to be saved."""
        for module in model.modules():
            state = vars(module)
            for key in state.keys() - _TORCHS:
                if any(self._view(leaf) is not leaf for leaf in pytree.tree_leaves(state[key])):
                    state[key] = pytree.tree_map(self._view, state[key])

    def _view(self, value: Any) -> Any:
        if type(value) is not Tensor or value.is_meta or value.is_sparse:
            return value
        size, stride, offset = Window.of(value)
        for parameter, start in self._sources.get(value.untyped_storage().data_ptr(), ()):
            if 0 <= offset - start < parameter.numel() and value.dtype == parameter.dtype:
                source = parameter if base_of(value).requires_grad else parameter.detach()
                return source.as_strided(size, stride, offset - start)
        return value


def check_ties_between_stages(model: nn.Module, layout: Layout) -> None:
    """Cutting a model leaves no trace of a tie but equal values. Collective over the world."""
    if not layout.pipelined:
        return
    weights = {
        name: p.data
        for name, p in model.named_parameters()
        if p.requires_grad and p.dim() > 1 and not isinstance(p, ShardedTensor)
        if type(p.data) is Tensor and not p.is_meta and p.numel() and p.min() != p.max()
    }
    sums = checksums(list(weights.values()))
    own = {(*t.shape, value): name for (name, t), value in zip(weights.items(), sums, strict=True)}
    everyone = layout.from_everyone(own)
    seen: dict[Any, str] = {}
    for stage in layout.grid.stages:
        for key, name in everyone[stage[0]].items():
            other = seen.get(key)
            # Layers that start as copies of one have names that differ only in their numbers.
            if other and (other == name or re.sub(r"\d", "", other) != re.sub(r"\d", "", name)):
                raise refusal(
                    type(model).__name__,
                    f"`{other}` and `{name}` are one weight on two pipeline stages, which would "
                    "train it apart",
                    "Keep it on one stage, freeze it, or untie them by giving one other values",
                )
        seen |= everyone[stage[0]]
