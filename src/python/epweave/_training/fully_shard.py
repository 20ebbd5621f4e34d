"""FSDP2 on the dense layers over all data ranks, and on the local experts over their replicas.

A layer is one unit with a group of parameters for each of the two meshes. So a replica gathers and
reduces its experts whenever the layer runs, whether or not any token reaches them.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from .._compat.training import flattened, gathered_parameters, placer_on
from .._errors import refusal
from .._guards.wrappers import check_not_wrapped, show_to_fsdp
from .._parallel_model import SHARD, ParallelModel
from .._ranks.layout import Layout, own_group
from .._sharding.weights import LocalShard
from .averaging import was_reduced
from .gradients import GradientSync

Model = TypeVar("Model", bound=nn.Module)
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def fully_shard(model: Model, **options: Any) -> Model:
    """Shards all of a parallel model's parameters in place, and returns it. Every rank calls this.

    `options` are those of torch's `fully_shard`, such as `mp_policy` and `offload_policy`. Its
    `mesh` and `shard_placement_fn` are for the dense parameters. Make the optimizer afterwards.
    """
    parallel, label = ParallelModel.of(model), type(model).__name__
    layout = parallel.layout
    with layout.failing_together(label):
        _check(model)
        copies = 1 if layout.replicas is None else layout.replicas.size()
        shards = parallel.local_shards()
        dimensions = {key: _dimension(shard, copies) for key, shard in shards.items()}
    mesh = options.pop("mesh", None) or _dense_mesh(layout)
    on_replicas = placer_on(_expert_mesh(layout, mesh))
    for_dense: Callable[..., Any] | None = options.pop("shard_placement_fn", None)

    def place(parameter: nn.Parameter) -> Any:
        if id(parameter) not in dimensions:
            return for_dense(parameter) if for_dense else None
        placement = Shard(dimensions[id(parameter)])
        return placement if layout.replicas is layout.batch else on_replicas(placement)

    show_to_fsdp(parallel.sets)
    usage = _Usage()
    units: list[nn.Module] = [*_layers(model), model]
    for unit in units:
        fsdp.fully_shard(unit, mesh=mesh, shard_placement_fn=place, **options)
        unit.register_forward_pre_hook(usage.watch)
    sharded: Any = model
    sharded.set_reduce_scatter_unused_params(True)  # Replicas differ in which experts are idle.
    for sync in GradientSync.all_in(model):
        sync.take_unused = usage.take_unused
        if sync.model is not model and hasattr(type(model), "generate"):
            fsdp.register_fsdp_forward_method(model, "generate")  # It calls only the inner model.
    return model


def _check(model: nn.Module) -> None:
    check_not_wrapped(model)
    if not hasattr(fsdp.FSDPModule, "set_reduce_scatter_unused_params"):
        raise refusal(
            "fully_shard",
            f"FSDP2 in torch {torch.__version__} cannot shard experts that may be idle",
            "Upgrade to torch 2.13, or use torch's fully_shard, which shards the dense layers",
        )
    if any(isinstance(module, fsdp.FSDPModule) for module in model.modules()):
        raise refusal(
            type(model).__name__,
            "FSDP2 has been applied to it already",
            "Call epweave.fully_shard once, on the whole model, in place of torch's",
        )


def _dimension(shard: LocalShard, copies: int) -> int:
    """No expert may straddle two parts of dimension 0, and only that one may divide unevenly."""
    if shard.full_shape is not None and not shard.experts:
        raise refusal(
            f"`{shard.name}`",
            "this rank holds none of its experts, and FSDP2 cannot shard an empty weight",
            "Choose an ep_size that is at most the number of experts",
        )
    if shard.full_shape is None or shard.interleaved or len(shard.experts) % copies == 0:
        return 0
    for dimension, length in enumerate(shard.tensor.shape[1:], 1):
        if length % copies == 0:
            return dimension
    if shard.rows == 1:
        return 0
    raise refusal(
        f"`{shard.name}`",
        f"neither its {len(shard.experts)} experts nor its width divide among {copies} replicas",
        "Choose an ep_size for which one of them does",
    )


def _dense_mesh(layout: Layout) -> DeviceMesh:
    mesh = layout.mesh
    names = mesh.mesh_dim_names or ()
    if layout.tensor is None and "dp_replicate" not in names:
        return DeviceMesh.from_group(layout.batch, mesh.device_type, mesh_dim_names=("dp",))
    # Tensor-parallel weights must be sharded along the mesh that they are already on.
    axes = tuple(name for name in names if name not in ("pp", "tp", "dp_replicate"))
    if not axes:
        raise refusal(
            "fully_shard",
            "the mesh has no axis to shard the dense layers along",
            "Give it a `dp` or `dp_shard` axis, of one rank if need be",
        )
    along = axes[0] if len(axes) == 1 else flattened(mesh[axes])
    return mesh["dp_replicate", along] if "dp_replicate" in names else mesh[along]


def _expert_mesh(layout: Layout, dense: DeviceMesh) -> DeviceMesh:
    """Of one rank where there are no replicas, so that the policies apply all the same."""
    group = layout.replicas or _alone(layout.world)
    return DeviceMesh.from_group(group, dense.device_type, mesh_dim_names=("replicas",))


@functools.cache
def _alone(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return own_group([[rank] for rank in range(world.size())], None)


def _layers(model: nn.Module) -> list[nn.Module]:
    """Innermost first: the members of lists that hold blocks, their likes, and other blocks."""
    units: dict[nn.Module, None] = {}

    def visit(module: nn.Module, in_unit: bool) -> None:
        if "_ep_boundary" in vars(module):
            units.update({} if in_unit else {module: None})
            return
        children = list(module.children())
        kinds = {type(c) for c in children if isinstance(module, _LISTS) and _has_block(c)}
        for child in children:
            is_unit = type(child) in kinds and not isinstance(child, _LISTS[:2])
            visit(child, in_unit or is_unit)
            units.update({child: None} if is_unit else {})

    visit(model, False)
    everywhere = _uses(model)
    # A weight that is tied to one outside must be in a unit that has both.
    return [u for u in units if u is not model and _uses(u).items() <= everywhere.items()]


def _has_block(module: nn.Module) -> bool:
    return any("_ep_boundary" in vars(inner) for inner in module.modules())


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


class _Usage:
    """FSDP2 gives an unused parameter zeros, where one process would leave its gradient None."""

    def __init__(self) -> None:
        self._shards: dict[int, Tensor] = {}
        self._used: set[int] = set()

    @torch.compiler.disable
    def watch(self, unit: nn.Module, _: Any) -> None:
        for whole, shard in gathered_parameters(unit):
            vars(whole)[SHARD] = shard
            if whole.requires_grad and id(whole) not in self._shards:
                whole.register_post_accumulate_grad_hook(functools.partial(_note, self._used))
            if whole.requires_grad:
                self._shards[id(whole)] = shard

    def take_unused(self) -> set[int]:
        unused = set()
        for key, shard in self._shards.items():
            if shard.grad is not None:  # Or FSDP2 has been told not to reduce yet.
                if key not in self._used and not was_reduced(shard.grad):
                    unused.add(id(shard))
                self._used.discard(key)
        return unused


def _note(used: set[int], whole: Tensor) -> None:
    if whole.grad is not None:
        used.add(id(whole))
