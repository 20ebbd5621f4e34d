"""How the experts' own code gets plain tensors, and how their gradients get back."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import subclass
from .._compat.torch import own_buffers, own_parameters, without_subclass_functions
from .._errors import refusal
from . import foreach, operations
from .aliases import share_if_used
from .packed import Packed, Piece
from .partition import Partition
from .store import Memory
from .tensor import ShardedTensor, is_packed

__all__ = ["operations"]  # Importing it gives the class its rules.

DIVIDED = "_ep_divided"  # On a module: by key, the dimension along which FSDP2 splits its rows.
LINKS = "_ep_links"  # On a module: by key, what FSDP2 manages in place of its sharded parameters.
SCALES = "quant_state"  # On the weight of one of bitsandbytes' layers.
_CLASS = "_ep_class"  # On a sharded parameter: the subclass of Parameter that it was.
_SHARDED = "_ep_sharded"  # On a module: the keys of its sharded parameters.
_OURS = ("memory", "window", _CLASS)


class Entry(NamedTuple):
    """Where a tensor is registered."""

    module: nn.Module
    key: str

    @property
    def table(self) -> dict[str, Any]:
        parameters = own_parameters(self.module)
        return parameters if self.key in parameters else own_buffers(self.module)

    @property
    def tensor(self) -> Any:
        return self.table[self.key]

    @property
    def parameter(self) -> Any:
        return own_parameters(self.module).get(self.key)

    @property
    def was_sharded(self) -> bool:
        """A plain parameter there is then someone else's, as from `functional_call`."""
        return self.key in vars(self.module).get(_SHARDED, ())

    @property
    def divided_along(self) -> int | None:
        dim: int | None = vars(self.module).get(DIVIDED, {}).get(self.key)
        return dim

    def is_misplaced(self, partition: Partition) -> bool:
        """As one is that comes from another expert, or from before `rebalance`."""
        tensor = self.tensor
        if type(tensor) is not ShardedTensor or self.divided_along is not None:
            return False
        return tensor.window is not None or tensor.memory.partition is not partition

    def note_sharded(self) -> None:
        vars(self.module).setdefault(_SHARDED, set()).add(self.key)

    def like_local(self, values: Tensor) -> Tensor:
        """`values` as a frozen parameter of the class that this one had before it was sharded."""
        state = vars(self.tensor)
        made: Tensor = nn.Parameter(values, False)
        if _CLASS in state:
            made = subclass.as_instance_of(state[_CLASS], values)
            vars(made).update({key: value for key, value in state.items() if key not in _OURS})
        if (scales := state.get(SCALES)) is not None:
            # A copy, since bitsandbytes also notes in it how it has rearranged `values`.
            vars(made)[SCALES] = own = copy.copy(scales)
            is_here = self.tensor.partition.own is not None
            own.absmax = scales.absmax.part if is_here else scales.absmax.full_tensor()
        return made


def shard_in_place(parameter: Tensor, partition: Partition, stamp: int | None = None) -> None:
    """The object stays, for the sake of ties, optimizers and whatever else refers to it."""
    _unshared()  # Not for the first time in a backward pass.
    if nn.Parameter in type(parameter).__mro__[1:]:
        vars(parameter)[_CLASS] = type(parameter)
    if (scales := vars(parameter).get(SCALES)) is not None:
        scales.absmax = ShardedTensor.from_whole(scales.absmax, partition)
    with without_subclass_functions():
        sharded = ShardedTensor.from_whole(parameter, partition, stamp)
        share_if_used(sharded.memory, parameter)
        sharded.grad = parameter.grad
        subclass.become(parameter, sharded.requires_grad_(parameter.requires_grad))


def pack_in_place(parameter: ShardedTensor, pieces: Iterable[Piece], device: torch.device) -> None:
    """Gives one without values a part that stays quantised. Its stamp stays as it is."""
    old, device = parameter.memory, torch.empty(0, device=device).device
    packed = Packed(tuple(pieces), tuple(old.stored.shape), parameter.dtype, device)
    with without_subclass_functions():
        new = ShardedTensor(Memory(packed, old.shape, old.partition, old.stamp))
        subclass.become(parameter, new.requires_grad_(parameter.requires_grad))


def is_quantized(parameter: Tensor) -> bool:
    return is_packed(parameter) or SCALES in vars(parameter)


