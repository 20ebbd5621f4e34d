"""A routed module picks its rows from the tokens, where that gives the same gradients."""

from unittest import mock

import pytest
import torch
from parity import assert_matches_one_process, by_hand, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import epweave
from epweave._routing.expanded import Expanded

stacked = by_hand("stacked_calls")


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x / 2

    @staticmethod
    def backward(_, gradient):
        return gradient / 2


class Scales(stacked.Plain):
    def forward(self, x, index, weights):
        return super().forward(2 * x, index, weights) + super().forward(x, index, weights)


class HasAFunction(stacked.Plain):
    def forward(self, x, index, weights):
        return super().forward(Halved.apply(x), index, weights)


class AsksForATensor(stacked.Plain):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights) * (1 if torch.is_tensor(x) else 2)


class Checkpoints(stacked.Plain):
    def forward(self, x, index, weights):
        return checkpoint(super().forward, x, index, weights, use_reentrant=False)


def _model(experts):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 12), stacked.Block(experts()))


def _uses(name):
    """Whether a warm step picks from the tokens, and whether it also copies them."""
    model, _ = assert_matches_one_process(
        _model(globals().get(name, stacked.Plain)), lambda m, rank: m(tokens(rank, 2, 9, 12))
    )
    assert epweave.describe(model)["1"].way == "dispatch"
    spy = {"autospec": True}
    with (
        mock.patch.object(
            Expanded, "__getitem__", side_effect=Expanded.__getitem__, **spy
        ) as picks,
        mock.patch.object(Expanded, "computed", side_effect=Expanded.computed, **spy) as copies,
    ):
        model(tokens(0, 2, 9, 12))
    return picks.called, copies.called


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Plain", (True, False)),
        ("Checkpoints", (True, False)),
        ("Scales", (True, True)),
        ("HasAFunction", (False, False)),
        ("AsksForATensor", (False, False)),
    ],
)
def test_matches_one_process(two_ranks, name, expected):
    assert two_ranks.run(_uses, name) == [expected] * 2


class FusesLargeBatches(stacked.Plain):
    def forward(self, x, index, weights):
        return super().forward(Halved.apply(x) if len(x) > 300 else x / 2, index, weights)


def _past_the_probe():
    assert_matches_one_process(
        _model(FusesLargeBatches), lambda m, rank: m(tokens(rank, 2, 200, 12))
    )


def test_a_function_that_the_probe_did_not_meet_gets_a_tensor(two_ranks):
    two_ranks.run(_past_the_probe)
