"""Finds the rewritten blocks of a model from what their classes say of themselves."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from .. import _routing
from .._boundary import declared
from .._compat.torch import submodules
from .._errors import refusal
from .._sharding.listed_weights import ListedWeights
from .._sharding.stacked_weights import StackedWeights

FORMAT = 1
LOOP = "loop"


@dataclass
class FoundSet:
    name: str  # Dotted, from the model.
    kind: str
    weights: ListedWeights | StackedWeights

    @property
    def is_listed(self) -> bool:
        return isinstance(self.weights, ListedWeights)


@dataclass
class Block:
    name: str
    label: str
    module: nn.Module
    sets: dict[nn.Module, FoundSet | None]  # None: it is or holds a rewritten block itself.
    contract: declared.Contract | None = None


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
        for _, kind, attribute in regions:
            if kind in declared.KINDS and not (
                attribute and block.contract and block.contract.compute_fn
            ):
                continue
            experts = _attribute(module, attribute)
            if experts is None or experts in block.sets:
                continue
            if kind in _routing.KINDS and any(map(rewritten_parts, _modules(experts))):
                block.sets[experts] = None
                continue
            if experts not in known:
                known[experts] = _found_set(block, kind, attribute, experts)
            block.sets[experts] = known[experts]
            if isinstance(weights := known[experts].weights, ListedWeights):
                inside_experts.update(m for key in weights.keys for m in weights[key].modules())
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
    version = vars(part).get("_ep_format", FORMAT)
    regions = list(vars(part)["_ep_regions"])
    kinds = (LOOP, *_routing.KINDS, *declared.KINDS)
    if version > FORMAT or any(kind not in kinds for _, kind, _ in regions):
        raise refusal(
            block.label,
            f"it was rewritten by a newer epweave (format {version}; this one reads {FORMAT})",
            "Upgrade epweave, or revert and rewrite the file with this version",
        )
    if "_ep_declared" in vars(part) and block.contract is None:
        block.contract = declared.Contract.for_module(vars(part)["_ep_declared"], block.name)
    return regions


def _found_set(block: Block, kind: str, attribute: str, experts: nn.Module) -> FoundSet:
    name = ".".join(filter(None, (block.name, attribute)))
    label = _label(name, block.module)
    if kind in declared.KINDS:
        return FoundSet(name, kind, weights_of(block.module, attribute, label))
    if kind == LOOP:
        return FoundSet(name, kind, ListedWeights(experts, label, is_block=not attribute))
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
