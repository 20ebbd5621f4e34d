"""Makes gradients those of one process by the time that `backward()` returns."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import is_in_backward
from .._compat.training import gradient_hooks
from .._guards.replica_checks import ReplicaChecks
from .._parallel_model import GRADIENTS, ParallelModel, sharded_parameters
from .averaging import mark_reduced
from .backward_end import at_end_of_backward, forget_failed_passes
from .ddp import DdpWatch
from .overflow import all_finite, spoil
from .reduction import reduce_what_is_left

_numbers = itertools.count()


def reduce_gradients(model: nn.Module) -> None:
    """Does what `backward()` has left, if anything. Every rank calls this.

    That is gradients which were assigned, deferred by `no_sync`, or outside the module that was
    given to `parallelize`. One stays None only if it is None on every rank that could add to it.
    """
    parallel = ParallelModel.of(model)
    # Another expert group may have more batches to accumulate, each of which needs this one.
    while reduce_what_is_left(model, parallel, in_backward=False):
        pass
    if parallel.layout.pipelined:  # The stages do not meet at the end of a backward pass.
        trained = [p for p in sharded_parameters(model).values() if p.requires_grad]
        finite = all_finite(p.grad for p in trained if p.grad is not None)
        if not all(parallel.layout.from_everyone(finite)):
            spoil(trained)


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Backward passes inside this leave each rank's gradients unaveraged, as in DDP's `no_sync`.

    The next one outside it, or `reduce_gradients`, averages all that has accumulated.
    """
    ParallelModel.of(model)
    with contextlib.ExitStack() as stack:
        for sync in GradientSync.all_in(model):
            stack.callback(setattr, sync, "deferred", sync.deferred)
            sync.deferred = True
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                stack.enter_context(module.no_sync())
        yield


class GradientSync:
    """Hears of a backward pass from the exchanges and the parameters, and reduces at its end."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parallel = ParallelModel.of(model)
        self.deferred = False
        self.take_unused: Callable[[], set[int]] = set  # See `reduce_what_is_left`.
        self._number = next(_numbers)
        self._ddp = DdpWatch()
        self._in_forward = False

    @classmethod
    def install(cls, model: nn.Module) -> None:
        sync = vars(model)[GRADIENTS] = cls(model)
        model.register_forward_pre_hook(sync._before_forward)
        # Wrappers such as PEFT's call `forward` itself, and pass the model's hooks by.
        boundaries = filter(None, (vars(module).get("_ep_boundary") for module in model.modules()))
        for boundary in itertools.islice(boundaries, 1):
            boundary.on_entry.append(sync._before_first_block)
        for expert_set in sync.parallel.sets:
            expert_set.before_backward.append(sync.note_backward)
        sync._hook_parameters()

    @classmethod
    def all_in(cls, model: nn.Module) -> list[GradientSync]:
        return [vars(module)[GRADIENTS] for module in model.modules() if GRADIENTS in vars(module)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _number=next(_numbers), deferred=False)

    def note_backward(self) -> None:
        at_end_of_backward(self._number, self._finish)

    @torch.compiler.disable
    def _before_forward(self, *_: Any) -> None:
        self._in_forward = True
        if torch.is_grad_enabled():
            self._prepare()

    def _before_first_block(self) -> None:
        was_told, self._in_forward = self._in_forward, False
        # Reentrant checkpointing turns gradients off here.
        if not was_told and (self.model.training or torch.is_grad_enabled()):
            self._prepare()

    def _prepare(self) -> None:
        if not is_in_backward():
            forget_failed_passes()
            self._ddp.note_forward()
            self._hook_parameters()

    def _hook_parameters(self) -> None:
        """Again for each pass: adapters, FSDP2 and unfreezing all bring new ones."""
        hook = _Accumulated(self)
        for parameter in sharded_parameters(self.model).values():
            trains = parameter.requires_grad and parameter.is_leaf
            if trains and hook not in gradient_hooks(parameter):
                parameter.register_post_accumulate_grad_hook(hook)

    def _finish(self) -> None:
        if self._ddp.defers:
            return
        if self._ddp.broadcasts_buffers:
            ReplicaChecks.of(self.model).buffers_follow_rank_0 = True
        by_ddp, is_done = self._ddp.note_backward()
        if not self.deferred:
            skipped = set(map(id, by_ddp))
            reduce_what_is_left(
                self.model,
                self.parallel,
                in_backward=True,
                skipped=skipped,
                unused=self.take_unused(),
            )
        for parameter in by_ddp if is_done else ():
            if parameter.grad is not None:
                mark_reduced(parameter.grad)


class _Accumulated:
    """Holds its target weakly, since the collector cannot see a cycle through autograd."""

    def __init__(self, sync: GradientSync) -> None:
        self.sync = weakref.ref(sync)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Accumulated) and other.sync is self.sync

    def __hash__(self) -> int:
        return id(self.sync)

    def __call__(self, _: Tensor) -> None:
        if (sync := self.sync()) is not None:
            sync.note_backward()
