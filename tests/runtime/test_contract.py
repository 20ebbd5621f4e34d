"""Every way of calling experts that generated source may use, against one process."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_matches_one_process, assert_same_state, by_hand, tokens, ways_of
from torch import nn

import epweave
from epweave._dispatch.collective import CollectiveDispatcher
from epweave._dispatch.listed_set import ListedSet
from epweave._ranks.layout import world_layout
from epweave._ranks.placement import Placement
from epweave._setup import parallelize as _parallelize

stacked, loops = by_hand("stacked_calls"), by_hand("loops")
CASES = [cls.__name__ for cls in stacked.RIGHT + loops.RIGHT]
GATHERED = []


def build(case, count=6):
    torch.manual_seed(0)
    if hasattr(loops, case):
        block = getattr(loops, case)(count)
    else:
        block = stacked.Block(getattr(stacked, case)(count))
    return nn.Sequential(nn.Linear(12, 12), block)


def different_batches(model, rank):
    return model(tokens(rank, 2, 3 + rank, 12))


def first_batch_empty(model, rank):
    return model(tokens(rank, rank, 1, 12))


def scattered(model):
    """Out of order, uneven, and with nothing on rank 0."""

    def place(found, size):
        return Placement(
            tuple(1 + e * 2 % (size - 1) for e in range(sum(found.weights.runs))), size
        )

    return _parallelize.apply(model, world_layout(None, None), place, "collective")


class _PerExpert(CollectiveDispatcher):
    per_expert = True


def chunk_per_expert(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_parallelize.EXECUTORS, "per-expert", _PerExpert)
        return epweave.parallelize(model, executor="per-expert")


def _match(case, run, parallelize=epweave.parallelize, count=6):
    models = assert_matches_one_process(build(case, count), run, parallelize=parallelize)
    assert_same_state(*models)
    assert ways_of(models[0]) == {"gather" if case in GATHERED else "dispatch"}


def _match_on_two(case):
    _match(case, different_batches)
    _match(case, first_batch_empty)
    _match(case, different_batches, chunk_per_expert, count=5)
    with torch.inference_mode():
        _match(case, different_batches)


@pytest.mark.parametrize("case", CASES)
def test_matches_one_process(two_ranks, case):
    two_ranks.run(_match_on_two, case)


def _match_on_four(case):
    _match(case, first_batch_empty, scattered)
    _match(case, different_batches, functools.partial(epweave.parallelize, ep_size=2))


@pytest.mark.parametrize("case", CASES)
def test_any_placement_and_a_group_inside_the_world(four_ranks, case):
    four_ranks.run(_match_on_four, case)


def _groups_of_one(case):
    _match(case, first_batch_empty, functools.partial(epweave.parallelize, ep_size=1))


@pytest.mark.parametrize("case", CASES)
def test_ep_size_one_is_data_parallel(two_ranks, case):
    two_ranks.run(_groups_of_one, case)


def _held(case):
    model = build(case)
    before = sum(p.numel() for p in model[1].experts.parameters())
    experts = epweave.parallelize(model)[1].experts
    return sum(p.to_local().untyped_storage().nbytes() // 4 for p in experts.parameters()) / before


@pytest.mark.parametrize("case", ["Plain", "Flat", "Loop"])
def test_each_rank_keeps_only_its_own_experts(two_ranks, case):
    assert two_ranks.run(_held, case) == [0.5, 0.5]


def _in_place(case):
    def run(model, rank):
        return first_batch_empty(model, rank).mul_(3).tanh_()

    _match(case, run)


@pytest.mark.parametrize("case", ["Plain", "TensorCounts", "Loop"])
def test_the_caller_may_change_the_result_in_place(two_ranks, case):
    two_ranks.run(_in_place, case)


def _unseeded(case):
    reference, model = build(case), build(case)
    if dist.get_rank():
        for parameter in model.parameters():
            parameter.data = parameter.data.flip(0)
    assert_same_state(epweave.parallelize(model), reference)
    torch.testing.assert_close(
        different_batches(model, dist.get_rank()), different_batches(reference, dist.get_rank())
    )


@pytest.mark.parametrize("case", ["Plain", "Loop"])
def test_ranks_start_from_the_first_ranks_weights(two_ranks, case):
    two_ranks.run(_unseeded, case)


def _hooks(case):
    seen = []
    for model in (build(case), epweave.parallelize(build(case))):
        seen.append(rows := [])
        for module in model[1].experts if case == "Loop" else [model[1].experts]:
            module.register_forward_hook(lambda _, args, __, rows=rows: rows.append(args[0]))
        different_batches(model, dist.get_rank())
    assert seen[0]
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("case", ["Plain", "Loop"])
def test_hooks_on_experts_see_what_they_would_without_epweave(two_ranks, case):
    two_ranks.run(_hooks, case)


class _Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def _calls_made(cls):
    torch.manual_seed(0)
    model = loops.Loop(2, lambda: cls(12, 12))
    with mock.patch.object(ListedSet, "_call", autospec=True, side_effect=ListedSet._call) as spy:
        assert_matches_one_process(model, lambda model, rank: model(tokens(rank, 5, 12)), steps=1)
    return [len(call.args[2][0]) for call in spy.call_args_list]


@pytest.mark.parametrize(("cls", "rows"), [(nn.Linear, [10]), (_Centring, [5, 5])])
def test_rows_are_joined_only_for_an_expert_that_cannot_tell(two_ranks, cls, rows):
    assert two_ranks.run(_calls_made, cls) == [rows, rows]


def _layers_that_differ():
    model = nn.ModuleList(stacked.Block(stacked.ListOfGains()) for _ in range(2))
    model[0].experts.gains = [1.0] * 6
    for layer in epweave.parallelize(model):
        layer(tokens(0, 2, 3, 12))
    assert [block.way for block in epweave.describe(model).values()] == ["dispatch", "gather"]


def test_one_layers_probe_does_not_vouch_for_a_different_layer(two_ranks):
    two_ranks.run(_layers_that_differ)


def _probe_and_random_state():
    model = epweave.parallelize(build("WithDropout"))
    outputs = []
    for _ in range(2):  # Only the first call probes.
        torch.manual_seed(1)
        outputs.append((different_batches(model, dist.get_rank()), torch.rand(1)))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_the_probe_allows_dropout_and_draws_no_random_numbers(two_ranks):
    two_ranks.run(_probe_and_random_state)


def _tied_layers(case):
    model = build(case)
    twin = build(case)[1]
    if case == "Loop":
        twin.experts = model[1].experts
    else:
        twin.experts.up = model[1].experts.up
    assert_same_state(*assert_matches_one_process(model.append(twin), _through_both_layers))


def _through_both_layers(model, rank):
    return model[2](model[:2](tokens(rank, 2, 3, 12))[None])


@pytest.mark.parametrize("case", ["Plain", "Loop"])
def test_layers_may_share_experts(two_ranks, case):
    two_ranks.run(_tied_layers, case)
