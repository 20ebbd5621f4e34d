"""Declared boundaries: the user's placements and compute function take the place of an exchange."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._compat.torch import pytree
from .._dispatch.anchors import anchored, tensors_in
from .._errors import refusal
from .._ranks.channel import Header
from .redistribute import Redistribution, placement_named

if TYPE_CHECKING:
    from .._dispatch.expert_set import ExpertSet
    from .._ranks.layout import Layout

KINDS = ("region", "generic")


class Contract(NamedTuple):
    """A row of `_ep_declared`, without the module that it is for. Placements read "ep=S(0)"."""

    compute_fn: str
    in_src: str
    in_dst: str
    out_src: str
    out_dst: str

    @classmethod
    def for_module(cls, rows: Sequence[Sequence[str]], name: str) -> Contract | None:
        """A name matches by its end too, since wrappers such as PEFT's add to its start."""
        fitting = [row for row in rows if row[0] in ("*", name) or name.endswith(f".{row[0]}")]
        return cls(*max(fitting, key=lambda row: len(row[0]))[1:]) if fitting else None


class Declared:
    def __init__(self, label: str, contract: Contract, layout: Layout) -> None:
        """Does not communicate, unless a mesh has yet to be made."""
        self.label = label
        self.channel = layout.channel
        self.is_running = False
        if layout.tensor is not None:
            raise refusal(
                label,
                "a declared boundary cannot be combined with tensor parallelism",
                "Name the axis `cp` if its ranks hold different tokens, or declare no boundary",
            )
        self.compute = _imported(label, contract.compute_fn) if contract.compute_fn else None
        self.inward = _moves(label, contract.in_src, contract.in_dst, layout)
        # In reverse, so that two axes which shard one dimension undo each other.
        self.outward = _moves(label, contract.out_src, contract.out_dst, layout)[::-1]

    def __call__(
        self, module: nn.Module, sets: Sequence[ExpertSet], original: Callable[..., Any], call: Any
    ) -> Any:
        self.channel.sync_header(Header(f"the boundary of {self.label}"))
        call = self._moved(call, self.inward)
        args, kwargs = call
        with contextlib.ExitStack() as stack:
            self.is_running = True
            stack.callback(setattr, self, "is_running", False)
            for expert_set in sets:
                stack.enter_context(expert_set.weights.opened())
            compute = original if self.compute is None else functools.partial(self.compute, module)
            with self.channel.sharing_errors(self.label):
                result = compute(*args, **kwargs)
        self.channel.sync_header(Header(f"the end of the boundary of {self.label}"))

        # A rank whose experts were idle must still take part in the backward pass.
        used = [leaf for leaf in tensors_in(call) if leaf.requires_grad]
        trains = bool(used) or any(p.requires_grad for p in module.parameters())
        if trains and torch.is_grad_enabled():
            result = anchored(result, [*used, torch.empty(0, requires_grad=True)])[0]
            for leaf in tensors_in(result):
                for expert_set in sets if leaf.requires_grad else ():
                    leaf.register_hook(functools.partial(_entering_backward, expert_set))
        return self._moved(result, self.outward)

    def _moved(self, value: Any, moves: Sequence[Redistribution]) -> Any:
        tensors: Sequence[Tensor] = tensors_in(value)
        for move in moves:
            tensors = move(self.label, tensors)
        moved = iter(tensors)
        return pytree.tree_map_only(Tensor, lambda _: next(moved), value)


def _entering_backward(expert_set: ExpertSet, _: Tensor) -> None:
    for callback in expert_set.before_backward:
        callback()


def _imported(label: str, name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise refusal(
            label,
            f"its local_compute_fn `{name}` cannot be imported ({error})",
            "Put that module on the import path of every rank",
        ) from None
    return function


def _moves(label: str, source: str, target: str, layout: Layout) -> list[Redistribution]:
    moves = []
    for before, after in zip(source.split(), target.split(), strict=True):
        (axis, old), (_, new) = before.split("="), after.split("=")
        mesh = _axis(label, axis, layout)
        if old != new and mesh.size() > 1:
            placements = placement_named(old), placement_named(new)
            moves.append(Redistribution(axis, mesh, *placements, layout.channel))
    return moves


def _axis(label: str, name: str, layout: Layout) -> DeviceMesh:
    mesh = layout.mesh
    if name == "ep":
        return DeviceMesh.from_group(layout.channel.group, mesh.device_type)
    axes = [axis for axis in mesh.mesh_dim_names or () if axis != "pp"]
    if name not in axes:
        raise refusal(
            label,
            f"its placements name the axis `{name}`, and there is only {sorted({'ep', *axes})}",
            "Pass parallelize a mesh with that axis",
        )
    return mesh[name]
