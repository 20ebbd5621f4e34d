"""`parallelize`, in steps that a loader, a mesh or a plan can also call with values of its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._boundary.boundary import Boundary
from .._boundary.declared import KINDS, Declared
from .._boundary.ways import AS_REWRITTEN, Chooser, not_gathered
from .._compat.transformers import is_model
from .._compat.versions import check_versions
from .._dispatch import lending
from .._dispatch.chunks import ChunkDispatcher
from .._dispatch.collective import CollectiveDispatcher
from .._dispatch.expert_set import ExpertSet
from .._dispatch.listed_set import ListedSet
from .._dispatch.scheduled.dispatcher import ScheduledDispatcher
from .._dispatch.stacked_set import StackedSet
from .._errors import refusal
from .._parallel_model import DENSE_STAGE, shared_parameters
from .._probes.safety import Safety
from .._ranks.layout import Layout, mesh_of, world_layout, world_size
from .._ranks.mesh import axis_sizes
from .._ranks.placement import Placement
from .._ranks.replicas import make_alike
from .._replay.routers import follow_routers
from .._sharding.aliases import refresh_weights, update_aliases
from .._sharding.assignment import watch_assignments
from .._sharding.store import Store
from .._training.dense import sum_over_the_sequence
from .._training.gradients import GradientSync
from .._training.joining import serve_until_all_finish
from .._training.loading import take_whole_weights
from .._training.stepping import watch_optimizers
from .._training.wrappers import check_not_wrapped, check_wrappers, hide_from_wrappers
from .base_values import note_base_values
from .blocks import Block, FoundSet, find_blocks, rewritten_parts
from .compiling import leave_caches_uncompiled
from .four_bits import keeping_four_bits
from .freshness import check_current
from .in_memory import MemoryRewrite, rewritten_in_memory
from .pickling import pickle_as_plain
from .plan import Plan, PlanSource
from .ties import StoredViews, check_ties, check_ties_between_stages

Model = TypeVar("Model", bound=nn.Module)
Placer = Callable[[FoundSet, int], Placement]  # From a set and the expert group's size.

# Each expert set gets an executor of its own.
EXECUTORS: dict[str, Callable[[], ChunkDispatcher]] = {
    "collective": CollectiveDispatcher,
    "scheduled": ScheduledDispatcher,
}


def parallelize(
    model: Model,
    ep_size: int | None = None,
    *,
    mesh: DeviceMesh | None = None,
    plan: PlanSource | None = None,
    sequence_parallel: bool | None = None,
    executor: str = "collective",
    timeout: timedelta | None = None,
    gather: bool = True,
) -> Model:
    """Shards a model's experts in place, and returns it. If need be, it is rewritten in memory.

    Every rank calls this. Each group of `ep_size` neighbouring ranks (by default the world, or a
    pipeline stage) then holds one copy of the experts. Weights that differ between ranks are taken
    from the first. `mesh` is a DeviceMesh over the world, and `plan` what `epweave plan` wrote, as
    a path or parsed. `sequence_parallel` says that tensor-parallel ranks bring different tokens.
    `timeout` limits the wait for another rank; by default it is that of the default group.
    With `gather=False`, a block that cannot dispatch its tokens raises, and does not gather.
    """
    check_versions(with_transformers=any(map(is_model, model.modules())))
    if not dist.is_initialized() and not (rewrite := MemoryRewrite(model)).has_blocks:
        rewrite.refuse()  # This can be learnt without starting ranks.
    layout, read = arrange(ep_size, mesh, plan, sequence_parallel, timeout)
    with keeping_four_bits(model, layout), rewritten_in_memory(model, layout):
        return apply(model, layout, read or place_evenly, executor, gather)


def arrange(
    ep_size: int | None,
    mesh: DeviceMesh | None,
    source: PlanSource | None,
    sequence_parallel: bool | None,
    timeout: timedelta | None,
) -> tuple[Layout, Plan | None]:
    if source is None:
        return world_layout(ep_size, timeout, mesh, bool(sequence_parallel)), None
    plan, world = Plan.read(source), world_size()
    plan.check_world(world, None if mesh is None else axis_sizes(mesh), ep_size, sequence_parallel)
    if mesh is None and plan.sizes["dp"] < world:
        mesh = mesh_of(plan.sizes)
    return world_layout(plan.ep_size, timeout, mesh, plan.sequence_parallel), plan


def place_evenly(found: FoundSet, size: int) -> Placement:
    return Placement.even(found.weights.runs, size)


def apply(
    model: Model, layout: Layout, place: Placer | Plan, executor: str, gather: bool = True
) -> Model:
    """Checks everything on every rank first, so that a refusal leaves the model as it was."""
    channel = layout.channel
    with layout.failing_together(type(model).__name__):
        if executor not in EXECUTORS:
            raise refusal(
                "parallelize", f"there is no executor {executor!r}", f"Use one of {list(EXECUTORS)}"
            )
        lending.setting()
        check_not_wrapped(model)
        is_dense = not any(map(rewritten_parts, model.modules()))
        blocks = [] if is_dense and layout.pipelined else find_blocks(model)
        for block in blocks:
            check_current(block)
        declared = {b.name: Declared(b.label, b.contract, layout) for b in blocks if b.contract}
        if isinstance(place, Plan):
            place.check_model(model, blocks)
            place = place.place
        found = {id(f): f for block in blocks for f in block.sets.values() if f is not None}
        placed = [(f, place(f, channel.size)) for f in found.values()]
        check_ties(placed)
        for block in () if gather else blocks:
            _check_dispatch(block)
        for _, placement in placed:  # It may need the binary. What it gets is cached.
            EXECUTORS[executor]().prepare(placement, channel)
    if not any(_agree(model, layout, placed, executor)) and is_dense:
        find_blocks(model)  # No stage has a block, which this explains.
    make_alike(type(model).__name__, shared_parameters(model), layout)
    check_ties_between_stages(model, layout)

    sets: dict[int, ExpertSet] = {}
    findings: dict[Hashable, Any] = {}
    store = Store.of(layout)
    views = StoredViews([shard.tensor for f, _ in placed for shard in f.weights.shards()])
    # Under sequence parallelism, the ranks of `tp` have parts of one loss, which add up.
    scale = (layout.tensor.size if layout.tensor and layout.sequence_parallel else 1) / channel.size
    for f, placement in placed:
        f.weights.shard(placement, store, scale)
        sets[id(f)] = _expert_set(f, placement, layout, EXECUTORS[executor](), findings)
    for block in blocks:
        _turn_on(block, layout, sets, declared.get(block.name), gather)
    views.replace_in(model)
    update_aliases()  # Frees the memory that only those views had.
    if not blocks:
        vars(model)[DENSE_STAGE] = layout
    model.register_load_state_dict_pre_hook(take_whole_weights)
    follow_routers(model)
    GradientSync.install(model)
    hide_from_wrappers(list(sets.values()))
    leave_caches_uncompiled(model)
    watch_optimizers()
    watch_assignments()
    serve_until_all_finish(model, channel)
    note_base_values(model)
    pickle_as_plain(model)
    return model


def _undeclared(block: Block) -> list[FoundSet]:
    return [found for found in block.sets.values() if found and found.kind not in KINDS]


def _check_dispatch(block: Block) -> None:
    """As far as the code shows. Probes and the ranks' settings are judged when the block runs."""
    for found in _undeclared(block):
        if block.always_gathers:
            raise not_gathered(block.label, AS_REWRITTEN)
        safety = Safety(found.weights, [block.module])
        safety.look()
        if safety.doubt is not None:
            raise not_gathered(block.label, safety.doubt)


