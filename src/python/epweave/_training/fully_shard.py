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
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from .._compat.torch import own_parameters, submodules, without_subclass_functions
from .._compat.training import (
    flattened,
    gathered_parameters,
    local_tensor,
    placer_on,
    records_of,
    unmark_as_managed,
)
from .._errors import refusal
from .._parallel_model import REPLACED, ParallelModel
from .._ranks.groups import own_group
from .._ranks.layout import Layout
from .._ranks.placement import Placement
from .._sharding.aliases import update_aliases
from .._sharding.links import Link, divided
from .._sharding.local import DIVIDED, is_quantized
from .._sharding.store import Memory
from .._sharding.tensor import ShardedTensor, is_packed
from .._sharding.weights import LocalShard
from .averaging import was_reduced
from .gradients import GradientSync
from .wrappers import check_not_wrapped, holders

Model = TypeVar("Model", bound=nn.Module)
_HIDDEN = "_ep_rows"  # A block's child, while FSDP2 collects parameters.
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
        parallel.adopt()
        parallel.rehome()
        # LoRA's second factors are small, and split along another dimension already.
        found = [(s, x) for s in parallel.sets for x in s.weights.shards() if not x.interleaved]
        found = [(s, x) for s, x in found if not _stays_quantized(x.tensor, options)]
        shards = [(s.blocks[0], shard) for s, shard in found]
        dims = [_dimension(shard, s.placement, copies) for s, shard in found]
    mesh = options.pop("mesh", None) or _dense_mesh(layout)
    on_replicas = placer_on(_expert_mesh(layout, mesh))
    for_dense: Callable[..., Any] | None = options.pop("shard_placement_fn", None)

    before = [p for p in model.parameters() if not isinstance(p, ShardedTensor)]
    before = [p for p in before if not is_quantized(p)]
    ignored = {*(options.pop("ignored_params", None) or ()), *(set(model.parameters()) - {*before})}
    update_aliases()  # For the last time, since FSDP2 gives every weight new memory.
    links = _links(shards, dims)
    hidden = {id(link.unsharded): link for link in links}

    def place(parameter: nn.Parameter) -> Any:
        if id(parameter) not in hidden:
            return for_dense(parameter) if for_dense else None
        placement = Shard(hidden[id(parameter)].dim)
        return placement if layout.replicas is layout.batch else on_replicas(placement)

    for module in (module for holder in holders(parallel.sets) for module in holder.modules()):
        unmark_as_managed(module)
    units: list[nn.Module] = [*_layers(model), model]
    for unit in units:
        fsdp.fully_shard(
            unit, mesh=mesh, shard_placement_fn=place, ignored_params=ignored, **options
        )
    records = {id(record.sharded_param): record for unit in units for record in records_of(unit)}
    for link in links:
        link.state = records[id(own_parameters(link.holder)[link.key])]
    _hand_over(shards, dims, links)
    for parameter in set(before) - set(model.parameters()):
        vars(parameter)[REPLACED] = True

    bridge = _Bridge(links)
    for unit in units:
        unit.register_forward_pre_hook(bridge.watch)
    model.register_forward_pre_hook(bridge.before_forward, prepend=True)
    sharded: Any = model
    sharded.set_reduce_scatter_unused_params(True)  # Replicas differ in which experts are idle.
    for sync in GradientSync.all_in(model):
        sync.fsdp = bridge
        if sync.model is not model and hasattr(type(model), "generate"):
            fsdp.register_fsdp_forward_method(model, "generate")  # It calls only the inner model.
    if hasattr(type(model), "generate"):
        vars(model)["generate"] = bridge.around(sharded.generate)
    return model


def _stays_quantized(weight: Tensor, options: dict[str, Any]) -> bool:
    """FSDP2 leaves such a weight alone, so it is given the policy's dtype here."""
    if weight.requires_grad or not is_quantized(weight):
        return False
    if (dtype := getattr(options.get("mp_policy"), "param_dtype", None)) and is_packed(weight):
        weight.data = weight.data.to(dtype)
    return True


def _links(shards: list[tuple[nn.Module, LocalShard]], dims: list[int]) -> list[Link]:
    """Gives each block a child with this rank's rows, for FSDP2 to find."""
    links: dict[int, Link] = {}
    for (block, shard), dim in zip(shards, dims, strict=True):
        tensor: Any = shard.tensor
        vars(shard.entry.module).setdefault(DIVIDED, {})[shard.entry.key] = dim
        if id(tensor) in links:
            links[id(tensor)].attach(shard.entry)
        elif tensor.partition.own is not None:
            holder, key = submodules(block).setdefault(_HIDDEN, nn.Module()), f"rows{len(links)}"
            own_parameters(holder)[key] = nn.Parameter(tensor.part, tensor.requires_grad)
            links[id(tensor)] = Link(holder, key, shard.entry, dim)
            tensor.memory.local = tensor.part.new_empty(0)  # Or both would be held at the end.
    return list(links.values())


