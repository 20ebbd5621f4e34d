"""Finds the tensors of a model's checkpoint that it does not use, so that a save keeps them.

transformers has no module for a multi-token prediction head, say, though the config announces it
and other programs load it.
"""

from __future__ import annotations

import importlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from .._compat import transformers as private
from .._errors import ExpertParallelError
from .dequantize import open_tensors
from .notices import listed, warn_once_for_all
from .recipes import Shapes, for_loading
from .remote_code import SOURCE_FOLDER
from .tensor_files import TensorFiles

_COPIES = "_ep_unused_tensors"  # On a model: their keys, and the folders that have held them.
# With fewer of these, a key is unused because the user cut its module off.
_COUNTS = re.compile(r"(num|n)_\w*(layers|experts|modules)")


def unused_tensors(model: Any, shapes: Shapes) -> Iterator[tuple[str, Tensor]]:
    """Reads one at a time. `shapes` are those of the whole model's state."""
    keys, folders = vars(model).get(_COPIES) or _find(model, shapes)
    vars(model)[_COPIES] = keys, folders
    for folder in folders if keys else ():
        files = _opened(model, folder)
        if files is not None and files.shapes.keys() >= set(keys):
            yield from ((key, files.read(key).clone()) for key in keys)
            return
    if keys:
        warn_once_for_all(f"{folders[0]} no longer has {listed(keys)}, so the save lacks them too")


def note_copy(model: Any, folder: Path) -> None:
    """A trainer may delete the checkpoint that it started from, once it has written this one."""
    keys, folders = vars(model).get(_COPIES, ((), []))
    if keys and folder.absolute() not in folders:
        folders.append(folder.absolute())


def is_same_architecture(model: Any, folder: Path) -> bool:
    """Whether the model is what the folder's config describes, so that what it skips is extra."""
    try:
        stored = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    name = type(model).__name__.removeprefix("FSDP")
    own = json.loads(model.config.to_json_string(use_diff=False))
    return name in (stored.get("architectures") or [name]) and _has_same_counts(own, stored)


def _has_same_counts(own: dict[str, Any], stored: dict[str, Any]) -> bool:
    pairs = [(key, own[key], stored[key]) for key in own.keys() & stored.keys()]
    parts = [(a, b) for _, a, b in pairs if isinstance(a, dict) and isinstance(b, dict)]
    counts = [a == b for key, a, b in pairs if _COUNTS.fullmatch(key) and b is not None]
    return all(counts) and all(_has_same_counts(*pair) for pair in parts)


def _find(model: Any, shapes: Shapes) -> tuple[list[str], list[Path]]:
    folder = vars(model).get(SOURCE_FOLDER) or _loaded_by_transformers_from(model)
    if folder is None or not is_same_architecture(model, folder):
        return [], []
    if (files := _opened(model, folder)) is None:
        return [], []
    recipes = for_loading(model, files.shapes, shapes, remember=False)
    return [key for r in recipes if r.target not in shapes for key in r.sources], [folder]


def _loaded_by_transformers_from(model: Any) -> Path | None:
    if not model.name_or_path or not private.may_have_been_loaded(model):
        return None
    if Path(model.name_or_path).is_dir():
        return Path(model.name_or_path).absolute()
    look_up = importlib.import_module("huggingface_hub").try_to_load_from_cache
    try:
        path = look_up(model.name_or_path, "config.json", revision=private.commit_of(model.config))
    except ValueError:  # It is no name on the Hub.
        return None
    return Path(path).parent if isinstance(path, str) else None


def _opened(model: Any, folder: Path) -> TensorFiles | None:
    """As the model is stored: dequantised, if the model was."""
    try:
        settings = json.loads((folder / "config.json").read_bytes()).get("quantization_config")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Loading has said it.
            if settings and not getattr(model.config, "quantization_config", None):
                return open_tensors(folder, settings, model.dtype)
            return TensorFiles(folder)
    except (OSError, ValueError, ExpertParallelError):
        return None
