"""What every trainer does to a model and its optimizers."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from .._balancing.biases import update_biases
from .._balancing.rebalance import rebalance
from .._checkpoints.saving import save_alone, save_pretrained
from .._checkpoints.training_state import OptimizerState
from .._errors import refusal
from .._parallel_model import ParallelModel, is_parallel
from .._ranks.replicas import copy_from_first_rank
from .._ranks.start import all_come_within
from .._setup.parallelize import parallelize
from .._setup.plan import Plan, PlanSource
from .._sharding.weights import named_tensors

# With this word in its name, a stock Trainer fails on resuming, and does not start afresh.
OPTIMIZER_STATE = "optimizer_state"
PATIENCE = timedelta(seconds=10)


@dataclass(frozen=True)
class Settings:
    label: str
    ep_size: int | None
    plan: PlanSource | None
    rebalance_every: int | None
    bias_update_rate: float | None = None

    def __post_init__(self) -> None:
        every = self.rebalance_every
        if every is not None and (type(every) is not int or every < 1):
            raise refusal(
                self.label, f"rebalance_every is {every!r}", "Give a number of steps, or None"
            )
        rate = self.bias_update_rate
        if rate is not None and (type(rate) not in (int, float) or not 0 <= rate < math.inf):
            raise refusal(
                self.label, f"bias_update_rate is {rate!r}", "Give a step such as 1e-3, or None"
            )

    def apply(self, model: nn.Module) -> None:
        """Makes the model parallel if it is not yet, and alike on all ranks. Collective."""
        plan = None if self.plan is None else Plan.read(self.plan)
        if plan is not None and max(plan.sizes.get("tp", 1), plan.sizes.get("pp", 1)) > 1:
            raise self._needs_whole_batches()
        if not is_parallel(model):
            parallelize(model, self.ep_size, plan=self.plan)
            return
        parallel = ParallelModel.of(model)
        layout = parallel.layout
        if layout.tensor is not None or layout.pipelined:
            raise self._needs_whole_batches()
        for wanted in (self.ep_size, plan and plan.ep_size):
            if wanted not in (None, layout.channel.size):
                raise refusal(
                    self.label,
                    f"it is given ep_size={wanted}, and the model is already parallel with "
                    f"ep_size={layout.channel.size}",
                    "State the size once",
                )
        # As DDP would, for a head or an adapter that was added since.
        parallel.adopt()
        dense = [tensor.data for _, tensor in named_tensors(model)]
        plain = [tensor for tensor in dense if type(tensor) is Tensor and not tensor.is_meta]
        copy_from_first_rank(self.label, plain, layout.data)

    def _needs_whole_batches(self) -> Exception:
        return refusal(
            self.label,
            "it gives each rank a batch of its own, which tensor and pipeline parallelism forbid",
            "Plan with --tp 1 --pp 1, or write the loop yourself",
        )


class Rebalancer:
    """Counts the first optimizer's steps. Gradients move too, so others may have yet to step."""

    def __init__(
        self,
        settings: Settings,
        current: Callable[[], tuple[Sequence[nn.Module], Sequence[Optimizer]]],
    ) -> None:
        self._every, self._rate = settings.rebalance_every, settings.bias_update_rate
        self._current = current
        self._steps = 0
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def watch(self, optimizer: Optimizer) -> None:
        if (self._every or self._rate) and optimizer not in self._watched:
            self._watched.add(optimizer)
            optimizer.register_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        models, optimizers = self._current()
        if optimizers and optimizer is optimizers[0]:
            self._steps += 1
            for model in models:
                if self._rate:
                    update_biases(model, self._rate)
                if self._every and self._steps % self._every == 0:
                    rebalance(model, *optimizers)


def numbered(folder: Path, prefix: str) -> list[Path]:
    """The folders that are named `prefix` and a number, in ascending order."""
    found = [path for path in folder.glob(f"{prefix}*") if path.name[len(prefix) :].isdecimal()]
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name[len(prefix) :]))


def save_optimizers(
    model: nn.Module, optimizers: Sequence[Optimizer], folder: str | os.PathLike[str]
) -> None:
    """Each rank writes its own part, under keys that do not depend on the layout. Collective."""
    state = OptimizerState(model, *optimizers).state_dict()
    dcp.save(state, checkpoint_id=folder, process_group=ParallelModel.of(model).layout.world)


def load_optimizers(
    model: nn.Module, optimizers: Sequence[Optimizer], folder: str | os.PathLike[str]
) -> None:
    if not Path(folder, ".metadata").is_file():
        raise refusal(
            str(folder),
            "the optimizer's state is not there",
            "Copy all of the checkpoint to a folder that the ranks share, or load only the weights",
        )
    training = OptimizerState(model, *optimizers)
    state = training.state_dict()
    dcp.load(state, checkpoint_id=folder, process_group=ParallelModel.of(model).layout.world)
    training.load_state_dict(state)


def is_sharded_fully(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def save_model(model: nn.Module, folder: str | os.PathLike[str], **options: Any) -> None:
    """For a method that scripts call on every rank, or on the first alone."""
    if is_sharded_fully(model) or all_come_within("save_model", PATIENCE):
        save_pretrained(model, folder, **options)
    elif dist.get_rank() == 0:
        save_alone(model, folder, **options)
