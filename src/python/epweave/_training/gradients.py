"""Makes gradients those of one process by the time that `backward()` returns."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._compat.torch import is_in_backward, pytree, without_subclass_functions
from .._compat.training import gradient_hooks
from .._errors import refusal
from .._parallel_model import GRADIENTS, ParallelModel, shared_parameters
from .._sharding import foreach
from .._sharding.aliases import update_aliases
from .._sharding.store import Store
from .._sharding.tensor import ShardedTensor
from . import experts
from .averaging import mark_reduced, unmark
from .backward_end import Work, at_end_of_backward
from .ddp import DdpWatch
from .overflow import all_finite, spoil
from .reduction import finish_in_the_group, on_any_rank, reduce_what_is_left

_numbers = itertools.count()
_syncs: weakref.WeakSet[GradientSync] = weakref.WeakSet()


def reduce_gradients(model: nn.Module) -> None:
    """Does what `backward()` has left, if anything. Every rank calls this.

    That is gradients which were assigned, deferred by `no_sync`, or outside the module that was
    given to `parallelize`. One stays None only if it is None on every rank that could add to it.
    """
    parallel = ParallelModel.of(model)
    parallel.adopt()
    # Another expert group may have more batches to accumulate, each of which needs this one.
    while reduce_what_is_left(model, parallel.layout, in_backward=False):
        pass
    update_aliases()
    if parallel.layout.pipelined:  # The stages do not meet at the end of a backward pass.
        trained = [p for p in shared_parameters(model).values() if p.requires_grad]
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

    before_forward: ClassVar[list[Callable[[], None]]] = []

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parallel = ParallelModel.of(model)
        self.layout = self.parallel.layout
        self.parameter_ids: set[int] = set()
        self.deferred = False
        self.fsdp: Any = None  # From `fully_shard`.
        self._number = next(_numbers)
        self._ddp = DdpWatch()
        self._in_forward = False
        self._has_exchanged = False  # In this backward pass. The whole expert group is then in it.
        _syncs.add(self)

    @classmethod
    def install(cls, model: nn.Module) -> None:
        sync = vars(model)[GRADIENTS] = cls(model)
        model.register_forward_pre_hook(sync._before_forward)
        model.register_state_dict_pre_hook(update_aliases)
        # Wrappers such as PEFT's call `forward` itself, and pass the model's hooks by.
        boundaries = filter(None, (vars(module).get("_ep_boundary") for module in model.modules()))
        for boundary in itertools.islice(boundaries, 1):
            boundary.on_entry.append(sync._before_first_block)
        for expert_set in sync.parallel.sets:
            expert_set.before_backward.append(sync._note_exchange)
        sync.hook_parameters()

    @classmethod
    def all_in(cls, model: nn.Module) -> list[GradientSync]:
        return [vars(module)[GRADIENTS] for module in model.modules() if GRADIENTS in vars(module)]

    @classmethod
    def holding(cls, parameters: set[int]) -> list[GradientSync]:
        """Those of the models that have any of these parameters, in one order on all ranks."""
        syncs = sorted(_syncs, key=lambda sync: sync._number)
        # Since its last forward pass, a model may have got parameters, or freed some whose ids
        # others have now.
        are_known = any(parameters <= sync.parameter_ids for sync in syncs)
        for sync in syncs:
            if not are_known or not parameters.isdisjoint(sync.parameter_ids):
                sync.parameter_ids = set(map(id, shared_parameters(sync.model).values()))
        return [sync for sync in syncs if not parameters.isdisjoint(sync.parameter_ids)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _number=next(_numbers), deferred=False, parameter_ids=set())
        _syncs.add(self)

    def note_backward(self) -> None:
        is_first = at_end_of_backward(self._number, Work(self._finish, self._abandon))
        if is_first:
            update_aliases()
        if is_first and self.fsdp is not None:
            self.fsdp.before_backward()

    def _note_exchange(self) -> None:
        self._has_exchanged = True
        self.note_backward()

    def _abandon(self) -> None:
        self._has_exchanged = False
        cause = "its backward pass has raised an error, such as a lack of memory"
        remedy = "Look for the error in that rank's log. The weights are as before the step"
        self.layout.channel.abandon("", refusal(type(self.model).__name__, cause, remedy))

    @torch.compiler.disable
    def _before_forward(self, *_: Any) -> None:
        self._in_forward = True
        update_aliases()
        if torch.is_grad_enabled():
            self._prepare()

    def _before_first_block(self) -> None:
        was_told, self._in_forward = self._in_forward, False
        if (fault := Store.of(self.layout).take_fault()) is not None:
            raise fault
        # Reentrant checkpointing turns gradients off here.
        if not was_told and (self.model.training or torch.is_grad_enabled()):
            self._prepare()

    def _prepare(self) -> None:
        if not is_in_backward():
            for step in GradientSync.before_forward:
                step()
            self._ddp.note_forward()
            self.parallel.adopt()
            if torch.is_grad_enabled():  # One rank may make any other pass alone.
                self.parallel.rehome()
            self.hook_parameters()

    def hook_parameters(self) -> None:
        """Again for each pass: adapters, FSDP2 and unfreezing all bring new ones."""
        hook, parameters = _Accumulated(self), shared_parameters(self.model).values()
        self.parameter_ids = set(map(id, parameters))
        with without_subclass_functions():
            for parameter in parameters:
                trains = parameter.requires_grad and parameter.grad_fn is None
                if trains and hook not in gradient_hooks(parameter)[1].values():
                    parameter.register_post_accumulate_grad_hook(hook)
                    if isinstance(parameter, ShardedTensor):
                        experts.watch(parameter)

    def _finish(self) -> None:
        if self.fsdp is not None:
            self.fsdp.after_backward()
        has_exchanged, self._has_exchanged = self._has_exchanged, False
        if has_exchanged and self.fsdp is None and (self.deferred or self._ddp.defers):
            finish_in_the_group(self.model, self.layout)
        if not self._ddp.defers:
            self._reduce()
        update_aliases()

    def _reduce(self) -> None:
        by_ddp, is_done = self._ddp.note_backward()
        if not self.deferred:
            reduce_what_is_left(
                self.model,
                self.layout,
                in_backward=True,
                skipped=set(map(id, by_ddp)),
                unused=set() if self.fsdp is None else self.fsdp.take_unused(),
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

    def __call__(self, parameter: Tensor) -> None:
        with without_subclass_functions():
            gradient = parameter.grad
        if type(parameter) is ShardedTensor:
            experts.note_arrival(parameter, gradient)
        elif gradient is not None:
            unmark(gradient)
        if (sync := self.sync()) is not None:
            sync.note_backward()


def _exchanges_of(inputs: Sequence[Any]) -> tuple[list[GradientSync], list[Tensor]]:
    """The models that have these sharded parameters, and a leaf behind each exchange with them.

    An expert's owner needs the gradients of every rank's rows, so all must go back as far.
    """
    asked = {id(tensor) for tensor in inputs if type(tensor) is ShardedTensor}
    syncs = GradientSync.holding(asked) if asked else []
    sets = [s for sync in syncs for s in sync.parallel.sets]
    sets = [s for s in sets if not asked.isdisjoint(map(id, s.weights.module.parameters()))]
    return syncs, [leaf for each in sets for leaf in each.leaves.values()]


def _autograd_backward(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if inputs := kwargs.get("inputs"):
        kwargs = kwargs | {"inputs": (*inputs, *_exchanges_of(inputs)[1])}
    return function(*args, **kwargs)


def _autograd_grad(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`torch.autograd.grad`, which finds only this rank's listed experts in the graph."""
    inputs = pytree.tree_leaves(args[1])
    places = [at for at, t in enumerate(inputs) if type(t) is ShardedTensor and t.grad_fn is None]
    syncs, leaves = _exchanges_of(inputs)
    if not syncs or is_in_backward() or not all(isinstance(x, Tensor) for x in args[0]):
        return function(*args, **kwargs)
    lenient = kwargs | {"allow_unused": True, "materialize_grads": False}
    results = list(function(args[0], (*inputs, *leaves), *args[2:], **lenient))[: len(inputs)]
    for sync in syncs:
        own = [at for at in places if id(inputs[at]) in sync.parameter_ids]
        for at in own:
            experts.note_arrival(inputs[at], results[at])
        flags = [flag for at in own for flag in experts.state_of(results[at])]
        flags, _ = on_any_rank(sync.model, sync.layout, "torch.autograd.grad", flags, ())
        due = {at: flags[2 * n + 1] for n, at in enumerate(own) if flags[2 * n]}
        given = [(inputs[at], results[at], has_sides) for at, has_sides in due.items()]
        with torch.no_grad():
            for at, gradient in zip(due, experts.finished(sync.layout, given), strict=True):
                results[at] = gradient
    if kwargs.get("materialize_grads"):
        return tuple(
            torch.zeros_like(x) if g is None else g for x, g in zip(inputs, results, strict=True)
        )
    if not kwargs.get("allow_unused") and any(gradient is None for gradient in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. "
            "Set allow_unused=True if this is the desired behavior."
        )
    return tuple(results)


foreach.SPECIAL[torch.autograd.backward] = _autograd_backward
foreach.SPECIAL[torch.autograd.grad] = _autograd_grad
