"""Ranks of one machine swap messages without gloo, and others all fall back to it."""

import os
import random
import socket
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import Ranks

from epweave._ranks import sockets


@pytest.fixture(scope="module")
def three_ranks():
    with Ranks(3) as ranks:
        yield ranks


def _swap_at_every_size():
    link, me = sockets.connect(dist.group.WORLD), dist.get_rank()
    draw = random.Random(0)
    for _ in range(60):
        sizes = [0, 1, 100, 1 << 19]  # The last is more than a socket holds.
        table = [[draw.randbytes(draw.choice(sizes)) for _ in range(3)] for _ in range(3)]
        mine, theirs = table[me], [line[me] for line in table]
        arrived = bytearray(sum(map(len, theirs)))
        link.all_to_all(arrived, bytearray().join(mine), [*map(len, theirs)], [*map(len, mine)])
        assert arrived == b"".join(theirs)


def test_each_rank_gets_what_was_meant_for_it(three_ranks):
    three_ranks.run(_swap_at_every_size)


def _with_one_rank_away(away):
    if dist.get_rank() != away:
        return sockets.connect(dist.group.WORLD)
    refused = mock.Mock(side_effect=ConnectionRefusedError)
    with mock.patch.multiple(socket.socket, bind=refused, connect=refused):
        return sockets.connect(dist.group.WORLD)


@pytest.mark.parametrize("away", range(3))
def test_one_rank_on_another_machine_keeps_all_on_gloo(three_ranks, away):
    assert three_ranks.run(_with_one_rank_away, away) == [None] * 3


def _with_one_rank_late():
    link = sockets.connect(dist.new_group(timeout=timedelta(seconds=2)))
    if dist.get_rank() == 2:
        time.sleep(3)
    for _ in range(2):  # What is left of the first message must not be taken for a second.
        with pytest.raises(OSError, match=r"timed out|closed|Broken pipe|reset"):
            link.all_to_all(bytearray(3), bytearray(3), [1] * 3, [1] * 3)


def test_a_timeout_fails_every_rank_for_good(three_ranks):
    three_ranks.run(_with_one_rank_late)


def _with_strangers():
    """They call each listener of this test before the ranks do."""
    strangers, listen = [], socket.socket.listen

    def listen_and_be_called(listener, *args):
        listen(listener, *args)
        for said in (b"", b"hello", bytes(17), None):
            strangers.append(stranger := socket.socket(socket.AF_UNIX))
            stranger.connect(listener.getsockname())
            stranger.close() if said is None else stranger.sendall(said)

    with mock.patch.object(socket.socket, "listen", listen_and_be_called):
        link = sockets.connect(dist.new_group(timeout=timedelta(seconds=20)))
    me = dist.get_rank()
    link.all_to_all(arrived := bytearray(3), bytearray([me] * 3), [1] * 3, [1] * 3)
    assert arrived == bytes([0, 1, 2])
    for stranger in strangers:
        stranger.close()


def test_a_stranger_is_neither_admitted_nor_waited_for(three_ranks):
    three_ranks.run(_with_strangers)


def _as_another_user():
    with mock.patch.object(os, "geteuid", return_value=os.geteuid() + (dist.get_rank() == 2)):
        return sockets.connect(dist.group.WORLD)


def test_ranks_of_different_users_stay_on_gloo(three_ranks):
    assert three_ranks.run(_as_another_user) == [None] * 3
