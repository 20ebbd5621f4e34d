"""Gradients are those of one process when `backward()` returns, with no further call."""

import copy
import functools
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import assert_gradients, assert_state, batch, mesh_of, simple
from parity import by_hand, loss_of, tokens
from test_training import each_kind, starve_the_last_rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from training_loops import all_reduced, everyones, mean_loss, own_loss, pair, quiet, sgd

import epweave
from epweave._parallel_model import ParallelModel
from epweave._ranks import sockets


def dense_size(model):
    experts = epweave.expert_parameters(model)
    return sum(p.numel() for p in model.parameters() if p not in experts)


def size_to_average(model):
    has_replicas = dist.get_world_size() > 2
    experts = [p.to_local().numel() for p in epweave.expert_parameters(model) if p.grad is not None]
    return dense_size(model) + has_replicas * sum(experts)


@quiet()
def _plain_loop(folder, kind):
    model, reference = pair(folder, kind)
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        optimizer = sgd(each)
        for step in range(3):
            loss(each, 2 * step).backward()
            loss(each, 2 * step + 1).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
    assert_state(model, reference, 1e-5)


@each_kind
def test_a_plain_loop_with_accumulation(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_plain_loop, rewritten_fixtures, kind)


@quiet()
def _traffic(folder, kind):
    model, reference = pair(folder, kind)
    (mean_loss(reference, 0) + mean_loss(reference, 1)).backward()
    for finish in ("backward", "reduce_gradients"):
        model.zero_grad()
        with all_reduced() as sizes:
            with epweave.no_sync(model):
                own_loss(model, 0).backward()
                if finish == "reduce_gradients":
                    own_loss(model, 1).backward()
            assert sizes == []
            if finish == "backward":
                own_loss(model, 1).backward()
                assert_gradients(model, reference)
            for _ in range(2):
                epweave.reduce_gradients(model)
                assert_gradients(model, reference)
        assert sum(sizes) == size_to_average(model)

    for reentrant in (False, True):
        model, _ = pair(folder, kind)
        for layer in model.layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
        with all_reduced() as sizes:
            (own_loss(model, 0) + own_loss(model, 1)).backward()
        assert_gradients(model, reference)
        assert sum(sizes) == size_to_average(model)


@each_kind
def test_each_gradient_travels_once(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_traffic, rewritten_fixtures, kind)


@quiet()
def _under_ddp(folder, kind):
    for unused in (False, True):
        model, reference = pair(folder, kind)
        wrapped = DistributedDataParallel(model, find_unused_parameters=unused)
        (mean_loss(reference, 0) + mean_loss(reference, 1)).backward()
        for defer in (wrapped.no_sync, functools.partial(epweave.no_sync, wrapped)):
            model.zero_grad()
            with all_reduced() as sizes:
                with defer():
                    own_loss(wrapped, 0).backward()
                assert sizes == []
                loss = own_loss(wrapped, 1)
                with torch.no_grad():  # As for a reference model's scores.
                    own_loss(wrapped, 2)
                loss.backward()
                assert_gradients(model, reference)
                epweave.reduce_gradients(wrapped)
            assert sum(sizes) == size_to_average(model) - (not unused) * dense_size(model)
        model.zero_grad()
        (own_loss(model, 0) + own_loss(model, 1)).backward()  # Around the wrapper.
        assert_gradients(model, reference)


@each_kind
def test_ddp_averages_the_dense_part_and_its_no_sync_holds(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_under_ddp, rewritten_fixtures, kind)


def _order_of_collectives(folder, kind):
    with mock.patch.object(sockets, "connect", lambda _: None):  # As between accelerators.
        model = epweave.parallelize(
            simple(folder, kind), timeout=timedelta(seconds=59)
        )  # New groups.
    wrapped = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-4)
    orders = []
    for _ in range(3):
        loss = loss_of(wrapped(batch(0, rows=dist.get_rank())))
        with torch.profiler.profile() as profile:
            loss.backward()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        orders.append([event.name for event in events if event.name.startswith("c10d::")])
    return orders


