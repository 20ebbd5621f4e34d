"""Shards experts that share stacked tensors, by slicing dimension 0.

Which tensors are stacked, and which attributes count the experts, is a guess made from shapes
and names. The probe tests the guess against the unsliced module before any row is sent.
Names are those that the tensors have without PEFT's wrappers, which may come and go.
"""

from __future__ import annotations

import contextlib
import re
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import after_backward, own_buffers, own_parameters, submodules
from .._errors import refusal
from .._ranks.placement import Placement
from . import adapters
from .local import Entry
from .store import Store
from .weights import Lent, LocalShard, Weights, as_held

_COUNT_NAME = re.compile(r"expert|^(num_|n_)?groups$|^_?(n|e|num)$", re.IGNORECASE)
_NOT_A_COUNT = re.compile(r"size|dim|width|top|per_tok|shared|capacity|active|features")
_SMALL = 1 << 14
_WEIGHTS = "_ep_weights"  # On the user's module.


class StackedWeights(Weights):
    _wrapped: tuple[Any, list[tuple[str, str, Any]]] = None, []

    def __init__(self, module: nn.Module, label: str, only: Collection[str] | None = None) -> None:
        """`only` names the stacked tensors, where they are known."""
        self.module = module  # What the block calls: the user's module, or a wrapper of it.
        self.label = label

        tensors = {name: e.tensor for name, _, e in _own_tensors(module) if e.tensor.dim() > 0}
        tensors = {name: t for name, t in tensors.items() if only is None or name in only}
        # A convolution has `groups` too, so a name that speaks of experts goes first.
        named = sorted(_named_counts(module), key=lambda count: "expert" not in count[2].lower())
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
        if not any(isinstance(module, lists) for *_, module in adapters.walk(self.module)):
            matrices = {len(tensor) for tensor in tensors.values() if tensor.dim() == 2}
            for count in named:
                if flat := {length for length in matrices if length % count == 0}:
                    return [count], flat
        raise refusal(
            self.label,
            f"{type(self.module).__name__} has no weights stacked by expert along dimension 0",
            "If it loops over its experts, run `epweave rewrite` on the file that defines it too",
        )

    def shard(self, placement: Placement, store: Store, scale: float) -> None:
        super().shard(placement, store, scale)
        vars(adapters.beneath(self.module))[_WEIGHTS] = self

    def _stacks(self) -> dict[str, LocalShard]:
        # Not in the module's order, which PEFT changes on the ranks where it has run.
        found = {name: (path, entry) for name, path, entry in _own_tensors(self.module)}
        stacks = {}
        for name, (shape, rows) in self.stacked.items():
            if name in found:
                path, entry = found[name]
                experts = self._experts(name)
                stacks[name] = LocalShard(path, entry.tensor, experts, shape, rows, entry=entry)
        return stacks

    def missing(self) -> list[str]:
        """The stacks that have been taken out of the module since."""
        return sorted(self.stacked.keys() - self._stacks().keys())

    def shards(self) -> Iterator[LocalShard]:
        stacks = self._stacks()
        yield from (shard for shard in stacks.values() if shard.entry.parameter is not None)
        for name, path, wrapper in self._wrappers():
            yield from adapters.factors(wrapper, path, stacks[name])

    def sliced_buffers(self) -> Iterator[LocalShard]:
        return (shard for shard in self._stacks().values() if shard.entry.parameter is None)

    def _experts(self, name: str) -> tuple[int, ...]:
        shape, rows = self.stacked[name]
        return tuple(e for e in self.local if e < shape[0] // rows)

    def _length(self, name: str) -> int:
        return len(self._experts(name)) * self.stacked[name][1]

    def _wrappers(self) -> Iterator[tuple[str, str, Any]]:
        """Those of stacked weights, each with the weight's name and its own prefix."""
        for plain, path, module in adapters.walk(self.module):
            if adapters.wraps_a_weight(module) and plain + module.parameter_name in self.stacked:
                yield plain + module.parameter_name, path, module

    def _known_wrappers(self) -> list[tuple[str, str, Any]]:
        """Found again only when the weights are listed again."""
        if self._wrapped[0] is not (held := self.held()):
            self._wrapped = held, list(self._wrappers())
        return self._wrapped[1]

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, hooks and all."""
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def opened(self, number: int | None = None) -> Iterator[None]:
        """Lets the module be called, as one that has only the local experts."""
        resized = contextlib.nullcontext() if self._is_open else self._resized()
        with super().opened(), resized:
            yield

    def lend(self, numbers: Collection[int]) -> dict[int, tuple[Tensor, ...]]:
        if not numbers:
            return {}
        pairs = zip(self._layouts(), self.local_rows(self.held()), strict=True)
        experts = zip(*(shard.by_expert(rows).unbind() for shard, rows in pairs), strict=True)
        return dict(zip(self.local, experts, strict=True))

    @contextlib.contextmanager
    def borrowed(self, lent: Lent) -> Iterator[None]:
        held, own, numbers = self.held(), self.local, tuple(sorted(lent))
        pairs = zip(self._layouts(), zip(*map(lent.get, numbers), strict=True), strict=True)
        stacks = as_held(held, [shard.from_experts(parts) for shard, parts in pairs])
        self.local = numbers
        try:
            with self._holding(held, stacks), self._resized():
                yield
        finally:
            self.local = own

    def _layouts(self) -> list[LocalShard]:
        """One for each of `held`."""
        return [*self.shards(), *self.sliced_buffers()]

    @contextlib.contextmanager
    def _resized(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.recounted(self.module, self.local))
            for name, _, wrapper in self._known_wrappers():
                shape = self.stacked[name][0]
                stack.enter_context(adapters.resized(wrapper, shape, self._length(name)))
            yield

    def with_factors(self) -> tuple[str, ...]:
        """The open stacks whose adapters could be applied to the rows."""
        wrappers = self._known_wrappers()
        return tuple(name for name, _, each in wrappers if adapters.has_factors_for_rows(each))

    @contextlib.contextmanager
    def factored(self, names: Collection[str]) -> Iterator[None]:
        """As `opened`, with that done for these in place of PEFT's merging."""
        with self.opened(), contextlib.ExitStack() as stack:
            for name, _, wrapper in self._known_wrappers():
                if name in names and adapters.has_factors_for_rows(wrapper):
                    stack.enter_context(adapters.on_the_rows(wrapper))
            yield

    def reopen_in_backward(self, result: Any, inputs: Sequence[Any], factored: Any) -> None:
        """A module that checkpoints a part of itself runs that again, and must find the same."""
        if getattr(result, "grad_fn", None) is None:
            return
        stack = contextlib.ExitStack()

        def enter(_: Any) -> None:
            with torch.enable_grad():
                stack.enter_context(self.factored(factored))
            # Autograd drops its callbacks when the pass ends, also if that is by an error.
            weakref.finalize(ending := lambda: stack.close(), stack.close)  # noqa: PLW0108
            after_backward(ending)

        result.grad_fn.register_prehook(enter)
        # Autograd takes later nodes first, so it comes to any of these after the module's own.
        nodes: set[Any] = {getattr(value, "grad_fn", None) for value in inputs}
        for node in nodes - {None, result.grad_fn}:
            node.register_prehook(lambda _: stack.close())

    @contextlib.contextmanager
    def recounted(self, module: nn.Module, experts: Sequence[int]) -> Iterator[None]:
        """Has `module` count only `experts`. At other times the block may read the true count."""
        undo = []
        for path, holder, name, value in self.counts:
            local = sum(e < value for e in experts) + max(0, value - self.count)
            state = vars(_submodule(module, path))
            key = holder or name
            undo.append((state, key, state[key]))
            state[key] = _Overridden(state[key], name, local) if holder else local
        try:
            yield
        finally:
            for state, key, old in reversed(undo):
                state[key] = old


def sharded_by(module: nn.Module) -> StackedWeights | None:
    """What has sliced `module`, or the module inside it if it is one of PEFT's wrappers."""
    weights: StackedWeights | None = vars(adapters.beneath(module)).get(_WEIGHTS)
    return weights


class _Overridden:
    """A shared config with one value changed."""

    def __init__(self, config: Any, name: str, value: int) -> None:
        vars(self).update({"_ep_config": config, name: value})

    def __getattr__(self, name: str) -> Any:
        config = self._ep_config
        return getattr(config, name)


def _own_tensors(root: nn.Module) -> Iterator[tuple[str, str, Entry]]:
    """The user's parameters and buffers, each with its name without wrappers and with them."""
    for plain, path, module in adapters.walk(root):
        for key, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None:
                yield plain + key, path + key, Entry(module, key)


def _submodule(module: nn.Module, prefix: str) -> nn.Module:
    for key in prefix.split(".")[:-1]:
        module = submodules(adapters.beneath(module))[key]
    return adapters.beneath(module)


def _named_counts(root: nn.Module) -> Iterator[tuple[str, str, str, int]]:
    """(submodule's prefix, config attribute or "", name, value) for what is named like a count."""
    for path, _, module in adapters.walk(root):
        if adapters.wraps_a_weight(module):
            continue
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
