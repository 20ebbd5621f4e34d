"""The choice between dispatching and gathering follows hooks and settings, and leaves no trace."""

import contextlib
import copy
import io
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_close, tokens
from torch import nn

import epweave
from epweave._probes import safety, stacked
from epweave._sharding.stacked_weights import StackedWeights

H, E = 8, 4


def scaled(module, y):
    if module.is_noisy:
        print(random.random())
    return y * module.gain * len(module.known)


class Expert(nn.Linear):
    def __init__(self):
        super().__init__(H, H)
        self.is_noisy, self.gain, self.known = False, 1.0, {0}

    def forward(self, x):
        return scaled(self, super().forward(x))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Expert() for _ in range(E))

    def forward(self, x):
        out = 0
        for expert in self.experts:
            out = out + expert(x)
        return out


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(E, H, H))
        self.is_noisy, self.gain, self.known = False, 1.0, {0}

    def forward(self, x, index, gates):
        return scaled(self, torch.einsum("th,tkho,tk->to", x, self.w[index], gates))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Experts()

    def forward(self, x):
        gates, index = x[:, :E].softmax(-1).topk(E)
        return self.experts(x, index, gates)


each_kind = pytest.mark.parametrize("kind", [Listed, Stacked])


class Pair:
    """A parallel model, and one that is not, which get the same changes."""

    def __init__(self, kind):
        torch.manual_seed(0)
        self.reference = kind()
        self.model = epweave.parallelize(copy.deepcopy(self.reference))

    def experts(self):
        modules = (*self.model.modules(), *self.reference.modules())
        return [module for module in modules if isinstance(module, Expert | Experts)]

    def way(self, **settings):
        for expert in self.experts():
            vars(expert).update(settings)
        x = tokens(dist.get_rank(), 5, H)
        assert_close(self.model(x), self.reference(x), "the output")
        return epweave.describe(self.model)[""].way


def _no_trace(kind):
    pair, printed = Pair(kind), io.StringIO()
    for expert in pair.experts():
        expert.is_noisy = True
    random.seed(0)
    with contextlib.redirect_stdout(printed):
        pair.model(torch.randn(5, H)).sum().backward()
    stream = random.Random(0)
    lines = printed.getvalue().split()
    assert 1 <= len(lines) <= E
    assert lines == [str(stream.random()) for _ in lines]


@each_kind
def test_a_probe_leaves_no_trace(two_ranks, kind):
    two_ranks.run(_no_trace, kind)


def _steady(kind):
    pair = Pair(kind)
    pair.way()
    with mock.patch.object(safety, "Reach") as walks, mock.patch.object(stacked, "Trial") as trials:
        assert [pair.way() for _ in range(5)] == ["dispatch"] * 5
    assert (walks.call_count, trials.call_count) == (0, 0)


@each_kind
def test_steady_steps_are_not_examined_again(two_ranks, kind):
    two_ranks.run(_steady, kind)


def _settings(kind):
    pair, rank = Pair(kind), dist.get_rank()
    assert {pair.way(gain=1 + step / 100) for step in range(12)} == {"dispatch"}
    assert pair.way(gain=1.11 + rank / 100) == "gather"
    assert "gain`, which differs between ranks" in epweave.describe(pair.model)[""].reason
    gain = torch.ones(H)
    assert pair.way(gain=gain) == "dispatch"
    gain[3] += rank
    assert pair.way() == "gather"
    # These collide, as strings do by each process's seed, so that the ranks' orders differ.
    assert pair.way(gain=2.0, known=set([0, 8, 16][:: 1 - 2 * rank])) == "dispatch"
    assert pair.way(known={0, 8 + rank}) == "gather"


@each_kind
def test_a_block_gathers_while_a_setting_differs_between_ranks(two_ranks, kind):
    two_ranks.run(_settings, kind)


def _only_serving(kind):
    pair = Pair(kind)
    for expert in pair.experts():
        expert.gain = 1 + dist.get_rank()
    with torch.no_grad(), epweave.join(pair.model):
        if dist.get_rank() == 0:
            assert pair.way() == "gather"


@each_kind
def test_the_settings_of_a_rank_that_only_serves_count_too(two_ranks, kind):
    two_ranks.run(_only_serving, kind)


def _hooked(kind):
    pair = Pair(kind)
    assert pair.way() == "dispatch"
    hooked = pair.experts() if dist.get_rank() == 1 else ()
    hooks = [expert.register_forward_hook(lambda _, x, y: y - y.mean(0)) for expert in hooked]
    assert pair.way() == "gather"
    for hook in hooks:
        hook.remove()
    assert pair.way() == "dispatch"


@each_kind
def test_a_block_gathers_while_one_rank_has_a_hook(two_ranks, kind):
    two_ranks.run(_hooked, kind)


def _copied(kind):
    pair = Pair(kind)
    pair.way()
    pair.model = copy.deepcopy(pair.model)
    assert [pair.way(), pair.way(gain=dist.get_rank())] == ["dispatch", "gather"]


@each_kind
def test_a_copy_of_the_model_decides_for_itself(two_ranks, kind):
    two_ranks.run(_copied, kind)


def _out_of_memory():
    pair = Pair(Stacked)
    with mock.patch.object(stacked.Trial, "agrees", side_effect=torch.OutOfMemoryError()):
        assert pair.way() == "gather"
    assert pair.way() == "dispatch"


def test_a_probe_that_lacks_memory_is_tried_again(two_ranks):
    two_ranks.run(_out_of_memory)


class WithModality(Experts):
    def forward(self, x, modality, index, gates):
        return super().forward(x * torch.tensor([1.0, 2.0])[modality, None], index, gates)


def test_a_reading_that_indexes_out_of_range_is_found_on_the_cpu():
    index = torch.rand(6, E).topk(2).indices
    call = dict(enumerate([torch.randn(6, H), torch.arange(6) % 2, index, torch.rand(6, 2)]))
    weights = StackedWeights(WithModality(), "")
    verdicts = {
        (reading.index.key, stacked._indexes_out_of_range(weights, reading))
        for reading in stacked.candidates("routed", call, E)
        if isinstance(reading, stacked.Routed) and reading.x == 0
    }
    assert (1, True) in verdicts
    assert (2, False) in verdicts
