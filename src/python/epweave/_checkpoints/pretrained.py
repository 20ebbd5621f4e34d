"""What loading and saving need of transformers besides its layouts. It is imported only if used."""

from __future__ import annotations

import copy
import importlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._compat import transformers as private
from .._errors import refusal
from .remote_code import SOURCE_FOLDER, save_code

_BUILD_OPTIONS = ("attn_implementation", "experts_implementation")


def local_folder(name: str | os.PathLike[str]) -> Path:
    """Fetches a name on the Hugging Face Hub, as transformers would."""
    if (
        not isinstance(name, str)
        or os.path.exists(name)
        or not re.fullmatch(r"\w[^/]*/[^/]+", name)
    ):
        return Path(name)
    hub = importlib.import_module("huggingface_hub")
    return Path(
        hub.snapshot_download(name, allow_patterns=["*.json", "*.py", "model*.safetensors"])
    )


def build(
    cls: Any, folder: Path, dtype: Any, stored_dtype: torch.dtype | None, options: dict[str, Any]
) -> nn.Module:
    transformers = importlib.import_module("transformers")
    is_auto = not issubclass(cls, nn.Module)
    trust = {"trust_remote_code": options.pop("trust_remote_code", None)}
    trust = trust if is_auto else {}
    chosen = {name: options.pop(name) for name in _BUILD_OPTIONS if name in options}
    if "config" in options:
        config = copy.deepcopy(options.pop("config"))
    else:
        reader = transformers.AutoConfig if is_auto else cls.config_class
        config, options = reader.from_pretrained(
            str(folder), return_unused_kwargs=True, **trust, **options
        )
    if unknown := [name for name in options if not private.is_own_option(name)]:
        raise refusal(
            "from_pretrained",
            f"`{unknown[0]}` is neither one of its options nor a setting of the config",
            "Leave it out; `device` and `dtype` say where and how weights are kept",
        )
    if getattr(config, "quantization_config", None):
        raise refusal(
            str(folder),
            "the checkpoint is quantised, and quantised experts cannot be sliced while loading",
            "Load an unquantised checkpoint",
        )
    config.name_or_path = str(folder)
    config.dtype = dtype = as_dtype(dtype or config.dtype or stored_dtype or torch.float32)
    model = private.from_config(cls, config, dtype=dtype, **trust, **chosen)
    vars(model)[SOURCE_FOLDER] = folder.absolute()
    _keep_in_fp32(model, dtype)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(str(folder))
    built: nn.Module = model.eval()
    return built


def as_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise refusal("from_pretrained", f"{dtype!r} is not a dtype", "Pass torch.bfloat16, say")
    return found


def _keep_in_fp32(model: Any, dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        return
    names = private.kept_in_fp32(model, only_strictly=dtype == torch.bfloat16)
    anywhere = private.matches_parts_of_names(model)
    patterns = [name.replace("*", ".*") if anywhere else rf"(^|\.){name}($|\.)" for name in names]
    for key, tensor in model.state_dict(keep_vars=True).items():
        if _matches(patterns, key) and tensor.is_floating_point():
            tensor.data = tensor.data.float()


def may_be_missing(model: Any, key: str) -> bool:
    return _matches(private.may_be_missing(model), key)


def may_be_unused(model: Any, key: str) -> bool:
    old = [r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"]
    return _matches([*old, *private.may_be_unused(model)], key)


def keys_not_saved(model: Any, state: dict[str, Any]) -> set[str]:
    """Those that the model says to skip, and all but one name of each weight that it ties."""
    declared = private.tied_keys(model)
    skipped, seen = private.never_saved(model), set()
    for tied, key in sorted((_matches(declared, key), key) for key in state):
        if tied and id(state[key]) in seen:
            skipped.add(key)
        seen.add(id(state[key]))
    return skipped


def write_config(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    save_code(model, config, folder)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _matches(patterns: Iterable[str] | None, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())
