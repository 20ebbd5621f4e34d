"""Stops the usual ways of saving a model from taking one rank's experts for all of them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._compat.torch import add_state_dict_hook, plain_torch_function
from .._compat.transformers import has_own_adapters, is_model
from .._errors import refusal
from .._parallel_model import ParallelModel, is_parallel
from .._sharding.weights import named_tensors

_holders: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_guarded_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def guard_saving(model: nn.Module, holders: Iterable[nn.Module]) -> None:
    """`holders` are the modules whose state is this rank's alone."""
    for holder in holders:
        add_state_dict_hook(holder, _mark_local)
        _holders.add(holder)
        _watch_for_optimizers()
    for module in model.modules():
        guard_save_pretrained(module, module)


def guard_save_pretrained(module: nn.Module, part: nn.Module) -> None:
    """Guards `module` if `part`, which it is or is about to hold, is parallel."""
    if not hasattr(type(module), "save_pretrained") or not is_parallel(part):
        return
    stock = type(module).save_pretrained  # type: ignore[attr-defined]

    @functools.wraps(stock)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        _check_saves_no_experts(module)
        return stock(module, *args, **kwargs)

    vars(module)["save_pretrained"] = save_pretrained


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


def _mark_local(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name, tensor in named_tensors(module):
        value = state.get(prefix + name)
        if type(value) is Tensor and value is not tensor:  # With keep_vars, identity matters.
            state[prefix + name] = value.as_subclass(LocalExperts)


@functools.cache
def _watch_for_optimizers() -> None:
    # Only a step tells of an optimizer, and before its first there is no state to save.
    register_optimizer_step_post_hook(_guard_optimizer)


def _guard_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and optimizer not in _guarded_optimizers:
        _guarded_optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_mark_local_state)


def _mark_local_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    local = {id(parameter) for holder in _holders for parameter in holder.parameters()}
    for group, numbered in zip(optimizer.param_groups, state["param_groups"], strict=False):
        for parameter, number in zip(group["params"], numbered["params"], strict=False):
            if id(parameter) in local and number in state["state"]:
                state["state"][number] = {
                    name: value.as_subclass(LocalExperts)
                    if type(value) is Tensor and value.dim()
                    else value
                    for name, value in state["state"][number].items()
                }


def unmarked(value: Any) -> Any:
    """An optimizer that loads a `state_dict()` keeps its tensors, mark and all."""
    return value.as_subclass(Tensor) if isinstance(value, LocalExperts) else value


def _keeping_the_mark(method: Callable[..., Tensor]) -> Any:
    def copy(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return method(self, *args, **kwargs).as_subclass(LocalExperts)

    return copy


class LocalExperts(Tensor):
    """An entry of `state_dict()` that holds only this rank's experts. It computes as any tensor.

    torch.distributed.checkpoint takes plain tensors under one key for copies of each other, in
    the optimizer's state too, and keeps any one of them. It asks a subclass what to do instead.
    """

    __torch_function__ = plain_torch_function()

    # The ways in which state is staged for saving.
    clone = _keeping_the_mark(Tensor.clone)
    cpu = _keeping_the_mark(Tensor.cpu)
    detach = _keeping_the_mark(Tensor.detach)
    new_empty = _keeping_the_mark(Tensor.new_empty)
    to = _keeping_the_mark(Tensor.to)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def _refuse(self, *_: Any) -> NoReturn:
        raise refusal(
            "torch.distributed.checkpoint",
            "the state dict of a parallel model or its optimizer has only this rank's experts",
            'Pass {"state": epweave.TrainingState(model, optimizer)} to dcp.save and dcp.load',
        )

    __create_write_items__ = __create_chunk_list__ = _refuse
