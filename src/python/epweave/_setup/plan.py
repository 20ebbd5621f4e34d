"""Reads a plan that `epweave plan` wrote, and holds it against the live model and world."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch import nn

from .._errors import refusal
from .._ranks.placement import Placement
from .._sharding.adapters import added_tensors
from .blocks import Block, FoundSet, rewritten_parts

FORMAT = 1
PlanSource = str | os.PathLike[str] | Mapping[str, Any]

_AGAIN = "Make the plan again with `epweave plan`"
_DIFFERENCES_SHOWN = 8


class _Boundary(NamedTuple):
    fqn: str
    class_name: str
    form: str
    experts: list[str]
    placement: Placement | None

    def covers(self, found: FoundSet) -> bool:
        names = (".".join(filter(None, (self.fqn, name))) for name in self.experts or [""])
        return any(not name or f"{found.name}.".startswith(f"{name}.") for name in names)


@dataclass(frozen=True)
class Plan:
    label: str
    sizes: dict[str, int]  # By axis, slowest first.
    ep_size: int
    sequence_parallel: bool
    boundaries: list[_Boundary]
    expert_parameters: int | None  # None where the plan has only an estimate.

    @classmethod
    def read(cls, source: PlanSource) -> Plan:
        label = "the plan" if isinstance(source, Mapping) else f"the plan {os.fspath(source)}"
        try:
            data = source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
            if _field(data, "kind", str) != "epweave-plan":
                raise ValueError(f"its `kind` is {data['kind']!r}")
            if (version := _count(data, "format")) > FORMAT:
                raise refusal(
                    label,
                    f"it was written by a newer epweave (format {version}; this one reads "
                    f"{FORMAT})",
                    "Upgrade epweave, or make the plan again with this version",
                )
            dims = _field(data, "parallel_dims", Mapping)
            ep_size = _count(dims, "ep_size")
            counts = _field(data, "parameters", Mapping)
            return cls(
                label,
                {axis: _count(dims, f"{axis}_size") for axis in ("pp", "dp", "cp", "tp")},
                ep_size,
                _field(dims, "sequence_parallel", bool),
                [_boundary(entry, ep_size) for entry in _field(data, "boundaries", list)],
                _field(counts, "expert", int) if counts.get("exact", True) else None,
            )
        except (OSError, ValueError) as error:
            raise refusal(label, f"it cannot be read: {error}", _AGAIN) from None

    def check_world(
        self,
        world: int,
        mesh: Mapping[str, int] | None,
        ep_size: int | None,
        sequence_parallel: bool | None,
    ) -> None:
        found = []
        if (planned := math.prod(self.sizes.values())) != world:
            found.append(f"it is for {planned} ranks and the world has {world}")
        if mesh is not None:
            # The other axes all carry data, however a mesh divides them.
            for axis in ("pp", "tp", *{"cp"}.intersection(mesh)):
                if (size := mesh.get(axis, 1)) != self.sizes[axis]:
                    found.append(f"its {axis}_size is {self.sizes[axis]} and the mesh's is {size}")
            if mesh.get("ep", self.ep_size) != self.ep_size:
                found.append(f"its ep_size is {self.ep_size} and the mesh's is {mesh['ep']}")
        for name, given in (("ep_size", ep_size), ("sequence_parallel", sequence_parallel)):
            if given not in (None, getattr(self, name)):
                found.append(f"its {name} is {getattr(self, name)} and {given} was given")
        if found:
            self._differs("this run", found)

    def check_model(self, model: nn.Module, blocks: Sequence[Block]) -> None:
        if found := list(self._differences(model, blocks)):
            self._differs(type(model).__name__, found)

    def place(self, found: FoundSet, size: int) -> Placement:
        boundary = self._covering(found)
        assert boundary is not None
        return boundary.placement or Placement.even(found.weights.runs, size)

    def _covering(self, found: FoundSet) -> _Boundary | None:
        covering = (boundary for boundary in self.boundaries if boundary.covers(found))
        return max(covering, key=lambda boundary: len(boundary.fqn), default=None)

    def _differences(self, model: nn.Module, blocks: Sequence[Block]) -> Iterator[str]:
        is_whole = self.sizes["pp"] == 1  # A pipeline stage has only some of the blocks.
        modules = dict(model.named_modules(remove_duplicate=False))
        for boundary in self.boundaries:
            if boundary.fqn in modules:
                yield from _block_differences(boundary, modules[boundary.fqn])
            elif is_whole:
                yield f"the model has no `{boundary.fqn}`"

        sets = {id(f): f for block in blocks for f in block.sets.values() if f is not None}
        for found in sets.values():
            covering, count = self._covering(found), sum(found.weights.runs)
            if covering is None:
                yield f"the plan has no boundary for the experts `{found.name}`"
            elif covering.placement and (placed := len(covering.placement.owners)) != count:
                yield f"`{found.name}` has {count} experts and the plan places {placed}"

        if is_whole and sets and self.expert_parameters is not None:
            # Whether unsliced tensors and buffers of an experts module count is a matter of taste.
            least, most = _expert_parameters(list(sets.values()))
            if not least <= self.expert_parameters <= most:
                yield f"its experts have {least} parameters, not {self.expert_parameters}"

    def _differs(self, other: str, found: Sequence[str]) -> NoReturn:
        shown = list(found[:_DIFFERENCES_SHOWN])
        if len(found) > len(shown):
            shown.append(f"and {len(found) - len(shown)} more")
        raise refusal(self.label, f"it does not fit {other}: {'; '.join(shown)}", _AGAIN)


def _block_differences(boundary: _Boundary, module: nn.Module) -> Iterator[str]:
    fqn, cls = boundary.fqn, type(module)
    forms = {kind for part in rewritten_parts(module) for _, kind, _ in vars(part)["_ep_regions"]}
    if "region" in forms:  # Its modules without a compute function have the other form.
        forms.add("generic")
    if boundary.class_name.rpartition(".")[2] not in (base.__name__ for base in cls.__mro__):
        yield f"`{fqn}` is a {cls.__name__}, not a {boundary.class_name}"
    elif not forms:
        yield f"`{fqn}` ({cls.__name__}) has not been rewritten"
    elif boundary.form not in forms:
        yield f"`{fqn}` has the form {' and '.join(sorted(forms))}, not {boundary.form}"


def _expert_parameters(sets: Sequence[FoundSet]) -> tuple[int, int]:
    sharded, every = {}, {}
    for found in sets:
        weights = found.weights
        for _, tensor, _ in weights.claims(Placement.even(weights.runs, 1)):
            if isinstance(tensor, nn.Parameter):
                sharded[id(tensor)] = tensor.numel()
        for tensor in (*weights.module.parameters(), *weights.module.buffers()):
            every[id(tensor)] = tensor.numel()
        for tensor in added_tensors(weights.module):  # A plan is made for the model without them.
            sharded[id(tensor)] = every[id(tensor)] = 0
    return sum(sharded.values()), sum(every.values())


def _boundary(entry: Any, ep_size: int) -> _Boundary:
    fqn = _field(entry, "fqn", str)
    experts = _field(entry, "experts", list)
    if not all(isinstance(name, str) for name in experts):
        raise ValueError(f"the `experts` of `{fqn}` are not names")
    held = _field(entry, "experts_by_rank", list)
    if not all(isinstance(some, list) and all(type(e) is int for e in some) for some in held):
        raise ValueError(f"the `experts_by_rank` of `{fqn}` are not lists of numbers")
    owners = sorted((expert, rank) for rank, some in enumerate(held) for expert in some)
    if owners and (len(held) != ep_size or [e for e, _ in owners] != list(range(len(owners)))):
        raise ValueError(
            f"the `experts_by_rank` of `{fqn}` do not put each expert on one of {ep_size} ranks"
        )
    placement = Placement(tuple(rank for _, rank in owners), ep_size) if owners else None
    class_name, form = _field(entry, "class", str), _field(entry, "form", str)
    return _Boundary(fqn, class_name, form, experts, placement)


def _field(table: Any, key: str, kind: type) -> Any:
    value = table.get(key) if isinstance(table, Mapping) else None
    if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
        raise ValueError(f"`{key}` is missing or has the wrong type")
    return value


def _count(table: Any, key: str) -> int:
    value: int = _field(table, key, int)
    if value < 1:
        raise ValueError(f"`{key}` is {value}")
    return value
