"""A layer's tensor operations do not grow with the group. One process plays a rank of each size."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import by_hand, tokens
from ranks import Ranks
from test_exchange import Operations
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

import epweave
from epweave._ranks import layout

stacked = by_hand("stacked_calls")


class Batched(stacked.Plain):
    """Its own operations do not depend on how many experts it has."""

    def forward(self, x, index, weights):
        hidden = torch.einsum("th,tkhf->tkf", x, self.up[index])
        return torch.einsum("tkf,tkfh,tk->th", hidden, self.down[index], weights)


@contextlib.contextmanager
def fake_world(size):
    """Torch's fake group moves nothing, so each peer sends what this rank sends itself."""

    def all_to_all(inbox, outbox, received=None, sent=None, group=None):
        with _disable_current_modes():
            if sent is None:
                inbox.view(size, -1).copy_(outbox.view(size, -1)[0])
            elif len(set(received)) == 1:
                inbox.view(size, *outbox[: sent[0]].shape).copy_(outbox[: sent[0]])
            else:
                inbox.zero_()

    def all_gather_object(values, value, group):
        values[:] = [value] * size

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    with (
        mock.patch.object(layout, "own_group", lambda *_, **__: dist.group.WORLD),
        mock.patch.object(layout, "Server", lambda _: mock.MagicMock(rank=0)),  # No peer asks.
        mock.patch.object(dist, "get_backend", lambda *_: "gloo"),
        mock.patch.multiple(
            dist, all_to_all_single=all_to_all, all_gather_object=all_gather_object
        ),
    ):
        yield


def _operations(size):
    with fake_world(size):
        torch.manual_seed(0)  # With this gate, rank 0's one expert of 256 is not idle.
        model = epweave.parallelize(stacked.Block(Batched(256)))
        for _ in range(3):
            with epweave.no_sync(model), Operations() as seen:
                model(tokens(0, 2, 1024, 12).requires_grad_()).sum().backward()
    return seen.counts["aten"]


def test_a_routed_layer_takes_the_same_operations_on_2_8_and_256_ranks():
    with Ranks(1, preload=["pytest", "parity", "many_machines"]) as alone:
        counts = [alone.run(_operations, size)[0] for size in (2, 8, 256)]
    print("operations, forward and backward:", counts)
    assert counts == pytest.approx([counts[0]] * 3, rel=0.02)
