"""Replaces the references that a model has stored to weights that sharding takes away.

Left alone they would be stale copies: never trained, and holding the memory that was to be saved.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import own_buffers, own_parameters, pytree, without_subclass_functions
from .._errors import ExpertParallelError, refusal
from .._ranks.channel import Channel
from .._ranks.placement import Placement
from .weights import Weights

_TORCHS = frozenset(vars(nn.Module()))
_DEEPEST = 5
# What an optimizer, or code that freezes weights, asks of a parameter.
_HARMLESS = frozenset(
    ("__get__", "__set__", "__hash__", "__repr__", "requires_grad_", "is_floating_point", "dim")
)


class RemoteWeight(nn.Parameter):
    """Has no elements. It can be given to an optimizer, and any other use is an error."""

    message = "This weight lives on another rank."
    channel: Channel | None = None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _HARMLESS:
            with without_subclass_functions():
                result = function(*args, **(kwargs or {}))
            # `.data` and `.T` are no more here than the weight is.
            return args[0] if isinstance(result, Tensor) else result
        leaves = pytree.tree_leaves((args, kwargs))
        weight = next(leaf for leaf in leaves if isinstance(leaf, cls))
        error = ExpertParallelError(weight.message)
        if weight.channel is not None:  # Its owner goes on, and must hear of this.
            weight.channel.fail("", error, wait=False)
        raise error

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _remote_weight, (self.message, self.dtype, self.requires_grad)

    def __deepcopy__(self, memo: Any) -> RemoteWeight:
        return _remote_weight(self.message, self.dtype, self.requires_grad)


def _remote_weight(message: str, dtype: torch.dtype, requires_grad: bool) -> RemoteWeight:
    weight = RemoteWeight(torch.empty(0, dtype=dtype, device="cpu"), requires_grad)
    weight.message = message
    return weight


class StoredReferences:
    """Made before sharding, and used after it."""

    def __init__(self, placed: Iterable[tuple[Weights, Placement]], channel: Channel) -> None:
        self._channel, rank = channel, channel.rank
        self.holders: set[str] = set()  # The attributes that hold any expert's weights.
        self._claimed: dict[int, tuple[Tensor, str, str, bool]] = {}
        self._memory: list[tuple[int, int, str, str, bool]] = []
        self._sliced: set[nn.Module] = set()
        for weights, placement in placed:
            for name, tensor, target in weights.claims(placement):
                is_sliced = isinstance(target, Placement)
                self._claimed[id(tensor)] = (
                    tensor,
                    weights.label,
                    name,
                    not is_sliced and target != rank,
                )
                if is_sliced:
                    self._sliced.update(weights.module.modules())
                if start := _address(tensor):
                    self._memory.append(
                        (start, start + tensor.nbytes, weights.label, name, target != rank)
                    )

    def replace_in(self, model: nn.Module, members: Iterable[nn.Module]) -> None:
        """`members` are the local experts and their parts, which may refer to their own weights."""
        self._seen = set(map(id, model.modules()))
        inside = set(members)
        for module in model.modules():
            for key, value in list(vars(module).items()) if module not in self._sliced else ():
                if key not in _TORCHS and not key.startswith("_ep_"):
                    holder = None if module in inside else key
                    vars(module)[key] = self._replaced(holder, key, 0, value)

    def _replaced(self, holder: str | None, key: str, depth: int, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._replaced_tensor(holder, key, value)
        if (
            isinstance(value, int | float | str | None)
            or id(value) in self._seen
            or depth > _DEEPEST
        ):
            return value
        replace = functools.partial(self._replaced, holder, key, depth + 1)
        if type(value) is tuple:
            items = tuple(map(replace, value))
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
        self._seen.add(id(value))
        for table in _tables_of(value):
            for at, item in list(table.items() if isinstance(table, dict) else enumerate(table)):
                if (new := replace(item)) is not item:
                    table[at] = new
        return value

    def _replaced_tensor(self, holder: str | None, key: str, tensor: Tensor) -> Tensor:
        address = _address(tensor)
        views = (each[2:] for each in self._memory if each[0] <= address < each[1])
        claim = self._claimed.get(id(tensor))
        if (found := claim[1:] if claim else next(views, None)) is None:
            return tensor
        label, name, is_gone = found
        if holder is not None:
            self.holders.add(holder)
        if not is_gone:
            return tensor
        message = refusal(
            label,
            f"`{key}` holds a reference to `{name}`, which this rank no longer has",
            "Use that weight only inside its expert, or take it from epweave.full_state_dict",
        )
        weight = _remote_weight(str(message), tensor.dtype, tensor.requires_grad)
        weight.channel = self._channel
        return weight


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.data_ptr() if is_plain and not tensor.is_meta else 0


def _tables_of(value: Any) -> list[Any]:
    if isinstance(value, list | dict):
        return [value]
    if isinstance(value, nn.Module):
        modules = list(value.modules())
        return [*map(own_parameters, modules), *map(own_buffers, modules)]
    is_ours = type(value).__module__.partition(".")[0] in (
        "epweave",
        "torch",
        "builtins",
        "logging",
    )
    return [vars(value)] if hasattr(value, "__dict__") and not is_ours else []
