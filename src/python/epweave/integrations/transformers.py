"""A `Trainer` that trains expert-parallel, and a mixin that makes its subclasses do so."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from .._checkpoints.adapters import has_adapters, load_adapters
from .._checkpoints.loading import load_into
from .._checkpoints.saving import save_pretrained
from .._compat import trainers as private
from .._errors import refusal
from .._parallel_model import ParallelModel, unwrapped
from .._setup.plan import PlanSource
from ._shared import OPTIMIZER_STATE, Settings, load_optimizers, save_optimizers
from .accelerate import Accelerator, needs_a_shared_folder, plain_optimizer

__all__ = ["Trainer", "TrainerMixin"]


class TrainerMixin:
    """Goes before a subclass of Trainer: `class SFT(TrainerMixin, trl.SFTTrainer): pass`.

    The model is parallelized, unless it already is, before it moves to its device.
    """

    accelerator: Any
    args: Any
    model: Any

    def __init__(
        self,
        *args: Any,
        ep_size: int | None = None,
        plan: PlanSource | None = None,
        rebalance_every: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._settings = Settings(type(self).__name__, ep_size, plan, rebalance_every)
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise refusal(
                cls.__name__,
                "TrainerMixin comes after the trainer among its bases, and would do nothing",
                "Put TrainerMixin first",
            )

    def _stock(self) -> Any:
        return super()

    def create_accelerator_and_postprocess(self) -> None:
        label = self._settings.label
        if self.args.save_on_each_node:
            raise needs_a_shared_folder(label)
        if self.args.n_gpu > 1:
            raise refusal(label, "one process has several GPUs", "Start the script with torchrun")
        self._stock().create_accelerator_and_postprocess()
        fsdp = getattr(self.args, "fsdp_plugin_args", None)
        Accelerator._take_over(self.accelerator, self._settings, fsdp)
        self.is_fsdp_enabled = False
        if self.model is not None:
            self.accelerator._parallelize(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model: nn.Module = self._stock().call_model_init(*args, **kwargs)
        self.accelerator._parallelize(model)
        return model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        reference: Any = getattr(self, "ref_model", None)
        is_followed = reference is not None and getattr(self.args, "sync_ref_model", False)
        if is_followed and (
            self._settings.rebalance_every or _placements(reference) != _placements(self.model)
        ):
            raise refusal(
                self._settings.label,
                "sync_ref_model mixes weights rank by rank, and the two models place their "
                "experts differently",
                "Give the trainer the model's plan too, and leave out rebalance_every",
            )
        return self._stock().train(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, **options: Any) -> None:
        """Writes a folder that stock transformers, or PEFT, loads. Every rank calls this."""
        trainer: Any = self
        folder = Path(output_dir or self.args.output_dir)
        save_pretrained(self.model, folder)
        if self.args.should_save:
            processor = trainer.processing_class or getattr(
                trainer.data_collator, "tokenizer", None
            )
            if processor is not None:
                processor.save_pretrained(str(folder))
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not private.is_trainers_own_call(options):
            trainer.push_to_hub(commit_message="Model save")


def _placements(model: nn.Module) -> list[Any]:
    return [expert_set.placement for expert_set in ParallelModel.of(model).sets]


def _save_optimizer(trainer: Any, folder: str) -> None:
    save_optimizers(
        trainer.model, [plain_optimizer(trainer.optimizer)], Path(folder, OPTIMIZER_STATE)
    )
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), Path(folder, SCHEDULER_NAME))


def _load_optimizer(trainer: Any, folder: str | None) -> None:
    names = OPTIMIZER_STATE, OPTIMIZER_NAME, SCHEDULER_NAME
    if folder is None or not any(Path(folder, name).exists() for name in names):
        return  # It was written with save_only_model.
    load_optimizers(
        trainer.model, [plain_optimizer(trainer.optimizer)], Path(folder, OPTIMIZER_STATE)
    )
    state = torch.load(Path(folder, SCHEDULER_NAME), weights_only=True)
    trainer.lr_scheduler.load_state_dict(state)


def _load_model(trainer: Any, folder: str) -> None:
    model = unwrapped(trainer.model)
    load = load_adapters if has_adapters(model) else load_into
    load(model, Path(folder))


def _load_best_model(trainer: Any) -> None:
    _load_model(trainer, trainer.state.best_model_checkpoint)


private.override_checkpoint_steps(
    TrainerMixin,
    save_optimizer=_save_optimizer,
    load_optimizer=_load_optimizer,
    load_model=_load_model,
    load_best_model=_load_best_model,
)
private.leave_clipping_to_the_accelerator(TrainerMixin)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' Trainer, with the optional keywords `ep_size`, `plan` and `rebalance_every`."""
