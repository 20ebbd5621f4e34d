"""`python -m epweave record`: what a real build shows that source alone cannot."""

from __future__ import annotations

import argparse
import inspect
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._client import explained_blocks
from .._compat.transformers import lacks_sdpa
from .._errors import ExpertParallelError, refusal
from .._setup.blocks import weights_of
from .._setup.freshness import source_name
from .model_source import ModelSource, add_model_argument
from .settings import declarations_for

FORMAT = 1
_ROUTER = re.compile(r"gat(e|ing)|rout|switch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: print it")


def run(arguments: argparse.Namespace) -> int:
    source = ModelSource(arguments.model)
    with torch.device("meta"):
        model = source.build().model
    blocks = list(_Recorder(source, arguments.output).blocks(model))
    if not blocks:
        raise refusal(
            arguments.model,
            "the model has no block that looks like MoE",
            "Name the block in a [[tool.epweave.boundary]] entry",
        )
    records = {"format": FORMAT, "kind": "epweave-records", "blocks": blocks}
    text = json.dumps(records | {"parameters": _parameters(model)} | _for_plans(model), indent=1)
    text += "\n"
    if arguments.output is None:
        sys.stdout.write(text)
    else:
        arguments.output.write_text(text)
        print(f"Recorded {len(blocks)} blocks in {arguments.output}", file=sys.stderr)
    return 0


class _Recorder:
    def __init__(self, source: ModelSource, output: Path | None) -> None:
        self.source = source
        self.folder = None if output is None else output.resolve().parent

    def blocks(self, model: nn.Module) -> Iterator[dict[str, Any]]:
        inside_experts: set[nn.Module] = set()
        for name, module in model.named_modules():
            record = None if module in inside_experts else self._record(name, module)
            if record is not None:
                for attribute in record["experts"]:
                    inside_experts.update(module.get_submodule(attribute).modules())
                yield record

    def _record(self, name: str, module: nn.Module) -> dict[str, Any] | None:
        cls, forward = type(module), _forward_of(module)
        home = self.source.home_of(cls)
        # A patched nn.Module or nn.Linear is defined in torch, but its forward is the user's.
        governed = home if "forward" not in vars(module) else self.source.home_of(forward) or home
        if home is None or governed is None:
            return None
        by_rules = [
            block
            for part in (*cls.__mro__, forward)
            if (path := self.source.home_of(part)) and not part.__module__.startswith("torch.")
            for block in explained_blocks(path).get(source_name(part), ())
        ]
        declared = declarations_for(governed, name, source_name(cls))
        compute = getattr(module, "local_compute_fn", None)
        for entry in declared:
            compute = compute or entry.get("local_compute_fn")
        regions = [region for block in by_rules for region in block["regions"]]
        named = [entry["experts"] for entry in declared if "experts" in entry]
        named += [r["experts"] for r in regions if r["experts"] or r["kind"] == "loop"]
        experts = [a for a in dict.fromkeys(named or _routed_lists(module)) if _holds(module, a)]
        refused = any(block["state"] == "refused" for block in by_rules)
        if not (experts or declared or compute or refused):
            return None
        return {
            "name": name,
            "class": source_name(cls),
            "source_file": self._spelled(home),
            "forward": self._forward_record(module, forward),
            "experts": experts,
            "expert_count": _count(module, experts),
            "local_compute_fn": _importable_name(name, compute),
            "parameters": _parameters(module),
        }

    def _forward_record(self, module: nn.Module, forward: Any) -> dict[str, str] | None:
        home = self.source.home_of(forward)
        if home is None or forward is nn.Module.forward:
            return None
        owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
        on_class = forward is inspect.unwrap(vars(owner)["forward"])
        # A decorator without functools.wraps hides the method behind a function of its own.
        return {
            "function": f"{source_name(owner)}.forward" if on_class else source_name(forward),
            "source_file": self._spelled(
                (self.source.home_of(owner) or home) if on_class else home
            ),
            "bound": "class" if on_class else "instance",
        }

    def _spelled(self, path: Path) -> str:
        """Relative where it can be, so that the records can be committed with the source."""
        if self.folder is not None and path.is_relative_to(self.folder):
            return path.relative_to(self.folder).as_posix()
        return str(path)


def _forward_of(module: nn.Module) -> Any:
    serving = inspect.unwrap(module.forward)
    return inspect.unwrap(getattr(serving, "__func__", serving))


def _holds(module: nn.Module, attribute: str) -> bool:
    try:
        module.get_submodule(attribute)
    except AttributeError:
        return False
    return True


def _routed_lists(module: nn.Module) -> Iterator[str]:
    """Lists of modules, under any name, beside a router with one output for each member."""
    widths = {
        width
        for name, parameter in module.named_parameters()
        if name.count(".") <= 2 and _ROUTER.search(name.partition(".")[0]) and parameter.dim() == 2
        for width in parameter.shape
    }
    for name, child in module.named_children():
        size = len(child) if isinstance(child, (nn.ModuleList, nn.ModuleDict)) else 0
        if size > 1 and size in widths and not re.search(f"shared|norm|{_ROUTER.pattern}", name):
            yield name


def _count(module: nn.Module, experts: list[str]) -> int | None:
    try:
        return sum(weights_of(module, experts[0], "").runs) if experts else None
    except ExpertParallelError:
        return None  # `parallelize` will say why.


def _importable_name(where: str, function: Any) -> str | None:
    if function is None or isinstance(function, str):
        return function
    name = f"{function.__module__}:{getattr(function, '__qualname__', '<unnamed>')}"
    if "<" in name or name.startswith("__main__:"):
        raise refusal(
            where,
            f"its local_compute_fn, {name}, cannot be imported",
            "Define it at the top level of a module",
        )
    return name


def _for_plans(model: nn.Module) -> dict[str, Any]:
    """What the planner otherwise reads off the source: config.json may leave out the defaults."""
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "to_dict"):
        return {}
    return {"config": _numbers(config.to_dict()), "only_eager_attention": lacks_sdpa(model)}


def _numbers(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _numbers(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if type(value) in (int, float, dict) or key == "model_type"
    }


def _parameters(module: nn.Module) -> dict[str, Any]:
    return {
        name: {"shape": list(parameter.shape), "dtype": str(parameter.dtype).removeprefix("torch.")}
        for name, parameter in module.named_parameters()
    }
