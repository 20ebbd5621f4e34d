"""Takes an expert's arguments or result apart: the tensors, and what surrounds them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]


class _Unpickler(pickle.Unpickler):
    tensors: Sequence[Tensor]

    def persistent_load(self, number: int) -> Tensor:
        return self.tensors[number]


def taken_apart(value: Any) -> tuple[tuple[Tensor, ...], bytes]:
    """Raises TypeError for what cannot be sent."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError) as error:
        raise TypeError(error) from None
    return tuple(tensor for _, tensor in pickler.tensors.values()), file.getvalue()


def put_together(tensors: Sequence[Tensor], structure: bytes) -> Any:
    unpickler = _Unpickler(io.BytesIO(structure))
    unpickler.tensors = tensors
    return unpickler.load()
