"""Clips gradients by the norm that one process would find."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.torch import multiply_all, norms_of, without_subclass_functions
from .._errors import refusal
from .._parallel_model import ParallelModel, reshard
from .._ranks.replicas import comm_device
from .._sharding.tensor import ShardedTensor


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module,
    max_norm: float,
    norm_type: float = 2.0,
    *,
    parameters: Iterable[Tensor] | None = None,
) -> Tensor:
    """Scales gradients in place so that the whole model's norm is at most `max_norm`.

    torch's own gives the same within one pipeline stage. This one covers all stages, and takes
    one collective. Every rank calls it, and gets the same norm from before clipping. With
    `parameters`, only those count; any outside the model are taken to be alike on every rank.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise refusal("clip_grad_norm_", f"norm_type is {norm_type}", "Use a positive one, or inf")
    layout = ParallelModel.of(model).layout
    reshard(model)
    stage = layout.data.size()

    # Gradients by the number of ranks that hold a copy, and by what foreach kernels need alike.
    alike: dict[tuple[int, torch.device, torch.dtype], list[Tensor]] = {}
    scaled: dict[tuple[type, torch.device, torch.dtype], list[Tensor]] = {}
    for parameter in model.parameters() if parameters is None else parameters:
        with without_subclass_functions():
            gradient, shards = parameter.grad, 1
        if isinstance(gradient, ShardedTensor):
            shards = len(gradient.memory.partition.ranks)
        elif isinstance(gradient, DTensor):
            axes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            shards *= math.prod(size for size, placement in axes if not placement.is_replicate())
            gradient = gradient.to_local()
        elif gradient is None:
            continue
        elif gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        part = gradient.part if isinstance(gradient, ShardedTensor) else gradient
        # A sharded one is scaled as such, also where it has no part, so that its stamps agree.
        scaled.setdefault((type(gradient), part.device, part.dtype), []).append(gradient)
        if part.numel():
            alike.setdefault((stage // shards, part.device, part.dtype), []).append(part)

    some = next(model.parameters(), torch.empty(0))
    device = comm_device(layout.data, some.device)
    parts = [torch.zeros(1, dtype=torch.float64, device=device)]
    for (copies, _, dtype), gradients in alike.items():
        wide = torch.promote_types(dtype, torch.float32)
        norms = torch.stack(norms_of(gradients, norm_type, wide)).to(parts[0])
        parts.append(norms if norm_type == math.inf else norms**norm_type / copies)
    combine = torch.amax if norm_type == math.inf else torch.sum
    own = combine(torch.cat(parts), 0, keepdim=True)

    # Gathered and not reduced, because a collective's maximum may drop a NaN.
    group = layout.world if layout.pipelined else layout.data
    own = own.cpu() if layout.pipelined else own
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group=group)
    total = combine(torch.cat(everyone), 0)
    norm = (total if norm_type == math.inf else total ** (1 / norm_type)).float()

    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for (_, where, _), gradients in scaled.items():
        multiply_all(gradients, scale.to(where))
    return norm.to(device)
