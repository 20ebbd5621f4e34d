"""`sharded.data = plain`, after which the two would share memory. Here they are kept equal.

That lasts while the plain memory does, which is nearly always no longer than the assignment.
"""

from __future__ import annotations

import logging
import weakref

import torch
from torch import Tensor

from .._errors import refusal
from .partition import Window
from .stamps import stamp_of
from .store import Memory
from .tensor import ShardedTensor

_aliases: weakref.WeakKeyDictionary[Memory, _Alias] = weakref.WeakKeyDictionary()


def note_alias(memory: Memory, plain: Tensor) -> None:
    _aliases[memory] = _Alias(memory, plain)


@torch.compiler.disable
def update_aliases(*_: object) -> None:
    """Carries each change over to the other side. For the edges of passes, steps and saves."""
    for memory, alias in list(_aliases.items()) if _aliases else ():
        if (storage := alias.storage()) is None:
            del _aliases[memory]
            continue
        with torch.no_grad():
            plain = torch.empty(0, dtype=alias.dtype, device=storage.device)
            size, stride, offset = alias.window
            alias.update(ShardedTensor(memory), plain.set_(storage, offset, size, stride))


class _Alias:
    has_warned = False

    def __init__(self, memory: Memory, plain: Tensor) -> None:
        self.storage = weakref.ref(plain.untyped_storage())
        self.dtype, self.window = plain.dtype, Window.of(plain)
        self._stamps = memory.stamp, memory.stamp  # A sharded copy has the stamp of the values.

    def update(self, sharded: ShardedTensor, plain: Tensor) -> None:
        is_changed, is_written = (
            sharded.stamp != self._stamps[0],
            stamp_of(plain) != self._stamps[1],
        )
        if is_changed and is_written:
            raise refusal(
                f"a sharded tensor of the shape {tuple(sharded.shape)}",
                "both it and the tensor that was assigned to its `.data` have been written to, "
                "and no rank has memory that they share",
                "Give it its values with copy_, or assign a clone",
            )
        if is_written:
            sharded.copy_(plain)
        elif is_changed:
            self._warn()
            plain.copy_(sharded.full_tensor())
        if is_changed or is_written:
            self._stamps = sharded.stamp, stamp_of(plain)

    def _warn(self) -> None:
        if not _Alias.has_warned and not torch.distributed.get_rank():
            _Alias.has_warned = True
            logging.getLogger("epweave").warning(
                "A tensor that was assigned to an expert's `.data` is still in use, so the experts "
                "are gathered into it after each change, which is slow. Use copy_ instead."
            )


ShardedTensor.on_alias = staticmethod(note_alias)
