"""Listed experts that are alike run as one grouped product, and only where that changes nothing."""

from unittest import mock

import pytest
import torch
from parity import assert_matches_one_process, by_hand, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import epweave
from epweave._dispatch import grouping

loops = by_hand("loops")


class Gated(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain, self.norm = gain, nn.LayerNorm(12)
        self.up, self.down = nn.Linear(12, 16, bias=False), nn.Parameter(torch.randn(8, 12))

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return self.gain * (gate.sigmoid() * up) @ self.down


class Branches(Gated):
    def forward(self, x):
        return super().forward(x) if self.down.sum() > 0 else -super().forward(x)


class Centres(Gated):
    def forward(self, x):
        return super().forward(x - x.mean(0) / 2)


def some_differ():
    model = loops.Loop(24, Gated)
    model.experts[0].gain, model.experts[13] = 2.0, loops.mlp()
    model.experts[2].requires_grad_(False)
    return model


MODELS = {
    "mlp": (lambda: loops.Loop(24), True),
    "some differ": (some_differ, True),
    "unused results": (lambda: loops.DiscardsOutputs(24), True),
    "branches on a value": (lambda: loops.Loop(24, Branches), False),
    "mixes rows": (lambda: loops.Loop(24, Centres), False),
}


def _matches(name):
    make, is_grouped = MODELS[name]

    def recomputed(model, rank):
        return checkpoint(model, tokens(rank, 60 + rank, 12), use_reentrant=False)

    for mode in (torch.enable_grad, torch.inference_mode):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 12), make())
        with (
            mode(),
            mock.patch.object(grouping, "run_together", wraps=grouping.run_together) as spy,
        ):
            assert_matches_one_process(
                model, recomputed, parallelize=lambda m: epweave.parallelize(m, gather=False)
            )
        assert spy.called == is_grouped


@pytest.mark.parametrize("name", MODELS)
def test_matches_one_process(two_ranks, name):
    two_ranks.run(_matches, name)
