"""Probes and watches leave no trace, stop when they should, and say when memory is the cause."""

import contextlib
import copy
import io
import random
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from epweave._sharding.references import RemoteWeight
from torch import nn

import epweave
from epweave._probes import checks, stacked
from epweave._probes.state import State

H, E = 8, 4
ROWS = []


class Expert(nn.Linear):
    def __init__(self, notes):
        super().__init__(H, H)
        self.notes, self.gain = notes, 1.0

    def forward(self, x):
        if self.notes is not None:
            note(self.notes, x)
        return super().forward(x) * self.gain


def note(notes, x):
    ROWS.append(len(x))
    notes.deep["calls"] += 1
    notes.total.add_(1)
    print(random.random())


class Listed(nn.Module):
    def __init__(self, notes=None):
        super().__init__()
        self.experts = nn.ModuleList(Expert(notes) for _ in range(E))
        self.decayed = [expert.weight for expert in self.experts]

    def forward(self, x):
        out = 0
        for expert in self.experts:
            out = out + expert(x)
        return out


class Experts(nn.Module):
    def __init__(self, notes):
        super().__init__()
        self.notes, self.gain, self.w = notes, 1.0, nn.Parameter(torch.randn(E, H, H))

    def forward(self, x, index, gates):
        if self.notes is not None:
            note(self.notes, x)
        return torch.einsum("th,tkho,tk->to", x, self.w[index], gates) * self.gain


class Stacked(nn.Module):
    def __init__(self, notes=None):
        super().__init__()
        self.experts = Experts(notes)

    def forward(self, x):
        gates, index = x[:, :E].softmax(-1).topk(E)
        return self.experts(x, index, gates)


each_kind = pytest.mark.parametrize("kind", [Listed, Stacked])


def _parallel(kind, *args):
    torch.manual_seed(0)
    return epweave.parallelize(kind(*args))


def _no_trace(kind):
    notes = types.SimpleNamespace(deep={"calls": 0}, total=torch.zeros(()))
    model, printed = _parallel(kind, notes), io.StringIO()
    ROWS.clear()
    random.seed(0)
    with contextlib.redirect_stdout(printed):
        model(torch.randn(5, H)).sum().backward()
    assert ([5] * 4 if kind is Listed else [20]) == ROWS
    assert notes.deep["calls"] == notes.total == len(ROWS)
    stream = random.Random(0)
    assert printed.getvalue().split() == [str(stream.random()) for _ in ROWS]


@each_kind
def test_a_probe_leaves_no_trace(two_ranks, kind):
    two_ranks.run(_no_trace, kind)


@contextlib.contextmanager
def _counting(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def _steady(kind):
    model, x = _parallel(kind).requires_grad_(False), torch.randn(5, H)
    for _ in range(4):
        model(x)
    with _counting(State, "look") as looks, _counting(State, "__init__") as walks:
        for _ in range(11):
            model(x)
        assert (looks.call_count, walks.call_count) == (0, 0)
        model(x)
        assert looks.call_count > 0


@each_kind
def test_steady_steps_are_not_watched(two_ranks, kind):
    two_ranks.run(_steady, kind)


def _scheduled(kind):
    model, x = _parallel(kind).requires_grad_(False), torch.randn(5, H)
    probe = (checks, "treats_rows_apart") if kind is Listed else (stacked, "_signature_of")
    with warnings.catch_warnings(), _counting(*probe) as probes:
        warnings.simplefilter("error", epweave.ExpertParallelWarning)
        for step in range(60):
            for module in model.modules():
                module.gain = 1 + step / 100
            model(x)
        assert 8 <= probes.call_count <= 14
        for module in model.modules():
            module.gain = 4.0 + dist.get_rank()
        warnings.simplefilter("always")
        with pytest.warns(epweave.ExpertParallelWarning, match="read `gain`, which is"):
            model(x)


@each_kind
def test_a_scheduled_setting_is_probed_rarely_and_still_compared(two_ranks, kind):
    two_ranks.run(_scheduled, kind)


def _copied(kind):
    model = _parallel(kind).requires_grad_(False)
    model(torch.randn(5, H))
    twin = copy.deepcopy(model)
    twin(torch.randn(5, H))
    for module in twin.modules():
        module.gain = dist.get_rank()
    with pytest.warns(epweave.ExpertParallelWarning, match="read `gain`"):
        twin(torch.randn(5, H))


@each_kind
def test_a_copy_of_the_model_has_checks_of_its_own(two_ranks, kind):
    two_ranks.run(_copied, kind)


def _out_of_memory():
    model = _parallel(Stacked).requires_grad_(False)
    lack = mock.patch.object(stacked.Trial, "agrees", side_effect=torch.OutOfMemoryError())
    with lack, pytest.raises(epweave.ExpertParallelError, match=r"memory.*no fault"):
        model(torch.randn(5, H))
    model(torch.randn(5, H))
    with lack, pytest.warns(epweave.ExpertParallelWarning, match=r"memory.*batch of this size"):
        assert model(torch.randn(10, H)).shape == (10, H)


def test_a_lack_of_memory_is_not_blamed_on_the_model(two_ranks):
    two_ranks.run(_out_of_memory)


def _stored_references():
    model = _parallel(Listed)
    remote = [isinstance(weight, RemoteWeight) for weight in model.decayed]
    assert remote == [number // 2 != dist.get_rank() for number in range(E)]
    before = [weight.detach().clone() for weight in model.decayed if type(weight) is nn.Parameter]
    optimizer = torch.optim.AdamW(model.decayed)
    model(torch.randn(5, H)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    after = [weight for weight in model.decayed if type(weight) is nn.Parameter]
    assert not any(map(torch.equal, before, after))


def test_stored_references_hold_no_memory_and_still_suit_an_optimizer(two_ranks):
    two_ranks.run(_stored_references)