def local_rows(entry: Entry, partition: Partition, scale: float) -> Tensor:
    """This rank's experts' part of an entry's tensor, plain.

    A gradient for it should sum over the expert group's batches. `scale` makes it their mean.
    """
    tensor, link = entry.tensor, vars(entry.module).get(LINKS, {}).get(entry.key)
    is_own = type(tensor) is ShardedTensor and not entry.is_misplaced(partition)
    with without_subclass_functions():
        if tensor.requires_grad and torch.is_grad_enabled():
            if not is_own or tensor.grad_fn is not None:  # Only some ranks would go back to it.
                raise refusal(
                    f"`{entry.key}` of {type(entry.module).__name__}",
                    "a tensor that needs a gradient stands in for this sharded weight",
                    "Give it its values with copy_, or compute them in a parametrization",
                )
            rows: Tensor = _Rows.apply(link.unsharded if link else tensor, scale)
            return rows
        if is_own:
            return entry.like_local(link.unsharded.detach() if link else tensor.part)
    # A buffer, a new adapter, or from `functional_call`.
    whole = tensor.full_tensor() if type(tensor) is ShardedTensor else tensor.detach()
    part = partition.cut(whole, partition.holder)
    return nn.Parameter(part, False) if isinstance(tensor, nn.Parameter) else part


@contextlib.contextmanager
def replaced(entries: Sequence[Entry], tensors: Sequence[Any]) -> Iterator[None]:
    """The modules have these tensors for a while."""
    modules = dict.fromkeys(entry.module for entry in entries)
    saved = [(table, dict(table)) for m in modules for table in (own_parameters(m), own_buffers(m))]
    names = {id(table): [*before] for table, before in saved}
    undo = [(entry.table, entry.key, entry.tensor) for entry in entries]
    for (table, key, _), tensor in zip(undo, tensors, strict=True):
        table[key] = tensor
    try:
        yield
    finally:
        for table, before in saved:
            if [*table] != names[id(table)]:  # A parametrization has come and gone.
                table.clear()
                table.update(before)
        for table, key, tensor in undo:
            table[key] = tensor


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.scale, ctx.about = scale, None
        if type(tensor) is not ShardedTensor:
            return tensor.detach()
        partition = tensor.partition
        assert partition is not None
        stamp = hash((tensor.stamp, partition.store.layout.channel.exchanges))
        ctx.about = tensor.shape, partition, stamp
        return tensor.part.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        # Autograd may keep this as the parameter's `.grad`, so nothing else may have its memory.
        is_own = gradient.layout == torch.strided and gradient.is_contiguous()
        is_own = is_own and gradient.untyped_storage().nbytes() == gradient.nbytes
        if is_own and _references(gradient) in _unshared():
            part = gradient.detach() if ctx.scale == 1 else gradient.detach().mul_(ctx.scale)
        else:
            part = torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device)
            torch.mul(gradient.detach().to_dense(), ctx.scale, out=part)
        if ctx.about is None:
            return part, None
        sharded = ShardedTensor.from_part(part, *ctx.about)
        sharded.memory.is_mean = True
        return sharded, None


def _references(tensor: Tensor) -> tuple[int, ...]:
    base = subclass.base_of(tensor)
    return (
        *map(sys.getrefcount, (tensor, base)),
        *subclass.users_of(tensor),
        *subclass.users_of(base),
    )


@functools.cache
def _unshared() -> set[tuple[int, ...]]:
    """How many references a fresh gradient has in a backward function, or a view of one."""
    found = set()

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor) -> Tensor:
            return tensor.detach()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> None:
            found.add(_references(gradient))

    hidden = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), hidden:
        leaf = torch.ones(2, 1, device="cpu", requires_grad=True)
        (Probe.apply(leaf) * 2).sum().backward()
        (Probe.apply(leaf).t() * 2).sum().backward()
    return found


def _to_local(tensor: ShardedTensor) -> Tensor:
    with without_subclass_functions():
        if tensor.requires_grad and torch.is_grad_enabled():
            rows: Tensor = _Rows.apply(tensor, 1)
            return rows
        return tensor.part.detach()


ShardedTensor.local_part = staticmethod(_to_local)
ShardedTensor.intercept = staticmethod(foreach.interception)
