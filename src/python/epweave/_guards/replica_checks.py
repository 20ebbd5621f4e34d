"""Replicas stay alike, and different experts stay different. Whatever breaks that is found here."""

from __future__ import annotations

import contextlib
import math
import warnings
import zlib
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.training import local_tensor, saved_buffers
from .._dispatch.expert_set import ExpertSet
from .._errors import ExpertParallelWarning, refusal
from .._parallel_model import ParallelModel, held_part, sharded_parameters, shards_of
from .._ranks.channel import Header
from .._ranks.replicas import checksums, gather_objects

PERIOD = 128  # Backward passes between checks. Before the first period, each power of two has one.
_SAMPLES = 64
_KEY = "_ep_checks"

_DRIFTED = (
    "The likely cause is a step that differed between the ranks: clipping by a local norm (use "
    "epweave.clip_grad_norm_ and not torch's), a learning rate or a skipped step that depends on "
    "this rank's loss, or gradients that were assigned or left under no_sync (call "
    "epweave.reduce_gradients before the step)"
)
_UNSEEDED = "Add it before calling parallelize, or seed every rank alike before creating it"

# Ranks that have the same part, such as the same experts or the same shard, must have equal values.
Sums = dict[tuple[bool, Hashable], dict[str, int]]  # By whether they are buffers, and by part.
Weight = tuple[int, int]  # An expert, and which of its main weights.


def check_replicas(
    model: nn.Module, remedy: str | None = None, *, if_trained: bool = False
) -> None:
    """Raises or warns on every rank. Collective over the world."""
    parallel = ParallelModel.of(model)
    layout, label = parallel.layout, type(model).__name__
    with layout.failing_together(label) if layout.pipelined else contextlib.nullcontext():
        if not if_trained or any(checks.passes for checks in ReplicaChecks.all_in(model)):
            ReplicaChecks.of(model).check(model, parallel, remedy=remedy)


class ReplicaChecks:
    def __init__(self) -> None:
        self.passes = 0
        self.buffers_follow_rank_0 = False  # DDP broadcasts them before each forward pass.
        self._alike: set[str] = set()  # The dense weights that the last check found so.
        self._warned: set[str] = set()
        self._given: dict[tuple[str, Weight], int] = {}

    @classmethod
    def of(cls, model: nn.Module) -> ReplicaChecks:
        """A wrapper shares those of the model inside it."""
        if _KEY not in vars(model):
            vars(model)[_KEY] = next(cls.all_in(model), None) or cls()
        checks: ReplicaChecks = vars(model)[_KEY]
        return checks

    @classmethod
    def all_in(cls, model: nn.Module) -> Iterator[ReplicaChecks]:
        return (vars(module)[_KEY] for module in model.modules() if _KEY in vars(module))

    def accept_experts(self, expert_set: ExpertSet) -> None:
        """These are as the user's whole model had them, so any copies among them are meant."""
        self._given.update(((expert_set.name, e), f) for e, f in _fingerprints(expert_set).items())

    def after_reduction(
        self, model: nn.Module, parallel: ParallelModel, trained: Collection[str], counts: bool
    ) -> None:
        """`trained` names the dense weights that train. Collective over the stage."""
        self.passes += counts
        is_due = counts and (self.passes % PERIOD == 0 or PERIOD % self.passes == 0)
        names = hash(tuple(trained))
        if is_due or vars(model).get("_ep_checked") != names:
            self.check(model, parallel, frozen=self.passes <= 1)
            vars(model)["_ep_checked"] = names

    @torch.no_grad()
    def check(
        self,
        model: nn.Module,
        parallel: ParallelModel,
        *,
        frozen: bool = True,
        remedy: str | None = None,
    ) -> None:
        layout = parallel.layout
        if layout.data.size() == 1:
            return
        # First, so that ranks which are out of step are told so.
        self._look_for_copies(parallel)
        sums = _sums(model, parallel, frozen)
        digests = {part: zlib.crc32(repr(sorted(s.items())).encode()) for part, s in sums.items()}
        seen: dict[tuple[bool, Hashable], set[int]] = {}
        for theirs in gather_objects(digests, layout.data):
            for part, digest in theirs.items():
                seen.setdefault(part, set()).add(digest)
        differing = [part for part, found in seen.items() if len(found) > 1]
        for part in sorted(differing, key=lambda part: part[0]):
            is_buffer = part[0]
            if is_buffer and (self.buffers_follow_rank_0 or "buffers" in self._warned):
                continue
            name, ranks = _first_difference(sums.get(part), layout.data)
            cause = f"it has different values on different ranks ({ranks[0]} and {ranks[1]})"
            if not is_buffer:
                raise refusal(f"`{name}`", cause, remedy or self._remedy(name))
            self._warn(
                "buffers",
                f"`{name}`: {cause}, so they run different models, and only the first rank's is "
                "saved. Update a buffer from sums over all ranks, such as epweave.expert_loads. "
                "For BatchNorm, use SyncBatchNorm or wrap the model in DDP.",
            )
        self._alike.update(name for named in sums.values() for name in named)

    def _remedy(self, name: str) -> str:
        # A wrapper adds to the start of a name.
        if any(name.endswith(known) or known.endswith(name) for known in self._alike):
            return _DRIFTED
        return _UNSEEDED

    def _look_for_copies(self, parallel: ParallelModel) -> None:
        mine = [
            {e: (f, self._given.get((s.name, e)) == f) for e, f in _fingerprints(s).items()}
            for s in parallel.sets
        ]
        header = Header("comparing the ranks' weights", body=mine)
        everyone = [h.body for h in parallel.layout.channel.sync_header(header).headers if h]
        for expert_set, *by_rank in zip(parallel.sets, *everyone, strict=True):
            if pair := _copies(by_rank):
                self._warn(
                    "copies",
                    f"{expert_set.label}: experts {pair[0]} and {pair[1]} are on different ranks "
                    "and have the same weights. Unless that is meant, the ranks initialised them "
                    "from one seed (use epweave.initialize), loaded one rank's file, or had them "
                    "broadcast, as ZeroRedundancyOptimizer does.",
                )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, ExpertParallelWarning, stacklevel=2)


