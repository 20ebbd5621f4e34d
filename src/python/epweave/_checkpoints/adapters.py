"""Saves and loads a parallel model's PEFT adapters, in the files that PEFT has for the whole."""

from __future__ import annotations

import copy
import importlib
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.transformers import has_own_adapters, is_model
from .._errors import refusal
from .._parallel_model import ParallelModel
from .._setup.base_values import steered_tensors
from .._sharding.adapters import is_adapter_layer
from .replacement import flush
from .state import WholeState, local_state
from .tensor_files import Draft

WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def has_adapters(model: nn.Module) -> bool:
    return _is_peft_model(model) or any(map(is_adapter_layer, model.modules()))


def save_adapters(model: Any, folder: Path) -> None:
    """Collective. Only the adapters travel, and rank 0 writes them."""
    layout = ParallelModel.of(model).layout
    with layout.failing_together("save_pretrained"):
        places = _places(model)
        ParallelModel.of(model).adopt()
        state = local_state(model)
        # PEFT would gather these itself.
        offered = {k: torch.empty(1) if hasattr(v, "to_local") else v for k, v in state.items()}
        real = {id(offered[key]): value for key, value in state.items()}
        chosen = {name: _chosen(model, name, offered, real) for name in places}
        own_targets = {name: _targets(model, name) for name in places}
    targets = layout.from_everyone(own_targets)
    steered = _steered(model, state)
    for local in chosen.values():
        saved = set(map(id, local.values()))
        local.update({key: value for key, value in steered.items() if id(value) not in saved})
    whole = {name: dict(WholeState(model, local)) for name, local in chosen.items()}
    draft = Draft(folder)
    with layout.failing_together("save_pretrained"):
        if dist.get_rank() == 0:
            try:
                draft.begin()
                configs = {
                    name: _config(model, name, [t[name] for t in targets]) for name in places
                }
                _write_configs(model, configs, offered, draft)
                for name, place in places.items():
                    _write_weights(whole[name], draft.staging / place / WEIGHTS)
                _publish(draft)
            finally:
                draft.discard()


def load_adapters(model: Any, folder: Path) -> None:
    """Fills the adapters that the model already has. Collective."""
    peft = importlib.import_module("peft")
    with ParallelModel.of(model).layout.failing_together(str(folder)):
        for name, place in _places(model).items():
            if not (path := folder / place / WEIGHTS).is_file():
                raise refusal(str(path), "there is no such file", "Give a checkpoint of this model")
            stored = importlib.import_module("safetensors.torch").load_file(path)
            result = peft.set_peft_model_state_dict(model, stored, name)
            missing = [key for key in result.missing_keys if name in key.split(".")]
            if misfits := [*missing, *result.unexpected_keys]:
                raise refusal(
                    str(path),
                    f"only one of it and the model has `{misfits[0]}`",
                    "Add adapters with the settings that they had when they were saved",
                )


def _places(model: Any) -> dict[str, str]:
    """Each adapter that is saved, and where, relative to the checkpoint."""
    if _is_peft_model(model):
        return {name: "" if name == "default" else name for name in model.peft_config}
    if is_model(model) and has_own_adapters(model) and len(model.active_adapters()) == 1:
        return {model.active_adapters()[0]: ""}
    raise refusal(
        type(model).__name__,
        "it has PEFT adapters, which an ordinary checkpoint has no place for",
        "Pass the PEFT model to save the adapters, or call its merge_and_unload() first",
    )


def _is_peft_model(model: object) -> bool:
    return hasattr(type(model), "get_base_model") and hasattr(type(model), "peft_config")


def _chosen(model: Any, name: str, offered: dict[str, Any], real: dict[int, Any]) -> dict[str, Any]:
    """What PEFT would save of this rank's state, under the keys that it would use."""
    state = importlib.import_module("peft").get_peft_model_state_dict(model, offered, name)
    return {_stored_key(model, key): real.get(id(value), value) for key, value in state.items()}


def _steered(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """What the script has changed of the base model, on any rank. PEFT loads it like the rest."""
    changed = set(map(id, steered_tensors(model)))
    own = [key for key, value in state.items() if id(value) in changed]
    keys = {key for keys in ParallelModel.of(model).layout.from_everyone(own) for key in keys}
    return {_stored_key(model, key): value for key, value in state.items() if key in keys}


def _stored_key(model: Any, key: str) -> str:
    return key if _is_peft_model(model) else _PREFIX + key


def _targets(model: Any, name: str) -> tuple[Any, set[str]]:
    """The adapter's `target_modules`, and the modules of this rank that it names."""
    config = model.peft_config[name]
    stated = getattr(config, "target_modules", None)
    if not isinstance(stated, set | list):
        return stated, set()
    matches = importlib.import_module("peft.tuners.tuners_utils").check_target_module_exists
    layers = (key.removeprefix(_PREFIX) for key, m in model.named_modules() if is_adapter_layer(m))
    return set(stated), {key for key in layers if matches(config, key)}


def _config(model: Any, name: str, by_rank: list[tuple[Any, set[str]]]) -> Any:
    """PEFT turns "all-linear" into the names that it finds, and each rank has other experts."""
    config = copy.copy(model.peft_config[name])
    if any(stated != by_rank[0][0] for stated, _ in by_rank):
        config.target_modules = {key for _, keys in by_rank for key in keys}
    return config


def _write_configs(model: Any, configs: dict[str, Any], state: Any, draft: Draft) -> None:
    if not _is_peft_model(model):
        for config in configs.values():
            config.save_pretrained(str(draft.staging))
        return
    if (card := draft.folder / "README.md").is_file():  # PEFT adds to it.
        shutil.copy(card, draft.staging)
    kept = dict(model.peft_config)
    model.peft_config.update(configs)
    try:
        stock = type(model).save_pretrained
        stock(model, str(draft.staging), state_dict=state, save_embedding_layers=False)
    finally:
        model.peft_config.update(kept)


def _write_weights(tensors: dict[str, Tensor], path: Path) -> None:
    save = importlib.import_module("safetensors.torch").save_file
    save({key: tensor.contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})
    shutil.copymode(path.with_name("adapter_config.json"), path)  # safetensors ignores the umask.


def _publish(draft: Draft) -> None:
    """Each file is replaced whole, the weights last."""
    files = [path for path in draft.staging.rglob("*") if path.is_file()]
    for path in files:
        flush(path)
    for path in sorted(files, key=lambda path: path.name == WEIGHTS):
        target = draft.folder / path.relative_to(draft.staging)
        target.parent.mkdir(exist_ok=True)
        os.replace(path, target)
    flush(draft.folder)
