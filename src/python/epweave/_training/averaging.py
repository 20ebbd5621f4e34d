"""Averages gradients over a group in few collectives, and remembers which have been averaged."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.torch import version_of
from .._compat.training import local_tensor
from .._ranks.replicas import comm_device

_BUCKET_BYTES = 16 << 20
_ALONE_BYTES = 1 << 20  # Above this, copying into a bucket costs more than a collective saves.
_MARK = "_ep_reduced"


def mark_reduced(gradient: Tensor) -> None:
    vars(gradient)[_MARK] = _identity(gradient)


def is_reduced(gradient: Tensor) -> bool:
    """Whether it is unchanged since `mark_reduced`."""
    return bool(vars(gradient).get(_MARK) == _identity(gradient))


def was_reduced(gradient: Tensor) -> bool:
    return _MARK in vars(gradient)


def _identity(gradient: Tensor) -> tuple[int, ...]:
    return id(gradient), version_of(gradient), version_of(local_tensor(gradient))


def unmark(gradient: Tensor) -> None:
    vars(gradient).pop(_MARK, None)


def average(gradients: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """In place, on plain tensors. Collective."""
    if group.size() == 1:
        return
    pending = []
    for bucket in _buckets(gradients):
        first = bucket[0]
        device = comm_device(group, first.device)  # FSDP2 may keep gradients on the host.
        in_place = len(bucket) == 1 and first.is_contiguous() and first.device == device
        flat = first if in_place else torch.cat([g.flatten() for g in bucket]).to(device)
        # Dividing first keeps a half-precision sum in range.
        work = dist.all_reduce(flat.div_(group.size()), group=group, async_op=True)
        pending.append((work, flat, [] if in_place else bucket))
    for work, flat, bucket in pending:
        work.wait()
        if bucket:
            for gradient, part in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                gradient.copy_(part.view_as(gradient))


def _buckets(gradients: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for gradient in gradients:
        if gradient.nbytes >= _ALONE_BYTES:
            yield [gradient]
            continue
        key = gradient.device, gradient.dtype
        bucket, size = filling.pop(key, ([], 0))
        bucket.append(gradient)
        if size + gradient.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[key] = bucket, size + gradient.nbytes
    yield from (bucket for bucket, _ in filling.values())
