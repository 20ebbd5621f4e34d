"""Initialises a model that is already sharded, as one process would the whole."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.overrides import TorchFunctionMode

from .._compat.torch import pytree, uncompiled_key
from .._errors import refusal
from .._parallel_model import ParallelModel, reshard, unwrapped
from .._ranks.replicas import differing
from .._sharding.weights import named_tensors


def initialize(model: nn.Module, fn: Callable[[nn.Module], Any], seed: int = 0) -> None:
    """Applies `fn` to each module, children first, as `model.apply` does. Every rank calls this.

    Each tensor draws from a random stream of its own, named by `seed`, the module and the tensor,
    so the result does not depend on the layout. This rank holds whole only the tensors that one
    call touches. The random state is left as it was.
    """
    model = unwrapped(model)
    reshard(model)
    parallel = ParallelModel.of(model)
    tensors = {id(tensor): (name, tensor) for name, tensor in named_tensors(model)}
    with parallel.layout.failing_together("initialize"):
        for name, tensor in tensors.values():
            if tensor.is_meta:
                raise refusal(
                    "initialize",
                    f"`{name}` is on the meta device",
                    "Call model.to_empty(device=...) after parallelize and before initialize",
                )
        devices = {tensor.device for _, tensor in tensors.values() if tensor.device.type != "cpu"}
        with torch.no_grad(), _own_random_state(devices):
            for name, module in _children_first("", model, set()):
                view = _WholeView(f"{seed} {name}", tensors)
                with view:
                    fn(module)
                view.write_back()
    plain = {name: t.data for name, t in tensors.values() if type(t.data) is Tensor}
    found = differing("initialize", list(plain.values()), parallel.layout.data)
    for name in itertools.compress(plain, found):
        raise refusal(
            f"`{name}`",
            "it has different values on different ranks",
            "Have the function given to initialize set it, from torch's random numbers and not "
            "from Python's or numpy's",
        )


def _children_first(
    name: str, module: nn.Module, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    if module not in seen:
        seen.add(module)
        for key, child in module.named_children():
            yield from _children_first(f"{name}{key}.", child, seen)
        yield name, module


def _own_random_state(devices: set[torch.device]) -> contextlib.AbstractContextManager[Any]:
    if not devices:
        return torch.random.fork_rng([])
    return torch.random.fork_rng(list(devices), device_type=next(iter(devices)).type)


def _seed(stream: str) -> None:
    digest = hashlib.blake2b(uncompiled_key(stream).encode(), digest_size=7).digest()
    torch.manual_seed(int.from_bytes(digest, "little"))


class _WholeView(TorchFunctionMode):
    """For one call of `fn`: gives each tensor its stream, and a whole one in place of a DTensor."""

    def __init__(self, stream: str, tensors: dict[int, tuple[str, Tensor]]) -> None:
        super().__init__()
        self._stream, self._tensors = stream, tensors
        self._wholes: dict[int, Tensor] = {}
        _seed(stream)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _SAME_FOR_A_PART:
            args, kwargs = pytree.tree_map_only(Tensor, self._whole, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _whole(self, tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key not in self._tensors:
            return tensor
        if key not in self._wholes:
            _seed(f"{self._stream} {self._tensors[key][0]}")
            self._wholes[key] = _gathered(tensor) if isinstance(tensor, DTensor) else tensor
        return self._wholes[key]

    def write_back(self) -> None:
        for key, value in self._wholes.items():
            _, tensor = self._tensors[key]
            if isinstance(tensor, DTensor):
                mesh, placements = tensor.device_mesh, tensor.placements
                part = distribute_tensor(value, mesh, placements, src_data_rank=None).to_local()
                tensor.to_local().copy_(part)


def _gathered(tensor: Any) -> Tensor:
    """By way of the mesh's device, since FSDP2 may have offloaded it."""
    whole: Tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return whole.to(tensor.device)


# These need no whole tensor, and a change to them must reach the real one.
_SAME_FOR_A_PART = (
    Tensor.__hash__,
    Tensor.requires_grad_,
    Tensor.requires_grad.__get__,  # type: ignore[attr-defined]
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.dtype.__get__,  # type: ignore[attr-defined]
    Tensor.device.__get__,
)
