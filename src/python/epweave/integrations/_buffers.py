"""Gives every rank the first one's buffers when DDP would, for trainers that stand in for it."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .._compat.torch import ignored_by_ddp
from .._parallel_model import ParallelModel
from .._ranks.replicas import as_bytes, comm_device
from .._training.gradients import GradientSync

_SMALL = 1 << 20  # Buffers of up to so many bytes travel together.


class BufferSync:
    """As in DDP, a pass broadcasts unless the one before it reduced no gradients."""

    def __init__(self) -> None:
        self._is_due = True

    @torch.compiler.disable
    def before_forward(self, model: nn.Module, *_: Any) -> None:
        if torch.is_grad_enabled():  # One rank may make any other pass alone.
            self.broadcast(model)
            self._is_due = not any(sync.deferred for sync in GradientSync.all_in(model))

    def broadcast(self, model: nn.Module) -> None:
        """Collective."""
        is_due, self._is_due = self._is_due, False
        ignored = ignored_by_ddp(model)
        named = model.named_buffers() if is_due else ()
        buffers = [b.data for name, b in named if name not in ignored and type(b) is Tensor]
        if not buffers or any(isinstance(module, FSDPModule) for module in model.modules()):
            return
        group = ParallelModel.of(model).layout.data
        buckets: dict[Any, list[Tensor]] = {}
        for buffer in filter(Tensor.numel, buffers if group.size() > 1 else ()):
            key = (buffer.device, buffer.dtype) if buffer.nbytes <= _SMALL else id(buffer)
            buckets.setdefault(key, []).append(buffer)
        for bucket in buckets.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in bucket])
            flat = flat.to(comm_device(group, flat.device))
            dist.broadcast(as_bytes(flat), dist.get_global_rank(group, 0), group=group)
            for buffer, values in zip(bucket, flat.split([b.numel() for b in bucket]), strict=True):
                buffer.copy_(values.view(buffer.shape))
