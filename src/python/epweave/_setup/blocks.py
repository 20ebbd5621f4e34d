"""Finds the rewritten blocks of a model from what their classes say of themselves."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from .. import _routing
from .._boundary import declared
from .._boundary.ways import GATHER
from .._compat.torch import own_parameters, submodules
from .._errors import ExpertParallelError, refusal
from .._probes.wrappers import expert_code
from .._sharding.gathered_weights import GatheredWeights
from .._sharding.listed_weights import LISTS, ListedWeights
from .._sharding.parameter_lists import ParameterListWeights, parameter_lists_in
from .._sharding.sliced_weights import InlineWeights, SlicedWeights
from .._sharding.stacked_weights import StackedWeights

FORMAT = 3
LOOP, INLINE = "loop", "inline"


@dataclass
class FoundSet:
    name: str  # Dotted, from the model.
    kind: str
    weights: ListedWeights | StackedWeights

    @property
    def is_listed(self) -> bool:
        """Whether each call is for one expert."""
        return isinstance(self.weights, ListedWeights | SlicedWeights)


@dataclass
class Block:
    name: str
    label: str
    module: nn.Module
    sets: dict[nn.Module, FoundSet | None]  # None: it is or holds a rewritten block itself.
    contract: declared.Contract | None = None
    always_gathers: bool = False


def rewritten_parts(module: nn.Module) -> list[Any]:
    """What describes the module: a function bound to it as `forward`, and its classes."""
    own: Any = vars(module).get("forward")
    bound = getattr(inspect.unwrap(own, stop=inspect.ismethod), "__func__", None)
    parts = (bound, *type(module).__mro__)
    return [part for part in parts if "_ep_regions" in getattr(part, "__dict__", ())]


def weights_of(module: nn.Module, attribute: str, label: str) -> ListedWeights | StackedWeights:
    """For experts that no rule has told the kind of."""
    experts = _attribute(module, attribute)
    if isinstance(experts, (nn.ModuleList, nn.ModuleDict)):
        return ListedWeights(experts, label, is_block=not attribute)
    return StackedWeights(experts, label)


def find_blocks(model: nn.Module) -> list[Block]:
    """The blocks to turn on, in module order. Changes nothing."""
    blocks = []
    known: dict[nn.Module, FoundSet] = {}
    inside_experts: set[nn.Module] = set()
    for name, module in model.named_modules():
        parts = rewritten_parts(module)
        # A block inside a listed expert lives whole on that expert's rank.
        if not parts or module in inside_experts:
            continue
        block = Block(name, _label(name, module), module, {})
        regions = [region for part in parts for region in _regions(block, part)]
        is_deep = any(vars(part).get("_ep_format", 1) > 1 for part in parts)
        block.always_gathers = any(kind == GATHER for _, kind, _ in regions)
        try:
            block.sets = _sets_of(block, regions, is_deep, known)
        except ExpertParallelError:  # What cannot be split by expert may still be stored in parts.
            if block.contract is not None or block.always_gathers:
                raise
            block.always_gathers = True
            block.sets = _sets_of(block, regions, is_deep, known)
        known.update((experts, found) for experts, found in block.sets.items() if found)
        for weights in (found.weights for found in block.sets.values() if found):
            if isinstance(weights, ListedWeights):
                inside_experts.update(m for key in weights.keys for m in _modules(weights[key]))
            elif block.always_gathers and weights.module is not module:
                inside_experts.update(weights.module.modules())
        if block.sets or block.contract:
            _check_instance(block, [method for method, _, _ in regions])
            blocks.append(block)
    if not blocks:
        raise refusal(
            type(model).__name__,
            "no block of this model has been rewritten",
            f"Run `epweave rewrite {_likely_source(model)}` first; "
            "`epweave explain` on it says why a block is left alone",
        )
    return blocks


def _sets_of(
    block: Block,
    regions: Sequence[tuple[str, str, str]],
    is_deep: bool,
    known: dict[nn.Module, FoundSet],
) -> dict[nn.Module, FoundSet | None]:
    """`known` has the sets of earlier blocks, which this one may share."""
    holders = dict(_holders_of(block, regions, is_deep))
    return {experts: make and (known.get(experts) or make()) for experts, make in holders.items()}


def _holders_of(
    block: Block, regions: Sequence[tuple[str, str, str]], is_deep: bool
) -> Iterator[tuple[nn.Module, Callable[[], FoundSet] | None]]:
    """Each module that holds experts, and how to describe them. None if a block within does."""
    module = block.module
    stacks: dict[str, str] = {}  # The block's own stacked tensors, and how it uses them.
    for kind, attribute in dict.fromkeys((kind, attribute) for _, kind, attribute in regions):
        if kind in declared.KINDS and not (
            attribute and block.contract and block.contract.compute_fn
        ):
            continue
        if attribute.endswith("*"):
            # A key of its own, since a block can hold several such sets.
            yield nn.Module(), partial(_listed, block, "", module, prefix=attribute[:-1], deep=True)
        elif own_parameters(module).get(attribute) is not None or (
            block.always_gathers and attribute in dict(module.named_parameters())
        ):
            stacks[attribute] = kind
        elif (experts := _attribute(module, attribute)) is None:
            continue
        elif kind in _routing.KINDS and any(map(rewritten_parts, _modules(experts))):
            yield experts, None
        elif block.always_gathers and (_has_many(experts) or (kind == LOOP and not attribute)):
            yield experts, partial(_listed, block, attribute, experts, deep=True)
        elif block.always_gathers or (
            kind == LOOP and is_deep and attribute and not _is_list(experts)
        ):
            yield from _sets_within(block, attribute, experts)
        else:
            yield experts, partial(_found_set, block, kind, attribute, experts, is_deep)
    if stacks and block.always_gathers:
        yield module, partial(_gathered, block, "", module, stacks)
    elif INLINE in stacks.values():
        weights = partial(InlineWeights, module, block.label, stacks, expert_code(module))
        yield module, lambda: FoundSet(block.name, "routed", weights())
    elif stacks:
        yield module, lambda: FoundSet(block.name, LOOP, SlicedWeights(module, block.label, stacks))


def _is_list(module: nn.Module) -> bool:
    members = submodules(module)
    return isinstance(module, LISTS) or (bool(members) and all(map(str.isdigit, members)))


def _has_many(module: nn.Module) -> bool:
    """A list of one member, such as a dict of adapters, may have the experts further in."""
    return _is_list(module) and len(submodules(module) or own_parameters(module)) > 1


def _sets_within(
    block: Block, attribute: str, holder: nn.Module
) -> Iterator[tuple[nn.Module, Callable[[], FoundSet]]]:
    """For a module that is gathered or called with a number: its lists, or else its stacks."""
    lists: dict[str, nn.Module] = {}
    for path, inner in holder.named_modules(prefix=attribute):
        is_list = isinstance(inner, LISTS) and (_has_many(inner) or not block.always_gathers)
        if is_list and not any(path.startswith(f"{outer}.") for outer in lists):
            lists[path] = inner
    for path, inner in lists.items():
        yield inner, partial(_listed, block, path, inner, deep=True)
    if not lists and block.always_gathers:
        is_stacked = own_parameters(holder) or any(p.dim() > 2 for p in holder.parameters())
        yield holder, partial(_gathered if is_stacked else _listed, block, attribute, holder)
    elif not lists:
        name = _joined(block.name, attribute)
        weights = partial(SlicedWeights, holder, _label(name, block.module), None)
        yield holder, lambda: FoundSet(name, LOOP, weights())


def _gathered(
    block: Block, attribute: str, holder: nn.Module, only: Collection[str] | None = None
) -> FoundSet:
    name = _joined(block.name, attribute)
    return FoundSet(name, GATHER, GatheredWeights(holder, _label(name, block.module), only))


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _listed(block: Block, attribute: str, experts: nn.Module, **options: Any) -> FoundSet:
    name = _joined(block.name, attribute)
    label = _label(name, block.module)
    weights = ListedWeights(experts, label, is_block=not attribute, **options)
    if "prefix" in options and not weights.keys:
        raise refusal(
            label,
            f"it has no submodule whose name is `{options['prefix']}` and a number",
            "Hold the experts in an nn.ModuleList, or add `# epweave: skip` to the class",
        )
    return FoundSet(name, LOOP, weights)


def _label(name: str, module: nn.Module) -> str:
    return f"{type(module).__name__} ({name})" if name else type(module).__name__


def _modules(experts: Any) -> list[nn.Module]:
    return list(experts.modules()) if isinstance(experts, nn.Module) else []


def _attribute(module: Any, dotted: str) -> Any:
    for name in filter(None, dotted.split(".")):
        module = getattr(module, name, None)
    if module is not None and not isinstance(module, nn.Module):
        raise refusal(
            f"`{dotted}`",
            f"the experts are held in a {type(module).__name__}, not in a module",
            "Use nn.ModuleList or nn.ModuleDict",
        )
    return module


def _regions(block: Block, part: Any) -> list[tuple[str, str, str]]:
    """Also notes the block's contract, if this part declares one for it."""
    version = vars(part).get("_ep_format", 1)
    regions = list(vars(part)["_ep_regions"])
    kinds = (LOOP, INLINE, GATHER, *_routing.KINDS, *declared.KINDS)
    if version > FORMAT or any(kind not in kinds for _, kind, _ in regions):
        raise refusal(
            block.label,
            f"it was rewritten by a newer epweave (format {version}; this one reads {FORMAT})",
            "Upgrade epweave, or revert and rewrite the file with this version",
        )
    if "_ep_declared" in vars(part) and block.contract is None:
        block.contract = declared.Contract.for_module(vars(part)["_ep_declared"], block.name)
    return regions


