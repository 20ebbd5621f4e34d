"""What the tests of all trainers share. These run on the ranks."""

import contextlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from parity import loss_of

import epweave
from epweave._parallel_model import ParallelModel

PRELOAD = [
    "pytest",
    "parity",
    "peft",
    "epweave.integrations.lightning",
    "epweave.integrations.transformers",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
]
CASES = [
    pytest.param("stacked", False, id="stacked"),
    pytest.param("listed", False, id="listed"),
    pytest.param("listed", True, id="fully_shard"),
]


@contextlib.contextmanager
def launched():
    """As under torchrun, with accelerate's state fresh. A right run gives no warning of ours."""
    from accelerate.state import AcceleratorState, GradientState

    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", epweave.ExpertParallelWarning)
        yield
    dist.barrier()


def refused(match):
    return pytest.raises(epweave.ExpertParallelError, match=match)


def small_model(kind, experts=5, seed=0):
    import models

    torch.manual_seed(seed)
    return models.Model(kind, experts)


def sequences(count, length=6):
    return list(torch.randint(32, (count, length), generator=torch.Generator().manual_seed(count)))


def loss(model, ids):
    return loss_of(model(ids))


def sgd(parameters):
    """AdamW would hide a wrong scale."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def was_rebalanced(model):
    sets = ParallelModel.of(model).sets
    return any(list(s.placement.owners) != sorted(s.placement.owners) for s in sets)


def assert_same(actual, expected, start, tolerance=1e-3):
    """Every weight is the same, measured against how far training has moved it."""
    assert actual.keys() == expected.keys()
    moved = {key: (expected[key] - start[key]).abs().max() for key in expected}
    assert any(distance > 0 for key, distance in moved.items() if "experts" in key)
    for key, value in expected.items():
        error = (actual[key] - value).abs().max()
        assert error <= tolerance * moved[key] + 3e-7 * value.abs().max(), f"{key}: {error}"


def assert_same_model(model, expected, start, tolerance=1e-3):
    state = epweave.full_state_dict(model)
    if dist.get_rank() == 0:
        assert_same(state, expected, start, tolerance)
