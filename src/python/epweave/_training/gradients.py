"""Turns each rank's gradients into those of one process taking the mean of all ranks' losses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._experts.expert_set import ExpertSet
from .._parallel_model import ParallelModel
from .._ranks.channel import Header
from .._ranks.replicas import comm_device
from .dense import reduce_dense

_BUCKET_BYTES = 16 << 20
_ALONE_BYTES = 1 << 20  # Above this, copying into a bucket costs more than a collective saves.


@torch.no_grad()
def reduce_gradients(model: nn.Module) -> None:
    """Call on every rank, after the last backward pass and before the optimizer's step.

    A gradient stays None only if it is None on every rank that could have contributed to it.
    """
    layout, sets = ParallelModel.of(model)
    experts: dict[Tensor, ExpertSet] = {}
    slices = []
    for expert_set in sets:
        for shard in expert_set.weights.local_shards():
            if isinstance(shard.tensor, nn.Parameter) and shard.tensor not in experts:
                experts[shard.tensor] = expert_set
                if shard.full_shape is not None:
                    slices.append(shard.tensor)

    # One process gives a stacked weight one gradient, with zeros for its idle experts.
    header = Header("reduce_gradients", body=[part.grad is not None for part in slices])
    everyone = [other.body for other in layout.channel.sync_header(header).headers if other]
    for part, *used in zip(slices, *everyone, strict=True):
        if part.grad is None and any(used):
            part.grad = torch.zeros_like(part)

    dense: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p not in experts}
    reduce_dense(model, layout, dense, average)
    if layout.replicas is not None:
        average(list(experts), layout.replicas)
    # An expert has already summed over every rank of its group.
    for parameter, expert_set in experts.items():
        gradient = parameter.grad
        if gradient is not None and id(gradient) not in expert_set.averaged:
            expert_set.averaged[id(gradient)] = gradient.div_(layout.channel.size)


def average(parameters: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Averages gradients over ranks that all hold these parameters. Collective."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    if not parameters or group.size() == 1:
        return
    used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.uint8)
    used = used.to(comm_device(group, used.device))
    dist.all_reduce(used, dist.ReduceOp.MAX, group=group)
    gradients = []
    for parameter, anywhere in zip(parameters, used.tolist(), strict=True):
        if anywhere:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            gradients.append(parameter.grad)

    pending = []
    for bucket in _buckets(gradients):
        in_place = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0] if in_place else torch.cat([gradient.flatten() for gradient in bucket])
        # Dividing first keeps a half-precision sum in range.
        work = dist.all_reduce(flat.div_(group.size()), group=group, async_op=True)
        pending.append((work, flat, [] if in_place else bucket))
    for work, flat, bucket in pending:
        work.wait()
        if bucket:
            for gradient, part in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                gradient.copy_(part.view_as(gradient))


def _buckets(gradients: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for gradient in gradients:
        if gradient.nbytes >= _ALONE_BYTES:
            yield [gradient]
            continue
        key = gradient.device, gradient.dtype
        bucket, size = filling.pop(key, ([], 0))
        bucket.append(gradient)
        if size + gradient.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[key] = bucket, size + gradient.nbytes
    yield from (bucket for bucket, _ in filling.values())
