"""Lending a hot expert's weights for one batch, against one process."""

import contextlib
import copy
import functools
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import assert_trains_like_one_process, batch, simple
from parity import assert_close, assert_matches_one_process, by_hand, loss_of, tokens
from test_contract import build
from test_exchange import Operations
from test_training import each_kind
from torch.utils.checkpoint import checkpoint

import epweave
from epweave._dispatch import lending
from epweave._ranks.placement import Placement
from epweave._routing.loans import Costs, plan_loans

stacked = by_hand("stacked_calls")


@contextlib.contextmanager
def loans_made(setting="1,1e15"):
    """By default on a machine so slow, and a link so fast, that any loan pays."""
    made = []

    def plan(*args, **kwargs):
        loans = plan_loans(*args, **kwargs)
        made.extend(loans)
        return loans

    with (
        mock.patch.dict(os.environ, EPWEAVE_LENDING=setting),
        mock.patch.object(lending, "plan_loans", plan),
    ):
        yield made


def favour(model, *experts):
    """Makes them every token's choice, with weights that still have gradients."""
    for name, module in model.named_modules():
        if name.endswith("router"):
            module.bias = torch.nn.Parameter(torch.zeros(module.out_features))
            with torch.no_grad():
                module.weight /= 4
                module.bias[list(experts)] = 3
    return model


def rows_after(loads, placement, loans):
    rows = [sum(sum(loads[e]) for e in held) for held in placement.held]
    for loan in loans:
        rows[placement.owners[loan.expert]] -= sum(loan.rows)
        rows[loan.borrower] += sum(loan.rows)
    return rows


@pytest.mark.parametrize("may_split", [True, False])
def test_a_plan_lends_only_rows_that_exist_and_only_at_a_gain(may_split):
    draw, lent = random.Random(0), 0
    for _ in range(200):
        size, costs = draw.randint(2, 8), Costs(draw.randint(0, 50), draw.randint(0, 50))
        placement = Placement(tuple(draw.randrange(size) for _ in range(draw.randint(1, 20))), size)
        heat = [draw.choice([0, 10, 10, 300]) for _ in placement.owners]
        loads = [[draw.randint(0, most) for _ in range(size)] for most in heat]
        loans = plan_loans(loads, placement, costs, may_split=may_split)
        left = copy.deepcopy(loads)
        for expert, borrower, rows in loans:
            assert borrower != placement.owners[expert]
            assert may_split or all(n in (0, loads[expert][s]) for s, n in enumerate(rows))
            left[expert] = [had - gone for had, gone in zip(left[expert], rows, strict=True)]
            assert min(*left[expert], *rows) >= 0
        assert len({loan[:2] for loan in loans}) == len(loans)
        before, after = (max(rows_after(loads, placement, each)) for each in ([], loans))
        assert not loans or after + sum(costs) < before
        lent += bool(loans)
    assert lent > 100


def test_one_hot_expert_is_spread_and_even_loads_stay():
    placement, costs = Placement.even([16], 8), Costs(10, 10)
    even = [[100] * 8 for _ in range(16)]
    assert plan_loans(even, placement, costs, may_split=True) == []
    hot = [[1700] * 8, *even[1:]]
    rows = rows_after(hot, placement, plan_loans(hot, placement, costs, may_split=True))
    assert rows == [3200] * 8


def long_batches(model, rank):
    return model(tokens(rank, 2, 20 + 5 * rank, 12))


def too_long_for_a_header(model, rank):
    return model(tokens(rank, 2, 200, 12))


def _lends(case, hot=(0, 1)):
    with loans_made() as made:
        assert_matches_one_process(favour(build(case), *hot), long_batches, steps=3)
        assert made
        made.clear()
        with torch.inference_mode():
            assert_matches_one_process(favour(build(case), *hot), too_long_for_a_header)
        assert made


CASES = "Plain Keywords TopOne DenseWeights Unsummed NeedsTwoChoices SharedNorm Flat Offsets Loop"


@pytest.mark.parametrize("case", CASES.split())
def test_matches_one_process(two_ranks, case):
    two_ranks.run(_lends, case)


def test_indices_that_name_no_expert_go_with_the_last_one(two_ranks):
    two_ranks.run(_lends, "Sentinels", (4, 5))


def _hot_on_four(folder, kind):
    def recomputed(model, reentrant):
        for layer in model.layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
        return model

    def sharded(model):
        return epweave.fully_shard(recomputed(epweave.parallelize(model, 2), reentrant=False))

    def twice(model, reentrant):
        return recomputed(epweave.parallelize(model), reentrant)

    for distribute in (sharded, *(functools.partial(twice, reentrant=r) for r in (False, True))):
        with loans_made() as made:
            assert_trains_like_one_process(
                favour(simple(folder, kind, experts=8), 0, 1), distribute
            )
        assert made


@each_kind
def test_four_ranks_with_fully_shard_and_recomputation(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_hot_on_four, rewritten_fixtures, kind)


def _loads_and_gradients(folder, kind):
    reference = favour(simple(folder, kind, layers=1), 0, 1)
    with loans_made() as made:
        model = epweave.parallelize(copy.deepcopy(reference))
        # The lender has no tokens of its own.
        loss = loss_of(model(batch(1)[: 2 * dist.get_rank()]))
        assert made
    assert epweave.expert_loads(model)["layers.0.moe"].tolist() == [16, 16, 0, 0, 0, 0]
    ours, theirs = (
        torch.autograd.grad(value, [*each.layers[0].moe.experts.parameters()], allow_unused=True)
        for each, value in ((model, loss), (reference, loss_of(reference(batch(1))) / 2))
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert_close(actual, expected, "gradient")
    dist.barrier()


@each_kind
def test_loads_and_autograd_grad_go_by_the_owner(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_loads_and_gradients, rewritten_fixtures, kind)


class _Recomputes(stacked.Plain):
    def one(self, e, rows):
        return checkpoint(super().one, e, rows, use_reentrant=False)


def _not_lent():
    with loans_made() as made:
        torch.manual_seed(0)
        assert_matches_one_process(favour(stacked.Block(_Recomputes()), 0, 1), long_batches)
    assert not made
    counts = []
    for setting in ("off", ""):  # By the usual rates, such small experts are not worth a header.
        with loans_made(setting) as made:
            model = epweave.parallelize(favour(build("Plain"), 0, 1))
            for _ in range(3):
                with Operations() as seen:
                    long_batches(model, 0)
            counts.append(seen.counts)
        assert not made
    assert counts[0] == counts[1]
    with loans_made("fast"), pytest.raises(epweave.ExpertParallelError, match="EPWEAVE_LENDING"):
        epweave.parallelize(build("Plain"))


def test_nothing_is_lent_where_it_is_unsafe_off_or_no_gain(two_ranks):
    two_ranks.run(_not_lent)
