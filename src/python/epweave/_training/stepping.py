"""Around each optimizer step: finishes the gradients, and raises if the ranks would part."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._compat.subclass import add_innermost_step_hooks
from .._compat.torch import is_in_backward, norms_of, without_subclass_functions
from .._errors import ExpertParallelError, refusal
from .._parallel_model import REPLACED, shared_parameters
from .._ranks.channel import different_weights
from .._ranks.replicas import checksums, gather_objects
from .._sharding import agreement
from .._sharding.aliases import after_step, update_aliases
from .._sharding.stamps import stamp_of
from .._sharding.store import Store, early_step
from .._sharding.tensor import ShardedTensor
from . import eight_bit, experts
from .averaging import is_reduced, was_reduced
from .gradients import GradientSync, reduce_gradients
from .loading import take_whole_state
from .local_step import LocalStep, is_elementwise
from .reduction import on_any_rank

_STAGE = "the optimizer's step"
_REMEDIES = {
    "weight": "Add it before calling parallelize, or seed every rank alike before creating it, "
    "and use no optimizer that rounds at random",
    "gradient": "Change gradients in the same way on every rank",
    "optimizer's setting": "Do not let the learning rate depend on one rank's loss; average that",
}

_known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_running: list[_Step] = []  # Optimizers may call each other.


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(after_step)
    ShardedTensor.on_new_optimizer = staticmethod(_follow)
    GradientSync.before_forward.append(_forget_failed_steps)


def known_optimizers() -> list[Optimizer]:
    """Those that are alive, and have stepped or been given a sharded parameter."""
    return list(_known)


def _follow(optimizer: Optimizer) -> None:
    if optimizer not in _known:
        _known.add(optimizer)
        optimizer.register_load_state_dict_pre_hook(take_whole_state)
        optimizer.register_state_dict_pre_hook(lambda _: _forget_failed_steps())


def _forget_failed_steps() -> None:
    while _running and not _running[-1].is_in_closure:
        _running.pop().end()


@torch.compiler.disable
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if _running and _running[-1].local is not None:  # That one calls no other, so it has failed.
        _forget_failed_steps()
    update_aliases()
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    syncs = _running[-1].syncs if _running else GradientSync.holding(held)
    _check_not_replaced(optimizer)
    if not syncs:
        return None
    _follow(optimizer)
    step = _Step(optimizer, syncs)
    add_innermost_step_hooks(optimizer, _before_step, _after_step)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if callable(closure):
        step.has_closure, closure = True, functools.partial(step.through, closure)
        args, kwargs = (
            (args, kwargs | {"closure": closure})
            if len(args) < 2
            else ((args[0], closure, *args[2:]), kwargs)
        )
    else:
        step.check()
    _running.append(step)
    return args, kwargs


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if _running and _running[-1].optimizer is optimizer and not _running[-1].has_closure:
        _running[-1].begin()


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if _running and _running[-1].optimizer is optimizer:
        _running.pop().end()


def _check_not_replaced(optimizer: Optimizer) -> None:
    if any(REPLACED in vars(p) for group in optimizer.param_groups for p in group["params"]):
        raise refusal(
            type(optimizer).__name__,
            "it holds parameters that fully_shard has replaced since, and would train nothing",
            "Make the optimizer after calling fully_shard",
        )


class _Step:
    def __init__(self, optimizer: Optimizer, syncs: Sequence[GradientSync]) -> None:
        self.optimizer, self.syncs = optimizer, syncs
        self.has_closure = self.is_in_closure = False
        self.local: LocalStep | None = None
        self._stores = {(store := Store.of(s.layout)): store.is_stepping for s in syncs}

    def through(self, closure: Callable[[], Any]) -> Any:
        self.end()
        self.is_in_closure = True
        try:
            loss = closure()
        finally:
            self.is_in_closure = False
        self.check()
        self.begin()
        return loss

    def begin(self) -> None:
        for store in self._stores:
            store.is_stepping = True
        if is_elementwise(self.optimizer):
            self.local = LocalStep(self.optimizer)
        elif eight_bit.is_of_bitsandbytes(self.optimizer):
            eight_bit.shard_state(self.optimizer)

    def end(self) -> None:
        if self.local is not None:
            self.local.end()
            self.local = None
        with without_subclass_functions():
            gradients = [p.grad for group in self.optimizer.param_groups for p in group["params"]]
        memories = [gradient.memory for gradient in gradients if type(gradient) is ShardedTensor]
        for store, was_stepping in self._stores.items():
            store.is_stepping = was_stepping
            store.keep_for_a_moment(memories)

    @torch.no_grad()
    def check(self) -> None:
        """Collective over the stage."""
        for sync in self.syncs:
            if sync.layout.data.size() == 1:
                continue
            if is_in_backward():
                raise early_step(type(self.optimizer).__name__)
            with without_subclass_functions():
                if self._has_pending(sync):
                    reduce_gradients(sync.model)
                    self._has_pending(sync)

    def _has_pending(self, sync: GradientSync) -> bool:
        """If no rank has, this also compares them."""
        model, layout, store = sync.model, sync.layout, Store.of(sync.layout)
        store.copies.clear()
        if (fault := store.take_fault()) is not None:
            layout.channel.fail(type(model).__name__, fault)
        groups = self.optimizer.param_groups
        held = [p for group in groups for p in group["params"] if id(p) in sync.parameter_ids]
        sharded = [p for p in held if type(p) is ShardedTensor]
        dense = [p for p in held if type(p) is not ShardedTensor]
        is_pending = any(experts.state_of(p.grad)[0] for p in sharded) or any(
            p.grad is not None and not was_reduced(p.grad) for p in dense
        )
        changed = (p.grad for p in dense if p.grad is not None and not is_reduced(p.grad))
        norms = _norms([] if is_pending else [*dense, *changed])
        settings = stamp_of([_settings(group) for group in groups])
        stamps = [(p.stamp, getattr(p.grad, "stamp", 0)) for p in sharded]
        digests = hash((settings, stamp_of(norms), *stamps)), agreement.digest(store)
        (is_pending,), (are_alike, young) = on_any_rank(
            model, layout, _STAGE, [is_pending], digests
        )
        if not is_pending:
            if not are_alike:
                self._find_the_difference(sync, sharded)
            state = (v for p in sharded for v in self.optimizer.state.get(p, {}).values())
            agreement.settle(store, young, itertools.chain(state, model.parameters()))
        return bool(is_pending)

    def _find_the_difference(self, sync: GradientSync, sharded: Sequence[Tensor]) -> None:
        """Ranks may step different dense parameters, as under ZeroRedundancyOptimizer."""
        layout, store = sync.layout, Store.of(sync.layout)
        names = {id(p): name for name, p in shared_parameters(sync.model).items()}
        stepped = gather_objects([names[id(p)] for p in sharded], layout.data)
        if any(theirs != stepped[0] for theirs in stepped):
            raise refusal(
                type(self.optimizer).__name__,
                "the ranks step different experts' weights, of which each holds only a part",
                "Give epweave.expert_parameters(model) to an ordinary optimizer on every rank, "
                "which is sharded already, or use epweave.fully_shard",
            )
        agreement.reconcile(store, [t for p in sharded for t in (p, p.grad) if t is not None])
        everyone = gather_objects(dict(self._exact(names)), layout.data)
        for key in dict.fromkeys(key for theirs in everyone for key in theirs):
            if len({theirs[key] for theirs in everyone if key in theirs}) > 1:
                raise _parting(*key)

    def _exact(self, names: dict[int, str]) -> Iterator[tuple[tuple[str, str, bool], Any]]:
        for group in self.optimizer.param_groups:
            for parameter in (p for p in group["params"] if id(p) in names):
                name, is_sharded = names[id(parameter)], type(parameter) is ShardedTensor
                yield (name, "weight", is_sharded), _bits(parameter)
                yield (name, "gradient", False), _bits(parameter.grad)
                yield (name, "optimizer's setting", False), stamp_of(_settings(group))


def _parting(name: str, what: str, is_sharded: bool) -> ExpertParallelError:
    if is_sharded:
        return different_weights(f"`{name}`")
    cause = f"its {what} differs between the ranks, so this step would give each another model"
    return refusal(f"`{name}`", cause, _REMEDIES[what])


def _settings(group: dict[str, Any]) -> list[Any]:
    numbers = int | float | tuple | Tensor
    return [value for key, value in group.items() if isinstance(value, numbers) and key != "params"]


def _is_plain(tensor: Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not tensor.is_meta
    return type(tensor.data) is Tensor and is_strided and tensor.is_floating_point()


def _norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One fused pass over the dense tensors, as a fingerprint."""
    alike: dict[Any, list[Tensor]] = {}
    for tensor in filter(_is_plain, tensors):
        alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return [
        torch.stack(norms_of(each, 2, torch.promote_types(dtype, torch.float32)))
        for (_, dtype), each in alike.items()
    ]


def _bits(tensor: Any) -> Any:
    if type(tensor) is ShardedTensor:
        return tensor.stamp
    return None if tensor is None else _is_plain(tensor) and checksums([tensor])[0]
