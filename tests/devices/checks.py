"""What must hold on any device. These run on the ranks, and compare with one process on the CPU."""

import copy

import torch
import torch.distributed as dist
from parity import FIXTURES, assert_close, assert_same_state, floats, loss_of, whole
from test_contract import build as build_block
from test_training import build, ids

import epweave

SOURCE = FIXTURES / "format_1/models.py"
BLOCKS = ["Plain", "Sentinels", "Unsummed", "Offsets", "ExpertMajor", "SoftMixture", "Loop"]


def batch_of(case, rank, step):
    """The second step has nothing on rank 0."""
    rows = 0 if step == 1 and rank == 0 and dist.get_world_size() > 1 else 2
    if case in BLOCKS:
        return torch.randn(rows, 3 + rank, 12, generator=torch.Generator().manual_seed(step))
    return ids(rank + step, rows)


def matches_one_process(case, move, **options):
    """`move` puts a model on the device. Returns the parallel one."""
    reference = build_block(case) if case in BLOCKS else build(SOURCE, case)
    model = epweave.parallelize(move(copy.deepcopy(reference)), **options)
    device, rank, world = next(model.parameters()).device, dist.get_rank(), dist.get_world_size()
    for step in range(4):  # The last ones send no headers in backward.
        reference.zero_grad()
        model.zero_grad()
        expected = [reference(batch_of(case, other, step)) for other in range(world)]
        (sum(map(loss_of, expected)) / world).backward()
        output = [part.cpu() for part in floats(model(batch_of(case, rank, step).to(device)))]
        for actual, wanted in zip(output, floats(expected[rank]), strict=True):
            assert_close(actual, wanted, "output", 1e-4)
        loss_of(output).backward()
        epweave.reduce_gradients(model)
        assert_same_gradients(model, reference)

    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    assert_close(epweave.clip_grad_norm_(model, 0.1).cpu(), norm, "norm", 1e-4)
    assert_same_state(model, reference)
    with torch.no_grad():
        for step in (2, 3, 1, 2):  # From the second on, a few tokens travel in the header.
            batch = batch_of(case, rank, step)
            actual, wanted = floats(model(batch.to(device))), floats(reference(batch))
            assert_close(actual[0].cpu(), wanted[0], "output without gradients", 1e-4)
    return model


def assert_same_gradients(model, reference):
    for name, parameter in model.named_parameters():
        expected = reference.get_parameter(name).grad
        assert (parameter.grad is None) == (expected is None), name
        if expected is not None:
            assert_close(whole(parameter.grad).cpu(), expected, name, 1e-4)
