"""Gradients of the parameters that are not experts: plain, tensor-parallel or under FSDP2."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._errors import refusal
from .._ranks.layout import Layout
from .._ranks.replicas import differing

Average = Callable[[Sequence[Tensor], dist.ProcessGroup], None]


def reduce_dense(
    model: nn.Module, layout: Layout, dense: dict[str, Tensor], average: Average
) -> None:
    """Averages each gradient over the ranks of the stage that its own mesh does not cover."""
    dense = {name: parameter for name, parameter in dense.items() if parameter.requires_grad}
    if layout.sequence_parallel:
        _check_sequence_parallel(model, dense)
    plain = {name: p for name, p in dense.items() if not isinstance(p, DTensor)}
    _check_same_start(model, layout, plain)
    average(list(plain.values()), layout.data)

    by_mesh: dict[object, dict[str, DTensor]] = {}
    for name, parameter in dense.items():
        if isinstance(parameter, DTensor):
            by_mesh.setdefault(parameter.device_mesh, {})[name] = parameter
    for named in by_mesh.values():
        group = _uncovered(layout, *next(iter(named.items())))
        parts = [_local_part(parameter) for parameter in named.values()]
        if group is not None:
            average(parts, group)
        for parameter, part in zip(named.values(), parts, strict=True):
            if parameter.grad is None and part.grad is not None:
                parameter.grad = DTensor.from_local(
                    part.grad,
                    parameter.device_mesh,
                    parameter.placements,
                    shape=parameter.shape,
                    stride=parameter.stride(),
                )


def sum_over_the_sequence(label: str, block: nn.Module, size: int) -> None:
    """Under sequence parallelism a block sees a part of one loss's tokens on each of `size` ranks.

    Its gradients are scaled as they arrive, so that the mean over those ranks is their sum.
    """
    for name, parameter in block.named_parameters():
        if not parameter.requires_grad or "_ep_scaled" in vars(parameter):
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


def _local_part(parameter: DTensor) -> Tensor:
    """A stand-in whose gradient is the memory of this rank's part of the parameter's."""
    part = parameter.to_local().detach().requires_grad_()
    gradient = parameter.grad
    if isinstance(gradient, DTensor):
        if gradient.placements != parameter.placements:  # A sum that is still pending, say.
            gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
        part.grad = gradient.to_local()
    return part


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


def _check_sequence_parallel(model: nn.Module, dense: dict[str, Tensor]) -> None:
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


def _check_same_start(model: nn.Module, layout: Layout, plain: dict[str, Tensor]) -> None:
    """Once, for what `parallelize` has not seen: adapters and new heads start at random."""
    names = tuple(plain)
    if vars(model).get("_ep_checked") == names:
        return
    differs = differing(type(model).__name__, list(plain.values()), layout.data)
    for name, different in zip(names, differs, strict=True):
        if different:
            raise refusal(
                f"`{name}`",
                "it has different values on different ranks",
                "Add it before calling parallelize, or seed every rank alike before creating it",
            )
    vars(model)["_ep_checked"] = names
