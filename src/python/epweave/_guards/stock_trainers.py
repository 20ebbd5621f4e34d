"""Stops a stock trainer before it clips by one rank's norm, or saves one rank's experts.

None of them tells a model that it is being trained, so they are looked for among the callers. A
subclass that overrides the step in question is left alone.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._dispatch.expert_set import ExpertSet
from .._errors import refusal
from .._parallel_model import ParallelModel
from .._sharding.adapters import added_tensors

_LIGHTNING = ("lightning", "pytorch_lightning")
_CLIPS = "it would clip gradients by the norm of one rank's experts"
_SAVES = "it would save only one rank's experts"
_TRAINER = "Use epweave.integrations.transformers.Trainer, or its TrainerMixin for a subclass"
_ACCELERATOR = "Use epweave.integrations.accelerate.Accelerator"
_STRATEGY = "Use epweave.integrations.lightning.ExpertParallelStrategy"


def check_who_wraps(model: nn.Module) -> None:
    """Called as DDP adopts a parallel model, which each of them does before its first step."""
    parallel = ParallelModel.of(model)
    if parallel.layout.channel.size == 1:
        return
    experts = parallel.local_shards()
    trained = {key for key, shard in experts.items() if shard.tensor.requires_grad}
    is_saved = not hasattr(model, "peft_config") or any(
        id(t) in experts for t in added_tensors(model)
    )
    for caller in _callers({"train", "prepare_model", "configure_ddp"}):
        if _has_stock(caller, "save_model", ["transformers"]):
            if trained or (is_saved and caller.args.save_strategy != "no"):
                _refuse(caller, _CLIPS if trained else _SAVES, _TRAINER)
        elif _has_stock(caller, "prepare_model", ["accelerate"]):
            _guard_accelerator(caller, trained)
        elif _has_stock(caller, "lightning_module_state_dict", _LIGHTNING):
            _check_strategy(caller, bool(trained))


def check_who_evaluates(sets: Sequence[ExpertSet]) -> None:
    """Outside `fit`, Lightning uses no DDP, and broadcasts the first rank's weights itself."""
    if torch.is_grad_enabled() or not any(name in sys.modules for name in _LIGHTNING):
        return
    for caller in _callers({"validation_step", "test_step", "predict_step"}):
        is_stock = hasattr(caller, "configure_ddp") and _has_stock(caller, "setup", _LIGHTNING)
        is_wrapped = is_stock and caller.model is not caller.lightning_module
        if is_stock and not is_wrapped and any(s.channel.size > 1 for s in sets):
            cause = "it has copied the first rank's experts over those of the others"
            _refuse(caller, cause, f"{_STRATEGY}, and load the model again")


def _guard_accelerator(accelerator: Any, trained: Collection[int]) -> None:
    """A loop that neither clips nor saves through it is right."""
    for method in ("save_state", "save_model"):
        if _has_stock(accelerator, method, ["accelerate"]):
            setattr(accelerator, method, _refusing(accelerator, _SAVES, _ACCELERATOR))
    if _has_stock(accelerator, "clip_grad_norm_", ["accelerate"]):
        stock = accelerator.clip_grad_norm_
        accelerator.clip_grad_norm_ = functools.partial(_clip, accelerator, stock, trained)


def _clip(
    accelerator: Any,
    stock: Any,
    trained: Collection[int],
    parameters: Iterable[Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    parameters = list(parameters)
    if any(id(parameter) in trained for parameter in parameters):
        _refuse(accelerator, _CLIPS, _ACCELERATOR)
    return stock(parameters, *args, **kwargs)


def _check_strategy(strategy: Any, trains_experts: bool) -> None:
    module = strategy.lightning_module
    trainer = module.trainer
    by_norm = trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value"
    if trains_experts and by_norm and _has_stock(module, "configure_gradient_clipping", _LIGHTNING):
        _refuse(strategy, _CLIPS, _STRATEGY)
    if _has_stock(module, "on_save_checkpoint", _LIGHTNING):
        if trainer.checkpoint_callbacks:
            _refuse(strategy, _SAVES, _STRATEGY)
        strategy.save_checkpoint = _refusing(strategy, _SAVES, _STRATEGY)


def _callers(methods: Collection[str]) -> Iterator[Any]:
    """The objects whose methods of these names are running."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in methods and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _has_stock(owner: Any, method: str, libraries: Collection[str]) -> bool:
    home = getattr(getattr(type(owner), method, None), "__module__", None) or ""
    return home.partition(".")[0] in libraries


def _refusing(owner: Any, cause: str, remedy: str) -> Any:
    return functools.partial(_refuse, owner, cause, remedy)


def _refuse(owner: Any, cause: str, remedy: str, /, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise refusal(type(owner).__name__, cause, remedy)
