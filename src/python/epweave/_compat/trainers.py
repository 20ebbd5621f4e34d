"""Private names of transformers' Trainer, of accelerate and of Lightning. None is imported here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import defined_in

_TRAINER = "transformers.trainer"


@defined_in(_TRAINER)
def override_checkpoint_steps(
    cls: Any,
    *,
    save_checkpoint: Callable[..., None],
    output_dir: Callable[[Any, Any], str],
    push: Callable[[Any, str], None],
    save_optimizer: Callable[[Any, str], None],
    load_optimizer: Callable[[Any, str | None], None],
    load_model: Callable[[Any, str], None],
    load_best_model: Callable[[Any], None],
) -> None:
    """Trainer has no public way to store what differs between ranks."""
    cls._save_checkpoint = save_checkpoint
    cls._get_output_dir = output_dir
    cls._push_from_checkpoint = push
    cls._save_optimizer_and_scheduler = save_optimizer
    cls._load_optimizer_and_scheduler = load_optimizer
    cls._load_from_checkpoint = load_model
    cls._load_best_model = load_best_model


class StockSteps(NamedTuple):
    save_checkpoint: Callable[..., None]
    output_dir: Callable[[Any], str]
    push: Callable[[str], None]


@defined_in(_TRAINER)
def checkpoint_steps(trainer: Any) -> StockSteps:
    """Of a trainer, or of `super()` within one."""
    return StockSteps(
        trainer._save_checkpoint,
        trainer._get_output_dir,
        trainer._push_from_checkpoint,
    )


@defined_in(_TRAINER, versions="<5")
def rotate_checkpoints(trainer: Any, folder: str) -> None:
    if hasattr(trainer, "_rotate_checkpoints"):
        trainer._rotate_checkpoints(use_mtime=True, output_dir=folder)
    else:
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
        sys.modules[_TRAINER].rotate_checkpoints(folder, limit, best, use_mtime=True)


@defined_in(_TRAINER, versions=">=5.17")
def leave_clipping_to_the_accelerator(cls: Any) -> None:
    """With some parameters under FSDP2, Trainer would take a norm of its own."""
    cls._has_mixed_mesh_grads = lambda *_: False


@defined_in(_TRAINER)
def is_trainers_own_call(options: dict[str, Any]) -> bool:
    """From the keywords of `save_model`."""
    return bool(options.get("_internal_call"))


@defined_in("accelerate.accelerator")
def prepared_models(accelerator: Any) -> list[Any]:
    models: list[Any] = accelerator._models
    return models


@defined_in("accelerate.accelerator")
def prepared_optimizers(accelerator: Any) -> list[Any]:
    """The list itself, from which `save_state` and `load_state` work."""
    optimizers: list[Any] = accelerator._optimizers
    return optimizers


@defined_in("accelerate.accelerator")
def prepared_loaders(accelerator: Any) -> list[Any]:
    loaders: list[Any] = accelerator._dataloaders
    return loaders


@defined_in("lightning.pytorch.plugins.io.async_plugin")
def after_writes(checkpoint_io: Any, work: Callable[[], None]) -> None:
    """Runs `work` once all that a CheckpointIO was given is written, and never if any failed."""
    executor = getattr(checkpoint_io, "_executor", None)

    def unless_failed() -> None:
        try:
            if checkpoint_io._error is None:
                work()
        except OSError as error:
            checkpoint_io._error = error

    if executor is None:
        work()
    else:
        executor.submit(unless_failed)


@defined_in("trl.generation.vllm_generation")
def filter_weights_for_vllm(generation: Any, change: Callable[[Any], Any]) -> None:
    """`change` gets an iterator of names and weights, and gives another."""
    generation._iter_named_params = lambda: change(type(generation)._iter_named_params(generation))
