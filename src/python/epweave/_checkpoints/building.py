"""Builds a transformers model from a checkpoint's config, as its own `from_pretrained` would."""

from __future__ import annotations

import copy
import importlib
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._compat import transformers as private
from .._errors import refusal
from . import pretrained
from .dequantize import open_tensors
from .hub import Source
from .remote_code import SOURCE_FOLDER
from .tensor_files import TensorFiles

_BUILD_OPTIONS = ("attn_implementation", "experts_implementation")


@dataclass
class Blueprint:
    cls: Any
    config: Any
    options: dict[str, Any]  # For the class.
    source: Source
    generation_config: Any

    @classmethod
    def read(cls, given: Any, source: Source, options: dict[str, Any]) -> Blueprint:
        """Imports any remote code. Collective."""
        return source.in_turn(lambda hub: cls._read(given, source, dict(options), hub))

    @classmethod
    def _read(
        cls, given: Any, source: Source, options: dict[str, Any], hub: dict[str, Any]
    ) -> Blueprint:
        trust = options.pop("trust_remote_code", None)
        chosen = {name: options.pop(name) for name in _BUILD_OPTIONS if name in options}
        chosen = {name: value for name, value in chosen.items() if value is not None}
        generation_config = options.pop("generation_config", None)
        config = _config(given, source, options, hub, trust)
        config.name_or_path = source.name
        if not issubclass(given, nn.Module):
            remote = private.remote_class(given, config, trust, hub)
            given, chosen = (
                remote or given,
                chosen | ({} if remote else {"trust_remote_code": False}),
            )
        return cls(given, config, chosen, source, generation_config)

    def open_tensors(self, dtype: torch.dtype | None) -> TensorFiles:
        """Also settles the dtype, and leaves the config that of an unquantised model."""
        config, folder = self.config, self.source.folder
        holders = (config, config.get_text_config())
        found = [vars(holder).pop("quantization_config", None) for holder in holders]
        settings = next((s if isinstance(s, dict) else s.to_dict() for s in found if s), None)
        dtype = dtype or (config.dtype and pretrained.as_dtype(config.dtype))
        files = open_tensors(folder, settings, dtype)
        config.dtype = dtype or files.dtype or torch.float32
        return files

    def build(self) -> nn.Module:
        folder, dtype = self.source.folder, self.config.dtype
        model = private.from_config(self.cls, self.config, dtype=dtype, **self.options)
        vars(model)[SOURCE_FOLDER] = folder.absolute()
        pretrained.keep_in_fp32(model, dtype)
        if self.generation_config is not None:
            model.generation_config = copy.deepcopy(self.generation_config)
        elif model.can_generate() and (folder / "generation_config.json").is_file():
            reader = importlib.import_module("transformers").GenerationConfig
            model.generation_config = reader.from_pretrained(str(folder))
        built: nn.Module = model.eval()
        return built


def _config(
    cls: Any, source: Source, options: dict[str, Any], hub: dict[str, Any], trust: bool | None
) -> Any:
    config = options.pop("config", None)
    if config is not None and not isinstance(config, str | os.PathLike):
        config, unknown = copy.deepcopy(config), list(options)
    else:
        if issubclass(cls, nn.Module):
            reader, name, hub = cls.config_class, str(source.folder), {}
        else:
            reader, name = importlib.import_module("transformers").AutoConfig, source.name
            hub = hub | {"trust_remote_code": trust}
        name = os.fspath(config or name)
        config, unused = reader.from_pretrained(name, return_unused_kwargs=True, **hub, **options)
        # Reading a config also swallows options that are no settings of it.
        unknown = [name for name in options if name in unused or not hasattr(config, name)]
    if unknown:
        raise refusal(
            "from_pretrained",
            f"`{unknown[0]}` is neither one of its options nor a setting of the config",
            "Leave it out; `device` and `dtype` say where and how weights are kept",
        )
    return config
