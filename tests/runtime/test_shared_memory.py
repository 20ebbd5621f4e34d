"""Tensors that would share memory with an expert's weight get what they would without the line."""

import ctypes
import weakref

import pytest
import torch
import torch.distributed as dist
from scripts import batch, compare, experts, loss, rank, sgd, train, weights
from torch import nn
from training_loops import own_loss, pair, refused

import epweave

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def flattened(tensors):
    """Makes them views of one buffer, and gives that."""
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.data = part.view_as(tensor)
    return flat


def fill_after_assigning(tensors):
    torch.manual_seed(1)
    for tensor in tensors:
        tensor.data = values = torch.zeros(tensor.shape)
        nn.init.normal_(values, std=0.2)


def bits(tensor):
    return tensor.data.view(torch.int32)


def _stepping_a_flat_buffer(model, wrap):
    for parameter in (parameters := list(model.parameters())):
        parameter.grad = torch.zeros_like(parameter)
    flat = nn.Parameter(flattened(parameters))
    flat.grad = flattened([parameter.grad for parameter in parameters])
    model, optimizer = wrap(model), torch.optim.SGD([flat], 0.1, momentum=0.9)
    for step in range(3):
        result = loss(model, step)
        optimizer.zero_grad(set_to_none=False)
        result.backward()
        nn.utils.clip_grad_norm_([flat], 0.05)
        optimizer.step()
    return weights(model), flat


@script
def an_optimizer_on_a_flat_buffer(run):
    return _stepping_a_flat_buffer(run.model(), run.wrap)


@script
def an_optimizer_on_a_flat_buffer_from_before_the_line(run):
    return _stepping_a_flat_buffer(run.plain(), lambda model: run.wrap(run.line(model)))


@script
def a_state_dict_from_before_the_line(run):
    state = weights(model := run.plain())
    train(run.wrap(run.line(model)), sgd(model))
    return state


@script
def a_backward_pass_before_the_line(run):
    (kept := loss(model := run.plain(), 5)).backward(retain_graph=True)
    return weights(train(run.wrap(run.line(model)), sgd(model))), kept


@script
def views_from_before_the_line_are_written(run):
    model = run.plain()
    views = [weight.data for weight in experts(model)]
    wrapped = run.wrap(run.line(model))
    for view in views:
        view.mul_(0.5)
    return weights(train(wrapped, sgd(model)))


@script
def rank_0_keeps_views_from_before_the_line(run):
    model = run.plain()
    kept = weights(model) if rank() == 0 else None
    optimizer = torch.optim.Adafactor(model.parameters(), weight_decay=0.1)  # It writes twice.
    train(run.wrap(run.line(model)), optimizer)
    dist.barrier()
    return kept


@script
def a_flat_buffer_that_is_read_and_written(run):
    model = run.model()
    flat, norms = flattened(experts(model)), []
    train(run.wrap(model), sgd(model), before_step=lambda: norms.append(flat.norm()))
    flat.mul_(0.5)
    with torch.no_grad():
        output = model(batch(9))
    flat.add_(0.1)
    return norms, output, weights(model)


@script
def a_vector_that_was_given_to_the_parameters(run):
    model = run.model()
    vector = 0.9 * nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())
    return weights(train(run.wrap(model), sgd(model))), vector


@script
def each_side_is_read_straight_after_a_write_to_the_other(run):
    model, seen = run.model(), []
    flat, weight = flattened(experts(model)), experts(model)[-1].data
    block, tokens = model.layers[0].moe, torch.ones(3, 16)
    for read in (
        torch.sum,
        torch.clone,
        lambda weight: weight.numpy().copy(),
        lambda weight: weight[-1].tolist(),
        lambda _: block(tokens)[0].detach(),
    ):
        flat.mul_(0.9)
        seen.append(torch.as_tensor(read(weight)).clone())
        weight[1:].add_(0.1)
        seen.append(flat.clone())
    return seen


@script
def a_buffer_that_is_filled_and_dropped(run):
    fill_after_assigning(experts(model := run.model()))
    return weights(train(run.wrap(model), sgd(model)))


@script
def new_parameters_that_are_filled_afterwards(run):
    model = run.model()
    torch.manual_seed(1)
    for name, old in [*model.layers[0].moe.experts.named_parameters()]:
        parent, _, key = name.rpartition(".")
        values = torch.zeros(old.shape)
        setattr(model.layers[0].moe.experts.get_submodule(parent), key, nn.Parameter(values))
        values.normal_(std=0.2)
    return weights(train(run.wrap(model), sgd(model))), values


@script
def a_state_dict_that_was_assigned(run):
    model, state = run.model(), weights(run.plain())
    model.load_state_dict(state, assign=True)
    return weights(train(run.wrap(model), sgd(model))), state


@script
def rank_0_reads_what_a_dropped_buffer_held(run):
    fill_after_assigning(experts(model := run.model()))
    read = [bits(p).clone() for p in experts(model) * 2] if rank() == 0 else []
    dist.barrier()
    return read, weights(train(run.wrap(model), sgd(model)))


