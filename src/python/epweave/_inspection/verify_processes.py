"""The two sides of `verify`: the original in one process, and the rewritten model on each rank."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.transformers import use_eager_attention
from .._errors import refusal
from .._parallel_model import ParallelModel
from .._ranks.layout import world_layout
from .._ranks.placement import Placement
from .._setup import freshness
from .._setup.blocks import FoundSet
from .._setup.parallelize import apply, place_evenly
from .._training.gradients import reduce_gradients
from . import trial
from .model_source import Built, ModelSource
from .shrink import smaller_configs
from .source_swap import SourceSwap
from .trial import Tensors

_MOST_PARAMETERS = 400_000_000


class Job(NamedTuple):
    source: ModelSource
    options: Sequence[str]  # For `epweave rewrite`.
    ranks: int
    tolerance: float
    folder: str


@dataclass
class Reference:
    config: dict[str, Any] | None
    state: dict[str, Tensor]
    batches: list[Any]
    blocks: list[dict[str, Any]]
    outputs: dict[str, list[Tensors]] = field(default_factory=dict)  # By mode, then rank.
    gradients: dict[str, Tensors] = field(default_factory=dict)  # By mode.
    skipped: dict[str, str] = field(default_factory=dict)


class Comparison(NamedTuple):
    check: str
    mode: str
    tensors: int
    error: float  # The largest, relative to its tensor's largest element.
    mismatch: str | None  # About the first tensor that differs.


def run_original(job: Job) -> Reference:
    swap = SourceSwap(job.source, job.options, rewritten=False)
    config, model, batches = _small_model(job, swap)
    state = copy.deepcopy(model.state_dict())
    reference = Reference(config, state, batches, _blocks_in(model, swap))
    for mode in ("eval", "train"):
        model.train(mode == "train").zero_grad()
        outputs = []
        try:
            for rank, batch in enumerate(batches):
                _restore_buffers(model, state)
                outputs.append(trial.forward(model, batch, rank))
                trial.backward(outputs[-1])
        except Exception as error:
            if mode == "eval":
                raise
            reference.skipped[mode] = f"the original fails with {type(error).__name__}"
            continue
        reference.outputs[mode] = [_detached(each) for each in outputs]
        # Not by scaling the loss: an aux loss may inject a gradient that no scale reaches.
        reference.gradients[mode] = {
            name: None if p.grad is None else p.grad / job.ranks
            for name, p in model.named_parameters()
        }
    return reference


def _detached(tensors: Tensors) -> Tensors:
    return {name: None if value is None else value.detach() for name, value in tensors.items()}


def _restore_buffers(model: nn.Module, state: dict[str, Tensor]) -> None:
    """A forward pass may update statistics, and each rank starts from the first ones."""
    for name, buffer in model.named_buffers():
        if name in state and state[name].shape == buffer.shape:
            buffer.data = state[name].clone()


def _blocks_in(model: nn.Module, swap: SourceSwap) -> list[dict[str, Any]]:
    parts = {part for m in model.modules() for part in (*type(m).__mro__, vars(m).get("forward"))}
    names = {freshness.source_name(part) for part in parts if hasattr(part, "__qualname__")}
    return [block for block in swap.blocks if block["class"] in names]


def _build(source: ModelSource, config: dict[str, Any] | None) -> Built:
    torch.manual_seed(0)
    if config is None:
        return source.build()
    small = type(source.config()).from_dict(copy.deepcopy(config))
    use_eager_attention(small)
    return source.build(small)


def _small_model(job: Job, swap: SourceSwap) -> tuple[dict[str, Any] | None, nn.Module, list[Any]]:
    source = job.source
    trouble = "it has no block that epweave can split"
    for config in [None] if source.folder is None else smaller_configs(source.config().to_dict()):
        try:
            if config is not None:
                with torch.device("meta"):
                    outline = _build(source, config).model
                if not _blocks_in(outline, swap):
                    continue
                if sum(p.numel() for p in outline.parameters()) > _MOST_PARAMETERS:
                    break
            model, given = _build(source, config)
        except Exception as error:
            if config is None:
                raise
            trouble = f"its shrunken config fails with {type(error).__name__}: {error}"
            continue
        trial.prepare(model, randomise=config is not None).eval()
        for batch_for in [given] if given else trial.likely_batches(model):
            try:
                with torch.no_grad():
                    if trial.forward(model, batch_for(0), 0):
                        return config, model, [batch_for(rank) for rank in range(job.ranks)]
                trouble = "it returns no floating-point tensor"
            except Exception as error:
                trouble = f"it fails on a made-up batch with {type(error).__name__}: {error}"
    raise refusal(
        source.spec,
        trouble,
        "Name a module:factory that returns a small model and a function from a seed to a batch",
    )


def run_rank(job: Job, rank: int, reference: Reference) -> list[Comparison]:
    SourceSwap(job.source, job.options, rewritten=True)
    freshness.trust_all_source()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = f"file://{job.folder}/store", timedelta(minutes=2)
    dist.init_process_group("gloo", store, rank=rank, world_size=job.ranks, timeout=timeout)
    results = []

    def fresh() -> nn.Module:
        model = trial.prepare(_build(job.source, reference.config).model, randomise=False)
        model.load_state_dict(reference.state)
        return model

    def run(model: nn.Module, mode: str) -> Tensors:
        model.train(mode == "train").zero_grad()
        _restore_buffers(model, reference.state)
        return trial.forward(model, reference.batches[rank], rank)

    model = fresh()
    for mode, expected in reference.outputs.items():
        results.append(_compare("toggle off", mode, run(model, mode), expected[rank], 0.0))
    for place in (place_evenly, _leave_last_rank_idle):
        model = apply(fresh(), world_layout(None, None), place, "collective")
        for mode, expected in reference.outputs.items():
            outputs = run(model, mode)
            trial.backward(outputs)
            reduce_gradients(model)
            gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
            wanted = _local_gradients(model, reference.gradients[mode])
            checks = {"outputs": (outputs, expected[rank]), "gradients": (gradients, wanted)}
            if place is not place_evenly:
                checks = {"idle rank": (outputs | gradients, expected[rank] | wanted)}
            results += [_compare(name, mode, *pair, job.tolerance) for name, pair in checks.items()]
    return results


def _leave_last_rank_idle(found: FoundSet, size: int) -> Placement:
    return Placement(Placement.even(found.weights.runs, size - 1).owners, size)


def _local_gradients(model: nn.Module, whole: Tensors) -> Tensors:
    """The part of each of one process's gradients that this rank should have."""
    sets = ParallelModel.of(model).sets
    shards = {id(shard.tensor): shard for each in sets for shard in each.weights.local_shards()}
    local = {}
    for name, parameter in model.named_parameters():
        gradient, shard = whole[name], shards.get(id(parameter))
        if gradient is not None and shard is not None and shard.full_shape is not None:
            gradient = gradient.unflatten(0, (-1, shard.rows))[list(shard.experts)].flatten(0, 1)
        local[f"{name}.grad"] = gradient
    return local


def _compare(check: str, mode: str, got: Tensors, wanted: Tensors, tolerance: float) -> Comparison:
    # A tensor that is zero but for rounding, as a key bias's gradient is, has no scale of its own.
    sizes = [t.abs().max().item() for t in wanted.values() if t is not None and t.numel()]
    floor = 1e-3 * max(sizes, default=0.0) or 1.0
    largest, mismatch = 0.0, None
    for name in wanted | got:
        ours, theirs = got.get(name), wanted.get(name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            if ours is not theirs:
                found, expected = (None if t is None else tuple(t.shape) for t in (ours, theirs))
                mismatch = mismatch or f"{name} is {found}, and {expected} in one process"
        elif ours.numel():
            difference = (ours.detach() - theirs).abs().max().item()
            error = difference / max(theirs.abs().max().item(), floor)
            largest = max(largest, error)
            if not error <= tolerance:
                mismatch = mismatch or f"{name} differs by {difference:.3g}"
    return Comparison(check, mode, len(wanted), largest, mismatch)
