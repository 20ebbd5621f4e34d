"""A stamp names a value by how it was made, so that ranks which made the same one agree on it."""

from __future__ import annotations

import functools
import zlib
from typing import Any

from torch import Tensor

from .._ranks.replicas import checksums


@functools.lru_cache(maxsize=4096)
def code_of(name: str) -> int:
    """Python's own hash of a string differs between processes."""
    return zlib.crc32(name.encode())


def stamp_of(value: Any) -> int:
    """Of a plain operand. A tensor counts by its bits, which waits for its device."""
    if isinstance(value, Tensor):
        return hash((code_of(str(value.dtype)), *value.shape, _checksum(value)))
    if isinstance(value, list | tuple):
        return hash(tuple(map(stamp_of, value)))
    # As text, since Python hashes -1 as -2, and 1 as 1.0. Devices differ between ranks by number.
    return zlib.crc32(repr(getattr(value, "type", value)).encode())


def compact(tensor: Tensor) -> Tensor:
    """One of each element that `expand` has repeated."""
    return tensor[tuple(slice(None) if stride else slice(0, 1) for stride in tensor.stride())]


def _checksum(tensor: Tensor) -> int:
    if tensor.is_meta:
        return 0
    if not tensor.dim():
        return stamp_of(tensor.item())
    values = tensor.to_dense() if tensor.is_sparse else compact(tensor)
    return checksums([values.resolve_conj().resolve_neg()])[0]
