"""Meshes, parallel styles and plans for tests, and the comparison with one process under them."""

import copy
import functools

import torch
import torch.distributed as dist
from parity import assert_close, assert_same_gradients, loss_of
from test_training import build, load
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import epweave


@functools.cache
def _mesh(*axes):
    names, shape = zip(*axes, strict=True)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def mesh_of(**sizes):
    return _mesh(*sizes.items())


def simple(folder, kind, **options):
    return build(folder / "models.py", kind, **options)


def styled(folder, kind, layers=2):
    blocks = [layer.moe for layer in simple(folder, kind, layers=layers).layers]
    return load(folder / "parallel_styles.py").Model(blocks)


def batch(seed, rows=2):
    """Its length suits two or four sequence-parallel ranks."""
    random = torch.Generator().manual_seed(seed)
    return torch.randint(32, (rows, 4 + 4 * (seed % 2)), generator=random)


def shard_dense_layers(model, mesh, sequence=False):
    between = Shard(1) if sequence else Replicate()
    styles = {
        "layers.*.up": ColwiseParallel(input_layouts=between),
        "layers.*.down": RowwiseParallel(output_layouts=between),
    }
    if sequence:
        styles["embed"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
        styles["layers.*.norm"] = SequenceParallel(use_local_output=True)
        styles["head"] = ColwiseParallel(input_layouts=between, output_layouts=Replicate())
    return parallelize_module(model, mesh, styles)


def assert_gradients(model, reference):
    assert_same_gradients(model, reference, 2e-5)


def assert_state(model, reference, tolerance=0.0):
    state = epweave.full_state_dict(model)
    expected = reference.state_dict() if dist.get_rank() == 0 else {}
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        assert type(state[key]) is torch.Tensor
        assert_close(state[key], value, key, tolerance)


def assert_trains_like_one_process(model, distribute, batches=None, own=None, run=None):
    """Checks the output, gradients, clipping and weights over two steps.

    `distribute(model)` returns what is called. There are `batches` batches, and this rank takes
    number `own`; by default each rank has its own.
    """
    batches = batches or dist.get_world_size()
    own = dist.get_rank() if own is None else own
    run = run or (lambda model, number: model(batch(number)))
    reference = copy.deepcopy(model)
    wrapped = distribute(model)
    for norm_type in (2.0, torch.inf):
        losses = [loss_of(run(reference, number)) for number in range(batches)]
        (sum(losses) / batches).backward()
        loss = loss_of(run(wrapped, own))
        assert_close(loss, losses[own], "loss")
        loss.backward()
        assert_gradients(model, reference)
        epweave.reduce_gradients(wrapped)  # It has nothing left to do.
        expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01, norm_type)
        assert expected > 0.01
        assert_close(epweave.clip_grad_norm_(wrapped, 0.01, norm_type), expected, "norm")
        assert_gradients(model, reference)
        for each in (model, reference):
            torch.optim.SGD(each.parameters(), lr=1, foreach=False).step()
            each.zero_grad()
    assert_state(wrapped, reference, 1e-5)


def plan_for(model, held, **dims):
    """What `epweave plan` writes for the fixture model, with `held[rank]` on each rank."""
    sizes = {"dp_size": 1, "tp_size": 1, "cp_size": 1, "pp_size": 1, "ep_size": len(held)}
    experts = (p.numel() for name, p in model.named_parameters() if ".experts." in name)
    return {
        "format": 1,
        "kind": "epweave-plan",
        "parallel_dims": sizes | {"sequence_parallel": False, "loss_parallel": False} | dims,
        "boundaries": [
            {
                "fqn": name,
                "class": type(block).__name__,
                "form": "routed" if type(block).__name__ == "StackedMoE" else "loop",
                "experts": ["experts"],
                "experts_by_rank": held,
            }
            for name, block in model.named_modules()
            if name.endswith(".moe")
        ],
        "parameters": {
            "expert": sum(experts),
            "total": sum(p.numel() for p in model.parameters()),
        },
    }
