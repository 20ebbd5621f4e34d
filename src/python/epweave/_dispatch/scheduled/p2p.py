"""Point-to-point messages, each a few tensors for one peer, posted without waiting."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from ..._ranks.channel import Header
from ..exchange import Exchange
from ..packing import Spec, lay_out, row_bytes

_TAG = 0xE9  # One for all: messages pair up by order, as they must under NCCL.


class Messages:
    """Messages that are posted together, and that every peer posts at the same turn."""

    def __init__(self, exchange: Exchange, header: Header) -> None:
        self._exchange = exchange
        self._header = header
        self._receives: list[tuple[int, Tensor]] = []
        self._sends: list[tuple[int, Tensor]] = []
        self._arrivals: list[dist.Work] = []
        self._departures: list[dist.Work] = []

    def receive(self, peer: int, specs: Sequence[Spec]) -> list[Tensor]:
        """The tensors that `await_arrivals` will fill."""
        buffer, views = lay_out(specs, self._exchange.device)
        if len(specs) == 1:  # It is sent as it is, without padding.
            buffer = buffer[: specs[0].nbytes]
        if len(buffer):
            self._receives.append((peer, buffer))
        # `data` gives each its own version counter, so changing one does not trip the others.
        return [view.data for view in views]

    def send(self, peer: int, tensors: Sequence[Tensor]) -> None:
        if len(tensors) == 1:
            buffer = row_bytes(tensors[0].detach()[None])[0]
        else:
            buffer, views = lay_out([*map(Spec.of, tensors)], self._exchange.device)
            for view, tensor in zip(views, tensors, strict=True):
                view.copy_(tensor)
        if len(buffer):
            self._sends.append((peer, buffer))

    def post(self) -> None:
        channel = self._exchange.channel
        # Receives go first: gloo tells the sender about each over the socket that carries rows.
        operations = [
            dist.P2POp(kind, buffer, channel.ranks[peer], channel.group, _TAG)
            for kind, messages in ((dist.irecv, self._receives), (dist.isend, self._sends))
            for peer, buffer in messages
        ]
        if not operations:
            return
        with channel.waiting(self._header):
            works = dist.batch_isend_irecv(operations)
        # NCCL gives one handle for the whole batch.
        first_send = len(self._receives) if len(works) == len(operations) else len(works)
        self._arrivals, self._departures = works[:first_send], works[first_send:]

    def await_arrivals(self) -> None:
        self._await(self._arrivals)
        self._receives.clear()

    def await_all(self) -> None:
        self.await_arrivals()
        self._await(self._departures)

    def _await(self, works: list[dist.Work]) -> None:
        """Gloo's handles cannot be polled, and can be waited for only once."""
        while works:
            with self._exchange.channel.waiting(self._header):
                works.pop().wait()
