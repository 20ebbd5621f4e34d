"""The process groups that a parallel model uses."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .._compat.torch import devices_of
from .._errors import ExpertParallelError, refusal
from .channel import Channel, Header
from .groups import own_group
from .mesh import Grid, axis_sizes, grid_of, neighbours
from .server import Server
from .waiting import WORLD

_NEVER = timedelta(days=3650)


@dataclass(frozen=True)
class Layout:
    channel: Channel  # The ranks that together hold one copy of every expert.
    replicas: dist.ProcessGroup | None  # The ranks that hold the same experts as this one.
    across: Channel | None  # The same ranks, for headers.
    data: dist.ProcessGroup  # This pipeline stage: the ranks that have the same dense layers.
    tensor: Channel | None  # The tensor-parallel ranks, which share one batch.
    batch: dist.ProcessGroup  # One rank of the stage for each batch. Their losses are averaged.
    world: dist.ProcessGroup  # On the CPU.
    grid: Grid
    server: Server
    shared: dict[Any, Any] = field(compare=False)  # What models on these groups make only once.
    sequence_parallel: bool = False
    given_mesh: DeviceMesh | None = field(default=None, compare=False)

    def __deepcopy__(self, _: Any) -> Layout:
        return self  # A copy of a model runs on the same ranks.

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """The user's or the plan's, or else the expert group as one axis named "ep"."""
        if self.given_mesh is not None:
            return self.given_mesh
        return DeviceMesh.from_group(self.channel.group, _device_type(), mesh_dim_names=("ep",))

    @property
    def pipelined(self) -> bool:
        return len(self.grid.stages) > 1

    def from_everyone(self, value: Any) -> list[Any]:
        """Each rank's value. Collective over the world."""
        values = [None] * self.world.size()
        with self.channel.waiting(Header(WORLD), range(len(values))):
            dist.all_gather_object(values, value, group=self.world)
        return values

    @contextlib.contextmanager
    def failing_together(self, where: str) -> Iterator[None]:
        """For work that does not communicate: an error on any rank is raised on all."""
        try:
            yield
        except Exception as error:
            ours = isinstance(error, ExpertParallelError)
            self.from_everyone(str(error) if ours else f"{where}: {type(error).__name__}: {error}")
            raise
        for rank, text in enumerate(self.from_everyone(None)):
            if text is not None:
                raise ExpertParallelError(f"{text} (raised on rank {rank})")


_worlds: dict[object, dict[Any, Any]] = {}


def _shared(world: object) -> dict[Any, Any]:
    """Groups cost sockets, threads and device memory, so models share them in one world."""
    if world not in _worlds:
        for ended in _worlds.values():
            if Server in ended:
                ended[Server].close()
        _worlds.clear()
    return _worlds.setdefault(world, {})


def world_size() -> int:
    if not dist.is_initialized():
        raise refusal(
            "parallelize",
            "torch.distributed is not initialised",
            "Start the script with torchrun and call torch.distributed.init_process_group() first",
        )
    return dist.get_world_size()


def world_layout(
    ep_size: int | None,
    timeout: timedelta | None,
    mesh: DeviceMesh | None = None,
    sequence_parallel: bool = False,
) -> Layout:
    """Cuts each pipeline stage into expert groups of `ep_size` ranks. Collective."""
    world = world_size()
    sizes = {"dp": world} if mesh is None else axis_sizes(mesh)
    grid = grid_of(neighbours(sizes) if mesh is None else mesh.mesh, sizes, ep_size, world)
    if sequence_parallel and sizes.get("tp", 1) == 1:
        raise refusal(
            "parallelize",
            "sequence parallelism is on, and there is no tensor parallelism",
            "Pass a mesh with a `tp` axis of two ranks or more, or turn it off",
        )
    known = _shared(dist.group.WORLD)
    if (grid, timeout) not in known:
        known[grid, timeout] = _open(grid, timeout)
    return replace(known[grid, timeout], sequence_parallel=sequence_parallel, given_mesh=mesh)


def mesh_of(sizes: dict[str, int]) -> DeviceMesh:
    """A mesh over the world, with the last axis fastest. Collective."""
    known = _shared(dist.group.WORLD)
    key = tuple(sizes.items())
    if key not in known:
        known[key] = init_device_mesh(
            _device_type(), tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )
    mesh: DeviceMesh = known[key]
    return mesh


def _open(grid: Grid, timeout: timedelta | None) -> Layout:
    # Not the world's own, on which another thread may be saving a checkpoint.
    for_gradients = functools.cache(functools.partial(own_group, timeout=timeout))
    everyone, known = [range(world_size())], _shared(dist.group.WORLD)
    world = own_group(everyone, timeout, "gloo")
    if Server not in known:
        known[Server] = Server(own_group(everyone, _NEVER, "gloo"))
    server = known[Server]
    replicas = for_gradients(grid.replicas) if len(grid.replicas[0]) > 1 else None
    across = None
    if replicas is not None:
        across = Channel(replicas, own_group(grid.replicas, timeout, "gloo"), server)
    layout = Layout(
        channel=open_channel(grid.experts, timeout, server),
        replicas=replicas,
        across=across,
        data=for_gradients(grid.stages),
        tensor=open_channel(grid.tensor, timeout, server) if len(grid.tensor[0]) > 1 else None,
        batch=for_gradients(grid.batch),
        world=world,
        grid=grid,
        server=server,
        shared={},
    )
    channel = layout.channel
    if any(device.type != "cpu" for device in devices_of(channel.group)):
        spans_machines = not channel.transport.is_one_machine
        if any(layout.from_everyone(spans_machines)):
            for_headers = own_group(grid.experts, timeout)
            channel.link.device_group = for_headers if spans_machines else None
    return layout


def _device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None or dist.get_backend() == "gloo" else accelerator.type


def open_channel(
    groups: Sequence[Sequence[int]], timeout: timedelta | None, server: Server
) -> Channel:
    """Opens this rank's channel. Every rank of the world must list all the expert groups.

    The groups are new ones, so that tokens do not queue behind the collectives of DDP and FSDP2,
    and a rank that is out of step cannot take one kind of message for another.
    """
    return Channel(own_group(groups, timeout), own_group(groups, timeout, "gloo"), server)
