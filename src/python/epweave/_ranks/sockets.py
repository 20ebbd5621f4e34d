"""An all-to-all between the ranks of one machine, over Unix sockets.

Gloo passes each message through two other threads on either side, and waking those costs more than
decoding a token in a small layer. Here the calling thread writes and reads for itself.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import select
import socket
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from .._compat.torch import timeout_of

Bytes = bytearray | memoryview

_MOST_RANKS = 64
_LONGEST_POLL = (1 << 31) - 1
_CREDENTIALS = struct.Struct("iII")  # A process, its user and its group.


class Sockets:
    def __init__(self, peers: dict[int, socket.socket], rank: int, seconds: float | None) -> None:
        self._peers, self._rank = peers, rank
        self._milliseconds = seconds and min(1000 * seconds, _LONGEST_POLL)
        for peer in peers.values():
            peer.setblocking(False)
            weakref.finalize(self, peer.close)

    def all_to_all(
        self, inbox: Bytes, outbox: Bytes, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        """The sizes are in bytes, by rank. Collective."""
        leaving, arriving = _split(outbox, sent), _split(inbox, received)
        arriving[self._rank][:] = leaving[self._rank]
        try:
            while blocked := self._advance(leaving, arriving):
                if not blocked.poll(self._milliseconds):
                    raise TimeoutError("timed out")
        except BaseException:
            # Half a message would be taken for the start of the next one.
            self.abort()
            raise

    def _advance(self, leaving: list[memoryview], arriving: list[memoryview]) -> Any:
        """Moves what it can at once. Gives a poll for the rest, if there is any."""
        blocked = None
        for rank, peer in self._peers.items():
            leaving[rank] = _left_after(peer.send, leaving[rank])
            arriving[rank] = _left_after(peer.recv_into, arriving[rank])
            if leaving[rank] or arriving[rank]:
                blocked = blocked or select.poll()
                events = select.POLLOUT * bool(leaving[rank]) | select.POLLIN * bool(arriving[rank])
                blocked.register(peer, events)
        return blocked

    def abort(self) -> None:
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)


def connect(group: dist.ProcessGroup) -> Sockets | None:
    """Gives None on every rank unless all can reach each other. Collective over a gloo group."""
    rank, size, timeout = group.rank(), group.size(), timeout_of(group)
    if not 1 < size <= _MOST_RANKS:
        return None
    # An abstract address needs no file, but any local process may call it: hence the password.
    address, password = f"\0epweave-{secrets.token_hex(16)}", secrets.token_bytes(16)
    peers: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as opened:
        with contextlib.suppress(OSError):
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
        listener.settimeout(seconds := None if timeout is None else timeout.total_seconds())
        everyone = _from_all(group, (address, password))
        with contextlib.suppress(OSError):  # That rank is on another machine.
            for other, (theirs, greeting) in enumerate(everyone[:rank]):
                peer = opened.enter_context(socket.socket(socket.AF_UNIX))
                peer.settimeout(listener.gettimeout())
                peer.connect(theirs)
                if not _is_same_user(peer):
                    break
                peer.sendall(greeting + bytes([rank]))
                peers[other] = peer
        if not all(_from_all(group, len(peers) == rank)):
            return None
        peers |= _admit(listener, password, size - 1 - rank, opened)
        opened.pop_all()
    return Sockets(peers, rank, seconds)


def _admit(
    listener: socket.socket, password: bytes, count: int, opened: contextlib.ExitStack
) -> dict[int, socket.socket]:
    """Each rank's greeting is here already, so a caller that has said nothing is a stranger."""
    peers: dict[int, socket.socket] = {}
    while len(peers) < count:
        peer = listener.accept()[0]
        peer.setblocking(False)
        try:
            greeting = peer.recv(len(password) + 1) if _is_same_user(peer) else b""
        except OSError:
            greeting = b""
        if secrets.compare_digest(greeting[:-1], password):
            peers[greeting[-1]] = opened.enter_context(peer)
        else:
            peer.close()
    return peers


def _is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _from_all(group: dist.ProcessGroup, value: Any) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _split(buffer: Bytes, sizes: Sequence[int]) -> list[memoryview]:
    view = memoryview(buffer)
    return [view[a:b] for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _left_after(move: Callable[[memoryview], int], view: memoryview) -> memoryview:
    try:
        if view and not (count := move(view)):  # A rank that expects nothing may have left.
            raise ConnectionError("the connection was closed")
    except BlockingIOError:
        return view
    return view and view[count:]