@script
def rank_0_evaluates_weights_that_are_put_back(run):
    flat = flattened(experts(model := run.model()))
    train(wrapped := run.wrap(model), optimizer := sgd(model))
    kept = flat.clone()
    flat.mul_(0.5)
    with torch.no_grad():
        output = model(batch(9)) if rank() == 0 else None
    dist.barrier()
    flat.copy_(kept)
    return output, weights(train(wrapped, optimizer))


@script
def writing_the_bits(run):
    model = run.model()
    for weight in experts(model):
        bits(weight).bitwise_and_(-(1 << 21))
    with torch.no_grad():
        output = model(batch(9))
    view = bits(experts(model)[0][1:])
    return output, weights(train(run.wrap(model), sgd(model))), view.view(torch.float32)


@script
def writing_through_dlpack(run):
    for weight in experts(model := run.model()):
        torch.from_dlpack(weight.detach()).mul_(0.5)
    return weights(train(run.wrap(model), sgd(model)))


def first_and_last_alike(model):
    alike = [p for p in experts(model) if p.shape == experts(model)[0].shape]
    return alike[0], alike[-1]


@script
def two_models_that_share_a_weights_memory(run):
    weight, source = experts(model := run.model())[0], first_and_last_alike(run.model())[1]
    weight.data = source.data
    source.data.mul_(0.5)
    halved = weight.detach().clone()
    return halved, weights(train(run.wrap(model), sgd(model))), source


@script
def weights_that_are_swapped(run):
    first, last = first_and_last_alike(model := run.model())
    first.data, last.data = last.data, first.data
    return weights(train(run.wrap(model), sgd(model)))


@script
def a_plain_tensor_that_is_given_a_sharded_copy(run):
    copied = experts(run.model())[0].detach().clone()
    plain = torch.zeros(copied.shape)
    plain.data = copied
    copied.mul_(2)
    doubled = plain.clone()
    plain.add_(1)
    return doubled, copied


@pytest.mark.parametrize("name", SCRIPTS)
def test_on_two_ranks(two_ranks, rewritten_fixtures, tmp_path, name):
    two_ranks.run(compare, rewritten_fixtures, SCRIPTS[name], ["even", "scattered"], tmp_path)


@pytest.mark.parametrize("name", SCRIPTS)
def test_with_replicas(four_ranks, rewritten_fixtures, tmp_path, name):
    four_ranks.run(compare, rewritten_fixtures, SCRIPTS[name], ["even"], tmp_path)


def _dropped_buffers(folder):
    model, _ = pair(folder, "stacked")
    made = []
    for weight in experts(model):
        weight.data = values = torch.zeros(weight.shape)
        made.append(weakref.ref(values.fill_(0.1).untyped_storage()))
        assert weight.min() > 0
        assert sum(storage() is not None for storage in made) <= 3
    del values
    own_loss(model).backward()
    sgd(model).step()
    assert len(made) > 3
    assert not any(storage() for storage in made)


def test_dropped_buffers_are_freed(two_ranks, rewritten_fixtures):
    two_ranks.run(_dropped_buffers, rewritten_fixtures)


def _tied_in_memory(folder, when):
    _, model = pair(folder, "listed")
    if when != "before":
        epweave.parallelize(model)
    first, *_, last = (expert[0].weight for expert in model.layers[0].moe.experts)
    if when == "to one tensor":
        first.data = last.data = torch.ones(first.shape) / 8
    elif when == "in a new parameter":
        first = model.layers[0].moe.experts[0][0].weight = nn.Parameter(last.data)
    else:
        first.data = last.data
    if when == "before":
        epweave.parallelize(model)
    last.data.fill_(0.25)
    assert first.min() == 0.25
    own_loss(model).backward()
    with refused(match="assign a clone"):
        sgd(model).step()


@pytest.mark.parametrize("when", ["before", "after", "to one tensor", "in a new parameter"])
def test_two_weights_with_one_memory_cannot_both_be_stepped(two_ranks, rewritten_fixtures, when):
    two_ranks.run(_tied_in_memory, rewritten_fixtures, when)


def _written_at_its_address(folder, is_detached):
    model, _ = pair(folder, "stacked")
    weight = experts(model)[0].detach() if is_detached else experts(model)[0]
    ctypes.memset(weight.data_ptr(), 0, weight.nbytes)
    with torch.no_grad(), refused(match="through its address"):
        model(batch(0))


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_write_to_an_address_is_refused(two_ranks, rewritten_fixtures, is_detached):
    two_ranks.run(_written_at_its_address, rewritten_fixtures, is_detached)


def _given_to_a_plain_tensor(folder):
    model, reference = pair(folder, "stacked")
    with refused(match="Assign its `full_tensor"):
        reference.layers[0].moe.experts.up.data = model.layers[0].moe.experts.up.data


def test_a_plain_tensor_is_not_given_a_weights_memory(two_ranks, rewritten_fixtures):
    two_ranks.run(_given_to_a_plain_tensor, rewritten_fixtures)