@each_kind
def test_one_order_of_collectives_with_an_empty_batch(two_ranks, rewritten_fixtures, kind):
    empty, full = two_ranks.run(_order_of_collectives, rewritten_fixtures, kind)
    assert empty == full
    assert all({"c10d::allreduce_", "c10d::alltoall_base_"} <= set(order) for order in full)


@quiet()
def _other_ways_to_a_gradient(folder, kind):
    def penalty(model):
        return sum(p.square().sum() for p in model.parameters()) / 100

    model, reference = pair(folder, kind)
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        (loss(each) + penalty(each)).backward()
        penalty(each).backward()
    assert_gradients(model, reference)

    model, reference = pair(folder, kind)
    mean_loss(reference).backward()
    parameters = list(model.parameters())
    found = torch.autograd.grad(own_loss(model), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, found, strict=True):
        assert parameter.grad is None
        parameter.grad = gradient
    epweave.reduce_gradients(model)
    assert_gradients(model, reference)

    # No exchange is on the way to this head, which is unfrozen late.
    reference = simple(folder, kind).requires_grad_(False)
    model = epweave.parallelize(copy.deepcopy(reference), 2)
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        each.head.requires_grad_()
        loss(each).backward()
    assert_gradients(model, reference)

    # What is outside the parallel model is left to `reduce_gradients`.
    reference = nn.Sequential(simple(folder, kind).layers[0].moe, First(), nn.Linear(16, 2))
    model = copy.deepcopy(reference)
    epweave.parallelize(model[0], 2)
    world = dist.get_world_size()
    (sum(loss_of(reference(tokens(rank, 9, 16))) for rank in range(world)) / world).backward()
    loss_of(model(tokens(dist.get_rank(), 9, 16))).backward()
    with all_reduced() as sizes:
        epweave.reduce_gradients(model)
    assert sizes == [34]
    assert_gradients(model, reference)


@quiet()
def _ddp_around_a_parent(folder):
    reference = nn.Sequential(simple(folder, "listed"), First(), nn.Linear(32, 2))
    model = copy.deepcopy(reference)
    epweave.parallelize(model[0])
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    for each, loss in ((wrapped, own_loss), (reference, mean_loss)):
        loss(each).backward()
    assert_gradients(model, reference)


def test_ddp_keeps_the_work_if_a_parent_has_parameters(two_ranks, rewritten_fixtures):
    two_ranks.run(_ddp_around_a_parent, rewritten_fixtures)


class First(nn.Module):
    def forward(self, outputs):
        return outputs[0]


@each_kind
def test_penalties_assigned_gradients_and_late_parameters(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_other_ways_to_a_gradient, rewritten_fixtures, kind)


