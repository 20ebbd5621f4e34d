"""Shards experts that are separate modules or tensors, each of which one rank holds."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat.torch import own_parameters, submodules
from .._errors import refusal
from .local import Entry
from .weights import LocalShard, Weights, named_tensors

PARAMETER_LISTS = (nn.ParameterList, nn.ParameterDict)
LISTS = (nn.ModuleList, nn.ModuleDict, *PARAMETER_LISTS)


class Slot(NamedTuple):
    """Where an expert, or a stack of them, is registered."""

    table: dict[str, Any]
    key: str
    name: str
    number: int | None
    like: Any  # Has the structure of what belongs there. Its values mean nothing.


class ListedWeights(Weights):
    def __init__(
        self, module: nn.Module, label: str, *, is_block: bool, prefix: str = "", deep: bool = False
    ) -> None:
        """`prefix` picks the members that it starts the name of. `deep` is for a block that
        may reach into its members: lists in the list are opened.
        """
        self.module = module
        self.label = label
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

    def _holder_of(self, key: str) -> tuple[nn.Module, str]:
        *path, last = key.split(".")
        return functools.reduce(
            lambda outer, step: submodules(outer)[step], path, self.module
        ), last

    def _place_of(self, key: str) -> tuple[dict[str, Any], str]:
        holder, last = self._holder_of(key)
        return _table_of(holder), last

    def __getitem__(self, key: str) -> Any:
        table, last = self._place_of(key)
        if last not in table:
            raise self.recounted_late()
        return table[last]

    def expert(self, number: int) -> Any:
        return self[self.keys[number]]

    def member(self, name: str, number: int) -> Any:
        return self.expert(number)

    def shards(self) -> Iterator[LocalShard]:
        for number, key in enumerate(self.keys):
            if isinstance(member := self[key], Tensor):
                yield LocalShard(key, member, (number,), entry=Entry(*self._holder_of(key)))
                continue
            for path, module in member.named_modules(prefix=key, remove_duplicate=False):
                for name, tensor in own_parameters(module).items():
                    if tensor is not None:
                        entry = Entry(module, name)
                        yield LocalShard(f"{path}.{name}", tensor, (number,), entry=entry)

    def slots(self) -> Iterator[Slot]:
        for number, key in enumerate(self.keys):
            yield Slot(*self._place_of(key), key, number, self[key])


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
