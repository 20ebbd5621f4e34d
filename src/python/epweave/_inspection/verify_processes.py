"""The two sides of `verify`: the original in one process, and the rewritten model on each rank."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._client import Report, explained_blocks, remedy_of
from .._compat.transformers import use_eager_attention
from .._errors import ExpertParallelWarning, refusal
from .._ranks.layout import world_layout
from .._ranks.placement import Placement
from .._setup.blocks import FoundSet
from .._setup.freshness import source_name
from .._setup.in_memory import MemoryRewrite
from .._setup.parallelize import Placer, apply, place_evenly
from .._training.gradients import reduce_gradients
from . import trial
from .model_source import Built, ModelSource
from .shrink import smaller_configs
from .trial import Tensors

LARGE, STEPS, BFLOAT16 = "large batch", "3 steps", "bfloat16"

_MOST_PARAMETERS = 400_000_000
_WORK = 10**10  # Tokens of the large batch times parameters, which keeps it to seconds.
_BFLOAT16_TOLERANCE = 0.03


class Verification(NamedTuple):
    source: ModelSource
    records: str | None
    ranks: int
    tolerance: float
    folder: str


class Scenario(NamedTuple):
    """One way to run the model, and what the original gave."""

    check: str  # Empty for the plain run, from which several checks are made.
    mode: str
    batches: list[Any]  # By rank.
    steps: int = 0  # Of SGD, before the pass that is compared.
    rate: float = 0.0
    outputs: Sequence[Tensors] = ()  # By rank.
    gradients: Tensors | None = None


@dataclass
class Original:
    config: dict[str, Any] | None
    state: dict[str, Tensor]
    blocks: list[Report]
    runs: list[Scenario] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


class Comparison(NamedTuple):
    check: str
    mode: str
    tensors: int
    error: float  # The largest, relative to its tensor's largest element.
    mismatch: str | None  # About the first tensor that differs.


def run_original(job: Verification) -> Original:
    """Source that is rewritten on disk runs its original, since the toggle is off."""
    config, model, batches = _small_model(job)
    state = copy.deepcopy(model.state_dict())
    reference = Original(config, state, _blocks_in(model, job))

    def attempt(run: Scenario) -> None:
        model.load_state_dict(state)
        try:
            reference.runs.append(_in_one_process(model, state, run))
        except Exception as error:
            if not reference.runs:
                raise
            what = run.check or f"{run.mode} mode"
            reference.skipped[what] = f"the original fails with {type(error).__name__}"

    attempt(Scenario("", "eval", batches))
    attempt(Scenario("", "train", batches))
    plain = reference.runs[-1]
    rows = min(max(_WORK // max(1, sum(p.numel() for p in model.parameters())), 256), 4096)
    attempt(Scenario(LARGE, plain.mode, [trial.enlarged(batch, rows) for batch in batches]))
    sizes = [
        g.abs().max().item()
        for g in (plain.gradients or {}).values()
        if g is not None and g.numel()
    ]
    attempt(Scenario(STEPS, plain.mode, batches, 3, 0.02 / (max(sizes, default=0.0) or 1.0)))
    attempt(Scenario(BFLOAT16, plain.mode, list(map(trial.in_bfloat16, batches))))
    return reference


def _in_one_process(model: nn.Module, state: dict[str, Tensor], run: Scenario) -> Scenario:
    ranks = len(run.batches)
    model.train(run.mode == "train").zero_grad()
    if run.check == BFLOAT16:
        model.bfloat16()
    for _ in range(run.steps + 1):
        trial.descend(model, run.rate / ranks)
        outputs = []
        for rank, batch in enumerate(run.batches):
            _restore_buffers(model, state)
            outputs.append(trial.forward(model, batch, rank))
            trial.backward(outputs[-1])
    # Not by scaling the loss: an aux loss may inject a gradient that no scale reaches.
    gradients = {n: None if p.grad is None else p.grad / ranks for n, p in model.named_parameters()}
    return run._replace(outputs=[_detached(each) for each in outputs], gradients=gradients)


def _detached(tensors: Tensors) -> Tensors:
    return {name: None if value is None else value.detach() for name, value in tensors.items()}


def _restore_buffers(model: nn.Module, state: dict[str, Tensor]) -> None:
    """A forward pass may update statistics, and each rank starts from the first ones."""
    for name, buffer in model.named_buffers():
        if name in state and state[name].shape == buffer.shape:
            buffer.data = state[name].to(buffer.dtype, copy=True)


def _blocks_in(model: nn.Module, job: Verification) -> list[Report]:
    parts: dict[Any, None] = {}
    for module in model.modules():
        bound = getattr(vars(module).get("forward"), "__func__", None)
        parts |= dict.fromkeys([*type(module).__mro__, inspect.unwrap(bound) if bound else object])
    return [
        block
        for part in parts
        if not part.__module__.startswith("torch.") and (path := job.source.home_of(part))
        for block in explained_blocks(path, job.records).get(source_name(part), ())
    ]


def _build(source: ModelSource, config: dict[str, Any] | None) -> Built:
    torch.manual_seed(0)
    if config is None:
        return source.build()
    small = type(source.config()).from_dict(copy.deepcopy(config))
    use_eager_attention(small)
    return source.build(small)


def _check_none_refused(blocks: Sequence[Report]) -> None:
    for block in blocks:
        for finding in block["findings"]:
            if block["state"] == "refused":
                where = f"{block['path']}:{finding['line']}: {finding['code']} {block['class']}"
                raise refusal(where, finding["cause"], remedy_of(finding))


def _small_model(job: Verification) -> tuple[dict[str, Any] | None, nn.Module, list[Any]]:
    source = job.source
    trouble = "it has no block that epweave can split"
    for config in [None] if source.folder is None else smaller_configs(source.config().to_dict()):
        try:
            if config is not None:
                with torch.device("meta"):
                    outline = _build(source, config).model
                if not _blocks_in(outline, job):
                    continue
                if sum(p.numel() for p in outline.parameters()) > _MOST_PARAMETERS:
                    break
            model, given = _build(source, config)
        except Exception as error:
            if config is None:
                raise
            trouble = f"its shrunken config fails with {type(error).__name__}: {error}"
            continue
        _check_none_refused(_blocks_in(model, job))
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


def run_rank(
    job: Verification, rank: int, reference: Original
) -> tuple[list[Comparison], list[str]]:
    """Also gives what the runtime warned of."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = f"file://{job.folder}/store", timedelta(minutes=2)
    dist.init_process_group("gloo", store, rank=rank, world_size=job.ranks, timeout=timeout)
    results = []

    def fresh() -> nn.Module:
        model = trial.prepare(_build(job.source, reference.config).model, randomise=False)
        model.load_state_dict(reference.state)
        rewrite = MemoryRewrite(model, job.records)
        if not rewrite.has_blocks:
            rewrite.refuse()
        rewrite.swap()
        return model

    def forward(model: nn.Module, run: Scenario) -> Tensors:
        _restore_buffers(model, reference.state)
        return trial.forward(model.train(run.mode == "train"), run.batches[rank], rank)

    def compared(model: nn.Module, run: Scenario, check: str) -> Iterator[Comparison]:
        model.zero_grad()
        for _ in range(run.steps + 1):
            trial.descend(model, run.rate)
            outputs = forward(model, run)
            trial.backward(outputs)
            reduce_gradients(model)
        gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
        expected = run.outputs[rank]
        wanted = {f"{name}.grad": gradient for name, gradient in (run.gradients or {}).items()}
        if check == BFLOAT16:
            yield _compare_typical(run.mode, outputs, expected)
        elif check:
            tolerance = job.tolerance * (10 if run.check else 1)  # More has been summed.
            yield _compare(check, run.mode, outputs | gradients, expected | wanted, tolerance)
        else:
            yield _compare("outputs", run.mode, outputs, expected, job.tolerance)
            yield _compare("gradients", run.mode, gradients, wanted, job.tolerance)

    def parallel(model: nn.Module, place: Placer = place_evenly) -> nn.Module:
        return apply(model, world_layout(None, None), place, "collective")

    model, plain = fresh(), [run for run in reference.runs if not run.check]
    in_memory = any(block["state"] == "new" for block in reference.blocks)
    for run in plain if in_memory else ():  # Otherwise it is the very code that gave the reference.
        results.append(
            _compare("toggle off", run.mode, forward(model, run), run.outputs[rank], 0.0)
        )
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", ExpertParallelWarning)
        model = parallel(fresh())
        for run in reference.runs:  # The steps change the weights, and only bfloat16 comes later.
            if run.check == BFLOAT16:
                model = parallel(fresh().bfloat16())
            results += compared(model, run, run.check)
        model = parallel(fresh(), _leave_last_rank_idle)
        for run in plain:
            results += compared(model, run, "idle rank")
    return results, [str(w.message) for w in warned if w.category is ExpertParallelWarning]


def _leave_last_rank_idle(found: FoundSet, size: int) -> Placement:
    return Placement(Placement.even(found.weights.runs, size - 1).owners, size)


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


def _compare_typical(mode: str, got: Tensors, wanted: Tensors) -> Comparison:
    """By the median error, since rounding in one layer can change a token's experts in the next."""
    largest, mismatch = 0.0, None
    for name, theirs in wanted.items():
        ours = got.get(name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            mismatch = mismatch or f"{name} is missing or has another shape"
        elif ours.numel():
            difference = (ours.detach().float() - theirs.float()).abs().median().item()
            error = difference / (theirs.float().abs().mean().item() or 1.0)
            largest = max(largest, error)
            if not error <= _BFLOAT16_TOLERANCE:
                mismatch = mismatch or f"{name} typically differs by {difference:.3g}"
    return Comparison(BFLOAT16, mode, len(wanted), largest, mismatch)
