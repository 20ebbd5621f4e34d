"""Private names of transformers' Trainer and of accelerate. Neither is imported here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import defined_in

_TRAINER = "transformers.trainer"


@defined_in(_TRAINER)
def override_checkpoint_steps(
    cls: Any,
    *,
    save_optimizer: Callable[[Any, str], None],
    load_optimizer: Callable[[Any, str | None], None],
    load_model: Callable[[Any, str], None],
    load_best_model: Callable[[Any], None],
) -> None:
    """Trainer has no public way to store what differs between ranks."""
    cls._save_optimizer_and_scheduler = save_optimizer
    cls._load_optimizer_and_scheduler = load_optimizer
    cls._load_from_checkpoint = load_model
    cls._load_best_model = load_best_model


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
