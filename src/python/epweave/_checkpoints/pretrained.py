"""What loading and saving need of transformers besides its layouts. It is imported only if used."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .._compat import transformers as private
from .._errors import refusal
from .remote_code import save_code


def as_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise refusal("from_pretrained", f"{dtype!r} is not a dtype", "Pass torch.bfloat16, say")
    return found


def keep_in_fp32(model: Any, dtype: torch.dtype) -> None:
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
    return _matches(private.may_be_unused(model), key)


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
