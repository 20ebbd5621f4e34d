"""Compares a parallel model with one process. These run on the ranks."""

import copy
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

import epweave

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures/runtime"


def by_hand(name):
    """A fixture whose EP branches are written by hand, to reach what the rewriter would refuse.

    It is loaded as a notebook's code is, without a file, so there is no source to find stale.
    """
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        path = FIXTURES / "by_hand" / f"{name}.py"
        exec(compile(path.read_text(), path, "exec"), vars(module))
    return sys.modules[name]


def tokens(rank, *shape):
    """A different, repeatable batch for each rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 + rank))


def floats(output):
    leaves = pytree.tree_leaves(output)
    return [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point()]


def loss_of(output):
    """Weighs every element differently, so that rows in the wrong order change the gradients."""
    total = torch.zeros(())
    for leaf in floats(output):
        values = leaf.flatten().float()
        weights = torch.arange(len(values)).cos()
        total = total + (values * weights + values.square() / 2).sum() / max(len(values), 1) ** 0.5
    return total


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def held(model):
    """How many numbers of its parameters this rank has."""
    return sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in model.parameters())


def ways_of(model):
    return {block.way for block in epweave.describe(model).values()}


class Unnoticed:
    """A hook by which a test looks at dispatched experts. Any other makes their block gather."""

    __module__ = "epweave"

    def __init__(self, hook):
        self.hook = hook

    def __call__(self, *args):
        return self.hook(*args)


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def assert_close(actual, expected, name, tolerance=1e-5, scale=None):
    """Allows rounding, relative to `scale`, which is by default the largest element."""
    actual = whole(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    error = largest(actual - expected)
    limit = tolerance * (largest(expected) if scale is None else scale) + 1e-7
    assert error <= limit, f"{name}: off by {error:.3g}, where {limit:.3g} is allowed"


def assert_same_gradients(model, reference, tolerance=1e-5):
    expected = dict(reference.named_parameters(remove_duplicate=False))
    for name, parameter in model.named_parameters():
        wanted = expected[name].grad
        assert (parameter.grad is None) == (wanted is None), f"{name}: only one gradient is None"
        if wanted is not None:
            assert_close(parameter.grad, wanted, name, tolerance)


def assert_matches_one_process(
    model, run, *, parallelize=epweave.parallelize, tolerance=1e-5, steps=2
):
    """Checks outputs and every gradient. `run(model, rank)` gives the output for a rank's batch.

    One process runs each rank's batch in turn and takes the mean of the losses. There are two
    steps because the runtime takes a shorter path once it has seen a call. Returns both models.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    reference = copy.deepcopy(model)
    outputs = [run(reference, other) for other in range(world)]
    mean_loss = sum(map(loss_of, outputs)) / world
    if mean_loss.requires_grad:
        mean_loss.backward()

    parallelize(model)
    for _ in range(steps):
        model.zero_grad()
        output = run(model, rank)
        pairs = list(zip(floats(output), floats(outputs[rank]), strict=True))
        assert pairs, "the model returned no floating-point tensor"
        for actual, expected in pairs:
            assert_close(actual, expected, "output", tolerance)
        if mean_loss.requires_grad:
            loss_of(output).backward()
            assert_same_gradients(model, reference, tolerance)
    return model, reference


def assert_same_state(model, reference):
    state = epweave.full_state_dict(model)
    expected = reference.state_dict() if dist.get_rank() == 0 else {}
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        assert torch.equal(state[key], value), key
