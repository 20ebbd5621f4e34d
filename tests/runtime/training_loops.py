"""What the tests of ordinary training loops share. Each runs with expert groups of two ranks."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import batch, simple
from parity import loss_of

import epweave

refused = functools.partial(pytest.raises, epweave.ExpertParallelError)
warned = functools.partial(pytest.warns, epweave.ExpertParallelWarning)


@contextlib.contextmanager
def quiet():
    """A right program sees no warning. As a decorator, this is `@quiet()`."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", epweave.ExpertParallelWarning)
        yield


def pair(folder, kind, **options):
    """A parallel model, and the same on one process."""
    reference = simple(folder, kind, **options)
    return epweave.parallelize(copy.deepcopy(reference), 2), reference


def own_loss(model, step=0):
    return loss_of(model(batch(step * dist.get_world_size() + dist.get_rank())))


def mean_loss(reference, step=0):
    world = dist.get_world_size()
    return sum(loss_of(reference(batch(step * world + rank))) for rank in range(world)) / world


def train(model, optimizer, steps=1, loss=own_loss, before_step=None):
    for step in range(steps):
        loss(model, step).backward()
        if before_step:
            before_step()
        optimizer.step()
        optimizer.zero_grad()


def sgd(model):
    """AdamW would hide a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def all_reduced():
    """Lists the sizes of the floating-point tensors that Python code all-reduces."""
    sizes, stock = [], dist.all_reduce

    def all_reduce(tensor, *args, **kwargs):
        sizes.extend([tensor.numel()] * tensor.is_floating_point())
        return stock(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", all_reduce):
        yield sizes
