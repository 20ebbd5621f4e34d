"""Shards experts that share stacked tensors, by slicing dimension 0.

Which tensors are stacked, and which attributes count the experts, is a guess made from shapes
and names. The probe tests the guess against the unsliced module before any row is sent.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import refusal
from .._ranks.placement import Placement
from .access_guard import ShardAccessGuard
from .weights import LocalShard, named_tensors

_COUNT_NAME = re.compile(r"expert|^(num_|n_)?groups$|^_?(n|e|num)$", re.IGNORECASE)
_NOT_A_COUNT = re.compile(r"size|dim|width|top|per_tok|shared|capacity|active|features")
_SMALL = 1 << 14


class StackedWeights:
    def __init__(self, module: nn.Module, label: str) -> None:
        self.module = module
        self.label = label
        self.inside = False  # True while the boundary is calling the module.
        self.local: tuple[int, ...] = ()

        tensors = {name: t for name, t in named_tensors(module) if t.dim() > 0}
        named = list(_named_counts(module))
        lengths, flat = self._lengths(tensors, [value for *_, value in named])
        self.count = lengths[-1]
        # Experts past the first length lack some weights: they are identities, say.
        self.runs: tuple[int, ...] = tuple(
            b - a for a, b in zip([0, *lengths], lengths, strict=False)
        )
        self.stacked: dict[str, tuple[tuple[int, ...], int]] = {}  # Full shape, rows per expert.
        for name, tensor in tensors.items():
            if len(tensor) in lengths:
                self.stacked[name] = tuple(tensor.shape), 1
            elif flat and len(tensor) % self.count == 0 and len(tensor) in flat:
                self.stacked[name] = tuple(tensor.shape), len(tensor) // self.count
        for name in self.stacked:
            if type(tensors[name].data) is not Tensor:
                raise refusal(
                    label,
                    f"`{name}` is a {type(tensors[name].data).__name__}, which cannot be sliced",
                    "Call parallelize before quantising or sharding the experts in another way",
                )
        self.guard = ShardAccessGuard(
            label, module, {name: shape for name, (shape, _) in self.stacked.items()}
        )
        self.counts = [count for count in named if count[-1] in lengths or count[-1] > self.count]
        # Tables of numbers (a permutation, say) mean something, so the probe needs the real ones.
        self.tables = {
            name: tensors[name].clone()
            for name in self.stacked
            if not isinstance(tensors[name], nn.Parameter) or not tensors[name].is_floating_point()
            if tensors[name].numel() <= _SMALL and not tensors[name].is_meta
        }

    def _lengths(self, tensors: dict[str, Tensor], named: list[int]) -> tuple[list[int], set[int]]:
        """The numbers of experts that tensors cover, and the lengths of flat (E*F, H) tensors."""
        weight: Counter[int] = Counter()
        for tensor in tensors.values():
            if tensor.dim() > 2:
                weight[len(tensor)] += tensor.numel()
        if weight:
            counted = sorted(length for length in weight if length in named)
            return counted or [weight.most_common(1)[0][0]], set()
        lists = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
        if not any(isinstance(module, lists) for module in self.module.modules()):
            matrices = {len(tensor) for tensor in tensors.values() if tensor.dim() == 2}
            for count in named:
                if flat := {length for length in matrices if length % count == 0}:
                    return [count], flat
        raise refusal(
            self.label,
            f"{type(self.module).__name__} has no weights stacked by expert along dimension 0",
            "If it loops over its experts, run `epweave rewrite` on the file that defines it too",
        )

    def claims(self, placement: Placement) -> Iterator[tuple[str, Tensor, object]]:
        for name, tensor in named_tensors(self.module):
            if name in self.stacked:
                yield name, tensor, placement

    def shard(self, placement: Placement, rank: int, done: set[int]) -> None:
        self.local = placement.held[rank]
        for shard in self.local_shards():
            tensor = shard.tensor
            if id(tensor) in done:
                continue
            done.add(id(tensor))
            by_expert = tensor.detach().unflatten(0, (-1, shard.rows))
            kept = by_expert[list(shard.experts)].flatten(0, 1)
            # The object stays, for the sake of ties and optimizers. Passing through another dtype
            # makes autograd forget the old shape, which a graph that is still alive would pin.
            tensor.grad = None
            other = torch.float64 if tensor.dtype != torch.float64 else torch.float32
            tensor.data = kept.new_empty(0, dtype=other)
            tensor.data = kept
        self._guard_forward()

    def local_shards(self) -> Iterator[LocalShard]:
        for name, tensor in named_tensors(self.module):
            if name in self.stacked:
                shape, rows = self.stacked[name]
                experts = tuple(e for e in self.local if e < shape[0] // rows)
                yield LocalShard(name, tensor, experts, shape, rows)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the module, hooks and all, on locally numbered experts."""
        with self.opened():
            return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Lets the module be called, as one that has only the local experts."""
        with self.guard.lifted(), self.recounted(self.module, self.local):
            self.inside = True
            try:
                yield
            finally:
                self.inside = False

    @contextlib.contextmanager
    def recounted(self, module: nn.Module, experts: Sequence[int]) -> Iterator[None]:
        """Has `module` count only `experts`. At other times the block may read the true count."""
        undo = []
        for path, holder, name, value in self.counts:
            local = sum(e < value for e in experts) + max(0, value - self.count)
            state = vars(module.get_submodule(path))
            key = holder or name
            undo.append((state, key, state[key]))
            state[key] = _Overridden(state[key], name, local) if holder else local
        try:
            yield
        finally:
            for state, key, old in reversed(undo):
                state[key] = old

    def _guard_forward(self) -> None:
        forward = self.module.forward

        @functools.wraps(forward)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not self.inside:
                raise refusal(
                    self.label,
                    "the experts were called around the boundary, and this rank has only some",
                    "Call the block, or run `epweave explain` on the file that makes this call",
                )
            return forward(*args, **kwargs)

        vars(guarded)["_ep_replaces"] = vars(self.module).get("forward")
        self.module.forward = guarded


class _Overridden:
    """A shared config with one value changed."""

    def __init__(self, config: Any, name: str, value: int) -> None:
        vars(self).update({"_ep_config": config, name: value})

    def __getattr__(self, name: str) -> Any:
        config = self._ep_config
        return getattr(config, name)


def _named_counts(root: nn.Module) -> Iterator[tuple[str, str, str, int]]:
    """(submodule, config attribute or "", name, value) for what is named like a count."""
    for path, module in root.named_modules():
        holders = {"": vars(module)}
        for key, value in vars(module).items():
            if key in ("config", "cfg", "args") and hasattr(value, "__dict__"):
                aliases = getattr(value, "attribute_map", ())
                holders[key] = vars(value) | {name: getattr(value, name, None) for name in aliases}
        for holder, values in holders.items():
            for name, value in values.items():
                is_count = type(value) is int and value > 0 and _COUNT_NAME.search(name)
                if is_count and not _NOT_A_COUNT.search(name):
                    yield path, holder, name, value
