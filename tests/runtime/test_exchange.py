"""What an exchange costs once its call is known, and that this economy loses nothing."""

import contextlib
import copy
import os
import pickle
import sys
import traceback
from collections import Counter, namedtuple
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_close, assert_matches_one_process, by_hand, loss_of, tokens
from test_contract import build
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import epweave

stacked, loops = by_hand("stacked_calls"), by_hand("loops")
each_executor = pytest.mark.parametrize("executor", ["collective", "scheduled"])
each_kind = pytest.mark.parametrize("case", ["Plain", "Loop"])


def refused(pattern):
    return pytest.raises(epweave.ExpertParallelError, match=pattern)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.names = Counter(), set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation.namespace] += 1
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


def batch(step=0, length=9):
    return tokens(dist.get_rank() + 10 * step, 2, length, 12)


def warmed_up(case, **options):
    model = epweave.parallelize(build(case), **options)
    for step in range(10):
        loss_of(model(batch(step))).backward()
    return model


def _collectives(case):
    model = warmed_up(case)
    no_pickles = mock.patch.object(pickle, "dumps", side_effect=AssertionError)
    only_the_layer = mock.patch("epweave._training.gradients.reduce_what_is_left")
    with only_the_layer, no_pickles, Operations() as training:
        loss_of(model(batch(11))).backward()
    with torch.no_grad(), epweave.join(model):
        for step in range(3):
            with Operations() as decoding:
                model(batch(step, length=1))
    return training.counts["c10d"], decoding.counts["c10d"]


# A loop's ranks first agree that none must gather, since its own code runs before the exchange.
@pytest.mark.parametrize(
    ("case", "expected"), [("Plain", (5, 2)), ("Offsets", (5, 3)), ("Loop", (6, 4))]
)
def test_collectives_in_training_and_in_decoding(four_ranks, case, expected):
    assert four_ranks.run(_collectives, case) == [expected] * 4


def test_ranks_of_one_machine_exchange_without_gloo(two_ranks):
    assert two_ranks.run(_collectives, "Plain") == [(0, 0)] * 2


def _depth(case):
    """How many of the runtime's frames lie between the wrapper and the user's experts."""
    model, depths = warmed_up(case), set()
    experts = model[1].experts
    inner = type(experts if case == "Plain" else experts[0]).forward.__code__
    outer, package = type(model[1]).forward.__code__, os.path.dirname(epweave.__file__)

    def note(frame, event, _):
        if event == "call" and frame.f_code is inner:
            above = [each.f_code for each, _ in traceback.walk_stack(frame)]
            if outer in above:
                between = above[: above.index(outer)]
                depths.add(sum(code.co_filename.startswith(package) for code in between))

    sys.setprofile(note)
    try:
        model(batch())
    finally:
        sys.setprofile(None)
    return max(depths)


@each_kind
def test_the_experts_are_at_most_eight_frames_below_the_wrapper(two_ranks, case):
    assert max(two_ranks.run(_depth, case)) <= 8


def _lists_once():
    model = warmed_up("Loop")
    weights = model[1]._ep_boundary.sets[model[1].experts].weights
    before = weights.held()
    assert len(nn.ModuleList(model)[:1]) == 1
    assert weights.held() is before
    model[1].experts[0] = model[1].experts[0]
    assert weights.held() is not before


def test_slicing_a_list_of_layers_does_not_make_the_runtime_list_the_weights_again(two_ranks):
    two_ranks.run(_lists_once)


def _sizes_while_decoding(case):
    model, rank = build(case), dist.get_rank()
    reference = copy.deepcopy(model)
    epweave.parallelize(model)
    # Few tokens on both ranks, more, too many on one, and none on one.
    lengths = [(1, 1), (1, 1), (2, 1), (3, 3), (3, 400), (1, 1), (1, 1), (0, 1), (400, 1), (1, 0)]
    with torch.inference_mode():
        for step, length in enumerate(lengths):
            x = batch(step, length[rank])
            assert_close(model(x), reference(x), f"step {step}")
        with epweave.join(model):  # One rank only helps.
            for step in range(4 * rank):
                assert_close(model(batch(step, 1)), reference(batch(step, 1)), "alone")


