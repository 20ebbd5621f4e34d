"""Works out, from a DeviceMesh or from sizes, which ranks go together. It does not communicate."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._errors import refusal

Groups = tuple[tuple[int, ...], ...]  # A partition of the world, each part ascending.

# Along these axes, ranks take different tokens and their losses are averaged.
_DATA_AXES = ("dp", "dp_replicate", "dp_shard", "cp", "ep")
_AXES = ("pp", *_DATA_AXES, "tp")


class Grid(NamedTuple):
    stages: Groups
    experts: Groups  # Each holds one copy of a stage's experts.
    replicas: Groups  # Each holds the same experts.
    tensor: Groups  # Each shares one batch.
    batch: Groups  # A stage's ranks with the same place in their tensor-parallel group.


def axis_sizes(mesh: DeviceMesh) -> dict[str, int]:
    if not isinstance(mesh, DeviceMesh):
        raise refusal(
            "parallelize",
            f"mesh is a {type(mesh).__name__}",
            "Pass a DeviceMesh from torch.distributed.device_mesh.init_device_mesh",
        )
    names = mesh.mesh_dim_names or (("dp",) if mesh.ndim == 1 else ("",))
    for name in names:
        if name not in _AXES:
            raise refusal(
                "parallelize",
                f"the mesh has an axis named {name!r}" if name else "the mesh's axes have no names",
                f"Name each axis as one of {', '.join(_AXES)}, which says what its ranks share",
            )
    return dict(zip(names, mesh.shape, strict=True))


def grid_of(ranks: Tensor, sizes: dict[str, int], ep_size: int | None, world: int) -> Grid:
    """`ranks` has one dimension for each entry of `sizes`."""
    if ranks.numel() != world:
        raise refusal(
            "parallelize",
            f"the mesh has {ranks.numel()} of the world's {world} ranks, so gradients could not "
            "be averaged over the rest",
            "Pass the whole mesh and not a slice of it",
        )
    names = list(sizes)
    order = sorted(range(len(names)), key=lambda at: (names[at] != "pp", names[at] == "tp"))
    pp, tp = sizes.get("pp", 1), sizes.get("tp", 1)
    staged = ranks.permute(order).reshape(pp, -1, tp)
    if "ep" in sizes:
        if ep_size not in (None, sizes["ep"]):
            raise refusal(
                "parallelize",
                f"ep_size={ep_size!r} differs from the mesh's `ep` axis of {sizes['ep']}",
                "Give only one of them",
            )
        ep_size = sizes["ep"]
        order.sort(key=lambda at: names[at] == "ep")
    _check_ep_size(ep_size, world // pp, pp)
    experts = ranks.permute(order).reshape(pp, -1, ep_size or world // pp).sort().values
    parts = staged.flatten(1), experts, experts.mT, staged, staged.mT
    return Grid(*map(_rows, parts))


def neighbours(sizes: dict[str, int]) -> Tensor:
    """The world's ranks in order, with the last axis fastest."""
    shape = torch.Size(sizes.values())
    return torch.arange(shape.numel(), device="cpu").view(shape)


def _check_ep_size(size: object, stage: int, pp: int) -> None:
    if size is None or (isinstance(size, int) and size > 0 and stage % size == 0):
        return
    whole = "the world" if pp == 1 else "a pipeline stage"
    raise refusal(
        "parallelize",
        f"ep_size={size!r} does not divide {whole} of {stage} ranks",
        "Choose one of " + ", ".join(str(n) for n in range(1, stage + 1) if stage % n == 0),
    )


def _rows(ranks: Tensor) -> Groups:
    return tuple(sorted(tuple(sorted(row)) for row in ranks.flatten(0, -2).tolist()))
