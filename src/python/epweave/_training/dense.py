"""Gradients of the parameters that are not experts: plain, tensor-parallel or under FSDP2."""

from __future__ import annotations

import functools

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._errors import refusal
from .._ranks.layout import Layout
from .._sharding.tensor import ShardedTensor


def averaging_groups(
    layout: Layout, dense: dict[str, nn.Parameter]
) -> dict[int, dist.ProcessGroup | None]:
    """By each parameter's id, the ranks of the stage that its own mesh does not cover."""
    groups: dict[int, dist.ProcessGroup | None] = {}
    by_mesh: dict[int, dist.ProcessGroup | None] = {}
    for name, parameter in dense.items():
        if isinstance(parameter, DTensor):
            mesh = id(parameter.device_mesh)
            if mesh not in by_mesh:
                by_mesh[mesh] = _uncovered(layout, name, parameter)
            groups[id(parameter)] = by_mesh[mesh]
        else:
            groups[id(parameter)] = layout.data
    return groups


def sum_over_the_sequence(label: str, block: nn.Module, size: int) -> None:
    """Under sequence parallelism a block sees a part of one loss's tokens on each of `size` ranks.

    Its gradients are scaled as they arrive, so that the mean over those ranks is their sum.
    """
    for name, parameter in block.named_parameters():
        is_done = isinstance(parameter, ShardedTensor) or "_ep_scaled" in vars(parameter)
        if is_done or not parameter.requires_grad:
            continue
        if not isinstance(parameter, DTensor):
            parameter.register_hook(functools.partial(_scaled, size))
            vars(parameter)["_ep_scaled"] = True
        elif not _is_tensor_parallel(parameter):
            raise refusal(
                label,
                f"under sequence parallelism, `{name}` cannot be an FSDP2 unit of its own",
                "Apply fully_shard to the block, or to the layer around it",
            )


def _scaled(size: int, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient * size


def _is_tensor_parallel(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) and "tp" in (parameter.device_mesh.mesh_dim_names or ())


def _uncovered(layout: Layout, name: str, parameter: DTensor) -> dist.ProcessGroup | None:
    ranks = sorted(parameter.device_mesh.mesh.flatten().tolist())
    names = parameter.device_mesh.mesh_dim_names or ()
    if layout.tensor is None and "tp" in names and parameter.device_mesh["tp"].size() > 1:
        raise refusal(
            f"`{name}`",
            "it is tensor-parallel, and parallelize was not told of tensor parallelism",
            "Pass parallelize the whole mesh",
        )
    if ranks == dist.get_process_group_ranks(layout.data):
        return None
    if len(ranks) == 1:
        return layout.data
    if layout.tensor is not None and ranks == layout.tensor.ranks:
        return layout.batch
    if layout.tensor is not None and ranks == dist.get_process_group_ranks(layout.batch):
        return layout.tensor.group
    raise refusal(
        f"`{name}`",
        f"it is sharded over the ranks {ranks}, which are not the mesh's `tp` axis, all of its "
        "data axes, or both",
        "Give fully_shard a mesh with every data-parallel and context-parallel rank of the stage",
    )


def check_sequence_parallel(model: nn.Module, dense: dict[str, nn.Parameter]) -> None:
    blocks = (module for module in model.modules() if "_ep_boundary" in vars(module))
    inside = {id(parameter) for block in blocks for parameter in block.parameters()}
    for name, parameter in dense.items():
        if id(parameter) not in inside and not _is_tensor_parallel(parameter):
            raise refusal(
                f"`{name}`",
                "under sequence parallelism, nothing says whether its gradient covers the whole "
                "sequence or only this rank's part",
                "Give its module a style on the mesh's `tp` axis, such as SequenceParallel",
            )
