"""Measures the most bytes that live tensors hold at once."""

import weakref
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from epweave._sharding.tensor import ShardedTensor


class _LiveTensors(TorchDispatchMode):
    """Counts each storage that an operator gives, for as long as it lives."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._sizes = {}
        self._total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if ShardedTensor in types:
            return NotImplemented  # So that the operators that it runs on its part are seen.
        result = function(*args, **(kwargs or {}))
        self.see([result] if isinstance(result, torch.Tensor) else tree_leaves(result))
        return result

    def see(self, values):
        for value in values:
            if isinstance(value, ShardedTensor):
                self.see([value.memory.stored])
            elif isinstance(value, DTensor):
                self.see([value._local_tensor])
            elif isinstance(value, tuple):  # The pieces of a quantised weight.
                self.see(value)
            elif hasattr(value, "absmax"):  # Their scales.
                self.see([value.absmax])
            elif type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
                self.count(value.untyped_storage())

    def count(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        grown = storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self._total += grown
        self.peak = max(self.peak, self._total)

    def _forget(self, key):
        self._total -= self._sizes.pop(key)


def peak_of(work, tensors):
    """`tensors` are those that live already."""
    live, resize = _LiveTensors(), torch.UntypedStorage.resize_

    def resized(storage, size):  # FSDP2 gathers and frees weights this way.
        resize(storage, size)
        live.count(storage)
        return storage

    live.see(tensors)
    with live, mock.patch.object(torch.UntypedStorage, "resize_", resized):
        work()
    return live.peak
