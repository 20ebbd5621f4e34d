"""Keeps autograd from holding gathered weights: where it saves one, it gets a note of the place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat.torch import (
    has_storage,
    saved_tensor_hooks,
    seeing_casts,
    version_of,
    without_dispatch_modes,
)
from .._sharding.partition import Window


class _Place(NamedTuple):
    """A view of some memory."""

    source: int | _Cast  # The number of a weight that lies in it, or how it was made.
    dtype: torch.dtype
    window: Window

    def found_in(self, weights: Sequence[Tensor]) -> Tensor:
        if isinstance(self.source, _Cast):
            base = self.source.place.found_in(weights).to(self.source.dtype, copy=True)
        else:
            base = weights[self.source]
        return self.window.over(base.untyped_storage(), self.dtype)


class _Cast(NamedTuple):
    place: _Place
    dtype: torch.dtype


@contextlib.contextmanager
def saving_places_in(
    weights: Mapping[int, Tensor], fetch_again: Callable[[], Sequence[Tensor]]
) -> Iterator[None]:
    """The same goes for the copies that autocast makes of them."""
    pack, unpack = saved_tensor_hooks() or (_with_version, _unchanged)
    sources: dict[StorageWeakRef, int | _Cast] = {_key(whole): at for at, whole in weights.items()}

    def place_of(tensor: Tensor) -> _Place | None:
        source = sources.get(_key(tensor)) if has_storage(tensor) else None
        if source is None or (isinstance(source, _Cast) and version_of(tensor)):
            return None
        return _Place(source, tensor.dtype, Window.of(tensor))

    def note_cast(tensor: Tensor, copy: Tensor) -> None:
        if (place := place_of(tensor)) is not None:
            sources[_key(copy)] = _Cast(place, copy.dtype)

    def unpacked(saved: Any) -> Any:
        if not isinstance(saved, _Place):
            return unpack(saved)
        with without_dispatch_modes():
            return saved.found_in(fetch_again())

    with contextlib.ExitStack() as stack:
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: place_of(t) or pack(t), unpacked)
        stack.enter_context(hooks)
        if any(map(torch.is_autocast_enabled, {whole.device.type for whole in weights.values()})):
            stack.enter_context(seeing_casts(note_cast))
        yield


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    """Autograd leaves this check to whoever packs what it saves."""
    tensor, version = saved
    if version_of(tensor) != version:
        raise RuntimeError(
            f"A tensor of the shape {tuple(tensor.shape)} that is needed for gradient computation "
            "has been modified by an inplace operation."
        )
    return tensor
