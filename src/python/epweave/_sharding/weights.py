"""What it means to shard a set of experts, apart from how tokens reach them.

Parameters become sharded tensors, and stay where they are. Buffers and attributes stay whole.
"""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._compat.torch import version_of, without_subclass_functions
from .._errors import ExpertParallelError, refusal
from .._ranks.placement import Placement
from .agreement import reconcile
from .aliases import refresh_all
from .execution import copies_of
from .local import Entry, local_rows, replaced, shard_in_place
from .partition import Partition, runs_of
from .stamps import stamp_of
from .store import Store
from .tensor import ShardedTensor, is_packed


class LocalShard(NamedTuple):
    """A tensor of some experts, and how it is laid out."""

    name: str  # Relative to the set's module.
    tensor: Tensor  # Of the whole shape.
    experts: tuple[int, ...]  # Those that this rank has rows for, or the one that it belongs to.
    # For a stack, in which expert e has rows [e * rows, (e + 1) * rows). None for one expert's own.
    full_shape: tuple[int, ...] | None = None
    rows: int = 1
    # As in LoRA's second factor: of n experts, e has the `rows` columns e, e + n, e + 2n...
    interleaved: bool = False
    entry: Any = None  # An `Entry`.

    def by_expert(self, tensor: Tensor) -> Tensor:
        """A view with experts on dimension 0, of anything laid out as the slice or the whole."""
        if self.interleaved:
            return tensor.unflatten(1, (self.rows, -1)).movedim(2, 0)
        return tensor.unflatten(0, (-1, self.rows))

    def from_experts(self, parts: Sequence[Tensor]) -> Tensor:
        """Undoes `by_expert` and `unbind`."""
        if self.interleaved:
            return torch.stack(list(parts), 2).flatten(1)
        return torch.cat(list(parts))

    def partition(self, placement: Placement, store: Store) -> Partition:
        """Over the expert group."""
        ranks, shape = store.layout.channel.ranks, self.full_shape
        if shape is None:
            owner = placement.owners[self.experts[0]]
            return Partition(
                store, ranks, (), [() if h == owner else None for h in range(len(ranks))]
            )
        count = shape[self.interleaved] // self.rows
        held = [[e for e in experts if e < count] for experts in placement.held]
        if self.interleaved:
            held = [[n * count + e for n in range(self.rows) for e in each] for each in held]
        parts = [(runs_of(each, 1 if self.interleaved else self.rows),) for each in held]
        return Partition(store, ranks, [self.interleaved - len(shape)], parts)


class Held(NamedTuple):
    entry: Entry
    partition: Partition  # Over the expert group, also where `fully_shard` divides it further.


Lent = Mapping[int, Sequence[Tensor]]  # By expert.


