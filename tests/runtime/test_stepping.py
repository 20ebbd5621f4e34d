"""A step that would give the ranks different models is an error on all, before it is taken."""

import copy

import torch
import torch.distributed as dist
from meshes import assert_state, simple
from test_training import each_kind
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from training_loops import mean_loss, own_loss, pair, quiet, refused, sgd, train

import epweave


def some_expert(model):
    return next(model.layers[1].moe.experts.parameters())


@torch.no_grad()
def _other_weight(model, _):
    model.head.bias[7] += 1e-3


def _other_gradient(model, _):
    model.head.bias.grad.mul_(1.001)


@torch.no_grad()
def _other_expert(model, _):
    some_expert(model).mul_(2)


def _other_rate(_, optimizer):
    optimizer.param_groups[0]["lr"] *= 2


def _parting(folder, kind):
    for change, said in (
        (_other_weight, r"`head\.bias`: its weight differs"),
        (_other_gradient, r"`head\.bias`: its gradient differs"),
        (_other_expert, r"`layers\.1\.moe\.experts\..*different changes to the experts"),
        (_other_rate, "its optimizer's setting differs"),
    ):
        model, _ = pair(folder, kind)
        train(model, optimizer := sgd(model))
        own_loss(model).backward()
        if dist.get_rank() == dist.get_world_size() - 1:
            change(model, optimizer)
        before = model.embed.weight.detach().clone()
        with refused(match=said):
            optimizer.step()
        assert model.embed.weight.equal(before)


@each_kind
def test_ranks_that_would_part_are_told_before_the_step(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_parting, rewritten_fixtures, kind)


def _loaded_on_one_rank(folder, kind):
    model, reference = pair(folder, kind)
    if dist.get_rank() == 0:
        model.load_state_dict({key: 2 * value for key, value in reference.state_dict().items()})
    with refused(match="Load the checkpoint on every rank"):
        own_loss(nn.parallel.DistributedDataParallel(model))


@each_kind
def test_a_checkpoint_that_only_rank_0_loads(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_loaded_on_one_rank, rewritten_fixtures, kind)


@quiet()
def _pending(folder, kind):
    model, reference = pair(folder, kind)
    with epweave.no_sync(model):
        train(model, sgd(model), 2)
    train(reference, sgd(reference), 2, mean_loss)
    assert_state(model, reference, 1e-5)


@each_kind
def test_a_step_finishes_a_deferred_reduction(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_pending, rewritten_fixtures, kind)


@quiet()
def _by_its_owner(folder):
    reference = simple(folder, "listed")
    model = epweave.parallelize(copy.deepcopy(reference))
    with torch.no_grad():
        for number in epweave.local_experts(model.layers[0].moe):
            model.layers[0].moe.experts[number][0].weight.mul_(1 + number / 10)
        for number, expert in enumerate(reference.layers[0].moe.experts):
            expert[0].weight.mul_(1 + number / 10)
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        train(each, sgd(each), 2, loss)
    assert_state(model, reference, 1e-5)


def test_a_rank_may_change_its_own_listed_experts_alone(two_ranks, rewritten_fixtures):
    two_ranks.run(_by_its_owner, rewritten_fixtures)


@quiet()
def _zero_redundancy(folder, kind):
    model, _ = pair(folder, kind)
    with refused(match="the ranks step different experts' weights"):
        train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))
    model, reference = pair(folder, kind)
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        dense = [p for name, p in each.named_parameters() if ".experts." not in name]
        train(each, ZeroRedundancyOptimizer(dense, torch.optim.SGD, lr=0.1), 2, loss)
    assert_state(model, reference, 1e-5)


@each_kind
def test_zero_redundancy_is_for_the_dense_part_only(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_zero_redundancy, rewritten_fixtures, kind)