class Expert(nn.Module):
    """Reaches its weights in the ways that could make a gradient be divided twice, or never."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.inner = nn.Linear(12, 12)
        self.offset = nn.Parameter(torch.randn(12))

    def forward(self, x):
        if self.way == "checkpointed":
            return checkpoint(self.inner, x, use_reentrant=True) + self.offset
        if self.way == "twice":
            return self.inner(self.inner(x).tanh()) * self.offset + self.offset
        if self.way == "combined":
            return x @ (self.inner.weight + self.offset.diag()) + (self.inner.bias + self.offset)
        return self.offset.expand(x.shape)


@quiet()
def _ways_to_the_weights():
    def call_all(block, calls, x):
        return calls.map([(expert, x, None) for expert in block.experts])

    def loss(model, rank):
        x = tokens(rank, 5, 12).requires_grad_()
        if model is reference:
            return loss_of([expert(x) for expert in model.experts])
        return loss_of([y for y, _ in model(x)])

    for way in ("checkpointed", "twice", "combined", "constant"):
        torch.manual_seed(0)
        reference = by_hand("loops").Scripted(call_all, expert=functools.partial(Expert, way))
        model = epweave.parallelize(copy.deepcopy(reference))
        ((loss(reference, 0) + loss(reference, 1)) / 2).backward()
        loss(model, dist.get_rank()).backward()
        assert_gradients(model, reference)


def test_only_what_came_through_the_exchange_is_divided_and_only_once(two_ranks):
    two_ranks.run(_ways_to_the_weights)


@quiet()
def _loss_inside_the_experts(folder):
    model, reference = pair(folder, "listed", layers=1)
    for each, loss, share in ((model, own_loss, 1), (reference, mean_loss, 2)):
        terms = []
        for module in each.layers[0].moe.experts.modules():
            if isinstance(module, nn.SiLU):
                module.register_forward_hook(lambda _, args, y, terms=terms: terms.append(y.sum()))
        # Each rank's term covers the tokens of both, so the mean over the ranks is half the sum.
        (loss(each) + sum(terms) / share).backward()
    assert_gradients(model, reference)


def test_a_loss_on_the_experts_activations(two_ranks, rewritten_fixtures):
    two_ranks.run(_loss_inside_the_experts, rewritten_fixtures)


@quiet()
def _unequal_accumulation(folder, kind):
    model, reference = pair(folder, kind)
    seeds = {0: [0], 1: [1], 2: [2, 4], 3: [3, 5]}
    (sum(loss_of(reference(batch(seed))) for seed in range(6)) / 4).backward()
    for seed in seeds[dist.get_rank()]:
        loss_of(model(batch(seed))).backward()
    epweave.reduce_gradients(model)
    assert_gradients(model, reference)


@each_kind
def test_expert_groups_may_accumulate_unequally(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_unequal_accumulation, rewritten_fixtures, kind)


@quiet()
def _overflow(folder, kind):
    model, reference = pair(folder, kind)
    for each, loss, spoils in (
        (model, own_loss, dist.get_rank() == 1),
        (reference, mean_loss, True),
    ):
        experts = {p for name, p in each.named_parameters() if ".experts." in name}
        optimizers = [
            torch.optim.SGD([p for p in each.parameters() if (p in experts) == is_expert], 0.1)
            for is_expert in (False, True)
        ]
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(3):
            spoilt = experts if step == 1 and spoils else ()
            hooks = [parameter.register_hook(lambda g: g * torch.inf) for parameter in spoilt]
            scaler.scale(loss(each, step)).backward()
            for hook in hooks:
                hook.remove()
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
        assert set(everyones(scaler.get_scale())) == {512}
    assert_state(model, reference, 1e-5)


@each_kind
def test_a_stock_grad_scaler_skips_on_all_ranks(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_overflow, rewritten_fixtures, kind)


def _overflow_in_one_stage(folder):
    model = simple(folder, "stacked")
    for parameter in model.parameters():  # Equal weights on two stages would be taken for a tie.
        parameter.data *= 1 + dist.get_rank() // 2 / 10
    epweave.parallelize(model, mesh=mesh_of(pp=2, dp=2))
    (own_loss(model) * (torch.inf if dist.get_rank() == 3 else 1)).backward()
    epweave.reduce_gradients(model)
    assert not model.head.weight.grad.isfinite().all()


def test_reduce_gradients_tells_other_stages_of_an_overflow(four_ranks, rewritten_fixtures):
    four_ranks.run(_overflow_in_one_stage, rewritten_fixtures)


@quiet()
def _after_a_failed_pass(folder):
    model, reference = pair(folder, "listed")
    with model.embed.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        own_loss(model).backward()
    model.zero_grad()
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        loss(each).backward()
    assert_gradients(model, reference)


def test_a_backward_pass_that_raised_does_not_spoil_the_next(two_ranks, rewritten_fixtures):
    two_ranks.run(_after_a_failed_pass, rewritten_fixtures)


@quiet()
def _two_models(folder):
    references = [starve_the_last_rank(simple(folder, kind)) for kind in ("stacked", "listed")]
    models = [epweave.parallelize(copy.deepcopy(reference), 2) for reference in references]
    sum(map(mean_loss, references)).backward()
    sum(map(own_loss, models)).backward()
    for model, reference in zip(models, references, strict=True):
        assert_gradients(model, reference)

    channel = ParallelModel.of(models[0]).layout.channel
    loss = own_loss(models[0])
    with mock.patch.object(channel, "sync_header", wraps=channel.sync_header) as headers:
        loss.backward()
    stages = [call.args[0].stage for call in headers.call_args_list]
    assert sum("the end of a backward pass" in stage for stage in stages) == 1


def test_one_backward_pass_through_two_models(any_ranks, rewritten_fixtures):
    any_ranks.run(_two_models, rewritten_fixtures)
