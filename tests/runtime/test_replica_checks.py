"""Replicas stay alike and experts stay different, or every rank is told."""

import copy
import functools

import torch
import torch.distributed as dist
from meshes import simple
from test_training import each_kind
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from training_loops import own_loss, pair, quiet, refused, sgd, train, warned

import epweave
from epweave._guards.replica_checks import PERIOD, ReplicaChecks


def _drift(folder, kind):
    model, _ = pair(folder, kind)
    clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.01)
    with refused(match=r"`embed\.weight`: it has different values .* clipping by a local norm"):
        train(model, sgd(model), 2, before_step=clip)

    # One bit is enough, and every save looks.
    model, _ = pair(folder, kind)
    optimizer = sgd(model)
    train(model, optimizer)
    if dist.get_rank() == 1:
        model.head.bias.data.view(torch.int32)[7] ^= 1
    for save in (epweave.full_state_dict, lambda m: epweave.TrainingState(m).state_dict()):
        with refused(match=r"`head\.bias`: it has different values on different ranks \(0 and 1"):
            save(model)

    # Later on there is one check in each period.
    ReplicaChecks.of(model).passes = 5 * PERIOD - 3
    train(model, optimizer, 2)
    with refused(match=r"`head\.bias`|`embed\.weight`"):
        train(model, optimizer)

    if dist.get_world_size() > 2:
        model, _ = pair(folder, kind)
        if dist.get_rank() == 3:
            next(model.layers[1].moe.experts.parameters()).data += 1
        with refused(match=r"`layers\.1\.moe\.experts\..* ranks \(1 and 3\)"):
            own_loss(model).backward()


@each_kind
def test_weights_that_drift_are_an_error_on_all_ranks(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_drift, rewritten_fixtures, kind)


def _buffers(folder, kind):
    def with_a_count(persistent):
        def count(model, args):
            model.seen += args[0].sum()

        model = simple(folder, kind)
        model.register_buffer("seen", torch.zeros(()), persistent=persistent)
        model.register_forward_pre_hook(count)
        return epweave.parallelize(model, 2)

    model = with_a_count(persistent=True)
    with warned(match="`seen`: it has different values") as caught:
        train(model, sgd(model), 4)
        epweave.full_state_dict(model)
    assert len(caught) == 1
    with quiet():
        for model in (with_a_count(False), DistributedDataParallel(with_a_count(True))):
            train(model, sgd(model), 2)
            epweave.full_state_dict(model)


@each_kind
def test_a_buffer_that_differs_is_warned_of_once(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_buffers, rewritten_fixtures, kind)


@torch.no_grad()
def upcycle(model):
    for layer in model.layers:
        experts = layer.moe.experts
        if isinstance(experts, nn.ModuleList):
            for expert in experts:
                expert.load_state_dict(experts[0].state_dict())
        else:
            for parameter in experts.parameters():
                parameter.copy_(parameter[0].clone())
    return model


def _copies(folder, kind):
    model, _ = pair(folder, kind)
    torch.manual_seed(1)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    with warned(match=r"experts 0 and 3 are on different ranks.*epweave\.initialize") as caught:
        own_loss(model).backward()
        epweave.full_state_dict(model)
    assert len(caught) == 1

    with quiet():
        for experts in (2, 6):
            upcycled = upcycle(simple(folder, kind, experts=experts))
            loaded, _ = pair(folder, kind, experts=experts)
            loaded.load_state_dict(upcycled.state_dict())
            for model in (loaded, epweave.parallelize(copy.deepcopy(upcycled), 2)):
                epweave.full_state_dict(model)
                train(model, sgd(model), 2)


@each_kind
def test_experts_that_are_copies_by_mistake_are_warned_of(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_copies, rewritten_fixtures, kind)


@quiet()
def _zero_redundancy(folder, kind):
    model, _ = pair(folder, kind)
    with refused(match="ZeroRedundancyOptimizer would broadcast"):
        train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))
    experts = epweave.expert_parameters(model)
    dense = [parameter for parameter in model.parameters() if parameter not in experts]
    train(model, ZeroRedundancyOptimizer(dense, torch.optim.SGD, lr=0.1), 2)


@each_kind
def test_zero_redundancy_is_for_the_dense_part_only(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_zero_redundancy, rewritten_fixtures, kind)