@pytest.mark.parametrize("case", ["Plain", "AllBatched", "TopOne", "Sentinels", "NeedsTwoChoices"])
def test_decoding_with_any_mix_of_sizes(two_ranks, case):
    two_ranks.run(_sizes_while_decoding, case)


class _Discards(stacked.Block):
    keeps = True

    def forward(self, x):
        if not self.ep_enable:
            result = super().forward(x)
            return result if self.keeps else 2 * x
        calls = self._ep_boundary.begin(self.experts)
        result = super().forward(x)
        return calls.finish(result if self.keeps else 2 * x)


def _unused_results():
    for keeping in ((False, False), (True, False)):

        def run(model, rank, keeping=keeping):
            model[1].keeps = keeping[rank]
            return model(tokens(rank, 2, 9, 12))

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 12), _Discards(stacked.Plain()))
        assert_matches_one_process(model, run, steps=5)
        assert (model[1].experts.up.grad is None) == (not any(keeping))


def test_gradients_that_are_none_stay_none_without_a_header(two_ranks):
    two_ranks.run(_unused_results)


def _crossed(case):
    model = warmed_up(case)
    outputs = [model(tokens(0, 2, 9, 12)) for _ in range(2)]
    with refused("out of step.*different exchanges"):
        loss_of(outputs[dist.get_rank()]).backward()
        model(batch())


@each_kind
def test_crossed_backward_passes_are_found_after_the_first_steps_too(two_ranks, case):
    two_ranks.run(_crossed, case)


def _skipped():
    model = warmed_up("Plain", timeout=timedelta(seconds=3.5))
    output = model(batch())
    with refused(r"(timed out|lost a peer) at Block \(1.experts\)"):
        loss_of(output).backward() if dist.get_rank() else model(batch())


def test_a_skipped_backward_pass_is_a_timeout_that_names_the_block(two_ranks):
    two_ranks.run(_skipped)


def _other_derivatives(case, executor):
    model = epweave.parallelize(build(case), executor=executor)
    x = batch().requires_grad_()
    (expected,) = torch.autograd.grad(loss_of(build(case)(x)), x)
    (gradient,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
    assert_close(gradient, expected, "a first derivative")
    with refused("differentiated again"):
        torch.autograd.grad(gradient.square().sum(), model[0].weight)
    for mode in (contextlib.nullcontext, torch.no_grad):
        with mode(), forward_ad.dual_level(), refused("forward-mode"):
            model(forward_ad.make_dual(batch(), batch(1)))


@each_kind
@each_executor
def test_second_and_forward_derivatives_raise(two_ranks, case, executor):
    two_ranks.run(_other_derivatives, case, executor)


Result = namedtuple("Result", ["rows", "facts"])


class _Structured(nn.Linear):
    def forward(self, x, scale, *, gain, name):
        y = super().forward(x) * scale * gain
        return Result(y, {"name": name, "mean": y.mean(), "count": (y > 0).sum(), "none": None})


class _CallsWithStructures(loops.Loop):
    def forward(self, x):
        calls = [(e, (x[e:], x[e:, :1].cos()), {"gain": 1 + e, "name": "a"}) for e in range(6)]
        if self.ep_enable:
            begun = self._ep_boundary.begin(self.experts)
            results = self._ep_boundary.sets[self.experts].run(calls).results
        else:
            results = [self.experts[e](*args, **kwargs) for e, args, kwargs in calls]
        assert all(result.facts["name"] == "a" for result in results)
        results = [(rows * facts["count"], facts["mean"]) for rows, facts in results]
        return begun.finish(results) if self.ep_enable else results


def _structures(executor):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 12), _CallsWithStructures(6, lambda: _Structured(12, 5)))
    assert_matches_one_process(
        model,
        lambda model, rank: model(tokens(rank, 7 + rank, 12)),
        parallelize=lambda model: epweave.parallelize(model, executor=executor),
        steps=4,
    )


@each_executor
def test_listed_experts_take_and_return_any_structure(two_ranks, executor):
    two_ranks.run(_structures, executor)
