"""A rank's part of a tensor as torch.distributed.checkpoint sees it: blocks with offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import refusal
from .partition import Partition


def write_items(
    key: str, shape: torch.Size, partition: Partition | None, like: Tensor
) -> list[Any]:
    # Imported late, since that package takes a while.
    from torch.distributed.checkpoint import metadata, planner

    properties = metadata.TensorProperties(like.dtype)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(key, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, shape),
        )
        for chunk in _chunks(shape, partition)
    ]


def to_fill(shape: torch.Size, partition: Partition | None) -> list[Any]:
    if partition is None:
        raise refusal(
            "torch.distributed.checkpoint",
            "it is to load into a view that cuts across the experts",
            "Load into the tensor itself",
        )
    return _chunks(shape, partition)


def at(offsets: Sequence[int], shape: torch.Size, partition: Partition, part: Tensor) -> Tensor:
    boxes = partition.boxes(shape, partition.holder)
    return next(part[here] for there, here in boxes if [s.start for s in there] == [*offsets])


def _chunks(shape: torch.Size, partition: Partition | None) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    boxes = [[slice(0, length) for length in shape]]
    if partition is not None:
        boxes = [there for there, _ in partition.boxes(shape, partition.holder)]
    return [
        ChunkStorageMetadata(
            torch.Size(s.start for s in box), torch.Size(s.stop - s.start for s in box)
        )
        for box in boxes
    ]