class Weights(abc.ABC):
    changes: ClassVar[int] = 0  # Counts the modules and parameters that the process registers.
    lists: ClassVar[weakref.WeakSet[nn.Module]] = weakref.WeakSet()  # Those within any set.

    module: nn.Module
    label: str
    runs: tuple[int, ...]  # How many experts there are of each sort. Nearly always one sort.
    local: tuple[int, ...] = ()
    # From `shard` on.
    placement: Placement
    store: Store
    scale: float  # Of the gradients that come through the exchanges.

    _listed_at = -1
    _held: list[Held]
    _by_expert: dict[int, list[Held]]
    _is_open = False
    _is_decoded = False  # What was last opened is a copy of quantised weights.
    _plain: tuple[Any, int] = (), 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _listed_at=-1)  # A copy has other lists.

    @abc.abstractmethod
    def shards(self) -> Iterator[LocalShard]:
        """Every expert's parameters, from the module as it is now, so with later adapters."""

    def sliced_buffers(self) -> Iterator[LocalShard]:
        return iter(())

    def local_shards(self) -> Iterator[LocalShard]:
        """Those of which this rank may hold something."""
        local = set(self.local)
        return (shard for shard in self.shards() if shard.full_shape or shard.experts[0] in local)

    def claims(self, placement: Placement) -> Iterator[tuple[str, Tensor, object]]:
        """Each parameter to be sharded, by name, with a value that says where to."""
        for shard in self.shards():
            target = placement if shard.full_shape else placement.owners[shard.experts[0]]
            yield shard.name, shard.tensor, target

    def shard(self, placement: Placement, store: Store, scale: float) -> None:
        """Every rank has the same values so far."""
        self.store, self.scale = store, scale
        self.hold(placement)
        for entry, partition in self.held():
            if entry.parameter is not None and type(entry.tensor) is not ShardedTensor:
                store.roots += 1
                shard_in_place(entry.tensor, partition, stamp_of(("weight", store.roots)))
            entry.note_sharded()

    def hold(self, placement: Placement) -> None:
        self.placement, self._listed_at = placement, -1
        self.local = placement.held[self.store.layout.channel.rank]

    def held(self, number: int | None = None) -> list[Held]:
        """What all experts have, or what belongs to one outright."""
        if self._listed_at != Weights.changes and not self._is_open:
            self._held, self._by_expert = [], {}
            Weights.lists.update(m for m in self.module.modules() if type(m) is nn.ModuleList)
            known: dict[Any, Partition] = {}
            for shard in (*self.shards(), *self.sliced_buffers()):
                dim = int(shard.interleaved)
                if shard.full_shape and shard.tensor.shape[dim] != shard.full_shape[dim]:
                    raise self.recounted_late()
                key = shard[3:6] if shard.full_shape else self.placement.owners[shard.experts[0]]
                if key not in known:
                    known[key] = shard.partition(self.placement, self.store)
                self._held.append(held := Held(shard.entry, known[key]))
                if shard.full_shape is None:
                    self._by_expert.setdefault(shard.experts[0], []).append(held)
            self._listed_at = Weights.changes
        return self._held if number is None else self._by_expert.get(number, [])

    def recounted_late(self) -> ExpertParallelError:
        cause = "experts were added to it or taken from it after parallelize"
        return refusal(self.label, cause, "Change their number before calling parallelize")

    def unsharded(self) -> list[Held]:
        """Parameters that were added since, as adapters are."""
        found = ((held, held.entry.tensor) for held in self.held())
        return [
            held
            for held, tensor in found
            if type(tensor) is not ShardedTensor and isinstance(tensor, nn.Parameter)
            if not held.entry.was_sharded
        ]

    def adopt(self) -> None:
        for entry, partition in self.unsharded():
            if type(entry.tensor) is not ShardedTensor:  # It may be tied to an earlier one.
                shard_in_place(entry.tensor, partition)
            entry.note_sharded()

    def rehome(self) -> None:
        """Gives each parameter to its expert's rank, wherever it came from. Collective."""
        for entry, partition in self.held():
            if entry.is_misplaced(partition) and entry.parameter is not None:
                ShardedTensor.share_with(entry.tensor, entry.tensor, partition)

    @contextlib.contextmanager
    def opened(self, number: int | None = None) -> Iterator[None]:
        """This rank's experts, or one listed expert, have plain local tensors for a while."""
        if self._is_open:
            yield
            return
        own = [held for held in self.held(number) if held.partition.own is not None]
        self._is_decoded = any(is_packed(held.entry.tensor) for held in own)
        with self._holding(own, self.local_rows(own)):
            yield

    @contextlib.contextmanager
    def _holding(self, held: Sequence[Held], tensors: Sequence[Tensor]) -> Iterator[None]:
        with replaced([each.entry for each in held], tensors):
            was_open, self._is_open = self._is_open, True
            try:
                yield
            finally:
                self._is_open = was_open

    def lend(self, numbers: Collection[int]) -> dict[int, tuple[Tensor, ...]]:
        """The tensors of each of these local experts, for another rank's `borrowed`."""
        return {number: tuple(self.local_rows(self.held(number))) for number in numbers}

    def borrowed(self, lent: Lent) -> contextlib.AbstractContextManager[None]:
        """As `opened`, for other ranks' experts."""
        held = [each for number in lent for each in self.held(number)]
        return self._holding(held, as_held(held, [t for each in lent.values() for t in each]))

    def sparingly(
        self, run: Callable[..., Any], reopen: Callable[..., Any], which: Any
    ) -> Callable[..., Any]:
        """`run`, for opened experts. Quantised ones run again in the backward pass, within
        `reopen(which)`, or autograd would keep every layer's dequantised weights until then.
        """
        if not (self._is_decoded and torch.is_grad_enabled()):
            return run

        def opened_run(kwargs: dict[str, Any], *args: Any) -> Any:
            with reopen(which):
                return run(*args, **kwargs)

        return lambda *args, **kwargs: checkpoint(opened_run, kwargs, *args, use_reentrant=False)

    def local_rows(self, own: Sequence[Held]) -> list[Tensor]:
        """See `local.local_rows`. Tied entries get one tensor."""
        if self._is_open:
            return [entry.tensor for entry, _ in own]
        rows: dict[int, Tensor] = {}
        for entry, partition in own:
            if id(entry.tensor) not in rows:
                rows[id(entry.tensor)] = local_rows(entry, partition, self.scale)
        return [rows[id(entry.tensor)] for entry, _ in own]

    def fetched(self, number: int | None = None) -> contextlib.AbstractContextManager[None]:
        """All experts, or one listed expert, have whole copies for a while. One rank can do this
        alone, without gradients.
        """
        entries = [entry for entry, _ in self.held(number) if type(entry.tensor) is ShardedTensor]
        copies = copies_of([entry.tensor for entry in entries])
        return replaced(entries, [entry.like_local(copies[id(entry.tensor)]) for entry in entries])

    @property
    def is_open(self) -> bool:
        return self._is_open

    def digest(self) -> int:
        """Equal on ranks that have made the same changes to the weights."""
        tensors = [entry.parameter for entry, _ in self.held()]
        stamps = [tensor.memory.stamp for tensor in tensors if type(tensor) is ShardedTensor]
        if len(stamps) < len(tensors):
            plain = [t for t in tensors if t is not None and type(t) is not ShardedTensor]
            with without_subclass_functions():
                seen = [(id(t), 0 if t.is_inference() else version_of(t)) for t in plain]
            if seen != self._plain[0]:
                self._plain = seen, sum(map(stamp_of, plain))
            stamps.append(self._plain[1])
        return hash(sum(stamps))

    def reconcile(self) -> bool:
        """After the digests have differed: whether they no longer do. Collective."""
        tensors = [entry.parameter for entry, _ in self.held() if entry.parameter is not None]
        refresh_all(tensors)
        return reconcile(self.store, tensors) is None


def as_held(held: Sequence[Held], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Frozen parameters get the class that they have on their owner."""
    return [
        tensor if tensor.requires_grad or entry.parameter is None else entry.like_local(tensor)
        for (entry, _), tensor in zip(held, tensors, strict=True)
    ]


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, under every name that they have."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)
