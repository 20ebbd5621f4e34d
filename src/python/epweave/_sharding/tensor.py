"""A tensor that has its whole shape on every rank, and holds only this rank's part."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._compat import subclass
from .._compat.torch import without_subclass_functions
from .._errors import refusal
from . import aliases, chunks
from .packed import Packed
from .partition import Partition, Window, view_of
from .reading import Value, wholes
from .stamps import stamp_of
from .store import Memory, Store


class ShardedTensor(Tensor):
    """An expert's weight, or a gradient, optimizer state or other value made from one.

    Any operation gives what it would on the whole tensor. It runs on the parts if it can, and
    otherwise on a gathered copy. `operations.py` has the rules.
    """

    memory: Memory
    window: Window | None  # Where it lies in the memory's whole tensor. None if it is all of it.

    # What the layers above do for this class, which they put here.
    dispatch: ClassVar[Callable[..., Any]]
    intercept: ClassVar[Callable[[Any], Callable[..., Any] | None]]
    local_part: ClassVar[Callable[[ShardedTensor], Tensor]]
    on_new_optimizer: ClassVar[Callable[[Any], None] | None] = None

    @staticmethod
    def __new__(cls, memory: Any, window: Any = None, **options: Any) -> ShardedTensor:
        if isinstance(memory, Tensor):  # Libraries write `type(parameter)(data, requires_grad)`.
            options |= {} if window is None else {"requires_grad": window}
            return nn.Parameter(memory, **options)  # type: ignore[return-value]
        size, stride, offset = window or (memory.shape, None, None)
        self: ShardedTensor = subclass.make_wrapper(cls, size, stride, offset, memory.stored)
        self.memory, self.window = memory, window
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def from_part(
        cls, local: Tensor, shape: Sequence[int], partition: Partition, stamp: int
    ) -> ShardedTensor:
        return cls(Memory(local.contiguous(), shape, partition, stamp))

    @classmethod
    def from_whole(
        cls, whole: Tensor, partition: Partition, stamp: int | None = None
    ) -> ShardedTensor:
        """Copies this rank's part. Every rank must give the same values."""
        whole = whole.detach()
        part = partition.cut(whole, partition.holder).clone(memory_format=torch.contiguous_format)
        return cls.from_part(part, whole.shape, partition, stamp or stamp_of(whole))

    def to_local(self) -> Tensor:
        """This rank's part, as a plain tensor that shares its memory. It may have no elements.

        Of a quantised weight it is a copy, which cannot be written to.
        """
        if self.partition is None:
            raise refusal(
                "to_local",
                "this view cuts across the experts, so no part of it is in one piece",
                "Take the view of `to_local()`",
            )
        self.memory.refresh()
        if is_packed(self):
            with torch.inference_mode():
                return self.part
        self.memory.recipe = None  # The caller may write to it.
        return type(self).local_part(self)

    def note_loading(self) -> None:
        """Every rank is about to fill its part from one checkpoint."""
        store = self.memory.partition.store
        store.loads += 1
        self.memory.refresh()
        self.memory.begin_write()
        self.memory.end_write(stamp_of(("loaded", store.loads)))

    def full_tensor(self) -> Tensor:
        """A plain copy of the whole, outside autograd. One rank can call this alone."""
        return wholes([(self.memory, self.window)])[0]

    @property
    def partition(self) -> Partition | None:
        """None for a view that is not made of views of the ranks' parts."""
        if self.window is None:
            return self.memory.partition
        view = view_of(self.memory.partition, self.memory.shape, self.window)
        return view and view.partition

    @property
    def part(self) -> Tensor:
        """`to_local()` for the runtime's own use, outside autograd."""
        memory = self.memory
        if self.window is None:
            return memory.local
        window = self.value.window_of(memory.partition.holder)
        return window.on(memory.local) if window else memory.local.new_empty(0)

    @property
    def value(self) -> Value:
        return Value.of(self.memory, self.window)

    @property
    def stamp(self) -> int:
        return self.memory.stamp if self.window is None else hash((self.memory.stamp, self.window))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            if (special := cls.intercept(func)) is not None:
                return special(func, args, kwargs or {})
            return func(*args, **kwargs) if kwargs else func(*args)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            return cls.dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        with without_subclass_functions():
            return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        partition = self.partition
        if partition is None or new.shape != self.shape:
            raise refusal(
                "a sharded tensor",
                f"its `.data` of the shape {tuple(self.shape)} is given one of {tuple(new.shape)}",
                "Resize the experts before calling parallelize",
            )
        self.memory.check_may_change()
        self.share_with(new, partition)

    def share_with(self, new: Tensor, partition: Partition) -> None:
        """Acts from now on as if it had the memory of `new`, and is held as `partition` says."""
        if isinstance(new, ShardedTensor) and (new.window or new.memory.partition is not partition):
            new = aliases.shared_whole(new.memory, new.window)
        self.rebind(held_as(new, partition))
        if not isinstance(new, ShardedTensor):
            aliases.share(self.memory, new.data, self.memory.stamp)  # Which came from its values.

    def rebind(self, new: ShardedTensor) -> None:
        """Stays the same object to autograd and optimizers, and shares the memory of `new`."""
        with without_subclass_functions():
            Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.memory, self.window = new.memory, None

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        optimizer, hook = subclass.optimizer_being_built(), type(self).on_new_optimizer
        if optimizer is not None and hook is not None:
            hook(optimizer)
        with without_subclass_functions():
            return super().is_leaf

    # What leaves torch gets the whole.

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # A write would not reach the ranks' parts.
        return array

    def __float__(self) -> float:
        return float(self.full_tensor())  # As `torch.tensor` asks for it, with dispatch off.

    def __dlpack__(self, **options: Any) -> Any:
        return aliases.shared_whole(self.memory, self.window).__dlpack__(**options)

    def apply_(self, function: Callable[..., Any]) -> Tensor:
        return self.copy_(self.full_tensor().apply_(function))

    def share_memory_(self) -> ShardedTensor:
        self.memory.local.share_memory_()
        return self

    def data_ptr(self) -> int:
        # torch's own code knows that a wrapper has no memory.
        return 0 if subclass.is_called_by("torch") else self.lent_copy(self.device).data_ptr()

    def untyped_storage(self) -> Any:
        if subclass.is_called_by("torch"):
            with without_subclass_functions():
                return super().untyped_storage()
        # Savers ask this of every tensor at once, to find ties, and a device has no room for all.
        return self.lent_copy(
            self.device if self.is_meta else torch.device("cpu")
        ).untyped_storage()

    def lent_copy(self, device: torch.device) -> Tensor:
        """The whole, at an address that lasts as long as this object and its value do."""
        memory, store = self.memory, self.memory.partition.store
        if store.is_stepping:
            raise refusal(
                "the optimizer",
                "it takes the address of an expert's tensor, of which this rank has only a part",
                "Use an optimizer that is made of torch operations, such as AdamW(fused=True)",
            )
        memory.refresh()
        lent = memory.pointed and memory.pointed()
        if lent is None or lent.tensor.device != device:
            lent = Copy(store, wholes([(memory, None)], device)[0])
            memory.pointed = weakref.ref(lent)
        if isinstance(self, nn.Parameter):  # It lives on, so the copy is let go at the next step.
            store.copies[id(lent)] = lent
        else:
            vars(self)["lent"] = lent
        whole: Tensor = lent.tensor
        return self.window.on(whole) if self.window else whole

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor on the CPU, since a pickler keeps all that it has been given."""
        device = self.device if self.is_meta else torch.device("cpu")
        (whole,) = wholes([(self.memory, self.window)], device)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(whole, self.requires_grad).__reduce_ex__(protocol)
        return whole.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        own = ("memory", "window", "lent", "_ep_sides")
        vars(twin).update({k: copy.copy(v) for k, v in vars(self).items() if k not in own})
        if not isinstance(self, nn.Parameter) and self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        memo[id(self)] = twin
        return twin

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        """Without the values, so that printing one never waits for another rank."""
        held = "" if self.partition is None else f", local={tuple(self.part.shape)}"
        return f"ShardedTensor(shape={tuple(self.shape)}{held}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.dim() else format(self.item(), spec)

    # For torch.distributed.checkpoint.

    def __create_write_items__(self, key: str, _: Any) -> list[Any]:
        self.memory.refresh()
        return chunks.write_items(key, self.shape, self.partition, self.memory.local)

    def __create_chunk_list__(self) -> list[Any]:
        """Only loading asks for this, and then fills the chunks."""
        self.note_loading()
        return chunks.to_fill(self.shape, self.partition)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        if self.partition is None:
            return self.full_tensor()
        return chunks.at(index.offset, self.shape, self.partition, self.part)


def held_as(value: Tensor, partition: Partition) -> ShardedTensor:
    """`value` itself if it is held like that already."""
    if type(value) is not ShardedTensor:
        return ShardedTensor.from_whole(value, partition)
    if value.window is None and value.memory.partition is partition:
        return value
    return ShardedTensor.from_whole(value.full_tensor(), partition, value.stamp)


def is_packed(tensor: Tensor) -> bool:
    """Whether it is sharded, and its parts are kept quantised."""
    return type(tensor) is ShardedTensor and isinstance(tensor.memory.stored, Packed)


class Copy:
    """The whole of a sharded tensor, for code that asks for its address.

    A write to it reaches no rank's part, so it is an error when it is found.
    """

    def __init__(self, store: Store, tensor: Tensor) -> None:
        self.tensor, self._store, self._stamp = tensor, store, stamp_of(tensor)
        store.new_copies.add(self)

    def __del__(self) -> None:
        self.check()

    def check(self) -> None:
        before, self._stamp = self._stamp, stamp_of(self.tensor)
        if before != self._stamp:
            self._store.fault = refusal(
                f"a sharded tensor of the shape {tuple(self.tensor.shape)}",
                "it was written to through its address, and no rank has that memory",
                "Write to it with torch operations, such as copy_",
            )


subclass.allow_foreach(ShardedTensor)
