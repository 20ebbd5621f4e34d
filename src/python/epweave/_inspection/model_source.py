"""Builds the model that a command line names: a transformers folder, or `module:factory`."""

from __future__ import annotations

import argparse
import filecmp
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .._compat.transformers import from_config
from .._errors import refusal


class Built(NamedTuple):
    model: nn.Module
    inputs: Callable[[int], Any] | None = None  # From a seed to a batch.


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a folder with config.json, module:factory, or 'module:factory(arguments)'. Its code "
        "is run. The factory, which may be a class, returns the model, or the model and a function "
        "from a seed to a batch",
    )


class ModelSource:
    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.folder = Path(spec).resolve() if Path(spec, "config.json").is_file() else None
        if self.folder is None and (Path(spec).exists() or ":" not in spec):
            raise refusal(
                spec,
                "this is neither a folder with config.json nor `module:factory`",
                "Name one of the two",
            )

    def config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.folder, trust_remote_code=True)

    def build(self, config: Any = None) -> Built:
        if self.folder is not None:
            return Built(self._from_config(config or self.config()))
        made = self._call_factory()
        built = Built(*made) if isinstance(made, tuple) else Built(made)
        if not isinstance(built.model, nn.Module):
            raise refusal(
                self.spec, f"it returned a {type(built.model).__name__}", "Return an nn.Module"
            )
        return built

    def _call_factory(self) -> Any:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        name, bracket, arguments = self.spec.partition("(")
        try:
            factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise refusal(
                self.spec, f"it cannot be imported ({error})", "Run this from the module's folder"
            ) from None
        names = vars(sys.modules[name.partition(":")[0]]) | {
            "arguments_given": lambda *a, **k: (a, k)
        }
        try:
            args, kwargs = eval(f"arguments_given({arguments}", names) if bracket else ((), {})
            inspect.signature(factory).bind(*args, **kwargs)
        except (SyntaxError, NameError, TypeError) as error:
            raise refusal(
                self.spec,
                f"it cannot be called like this ({error})",
                f"Give its arguments as Python, with the module's own names: '{name}(...)'. "
                "Or name a function that returns a small model",
            ) from None
        return factory(*args, **kwargs)

    def _from_config(self, config: Any) -> nn.Module:
        import transformers
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        assert self.folder is not None
        written = json.loads((self.folder / "config.json").read_bytes())
        wanted = (written.get("architectures") or [""])[0]
        own = [code for auto, code in written.get("auto_map", {}).items() if "Model" in auto]
        if own:
            code = max(own, key=lambda code: (code.endswith(f".{wanted}"), "CausalLM" in code))
            cls = get_class_from_dynamic_module(code.rpartition("--")[2], self.folder)
        elif wanted and hasattr(transformers, wanted):
            cls = getattr(transformers, wanted)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        else:
            cls = transformers.MODEL_MAPPING[type(config)]
        model: nn.Module = from_config(cls, config)
        return model

    def home_of(self, defined: Any) -> Path | None:
        """The file that the user edits. transformers imports a copy of a folder's own code."""
        try:
            imported = inspect.getsourcefile(defined)
        except (OSError, TypeError):
            return None
        if not (imported and os.path.isfile(imported)):
            return None
        path = Path(imported).resolve()
        if self.folder is not None and "transformers_modules" in path.parts:
            own = self.folder / path.name
            if own.is_file() and filecmp.cmp(own, path, shallow=False):
                return own.resolve()
        return path
