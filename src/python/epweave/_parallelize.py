"""`parallelize`, in steps that a loader, a mesh or a plan can also call with values of its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from ._blocks import LOOP, Block, FoundSet, find_blocks, rewritten_classes
from ._boundary import Boundary
from ._channel import Header
from ._collective import CollectiveExecutor
from ._errors import refusal
from ._exchange import Executor
from ._expert_set import ExpertSet
from ._freshness import check_current
from ._generation import serve_until_all_finish
from ._layout import Layout, world_layout
from ._listed_set import ListedSet
from ._placement import Placement
from ._replicas import copy_from_first_rank
from ._stacked_set import StackedSet
from ._weights import named_tensors

Model = TypeVar("Model", bound=nn.Module)
Placer = Callable[[FoundSet, int], Placement]  # From a set and the expert group's size.

# Each expert set gets an executor of its own.
EXECUTORS: dict[str, Callable[[], Executor]] = {"collective": CollectiveExecutor}


def parallelize(
    model: Model,
    ep_size: int | None = None,
    *,
    executor: str = "collective",
    timeout: timedelta | None = None,
) -> Model:
    """Shards the experts of a rewritten model in place, turns its toggles on, and returns it.

    Every rank calls this. Each group of `ep_size` neighbouring ranks (by default the world) then
    holds one copy of the experts. Weights that differ between ranks are taken from the first.
    `timeout` limits the wait for another rank; by default it is that of the default group.
    """
    if not dist.is_initialized():
        find_blocks(model)  # A model that was never rewritten is the likelier mistake.
    return apply(model, world_layout(ep_size, timeout), place_evenly, executor)


def place_evenly(found: FoundSet, size: int) -> Placement:
    return Placement.even(found.weights.runs, size)


def apply(model: Model, layout: Layout, place: Placer, executor: str) -> Model:
    """Checks everything on every rank first, so that a refusal leaves the model as it was."""
    channel = layout.channel
    with channel.sharing_errors(type(model).__name__):
        if executor not in EXECUTORS:
            raise refusal(
                "parallelize", f"there is no executor {executor!r}", f"Use one of {list(EXECUTORS)}"
            )
        blocks = find_blocks(model)
        check_current(cls for block in blocks for cls in rewritten_classes(type(block.module)))
        found = {id(f): f for block in blocks for f in block.sets.values() if f is not None}
        placed = [(f, place(f, channel.size)) for f in found.values()]
        _check_ties(model, placed)
    _agree(model, layout, placed, executor)
    copy_from_first_rank(model, layout.data)

    sets: dict[int, ExpertSet] = {}
    done: set[int] = set()
    findings: dict[Hashable, Any] = {}
    for f, placement in placed:
        f.weights.shard(placement, channel.rank, done)
        parts = f.name, f.weights, placement, channel, EXECUTORS[executor]()
        sets[id(f)] = ListedSet(*parts) if f.kind == LOOP else StackedSet(f.kind, *parts)
        sets[id(f)].findings = findings
    for block in blocks:
        _turn_on(block, layout, sets)
    serve_until_all_finish(model, channel)
    return model


def _turn_on(block: Block, layout: Layout, sets: dict[int, ExpertSet]) -> None:
    boundary = Boundary(block.label, layout, {m: sets.get(id(f)) for m, f in block.sets.items()})
    for expert_set in filter(None, boundary.sets.values()):
        expert_set.blocks.append(block.module)
    vars(block.module).update(ep_enable=True, _ep_boundary=boundary)
    block.module.register_forward_hook(boundary.tie_loose_ends, prepend=True)


def _check_ties(model: nn.Module, placed: Sequence[tuple[FoundSet, Placement]]) -> None:
    claimed: dict[int, tuple[FoundSet, str, object]] = {}
    slots = set()  # Where the sharded tensors are registered, whatever paths lead there.
    for found, placement in placed:
        owners = placement.owners
        if len(owners) != sum(found.weights.runs) or not set(owners) <= set(range(placement.size)):
            raise refusal(
                found.weights.label,
                f"the placement {list(owners)} is not one for {sum(found.weights.runs)} experts "
                f"on {placement.size} ranks",
                "Make the plan again for this model",
            )
        for name, tensor, target in found.weights.claims(placement):
            slots.add(_slot(found.weights.module, name, found.kind))
            _, first, first_target = claimed.setdefault(id(tensor), (found, name, target))
            if target != first_target:
                raise refusal(
                    found.weights.label,
                    f"`{name}` is tied to `{first}`, which is placed on other ranks",
                    "Untie them, or keep the shared weight on the block",
                )
    for name, tensor in named_tensors(model):
        if id(tensor) in claimed:
            found, own, _ = claimed[id(tensor)]
            if not any(step in slots for step in _steps(model, name)):
                raise refusal(
                    found.weights.label,
                    f"`{own}` is tied to `{name}`, which every rank needs",
                    "Untie them, or keep the shared weight on the block",
                )


def _slot(module: nn.Module, name: str, kind: str) -> tuple[int, str]:
    """The edge of the module tree that sharding cuts: a list's member, or a stacked tensor."""
    return _steps(module, name)[0 if kind == LOOP else -1]


def _steps(module: nn.Module, name: str) -> list[tuple[int, str]]:
    *path, last = name.split(".")
    steps = []
    for key in path:
        steps.append((id(module), key))
        module = module._modules[key]  # type: ignore[assignment]
    return [*steps, (id(module), last)]


def _agree(
    model: nn.Module, layout: Layout, placed: Sequence[tuple[FoundSet, Placement]], executor: str
) -> None:
    channel = layout.channel
    summary = hash(tuple(placement.owners for _, placement in placed)), executor
    headers = channel.meet(Header("parallelize", body=summary)).headers
    if any(header is None or header.body != summary for header in headers):
        raise refusal(
            type(model).__name__,
            "the ranks differ in their expert sets, placement or executor",
            "Build the same model on every rank and give parallelize the same arguments",
        )
