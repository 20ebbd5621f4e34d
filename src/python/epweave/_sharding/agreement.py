"""What the ranks do when they meet and find that their stamps differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._errors import ExpertParallelError
from .._ranks.channel import Header
from .._ranks.replicas import gather_objects
from .partition import Partition
from .reading import wholes
from .stamps import stamp_of
from .store import Memory, Store
from .tensor import ShardedTensor


def reconcile(store: Store, tensors: Sequence[Tensor]) -> int | None:
    """Accepts writes that a listed expert's owner made alone. Collective over the expert group.

    Gives the place of a tensor that differs in any other way, and then changes nothing.
    """
    stamps = [t.memory.stamp if isinstance(t, ShardedTensor) else stamp_of(t) for t in tensors]
    everyone = _from_group(store, stamps)
    if any(len(theirs) != len(stamps) for theirs in everyone):
        return 0
    differing = [at for at, each in enumerate(zip(*everyone, strict=True)) if len(set(each)) > 1]
    earlier, vouched = set(store.overwritten.copy()), {}
    for at in differing:
        tensor = tensors[at]
        partition = tensor.memory.partition if isinstance(tensor, ShardedTensor) else None
        is_owner = partition is not None and partition.holders == [partition.holder]
        if is_owner and all(each[at] in earlier or each[at] == stamps[at] for each in everyone):
            vouched[at] = stamps[at]
    for theirs in _from_group(store, vouched):
        vouched |= theirs
    if (unvouched := next((at for at in differing if at not in vouched), None)) is None:
        for at, stamp in vouched.items():
            tensors[at].memory.stamp = stamp  # type: ignore[attr-defined]
    return unvouched


def digest(store: Store) -> int:
    """Of what has been made from sharded tensors since the ranks last settled, and is alive."""
    return hash(sum(memory.stamp for memory in _young(store)))


def _young(store: Store) -> list[Memory]:
    return [memory for memory in store.young if memory.recipe is not None]


def settle(store: Store, are_alike: bool, kept: Iterable[Any]) -> None:
    """Before the weights change, makes whole what only some ranks have made from them.

    The `kept` tensors and their gradients stay sharded. Collective over the stage.
    """
    memories = _young(store)
    if not are_alike:
        sharded = [tensor for tensor in kept if type(tensor) is ShardedTensor]
        weights = {id(getattr(t, "memory", None)) for s in sharded for t in (s, s.grad)}
        stamps = [memory.stamp for memory in memories if id(memory) not in weights]
        everyone = [Counter(theirs) for theirs in gather_objects(stamps, store.layout.data)]
        lone = {s for s in stamps if any(theirs[s] != everyone[0][s] for theirs in everyone)}
        with store.settling:
            made = [(m, _whole(m)) for m in memories if m.stamp in lone and id(m) not in weights]
            gather_objects(None, store.layout.data)  # All have read.
            for memory, whole in made:
                if whole is not None:
                    memory.local, memory.partition = whole, Partition(store, [store.rank], (), [()])
    for memory in memories:
        memory.recipe, memory.depth = None, 0
    store.young.clear()


def _whole(memory: Memory) -> Tensor | None:
    try:
        return wholes([(memory, None)], at_once=True, is_patient=False)[0]
    except ExpertParallelError:
        return None  # Whoever reads it gets the error.


def _from_group(store: Store, value: Any) -> list[Any]:
    header = Header("comparing the experts' weights", body=value)
    return [each.body for each in store.layout.channel.sync_header(header).headers if each]
