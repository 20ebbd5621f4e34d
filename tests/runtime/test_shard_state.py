"""State dicts, copies and initialisation of a model that is already parallel."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from meshes import assert_gradients, assert_state, batch, simple
from parity import FIXTURES, assert_close
from test_training import each_kind
from torch import nn
from training_loops import mean_loss, own_loss, pair, quiet, refused, sgd, train

import epweave


def pickled(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def unpickled(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def other_weights(folder, kind, **options):
    model = simple(folder, kind, **options)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


@quiet()
def _whole_state(folder, kind):
    reference = other_weights(folder, kind, experts=5)
    for assign in (False, True):
        model, _ = pair(folder, kind, experts=5)
        state = copy.deepcopy(reference.state_dict())
        assert tuple(model.load_state_dict(state, assign=assign)) == ([], [])
        assert state.keys() == reference.state_dict().keys()
        assert_state(model, reference)
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        loss(each).backward()
    assert_gradients(model, reference)

    model, _ = pair(folder, kind, experts=5)
    for key, value in reference.state_dict().items():  # As from a checkpoint of many files.
        assert model.load_state_dict({key: value}, strict=False).unexpected_keys == []
    assert_state(model, reference)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*experts\.9"):
        model.load_state_dict(reference.state_dict() | {"layers.0.moe.experts.9": torch.ones(1)})


@each_kind
def test_load_state_dict_takes_the_whole(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_whole_state, rewritten_fixtures, kind)


def _file_of_the_last_rank(folder, kind):
    model, _ = pair(folder, kind)
    train(model, optimizer := sgd(model))
    is_last = dist.get_rank() == dist.get_world_size() - 1
    data = is_last and pickled([model.state_dict(), optimizer.state_dict()])
    dist.barrier()
    return data


def test_a_ranks_file_is_whole_and_opens_without_epweave(two_ranks, rewritten_fixtures):
    _, data = two_ranks.run(_file_of_the_last_rank, rewritten_fixtures, "stacked")
    code = (
        "import io, sys, torch; state, _ = torch.load(io.BytesIO(sys.stdin.buffer.read()));"
        "assert 'epweave' not in sys.modules; print(len(state['layers.0.moe.experts.up']))"
    )
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, check=True)
    assert done.stdout.strip() == b"6"


@quiet()
def _copies(folder, kind, executor):
    reference = simple(folder, kind)
    model = epweave.parallelize(copy.deepcopy(reference), 2, executor=executor)
    own_loss(model).backward()
    model.zero_grad()
    frozen, start = copy.deepcopy(model), copy.deepcopy(reference)
    averages = []
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        averages.append(torch.optim.swa_utils.AveragedModel(each))
        for _ in range(2):
            train(each, sgd(each), loss=loss)
            averages[-1].update_parameters(each)
    assert_state(averages[0].module, averages[1].module, 1e-5)
    assert_close(*(average(batch(dist.get_rank()))[0] for average in averages), "the average")
    assert_state(frozen, start)

    # A copy trains by itself, and outlives the original.
    del model, averages
    for each, loss in ((frozen, own_loss), (start, mean_loss)):
        train(each, sgd(each), 2, loss)
    assert_state(frozen, start, 1e-5)


@each_kind
def test_a_deep_copy_is_parallel_and_apart(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_copies, rewritten_fixtures, kind, "collective")


def test_a_deep_copy_has_a_schedule_of_its_own(two_ranks, rewritten_fixtures):
    two_ranks.run(_copies, rewritten_fixtures, "listed", "scheduled")


def by_module(module):
    for parameter in module.parameters(recurse=False):
        if parameter.dim() > 1:
            nn.init.xavier_normal_(parameter)  # Its scale depends on the whole shape.
        else:
            parameter.data = torch.randn(parameter.shape) / 10


def from_above(module):
    for parameter in module.parameters():
        parameter.data.uniform_(-0.3, 0.3)
    if hasattr(module, "moe"):
        for parameter in module.moe.parameters():
            parameter.mul_(0.5)


def initialized(folder, kind, ep_size, fn, seed=7, shard=lambda model: model):
    with torch.device("meta"):
        model = simple(folder, kind, experts=5)
    shard(epweave.parallelize(model, ep_size)).to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    before = torch.get_rng_state()
    epweave.initialize(model, fn, seed)
    assert torch.equal(before, torch.get_rng_state())
    return model


@quiet()
def _initialize(folder, kind):
    for fn in (by_module, from_above):
        alone = initialized(folder, kind, 1, fn)
        reference = simple(folder, kind, experts=5)
        reference.load_state_dict(alone.state_dict())
        for ep_size in range(2, dist.get_world_size() + 1, 2):
            model = initialized(folder, kind, ep_size, fn)
            assert_state(model, reference)
        values = torch.cat([parameter.flatten() for parameter in reference.parameters()])
        assert len(values.unique()) > 0.99 * len(values)
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        loss(each).backward()
    assert_gradients(model, reference)
    assert not torch.equal(initialized(folder, kind, 2, fn, 8).head.bias, model.head.bias)

    with torch.device("meta"):
        empty = simple(folder, kind)
    with refused(match="on the meta device.*to_empty"):
        epweave.initialize(epweave.parallelize(empty, 2), by_module)
    with refused(match=r"`head\.bias`.*from torch's random numbers"):
        epweave.initialize(model, lambda _: model.head.bias.fill_(dist.get_rank()))


@each_kind
def test_initialize_gives_one_model_at_any_size(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_initialize, rewritten_fixtures, kind)


@quiet()
def _join(folder, kind):
    model, reference = pair(folder, kind)
    model.register_buffer("constant", torch.ones(1))
    for each in (model, reference):
        for module in each.modules():
            if isinstance(module, nn.SiLU):
                module.register_forward_hook(lambda m, _, y: y + m.training)
    wrapped = nn.parallel.DistributedDataParallel(model)
    rank = dist.get_rank()
    for passes in (3 * (rank == 0), rank):
        with epweave.join(wrapped), torch.no_grad():
            for seed in range(passes):
                # The ranks that only serve are still in training mode.
                assert_close(wrapped.eval()(batch(seed))[0], reference.eval()(batch(seed))[0], "y")
        assert model.layers[0].moe.experts.training == (passes == 0)
        wrapped.train()
    own_loss(wrapped).backward()

    with refused(match="out of step"), epweave.join(model):
        if rank % 2 == 0:
            own_loss(model)
    errors = KeyError, epweave.ExpertParallelError
    with pytest.raises(errors, match="no such metric"), epweave.join(model):
        if rank % 2 == 0:
            raise KeyError("no such metric")


@each_kind
def test_join_lets_ranks_evaluate_unevenly(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_join, rewritten_fixtures, kind)


@quiet()
def _stored(folder, kind, version):
    """There every weight of expert e is e + 1, and its momentum is the negative of that."""
    block = epweave.parallelize(simple(folder, kind, experts=2, layers=1).layers[0].moe)
    optimizer = torch.optim.SGD(block.parameters(), lr=1, momentum=0.5)
    rank = dist.get_rank()
    stored = FIXTURES.parent / f"formats/rank-state-v{version}"
    state = torch.load(stored / f"{kind}-{rank}.pt", weights_only=True)
    block.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    optimizer.step()
    for name, parameter in block.experts.named_parameters():
        assert parameter.unique().tolist() == ([1, 2] if kind == "stacked" else [int(name[0]) + 1])
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], -parameter)
    if version > 1:
        with refused(match="another rank's part"):
            block.load_state_dict(torch.load(stored / f"{kind}-{1 - rank}.pt")["model"])


@each_kind
@pytest.mark.parametrize("version", [1, 2])
def test_stored_state_of_each_format_loads(two_ranks, rewritten_fixtures, kind, version):
    two_ranks.run(_stored, rewritten_fixtures, kind, version)
