"""Scripts that hook, hold or change gradients on their way get what they would without the line."""

import pytest
import torch
import torch.distributed as dist
from parity import ways_of
from scripts import compare, experts, loss, rank, sgd, train, weights
from test_training import each_kind
from torch import nn
from training_loops import own_loss, pair, refused

import epweave

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


def penalty_of(model):
    return lambda: 0.05 * sum(parameter.square().sum() for parameter in experts(model))


def mean_over_ranks(tensor):
    dist.all_reduce(tensor)
    tensor /= dist.get_world_size()


@script
def a_clamping_hook_from_before_the_line(run):
    model = run.plain()
    for parameter in experts(model):
        parameter.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return weights(train(run.wrap(run.line(model)), sgd(model)))


@script
def a_masking_hook_and_a_penalty(run):
    model = run.wrapped()
    hooks = [p.register_hook(lambda g: g * (torch.arange(g.shape[-1]) % 2)) for p in experts(model)]
    train(model, optimizer := sgd(model), extra=penalty_of(model))
    for hook in hooks:
        hook.remove()
    return weights(train(model, optimizer))


@script
def rank_0_logs_from_a_hook(run):
    model, norms = run.wrapped(), []
    for parameter in experts(model) if rank() == 0 else ():
        parameter.register_hook(lambda gradient: norms.append(gradient.norm()))
    return weights(train(model, sgd(model))), sorted(norms)


@script
def hooks_that_reduce(run):
    model = run.model()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: mean_over_ranks(p.grad))
    return weights(train(model, sgd(model)))


@script
def hooks_that_accumulate_elsewhere(run):
    model = run.model()
    totals = {parameter: torch.zeros(parameter.shape) for parameter in model.parameters()}

    def take(parameter):
        totals[parameter] += parameter.grad
        parameter.grad = None

    for parameter in totals:
        parameter.register_post_accumulate_grad_hook(take)
    loss(model).backward()
    for total in totals.values():
        mean_over_ranks(total)
    return list(totals.values())


@script
def gradients_in_one_buffer(run):
    model = run.model()
    sizes, optimizer = [parameter.numel() for parameter in model.parameters()], sgd(model)
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view(parameter.shape)
    for step in range(2):
        flat.zero_()
        (loss(model, step) + penalty_of(model)()).backward()
        mean_over_ranks(flat)
        optimizer.step()
    return flat, weights(model)


@script
def reducing_by_hand_after_no_sync(run):
    model = run.wrapped()
    optimizer = sgd(model)
    for step in range(2):
        with model.no_sync():
            (loss(model, step) + penalty_of(model)()).backward()
        for parameter in model.parameters():
            mean_over_ranks(parameter.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@script
def decaying_what_has_accumulated(run):
    model = run.wrapped()
    with model.no_sync():
        (loss(model, 5) + penalty_of(model)()).backward()
    for parameter in model.parameters():
        parameter.grad = 0.1 * parameter.grad
    return weights(train(model, sgd(model)))


@script
def keeping_the_larger_half(run):
    model = run.wrapped()

    def drop():
        for parameter in experts(model):
            parameter.grad[parameter.grad.abs() < parameter.grad.abs().median()] = 0

    return weights(train(model, sgd(model), before_step=drop))


@pytest.mark.parametrize("function", SCRIPTS)
def test_with_and_without_the_line(any_ranks, rewritten_fixtures, tmp_path, function):
    any_ranks.run(compare, rewritten_fixtures, function, ["even"], tmp_path)


def for_one_weight(run):
    model = run.model()
    loss(model).backward(inputs=(asked := experts(model)[0],))
    mean_over_ranks(asked.grad)
    return asked.grad, [parameter.grad is None for parameter in model.parameters()]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="no subclass is told of `inputs`")
def test_backward_for_one_weight(two_ranks, rewritten_fixtures, tmp_path):
    two_ranks.run(compare, rewritten_fixtures, for_one_weight, ["even"], tmp_path)


def _while_hooked(folder, kind):
    model, _ = pair(folder, kind)
    hooks = [parameter.register_hook(torch.nan_to_num) for parameter in experts(model)]
    own_loss(model).backward()
    assert "a hook on the gradient of" in epweave.describe(model)["layers.0.moe"].reason
    with torch.no_grad():
        own_loss(model.eval())
        assert ways_of(model) == {"dispatch"}
    for hook in hooks:
        hook.remove()
    own_loss(model.train()).backward()
    assert ways_of(model) == {"dispatch"}


@each_kind
def test_a_block_gathers_only_while_it_trains_with_hooks(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_while_hooked, rewritten_fixtures, kind)


def _stepping_in_backward(folder, kind):
    def in_place(parameter):
        parameter.data.sub_(parameter.grad)

    def assigned(parameter):
        parameter.data = parameter.data - parameter.grad

    for update in (in_place, assigned):
        model, reference = pair(folder, kind)
        for parameter in experts(model):
            parameter.register_post_accumulate_grad_hook(update)
        with refused(match="stepped during the backward pass"):
            own_loss(model).backward()
        assert all(map(torch.equal, experts(model), experts(reference)))
        dist.barrier()


@each_kind
def test_an_update_in_the_backward_pass_is_refused(two_ranks, rewritten_fixtures, kind):
    try:
        two_ranks.run(_stepping_in_backward, rewritten_fixtures, kind)
    finally:
        two_ranks.restart()
