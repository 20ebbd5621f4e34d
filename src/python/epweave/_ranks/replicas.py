"""Makes the ranks start from the same weights, as DDP does, moving only what differs."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.torch import devices_of, timeout_of
from .._errors import refusal
from .groups import own_group
from .layout import Layout

_ODD = 0x2C1B3C6D
_CHUNK = 1 << 20

# For a group, one on gloo that has at least its ranks. Objects that travel over NCCL go by way of
# the current device, which may be every rank's first.
_hosts: weakref.WeakKeyDictionary[Any, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def make_alike(label: str, parameters: Mapping[str, Tensor], layout: Layout) -> None:
    """Leaves alone what is on the meta device or already distributed. Collective."""
    open_host_group(layout)
    named = {
        name: tensor.data
        for name, tensor in parameters.items()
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
    """Whether each tensor differs between the ranks. Collective over the stage."""
    if group.size() == 1:
        return [False] * len(tensors)
    shapes = zlib.crc32(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode())
    everyone = gather_objects((shapes, checksums(tensors)), group)
    if any(theirs != shapes for theirs, _ in everyone):
        raise refusal(
            label,
            "the ranks have weights of different shapes or dtypes",
            "Build the same model on every rank",
        )
    return [len(set(sums)) > 1 for sums in zip(*(sums for _, sums in everyone), strict=True)]


def gather_objects(value: Any, group: dist.ProcessGroup) -> list[Any]:
    """The value of each rank of one of a layout's groups. Collective over the stage."""
    host = _hosts.get(group, group)
    values = [None] * host.size()
    dist.all_gather_object(values, value, group=host)
    return [values[dist.get_group_rank(host, r)] for r in dist.get_process_group_ranks(group)]


def open_host_group(layout: Layout) -> None:
    """Comes before any `gather_objects`. Collective."""
    host = _hosts.get(layout.data, layout.data if layout.pipelined else layout.world)
    if dist.get_backend(host) != "gloo":
        host = own_group(layout.grid.stages, timeout_of(layout.data), "gloo")
    for group in (
        layout.data,
        layout.batch,
        layout.replicas,
        layout.tensor and layout.tensor.group,
    ):
        if group is not None and group is not host:
            _hosts[group] = host


def comm_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """`device` if the group can send from it, and otherwise one from which it can."""
    supported = devices_of(group)
    return device if any(device.type == other.type for other in supported) else supported[0]


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    # One element may have any stride.
    return (flat if len(flat) > 1 else flat.as_strided(flat.shape, (1,))).view(torch.uint8)


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Of the bits of each. It waits once for each device."""
    sums = [0] * len(tensors)
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        here = [
            at for at, tensor in enumerate(tensors) if tensor.device == device and tensor.numel()
        ]
        longest = max((tensors[at].nbytes for at in here), default=0)
        # Mixed with their places, so that two permutations of the same values differ.
        places = torch.arange(min(longest, _CHUNK), dtype=torch.int32, device=device).mul_(_ODD)
        found = [_checksum(tensors[at].detach(), places) for at in here]
        for at, value in zip(here, torch.stack(found).tolist() if found else (), strict=True):
            sums[at] = value
    return sums


def _checksum(tensor: Tensor, places: Tensor) -> Tensor:
    words = as_bytes(tensor.contiguous())
    if tensor.element_size() > 1:
        words = words.view(torch.int32 if tensor.element_size() >= 4 else torch.int16)
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for number, chunk in enumerate(words.split(_CHUNK), 1):
        mixed = chunk + places[: len(chunk)]
        mixed ^= mixed >> 16  # Or a change of exponent, as from 1.0 to 2.0, could cancel out.
        total.add_(mixed.mul_(_ODD).sum(), alpha=number)
    return total
