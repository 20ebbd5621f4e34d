"""Saves the `.py` files that a config's `auto_map` names, without which it cannot be loaded."""

from __future__ import annotations

import importlib
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._compat.transformers import is_remote_code
from .._errors import ExpertParallelWarning

SOURCE_FOLDER = "_ep_source_folder"  # On a model: where `from_pretrained` found its files.


def save_code(model: Any, config: Any, folder: Path) -> None:
    """Also for a class that was imported by hand, which transformers does not take for remote."""
    dynamic = importlib.import_module("transformers.dynamic_module_utils")
    if is_remote_code(model):
        dynamic.custom_object_save(model, folder, config=config)
    # The code that ran comes first, and then the folder that the model was loaded from.
    modules = (sys.modules.get(cls.__module__) for cls in (type(model), type(config)))
    places = [Path(file).parent for module in modules if (file := getattr(module, "__file__", ""))]
    places.append(Path(vars(model).get(SOURCE_FOLDER) or model.name_or_path))
    stock = Path(dynamic.__file__ or "").parent
    for name in dict.fromkeys(_named_files(config)):
        found = (p / name for p in places if (p / name).is_file() and not p.is_relative_to(stock))
        if (path := next(found, None)) is None:
            text = f"the config's auto_map names {name}, which was not found and is not saved"
            warnings.warn(text, ExpertParallelWarning, stacklevel=4)
            continue
        for needed in map(Path, (path, *dynamic.get_relative_import_files(path))):
            shutil.copyfile(needed, folder / needed.name)


def _named_files(config: Any) -> Iterator[str]:
    for references in (getattr(config, "auto_map", None) or {}).values():
        for reference in [references] if isinstance(references, str) else references:
            if reference and "--" not in reference:  # Those are in another repository.
                yield f"{reference.rpartition('.')[0]}.py"
