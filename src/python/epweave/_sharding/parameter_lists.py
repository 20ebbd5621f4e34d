"""A module that is called as a stacked one is, and keeps its weights in ParameterLists."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from .._compat.torch import own_parameters, submodules
from .listed_weights import ListedWeights
from .stacked_weights import StackedWeights
from .weights import LocalShard


def parameter_lists_in(module: nn.Module) -> dict[str, nn.ParameterList]:
    """By path. Empty unless they are the module's experts: of one length, with no stack beside."""
    lists = {
        path: inner
        for path, inner in module.named_modules()
        if path and isinstance(inner, nn.ParameterList)
    }
    listed = {id(tensor) for inner in lists.values() for tensor in inner}
    has_stack = any(tensor.dim() > 2 and id(tensor) not in listed for tensor in module.parameters())
    return lists if len({len(inner) for inner in lists.values()}) == 1 and not has_stack else {}


class ParameterListWeights(StackedWeights):
    """While the module runs, its lists have only this rank's experts, numbered from zero."""

    def __init__(self, module: nn.Module, label: str) -> None:
        self._lists = {
            path: ListedWeights(inner, label, is_block=False)
            for path, inner in parameter_lists_in(module).items()
        }
        super().__init__(module, label, only=())

    def _lengths(self, tensors: dict[str, Tensor], named: list[int]) -> tuple[list[int], set[int]]:
        return [len(next(iter(self._lists.values())).keys)], set()

    def shards(self) -> Iterator[LocalShard]:
        for path, weights in self._lists.items():
            yield from (s._replace(name=f"{path}.{s.name}") for s in weights.shards())

    @contextlib.contextmanager
    def recounted(self, module: nn.Module, experts: Sequence[int]) -> Iterator[None]:
        undo = []
        for path, weights in self._lists.items():
            outer, _, key = path.rpartition(".")
            table = submodules(module.get_submodule(outer))
            undo.append((table, key, table[key]))
            is_real = module is self.module
            members = map(weights.expert, experts) if is_real else self._made_up(weights, experts)
            table[key] = nn.ParameterList([None] * len(experts))
            for number, member in enumerate(members):  # As they are, with their history.
                del vars(table[key])[str(number)]
                own_parameters(table[key])[str(number)] = member
        try:
            with super().recounted(module, experts):
                yield
        finally:
            for table, key, whole in undo:
                table[key] = whole

    def _made_up(self, weights: ListedWeights, experts: Sequence[int]) -> Iterator[Tensor]:
        """For a probe's copy: windows on one expert's worth of noise, the same on every call."""
        likes = [slot.like for slot in weights.slots()]
        some = next(self.module.parameters(), likes[0])
        device = torch.device("cpu") if some.is_meta else some.device
        generator = torch.Generator().manual_seed(list(self._lists.values()).index(weights))
        noise = torch.randn(max(map(Tensor.numel, likes)) + len(likes), generator=generator)
        noise = (noise / max(likes[0].shape, default=1) ** 0.5).to(device, likes[0].dtype)
        return (noise[e : e + likes[e].numel()].view(likes[e].shape) for e in experts)
