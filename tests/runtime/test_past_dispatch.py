"""Calls that go past torch's operators, or that only one rank makes, see the whole tensor too."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scripts import compare, experts, rank
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from training_loops import pair


def sent(weight):
    if rank() == 0:
        dist.send(weight, 1)
        return weight
    dist.recv(received := torch.zeros(weight.shape), 0)
    return received


def all_gathered(weight):
    dist.all_gather(everyone := [torch.empty_like(weight) for _ in range(2)], weight)
    return everyone


def scattered(weight):
    return distribute_tensor(weight, init_device_mesh("cpu", (2,)), [Shard(0)]).to_local()


def compiled(weight):
    @torch.compile(backend="aot_eager")
    def step(weight, momentum):
        unit = momentum.lerp_(weight, 0.1) / momentum.norm()
        weight.sub_(unit @ unit.mT @ unit)

    step(weight := weight.clone(), momentum := torch.zeros_like(weight))
    return weight, momentum


CALLS = {
    "send": sent,
    "all_gather": all_gathered,
    "scatter": scattered,
    "compile": compiled,
    "numpy": lambda weight: torch.tensor(np.asarray(weight)),
    "dlpack": torch.from_dlpack,
    "elements": lambda weight: torch.tensor([weight.flatten()[0], weight.flatten()[-1]]),
    "apply_": lambda weight: weight.clone().apply_(abs),
    "share_memory_": lambda weight: weight.clone().share_memory_(),
    "copy": copy.copy,
    "quantize": lambda weight: torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8).dequantize(),
    "vmap": lambda weight: torch.vmap(torch.sum)(weight),  # noqa: PLW0108
}


def _compare(folder, name, temporary):
    compare(folder, lambda run: CALLS[name](experts(run.model())[0].detach()), ["even"], temporary)


@pytest.mark.parametrize("name", CALLS)
def test_with_and_without_the_line(two_ranks, rewritten_fixtures, tmp_path, name):
    two_ranks.run(_compare, rewritten_fixtures, name, tmp_path)


def _asked_for_its_address(folder):
    model, _ = pair(folder, "stacked")
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.from_dlpack(torch.utils.dlpack.to_dlpack(experts(model)[0].detach())).sum()


def test_native_code_gets_an_error_in_place_of_a_null_pointer(two_ranks, rewritten_fixtures):
    two_ranks.run(_asked_for_its_address, rewritten_fixtures)


def remade(run):
    """As accelerate does when it moves a parameter."""
    weight = experts(run.model())[0]
    made = type(weight)(weight.detach() * 2, requires_grad=False)
    return made, isinstance(made, torch.nn.Parameter), made.requires_grad


def test_a_parameters_class_makes_parameters(two_ranks, rewritten_fixtures, tmp_path):
    two_ranks.run(compare, rewritten_fixtures, remade, ["even"], tmp_path)
