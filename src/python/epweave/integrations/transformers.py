"""A `Trainer` that trains expert-parallel, and a mixin that makes its subclasses do so."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.trainer import (
    OPTIMIZER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)

from .._checkpoints.adapters import has_adapters, load_adapters
from .._checkpoints.by_name import loading_sharded
from .._checkpoints.loading import load_into
from .._checkpoints.replacement import drafting, finish_replacing, ready_to_load, replacing
from .._checkpoints.saving import save_pretrained
from .._checkpoints.unused import note_copy
from .._compat import trainers as private
from .._errors import refusal
from .._parallel_model import ParallelModel, unwrapped
from .._ranks.layout import Layout
from .._ranks.start import ensure_ranks
from .._setup.plan import PlanSource
from ._shared import (
    OPTIMIZER_STATE,
    Settings,
    load_optimizers,
    numbered,
    save_model,
    save_optimizers,
)
from ._trl import send_whole_weights
from .accelerate import Accelerator, needs_a_shared_folder, plain_optimizer

__all__ = ["Trainer", "TrainerMixin"]

_PREFIX = "checkpoint-"
_INCOMPLETE = "checkpoint-is-incomplete.txt"  # The stock `enable_jit_checkpoint` may leave it.
# What an earlier checkpoint of the same step may have, that a later one would take for its own.
_CHECKPOINT_FILES = (
    *("model*.safetensors*", "adapter_*", OPTIMIZER_STATE, OPTIMIZER_NAME, SCHEDULER_NAME),
    *("scaler.pt", "rng_state*.pth", _INCOMPLETE),
)


class TrainerMixin:
    """Goes before a subclass of Trainer: `class SFT(TrainerMixin, trl.SFTTrainer): pass`.

    The model is parallelized, unless it already is, before it moves to its device.
    """

    accelerator: Any
    args: Any
    model: Any
    callback_handler: Any
    _draft: Path | None = None  # Of the checkpoint that is being written.

    def __init__(
        self,
        *args: Any,
        ep_size: int | None = None,
        plan: PlanSource | None = None,
        rebalance_every: int | None = None,
        bias_update_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        self._settings = Settings(
            type(self).__name__, ep_size, plan, rebalance_every, bias_update_rate
        )
        with loading_sharded(self._arrange_loading):  # TRL takes models by name.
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

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "vllm_generation" and value is not None:
            send_whole_weights(value)

    def _arrange_loading(self, _name: str) -> dict[str, Any] | None:
        settings = getattr(getattr(self, "accelerator", self), "_settings", self._settings)
        is_started = (
            dist.is_initialized() or os.getenv("WORLD_SIZE", "1") == "1"
        ) and ensure_ranks()
        return {"ep_size": settings.ep_size, "plan": settings.plan} if is_started else None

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

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        callbacks = self.callback_handler.callbacks
        for at, each in enumerate(callbacks):
            if getattr(each, "jit_manager", None) and not isinstance(each, _AgreeOnPreemption):
                callbacks[at] = _AgreeOnPreemption(each)
        if self.args.save_strategy != "no":  # Fails now if the ranks do not share the folder.
            with drafting(Path(self.args.output_dir, f"{_PREFIX}0"), _layout(self)):
                pass
        return self._stock().train(self._to_resume(resume_from_checkpoint), *args, **kwargs)

    def _to_resume(self, given: Any) -> str | None:
        layout, run = _layout(self), Path(self.args.output_dir)
        if given is True:
            with layout.failing_together(str(run)):
                last = _last_whole_checkpoint(run) if self.args.process_index == 0 else None
            if (given := layout.from_everyone(last)[0]) is None:
                raise ValueError(f"No valid checkpoint found in output directory ({run})")
        return str(ready_to_load(given, layout)) if given else None

    def save_model(self, output_dir: str | None = None, **options: Any) -> None:
        """Writes a folder that stock transformers, or PEFT, loads."""
        trainer: Any = self
        folder = Path(output_dir or self.args.output_dir)
        is_checkpoint = self._draft is not None  # Otherwise the first rank may be here alone.
        together = _layout(self).failing_together(f"saving {folder}")
        with together if is_checkpoint else contextlib.nullcontext():
            if self.args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
                if (processor := trainer.processing_class) is None:
                    processor = getattr(trainer.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(str(folder))
        (save_pretrained if is_checkpoint else save_model)(self.model, folder)
        if self.args.push_to_hub and not private.is_trainers_own_call(options):
            trainer.push_to_hub(commit_message="Model save")


def _layout(trainer: Any) -> Layout:
    return ParallelModel.of(trainer.model).layout


def _stock_steps(trainer: Any) -> private.StockSteps:
    return private.checkpoint_steps(trainer._stock())


def _save_checkpoint(trainer: Any, model: nn.Module, trial: Any) -> None:
    """The stock steps write to a draft. What they do once it is in place is then done here."""
    run = private.checkpoint_steps(trainer).output_dir(trial)
    state, name = trainer.state, f"{_PREFIX}{trainer.state.global_step}"
    with replacing(Path(run, name), _layout(trainer), superseded=_CHECKPOINT_FILES) as new:
        best, trainer._draft = state.best_model_checkpoint, new.draft
        try:
            _stock_steps(trainer).save_checkpoint(model, trial)
        finally:
            trainer._draft, state.best_model_checkpoint = None, best
        if state.best_global_step:
            best = new.folder.with_name(f"{_PREFIX}{state.best_global_step}")
            if best == new.folder or best.exists():
                is_own = best.parent == Path(run)  # Then it is spelt as the stock one spells it.
                state.best_model_checkpoint = os.path.join(run, best.name) if is_own else str(best)
            if trainer.args.should_save:
                state.save_to_json(new.draft / TRAINER_STATE_NAME)
    note_copy(unwrapped(trainer.model), new.folder)
    if trainer.args.push_to_hub:
        private.checkpoint_steps(trainer).push(str(new.folder))
    if trainer.args.should_save:
        private.rotate_checkpoints(trainer, run)


def _output_dir(trainer: Any, trial: Any) -> str:
    return str(trainer._draft.parent) if trainer._draft else _stock_steps(trainer).output_dir(trial)


def _push(trainer: Any, folder: str) -> None:
    if trainer._draft is None:
        _stock_steps(trainer).push(folder)


def _last_whole_checkpoint(run: Path) -> Path | None:
    """The stock Trainer and earlier releases write in place, and the trainer's state last."""
    for folder in reversed(numbered(run, _PREFIX)):
        finish_replacing(folder)
        with contextlib.suppress(FileNotFoundError, ValueError):
            json.loads((folder / TRAINER_STATE_NAME).read_bytes())
            if not (folder / _INCOMPLETE).exists():
                return folder
    return None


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
    optimizer = plain_optimizer(trainer.optimizer)
    if (stock := Path(folder, OPTIMIZER_NAME)).exists():  # It is whole, so not for the device.
        optimizer.load_state_dict(torch.load(stock, "cpu", weights_only=True, mmap=True))
    else:
        load_optimizers(trainer.model, [optimizer], Path(folder, OPTIMIZER_STATE))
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
    save_checkpoint=_save_checkpoint,
    output_dir=_output_dir,
    push=_push,
    save_optimizer=_save_optimizer,
    load_optimizer=_load_optimizer,
    load_model=_load_model,
    load_best_model=_load_best_model,
)
private.leave_clipping_to_the_accelerator(TrainerMixin)


class _AgreeOnPreemption(transformers.TrainerCallback):
    """Stands in for the callback of `enable_jit_checkpoint`. One rank's signal counts for all."""

    def __init__(self, stock: Any) -> None:
        self.jit_manager, self._stock_callback = stock.jit_manager, stock

    def _check(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self.jit_manager.trainer
        if any(_layout(trainer).from_everyone(self.jit_manager.is_checkpoint_requested)):
            self.jit_manager.is_checkpoint_requested = False
            control.should_save, control.should_training_stop = False, True
            private.checkpoint_steps(trainer).save_checkpoint(trainer.model, None)

    on_step_begin = on_pre_optimizer_step = on_step_end = on_epoch_end = _check

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._stock_callback.on_train_end(*args, **kwargs)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' Trainer, with the optional keywords of `TrainerMixin`."""
