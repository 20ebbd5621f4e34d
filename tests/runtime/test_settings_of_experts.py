"""Ranks compare what their experts read, and not what merely differs between processes."""

import importlib
import warnings

import pytest
import torch
import torch.distributed as dist
from parity import by_hand, tokens

import epweave
from epweave._probes.state import State

stacked = by_hand("stacked_calls")


class Choosy(stacked.Plain):
    def forward(self, *args):
        return super().forward(*args) * len(self.known)


def _warnings_with(known):
    experts = Choosy(4)
    experts.known = known(dist.get_rank())
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.manual_seed(0)
        epweave.parallelize(stacked.Block(experts))(tokens(0, 2, 5, 12))
    return [str(each.message) for each in seen if "known" in str(each.message)]


def _set_in_another_order(rank):
    return set([0, 8, 16][:: 1 - 2 * rank])  # They collide, as strings do by each process's seed.


def _dict_in_another_order(rank):
    return dict.fromkeys(_set_in_another_order(rank))


def _another_set(rank):
    return {0, 8 + rank}


@pytest.mark.parametrize("known", [_set_in_another_order, _dict_in_another_order])
def test_order_is_no_difference(two_ranks, known):
    assert list(known(0)) != list(known(1))
    assert two_ranks.run(_warnings_with, known) == [[], []]


def test_other_members_are_a_difference(two_ranks):
    assert all(two_ranks.run(_warnings_with, _another_set))


@pytest.mark.parametrize("installed", [False, True])
def test_the_dependencies_of_an_installed_package_are_not_followed(
    tmp_path, monkeypatch, installed
):
    models, client = f"models_{installed}", f"client_{installed}"
    sources = {
        client: "SESSION = object()\ndef fetch():\n    return SESSION\n",
        models: f"from {client} import fetch\nSCALE = 2\ndef run():\n    return fetch(), SCALE\n",
    }
    for name, source in sources.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(source)
        if installed:
            (tmp_path / f"{name}-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    found = {place.label for place in State({"": importlib.import_module(models).run}).places}
    assert found == ({"SCALE"} if installed else {"SCALE", "SESSION"})