def _expert_set(
    f: FoundSet, placement: Placement, layout: Layout, executor: ChunkDispatcher, findings: Any
) -> ExpertSet:
    tensor = None if layout.sequence_parallel else layout.tensor
    parts = f.name, f.weights, placement, layout.channel, executor, findings, tensor
    return ListedSet(*parts) if f.is_listed else StackedSet(f.kind, *parts)


def _turn_on(
    block: Block,
    layout: Layout,
    sets: dict[int, ExpertSet],
    declared: Declared | None,
    gather: bool,
) -> None:
    boundary = Boundary(
        block.label, block.module, layout, {m: sets.get(id(f)) for m, f in block.sets.items()}
    )
    boundary.contract = declared
    own = boundary.own_sets
    for expert_set in own:
        expert_set.blocks.append(block.module)
        if isinstance(expert_set, ListedSet):
            others = (s for s in own if isinstance(s, ListedSet) and s is not expert_set)
            expert_set.beside += (other.weights for other in others)
    boundary.on_entry.append(partial(check_wrappers, block.label))
    boundary.on_entry.append(partial(refresh_weights, block.module))
    if layout.sequence_parallel and layout.tensor is not None:
        size = layout.tensor.size
        boundary.on_entry.append(partial(sum_over_the_sequence, block.label, block.module, size))
    if _undeclared(block):
        boundary.chooser = Chooser(boundary, always=block.always_gathers, may_gather=gather)
    vars(block.module).update(ep_enable=True, _ep_boundary=boundary)
    block.module.register_forward_hook(boundary.anchor_loose_ends, prepend=True)


def _agree(
    model: nn.Module, layout: Layout, placed: Sequence[tuple[FoundSet, Placement]], executor: str
) -> list[int]:
    """Returns how many expert sets each rank of the world has."""
    placements = hash(tuple(placement.owners for _, placement in placed))
    everyone = layout.from_everyone((len(placed), placements, executor, layout.sequence_parallel))
    if any(len({everyone[rank] for rank in stage}) > 1 for stage in layout.grid.stages):
        raise refusal(
            type(model).__name__,
            "the ranks differ in their expert sets, placement or executor",
            "Build the same model on every rank and give parallelize the same arguments",
        )
    return [count for count, *_ in everyone]