def _sums(model: nn.Module, parallel: ParallelModel, frozen: bool) -> Sums:
    layout, shards = parallel.layout, parallel.local_shards()
    parameters = {n: p for n, p in sharded_parameters(model).items() if frozen or p.requires_grad}
    found = []
    for name, tensor in (*parameters.items(), *saved_buffers(model)):
        values, is_expert = local_tensor(tensor).data, id(tensor) in shards
        if is_expert and (layout.replicas is None or isinstance(tensor, DTensor)):
            continue
        if _is_readable(values):
            part = layout.channel.rank if is_expert else _shard_number(tensor)
            found.append(((name not in parameters, part), name, values))
    sums: Sums = {}
    for (key, name, _), value in zip(found, checksums([f[-1] for f in found]), strict=True):
        sums.setdefault(key, {})[name] = value
    return sums


def _is_readable(values: Tensor) -> bool:
    return type(values) is Tensor and not values.is_meta and values.layout == torch.strided


def _shard_number(tensor: Tensor) -> tuple[Any, ...]:
    if not isinstance(tensor, DTensor):
        return ()
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate() or (), strict=True)
    place = (None if placement.is_replicate() else at for placement, at in axes)
    return mesh.mesh_dim_names, tuple(mesh.shape), *place


def _first_difference(
    sums: dict[str, int] | None, group: dist.ProcessGroup
) -> tuple[str, tuple[int, int]]:
    everyone = zip(dist.get_process_group_ranks(group), gather_objects(sums, group), strict=True)
    (first, ours), *others = [(rank, theirs) for rank, theirs in everyone if theirs is not None]
    return next(
        (name, (first, rank))
        for rank, theirs in others
        for name in (*ours, *theirs)
        if ours.get(name) != theirs.get(name)
    )


def _fingerprints(expert_set: ExpertSet) -> dict[Weight, int]:
    """A hash of a sample of each main weight of each local expert.

    Biases, scales and adapters are alike for good reasons, as are constants and overflows.
    """
    by_expert: dict[int, list[Tensor]] = {}
    for shard in map(held_part, shards_of(expert_set)):
        values = shard.tensor.data
        if _is_readable(values) and values.is_floating_point() and values.numel():
            rows = shard.by_expert(values) if shard.full_shape else [values]
            for expert, row in zip(shard.experts, rows, strict=True):
                by_expert.setdefault(expert, []).append(row)
    found = {}
    for expert, weights in by_expert.items():
        largest = max(map(Tensor.numel, weights))
        for number, weight in enumerate(w for w in weights if 3 * w.numel() > largest):
            sample = weight.flatten()[:: weight.numel() // _SAMPLES | 1].tolist()
            if len(set(filter(math.isfinite, sample))) > 2:
                found[expert, number] = hash(tuple(sample))
    return found


def _copies(by_rank: list[dict[Weight, tuple[int, bool]]]) -> tuple[int, int] | None:
    """Two experts on different ranks that have an equal weight, and were not given so."""
    holders: dict[tuple[int, int], list[tuple[int, int, bool]]] = {}
    for rank, theirs in enumerate(by_rank):
        for (expert, number), (found, was_given) in theirs.items():
            holders.setdefault((number, found), []).append((rank, expert, was_given))
    for alike in holders.values():
        ranks, experts, given = zip(*alike, strict=True)
        # Those that are alike within a rank too did not get so by being sharded.
        if len(set(ranks)) == len(ranks) > 1 and not all(given):
            return experts[0], experts[1]
    return None
