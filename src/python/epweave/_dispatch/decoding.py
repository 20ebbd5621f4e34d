"""A few tokens without gradients go to every rank inside the header, which saves a collective.

The header is on the host, so each rank picks out its own choices there, with no tensor operation.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._ranks.frames import NO_PAYLOADS
from .._ranks.placement import Placement
from .._routing.routed import LocalChoices, Routed
from .._routing.rows import RowMap
from .._routing.signature import Arguments, CallSignature
from .exchange import Spec
from .packing import bytes_of, pack_rows, unpack_rows

_MOST_BYTES = 1 << 17  # That a rank sends to all ranks together.
_MOST_CHOICES = 512  # That a rank must look at.


class Arrived(NamedTuple):
    columns: list[Tensor]
    counts: list[list[int]]
    choices: LocalChoices
    indices: list[list[int]]  # By sender.
    out_of_range: tuple[int, ...]


def room_for(signature: CallSignature, call: Arguments, ranks: int) -> int:
    """The bytes that this call would take in a header. Zero for a kind that never goes there."""
    if ranks == 1 or not (isinstance(signature, Routed) and signature.may_broadcast):
        return 0
    choices = call[signature.index.key].numel()
    size = choices * 8 + sum(call[argument.key].nbytes for argument in signature.sent)
    is_small = size * ranks <= _MOST_BYTES and choices * ranks <= _MOST_CHOICES
    return size if is_small and not torch.is_grad_enabled() else NO_PAYLOADS


def payload_of(columns: Sequence[Tensor]) -> bytearray:
    return bytes_of(pack_rows(columns))  # The one host synchronisation.


def read(
    signature: Routed,
    payloads: Sequence[bytes | bytearray],
    specs: Sequence[Spec],
    placement: Placement,
    rank: int,
    device: torch.device,
) -> Arrived:
    width, top_k = sum(spec.nbytes for spec in specs), signature.top_k
    row = struct.Struct(f"={top_k}q{width - 8 * top_k}x")
    indices = [[n for token in row.iter_unpack(payload) for n in token] for payload in payloads]
    counts = [[len(index) // top_k, *[0] * len(placement.held[rank])] for index in indices]
    positions: list[int] = []
    experts, renumbered, offsets = [], [], []
    position, last = 0, signature.experts - 1
    for index, line in zip(indices, counts, strict=True):
        for number in index:
            if position % top_k == 0:
                offsets.append(len(positions))
            known = number if 0 <= number <= last else last
            if placement.owners[known] == rank:
                local = placement.local_numbers[known]
                line[1 + local] += 1
                positions.append(position)
                experts.append(local)
                renumbered.append(number if number < 0 else local + number - known)
            position += 1

    sources = [position // top_k for position in positions]
    lists = positions, sources, range(len(sources)), offsets, experts, renumbered
    numbers = _tensor(array("q", [n for each in lists for n in each]), torch.int64, device)
    chosen, *row_map, own, index_of = numbers.split_with_sizes([len(each) for each in lists])
    buffer = _tensor(bytearray().join(payloads), torch.uint8, device).view(-1, width)
    everyone = [number for index in indices for number in index]
    return Arrived(
        unpack_rows(buffer, specs),
        counts,
        LocalChoices(chosen, RowMap(*row_map), own, index_of),
        indices,
        signature.out_of_range(min(everyone), max(everyone)),
    )


def _tensor(data: bytearray | array[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).to(device, non_blocking=True)
