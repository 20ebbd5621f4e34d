"""Stops a model's own `save_pretrained` from taking one rank's experts for all of them."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from .._compat.transformers import has_own_adapters, is_model
from .._errors import refusal
from .._parallel_model import ParallelModel, is_parallel
from .._sharding.weights import named_tensors


def guard_save_pretrained(module: nn.Module, part: nn.Module) -> None:
    """Guards `module` if `part`, which it is or is about to hold, is parallel."""
    if not hasattr(type(module), "save_pretrained") or not is_parallel(part):
        return
    stock = type(module).save_pretrained  # type: ignore[attr-defined]
    guarded = functools.partial(_save_pretrained, module)
    vars(module)["save_pretrained"] = functools.update_wrapper(guarded, stock)


def _save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    _check_saves_no_experts(model)
    return type(model).save_pretrained(model, *args, **kwargs)


def _check_saves_no_experts(model: Any) -> None:
    layout, sets = ParallelModel.of(model)
    if layout.channel.size == 1:
        return
    # A PEFT model saves only its adapters, under keys that have their names. So does one of
    # transformers that added them itself, but not one that a PEFT model wraps.
    adapters = set(getattr(model, "peft_config", None) or ())
    if not adapters or (is_model(model) and not has_own_adapters(model)):
        raise refusal(
            type(model).__name__,
            "its own save_pretrained would write only this rank's experts",
            "Call epweave.save_pretrained(model, folder) on every rank",
        )
    names = (name for s in sets for name, _ in named_tensors(s.weights.module))
    if any(adapters.intersection(name.split(".")) for name in names):
        raise refusal(
            type(model).__name__,
            "it has adapters on experts, and would write only those of this rank",
            "Call epweave.save_pretrained(model, folder) on every rank",
        )