def _hand_over(
    shards: list[tuple[nn.Module, LocalShard]], dims: list[int], links: list[Link]
) -> None:
    """The model's parameters now hold only what FSDP2 does."""
    parts = {id(link.entry.tensor): local_tensor(link.shard) for link in links}
    some = next(iter(parts.values()), None)
    for block, _ in shards:
        submodules(block).pop(_HIDDEN, None)
    unique: dict[int, Any] = {
        id(shard.tensor): (shard.tensor, dim) for (_, shard), dim in zip(shards, dims, strict=True)
    }
    for key, (tensor, dim) in unique.items():
        memory = tensor.memory
        nothing = memory.local.to(some.device if some is not None else memory.local.device)
        partition = divided(memory.partition, memory.shape, dim)
        tensor.grad = None
        part = parts.get(key, nothing)
        tensor.rebind(ShardedTensor(Memory(part, memory.shape, partition, memory.stamp)))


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


def _dimension(shard: LocalShard, placement: Placement, copies: int) -> int:
    """The same on all ranks. No expert may straddle two parts of dimension 0, and only that one
    may divide unevenly.
    """
    if shard.full_shape is None:
        return 0
    counts = [sum(e * shard.rows < shard.full_shape[0] for e in held) for held in placement.held]
    if not all(counts):
        raise refusal(
            f"`{shard.name}`",
            "a rank holds none of its experts, and FSDP2 cannot shard an empty weight",
            "Choose an ep_size that is at most the number of experts",
        )
    if all(count % copies == 0 for count in counts):
        return 0
    for dimension, length in enumerate(shard.tensor.shape[1:], 1):
        if length % copies == 0:
            return dimension
    if shard.rows == 1:
        return 0
    raise refusal(
        f"`{shard.name}`",
        f"neither each rank's experts nor its width divide among {copies} replicas",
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
    if layout.replicas is None and _expert_mesh not in layout.shared:
        ranks = range(layout.world.size())
        layout.shared[_expert_mesh] = own_group([[rank] for rank in ranks], None)
    group = layout.replicas or layout.shared[_expert_mesh]
    return DeviceMesh.from_group(group, dense.device_type, mesh_dim_names=("replicas",))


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


class _Bridge:
    """Between FSDP2's parameters and gradients, and the model's."""

    def __init__(self, links: list[Link]) -> None:
        self._links = links
        self._shards: dict[int, Tensor] = {}
        self._used: set[int] = set()

    @torch.compiler.disable
    def before_forward(self, *_: Any) -> None:
        with without_subclass_functions(), torch.no_grad():
            for link in self._links:
                link.refresh()

    def around(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(generate)
        def refreshed(*args: Any, **kwargs: Any) -> Any:
            self.before_forward()
            return generate(*args, **kwargs)

        return refreshed

    @torch.compiler.disable
    def watch(self, unit: nn.Module, _: Any) -> None:
        for whole, shard in gathered_parameters(unit):
            if whole.requires_grad and id(whole) not in self._shards:
                whole.register_post_accumulate_grad_hook(functools.partial(_note, self._used))
            if whole.requires_grad:
                self._shards[id(whole)] = shard

    def before_backward(self) -> None:
        with without_subclass_functions(), torch.no_grad():
            for link in self._links:
                link.lend_gradient()

    def after_backward(self) -> None:
        used = {id(shard) for key, shard in self._shards.items() if key in self._used}
        with without_subclass_functions(), torch.no_grad():
            for link in self._links:
                link.take_gradient(is_used=id(link.shard) in used)

    def take_unused(self) -> set[int]:
        """FSDP2 gives an unused parameter zeros, where one process would give it no gradient."""
        unused = {id(link.entry.tensor) for link in self._links if link.take_unused()}
        linked = {id(link.shard): link for link in self._links}
        for key, shard in self._shards.items():
            if shard.grad is not None:  # Or FSDP2 has been told not to reduce yet.
                if key not in self._used and not was_reduced(shard.grad):
                    unused.add(id(shard))
                self._used.discard(key)
            elif id(shard) in linked and linked[id(shard)].entry.tensor.grad is not None:
                self._used.discard(key)
        return unused


def _note(used: set[int], whole: Tensor) -> None:
    if whole.grad is not None:
        used.add(id(whole))
