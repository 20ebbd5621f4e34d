"""Shards experts that are separate modules or tensors, by swapping remote ones for placeholders."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .._compat.torch import own_buffers, own_parameters, submodules
from .._errors import ExpertParallelError, RemoteAttributeError, refusal
from .._ranks.placement import Placement
from .weights import LocalShard, named_tensors

PARAMETER_LISTS = (nn.ParameterList, nn.ParameterDict)
LISTS = (nn.ModuleList, nn.ModuleDict, *PARAMETER_LISTS)
_SETTINGS = "_ep_settings"  # On an expert's modules: their plain attributes when it was sharded.
_PLAIN = (int, float, str, type(None), torch.dtype)


class Slot(NamedTuple):
    """Where an expert, or a stack of them, is registered."""

    table: dict[str, Any]
    key: str
    name: str
    number: int | None
    like: Any  # Has the structure of what belongs there. Its values mean nothing.


class RemoteExpert(nn.Module):
    """Stands in for an expert that lives on another rank."""

    def __init__(self, label: str, key: str, owner: int) -> None:
        super().__init__()
        self._ep_about = f"{label}: expert {key} lives on rank {owner} of the expert group"
        self._ep_owner = owner

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ExpertParallelError(
            f"{self._ep_about}, and was called outside a rewritten loop. "
            "Run `epweave explain` on the file that calls it."
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise RemoteAttributeError(
            f"{vars(self).get('_ep_about')}, so its `{name}` cannot be read here. "
            "Keep what every rank needs on the block, or use epweave.full_state_dict."
        )

    def extra_repr(self) -> str:
        return f"rank={self._ep_owner}"


class ListedWeights:
    def __init__(
        self, module: nn.Module, label: str, *, is_block: bool, prefix: str = "", deep: bool = False
    ) -> None:
        """`prefix` picks the members that it starts the name of. `deep` is for a block that
        may reach into its members: lists in the list are opened, and settings can be read.
        """
        self.module = module
        self.label = label
        self._deep = deep
        members = dict(_members(module, deep))
        if prefix:
            pattern = re.compile(rf"{re.escape(prefix)}\d")
            members = {key: member for key, member in members.items() if pattern.match(key)}
        if any(member is None for member in members.values()):
            raise refusal(
                label,
                "some experts are None, so the model already shards them itself",
                "Build it with its own expert parallelism off (ep_size=1)",
            )
        keys = [key for key, member in members.items() if any(True for _ in _tensors(key, member))]
        if is_block:  # Its router and shared experts are members too, under plain names.
            keys = [key for key in keys if key[-1].isdigit()] or keys
        self.keys = keys  # By expert number. Members without state have none, and stay.
        self.runs: tuple[int, ...] = (len(keys),)
        self.local: tuple[int, ...] = ()
        self._sorts: list[Hashable] = []  # By expert number. Those of a sort have one structure.
        self._hollows: dict[Hashable, Any] = {}

    def _place_of(self, key: str) -> tuple[dict[str, Any], str]:
        *path, last = key.split(".")
        holder = functools.reduce(lambda outer, step: submodules(outer)[step], path, self.module)
        return _table_of(holder), last

    def __getitem__(self, key: str) -> Any:
        table, last = self._place_of(key)
        return table[last]

    def __setitem__(self, key: str, member: Any) -> None:
        table, last = self._place_of(key)
        table[last] = member

    def expert(self, number: int) -> Any:
        return self[self.keys[number]]

    def member(self, name: str, number: int) -> Any:
        return self.expert(number)

    def claims(self, placement: Placement) -> Iterator[tuple[str, Tensor, object]]:
        for key, owner in zip(self.keys, placement.owners, strict=True):
            for name, tensor in _tensors(key, self[key]):
                yield name, tensor, owner

    def shard(self, placement: Placement, rank: int, done: set[int]) -> None:
        """May be called again, once this rank's experts by a new placement are in their places."""
        self.local = placement.held[rank]
        is_first = not self._sorts
        for key, owner in zip(self.keys, placement.owners, strict=True):
            member = self[key]
            if is_first:
                self._sorts.append(sort := _sort_of(member))
                if sort not in self._hollows:
                    self._hollows[sort] = _hollow(member)
            if not isinstance(member, nn.Module):
                self[key] = member if owner == rank else None
            elif owner != rank:
                self[key] = RemoteExpert(self.label, key, owner).train(member.training)
            elif is_first and self._deep:
                for module in member.modules():
                    vars(module)[_SETTINGS] = _plain_attributes(module)

    def local_shards(self) -> Iterator[LocalShard]:
        for expert in self.local:
            key = self.keys[expert]
            for name, tensor in _tensors(key, self[key]):
                yield LocalShard(name, tensor, (expert,))

    def slots(self) -> Iterator[Slot]:
        # A local expert of the same sort has followed every cast, move and new adapter.
        alike = self._hollows | {self._sorts[number]: self.expert(number) for number in self.local}
        for number, key in enumerate(self.keys):
            yield Slot(*self._place_of(key), key, number, alike[self._sorts[number]])


def unchanged_setting(module: nn.Module, name: str) -> Any:
    """What calls change, they change for other ranks' batches too, so no sender may read it."""
    settings = vars(module).get(_SETTINGS, {})
    value = getattr(module, name)
    is_constant = name not in vars(module) and isinstance(getattr(type(module), name), _PLAIN)
    if is_constant or (name in settings and _is_plain(value) and settings[name] == value):
        return value
    raise refusal(
        type(module).__name__,
        f"its block reads the expert's `{name}`, which other ranks' calls may have set",
        "Have the expert return that value",
    )


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if _is_plain(value)}


def _table_of(holder: nn.Module) -> dict[str, Any]:
    return own_parameters(holder) if isinstance(holder, PARAMETER_LISTS) else submodules(holder)


def _members(holder: nn.Module, deep: bool) -> Iterator[tuple[str, Any]]:
    for key, member in _table_of(holder).items():
        if deep and type(member) in LISTS:
            yield from ((f"{key}.{inner}", each) for inner, each in _members(member, deep))
        else:
            yield key, member


def _tensors(key: str, member: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(member, Tensor):
        yield key, member
    else:
        yield from ((f"{key}.{name}", tensor) for name, tensor in named_tensors(member))


def _sort_of(member: Any) -> tuple[Any, ...]:
    modules = member.named_modules() if isinstance(member, nn.Module) else ()
    return (
        *((name, type(module), *vars(module)) for name, module in modules),
        *((name, t.shape, t.dtype, t.requires_grad) for name, t in _tensors("", member)),
    )


def _hollow(member: Any) -> Any:
    """Its classes, names and shapes, without its memory."""
    if member is None:
        return None
    if isinstance(member, Tensor):
        blank = torch.empty(member.shape, dtype=member.dtype, device="meta")
        return blank.requires_grad_(member.requires_grad)
    hollow = object.__new__(type(member))
    vars(hollow).update(
        {name: callable if callable(v) else None for name, v in vars(member).items()}
    )
    vars(hollow).update(vars(nn.Module()))
    for table in (own_parameters, own_buffers, submodules):
        table(hollow).update({name: _hollow(part) for name, part in table(member).items()})
    return hollow