def _found_set(
    block: Block, kind: str, attribute: str, experts: nn.Module, is_deep: bool
) -> FoundSet:
    name = _joined(block.name, attribute)
    label = _label(name, block.module)
    if kind in declared.KINDS:
        return FoundSet(name, kind, weights_of(block.module, attribute, label))
    if kind == LOOP:
        return _listed(block, attribute, experts, deep=is_deep)
    if parameter_lists_in(experts):
        return FoundSet(name, kind, ParameterListWeights(experts, label))
    return FoundSet(name, kind, StackedWeights(experts, label))


def _check_instance(block: Block, methods: list[str]) -> None:
    module = block.module
    if "_ep_boundary" in vars(module):
        raise refusal(block.label, "it is already parallel", "Call parallelize once on a model")
    for holder in (module, *block.sets):
        own_size = getattr(holder, "ep_size", 1)
        if isinstance(own_size, int) and own_size > 1:
            raise refusal(
                block.label,
                f"it has expert parallelism of its own (ep_size={own_size})",
                "Build the model with ep_size=1 and give the size to parallelize",
            )
    for method in methods:
        if method in vars(module) and not _reaches_boundary(module, method):
            raise refusal(
                block.label,
                f"`{method}` was replaced on this instance, so the rewritten one would not run",
                "Load the model without hub kernels or other patches to this block",
            )


def _reaches_boundary(module: nn.Module, method: str) -> bool:
    function = inspect.unwrap(vars(module)[method])
    function = inspect.unwrap(getattr(function, "__func__", function))
    if function is inspect.unwrap(getattr(type(module), method, lambda: None)):
        return True
    return "_ep_boundary" in getattr(getattr(function, "__code__", None), "co_names", ())


def _likely_source(model: nn.Module) -> str:
    """The file of the first module that has experts, or else of the model."""
    holders = (m for m in model.modules() if any("expert" in name for name in submodules(m)))
    cls = type(next(holders, model))
    if not cls.__module__.startswith("torch."):
        try:
            return inspect.getfile(cls)
        except (OSError, TypeError):
            pass
    return "PATH"
