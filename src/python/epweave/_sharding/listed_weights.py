"""Shards experts that are separate modules, by swapping remote ones for placeholders."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from torch import Tensor, nn

from .._compat.torch import submodules
from .._errors import ExpertParallelError, RemoteAttributeError, refusal
from .._ranks.placement import Placement
from .weights import LocalShard, named_tensors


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
    def __init__(self, module: nn.Module, label: str, *, is_block: bool) -> None:
        self.module = module
        self.label = label
        if any(member is None for member in submodules(module).values()):
            raise refusal(
                label,
                "some experts are None, so the model already shards them itself",
                "Build it with its own expert parallelism off (ep_size=1)",
            )
        keys = [key for key in submodules(module) if any(True for _ in named_tensors(self[key]))]
        if is_block:  # Its router and shared experts are members too, under plain names.
            keys = [key for key in keys if key[-1].isdigit()] or keys
        self.keys = keys  # By expert number. Members without state have none, and stay.
        self.runs: tuple[int, ...] = (len(keys),)
        self.local: tuple[int, ...] = ()

    def __getitem__(self, key: str) -> nn.Module:
        member: nn.Module = submodules(self.module)[key]
        return member

    def expert(self, number: int) -> nn.Module:
        return self[self.keys[number]]

    def claims(self, placement: Placement) -> Iterator[tuple[str, Tensor, object]]:
        for key, owner in zip(self.keys, placement.owners, strict=True):
            for name, tensor in named_tensors(self[key]):
                yield f"{key}.{name}", tensor, owner

    def shard(self, placement: Placement, rank: int, done: set[int]) -> None:
        self.local = placement.held[rank]
        for key, owner in zip(self.keys, placement.owners, strict=True):
            if owner != rank:
                submodules(self.module)[key] = RemoteExpert(self.label, key, owner).train(
                    self[key].training
                )

    def local_shards(self) -> Iterator[LocalShard]:
        for expert in self.local:
            key = self.keys[expert]
            for name, tensor in named_tensors(self[key]):
                yield LocalShard(f"{key}.{name}", tensor, (expert,))
