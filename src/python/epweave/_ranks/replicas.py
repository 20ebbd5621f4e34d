"""Makes the ranks start from the same weights, as DDP does, moving only what differs."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.torch import devices_of
from .._errors import refusal
from .layout import Layout

_CHUNK = 1 << 22


def make_alike(model: nn.Module, layout: Layout) -> None:
    """Leaves alone what is on the meta device or already distributed. Collective."""
    label = type(model).__name__
    named = {
        name: tensor.data
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if type(tensor.data) is Tensor and not tensor.is_meta and tensor.layout == torch.strided
    }
    tensors = list(named.values())
    copy_from_first_rank(label, tensors, layout.batch)
    if layout.tensor is not None:
        # These could be shards made by hand, which must not be overwritten.
        differs = differing(label, tensors, layout.tensor.group)
        for name, different in zip(named, differs, strict=True):
            if different:
                raise refusal(
                    label,
                    f"`{name}` differs between tensor-parallel ranks and is not a DTensor",
                    "Seed every rank alike before building the model, and shard dense layers "
                    "with torch.distributed.tensor.parallel",
                )


def copy_from_first_rank(label: str, tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    for tensor, different in zip(tensors, differing(label, tensors, group), strict=True):
        if different:
            # Weights may still be on the CPU when the group has only an accelerator's backend.
            staged = tensor.to(comm_device(group, tensor.device)).contiguous()
            dist.broadcast(as_bytes(staged), dist.get_global_rank(group, 0), group=group)
            tensor.copy_(staged)


def differing(label: str, tensors: Sequence[Tensor], group: dist.ProcessGroup) -> list[bool]:
    """Whether each tensor differs between the ranks. Collective."""
    if group.size() == 1:
        return [False] * len(tensors)
    shapes = zlib.crc32(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode())
    everyone: list[tuple[int, list[int]]] = [(0, [])] * group.size()
    dist.all_gather_object(everyone, (shapes, [_checksum(t.data) for t in tensors]), group=group)
    if any(theirs != shapes for theirs, _ in everyone):
        raise refusal(
            label,
            "the ranks have weights of different shapes or dtypes",
            "Build the same model on every rank",
        )
    return [len(set(sums)) > 1 for sums in zip(*(sums for _, sums in everyone), strict=True)]


def comm_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """`device` if the group can send from it, and otherwise one from which it can."""
    supported = devices_of(group)
    return device if any(device.type == other.type for other in supported) else supported[0]


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _checksum(tensor: Tensor) -> int:
    if not tensor.numel():
        return 0
    words = as_bytes(tensor)
    if tensor.element_size() > 1:
        words = words.view(torch.int32 if tensor.element_size() >= 4 else torch.int16)
    # Weighted by position, so that two permutations of the same values differ.
    odd = torch.arange(1, 2 * min(len(words), _CHUNK), 2, dtype=torch.int32, device=words.device)
    chunks = enumerate(words.split(_CHUNK), 1)
    return int(sum((chunk * odd[: len(chunk)]).sum() * number for number, chunk in chunks))
