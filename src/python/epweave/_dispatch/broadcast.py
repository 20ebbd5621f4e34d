"""A few tokens without gradients go to every rank inside the header, which saves a collective.

The header is on the host, so each rank picks out its own choices there, with no tensor operation.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from .._ranks.frames import NO_PAYLOADS
from .._routing.routed import LocalChoices, Routed
from .._routing.rows import RowMap
from .._routing.signature import Arguments, CallSignature, Permutation
from .all_to_all import AllToAllDispatcher, DispatchMetadata, Splits
from .dispatcher import Announcement, LocalBatch, Rows
from .exchange import Exchange
from .headers import Call, CallSettings, Way
from .packing import bytes_of, pack_rows, packed_width, row_spec, unpack_rows

_MOST_BYTES = 1 << 17  # That a rank sends to all ranks together.
_MOST_CHOICES = 512  # That a rank must look at.


def room_for(signature: CallSignature, call: Arguments, ranks: int) -> int:
    """The bytes that this call would take in a header. Zero for a kind that never goes there."""
    if ranks == 1 or not (isinstance(signature, Routed) and signature.may_broadcast):
        return 0
    choices = call[signature.index.key].numel()
    tokens = choices // signature.top_k
    used = choices * 8 + sum(call[argument.key].nbytes for argument in signature.sent)
    size = tokens and tokens * packed_width(used // tokens)
    is_small = size * ranks <= _MOST_BYTES and choices * ranks <= _MOST_CHOICES
    return size if is_small and not torch.is_grad_enabled() else NO_PAYLOADS


class BroadcastDispatcher(AllToAllDispatcher):
    way = Way.BROADCAST

    def announce(
        self, settings: CallSettings, tokens: Permutation, rank: int, ranks: int
    ) -> Announcement:
        call = Call(settings, self.way, tuple(map(row_spec, tokens.columns)))
        return Announcement(call, None, bytes_of(pack_rows(tokens.columns)))  # A host sync.

    def dispatch(
        self, exchange: Exchange, tokens: Permutation | None, after: Tensor | None
    ) -> tuple[list[LocalBatch], DispatchMetadata]:
        """Every rank's (T, ...) is here already, and `combine` will give (ranks * T, ...)."""
        rows = _read(exchange, [each.payload if each else b"" for each in exchange.headers.headers])
        batch, received = LocalBatch(rows), Splits.of(rows.counts)
        sent = [received.rows[exchange.channel.rank]] * exchange.channel.size
        return [batch], DispatchMetadata(exchange, batch, Splits(sent, sent), received, after)


def _read(exchange: Exchange, payloads: Sequence[bytes | bytearray]) -> Rows:
    signature, specs = exchange.settings.signature, exchange.calls[0].columns
    assert isinstance(signature, Routed)
    placement, rank, device = exchange.placement, exchange.channel.rank, exchange.device
    width, top_k = packed_width(sum(spec.nbytes for spec in specs)), signature.top_k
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
    exchange.note_loads((n if 0 <= n <= last else last, 1) for n in indices[rank])
    return Rows(
        unpack_rows(buffer, specs),
        counts,
        range(len(counts)),
        choices=LocalChoices(chosen, RowMap(*row_map), own, index_of),
        # Every rank has every index, so all come to the same verdict.
        out_of_range=signature.out_of_range(min(everyone), max(everyone)),
    )


def _tensor(data: bytearray | array[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).to(device, non_blocking=True)
