"""Saves and loads a parallel model's PEFT adapters, in the files that PEFT has for the whole."""

from __future__ import annotations

import importlib
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.torch import pytree
from .._compat.transformers import has_own_adapters, is_model
from .._errors import refusal
from .._parallel_model import ParallelModel
from .._setup.base_values import steered_tensors
from .._sharding.adapters import is_adapter_layer
from .replacement import flush
from .state import WholeState, local_state, on_cpu
from .tensor_files import Draft

WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def has_adapters(model: nn.Module) -> bool:
    return _is_peft_model(model) or any(map(is_adapter_layer, model.modules()))


def save_adapters(model: Any, folder: Path) -> None:
    """Collective. Only the adapters travel, and rank 0 writes them."""
    layout = ParallelModel.of(model).layout
    with layout.failing_together("save_pretrained"):
        chosen = _chosen(model)
    whole = {name: dict(WholeState(model, local)) for name, local in chosen.items()}
    with layout.failing_together("save_pretrained"):
        if dist.get_rank() == 0:
            _write(model, whole, Draft(folder))


def save_adapters_alone(model: Any, folder: Path) -> None:
    _write(model, pytree.tree_map(on_cpu, _chosen(model)), Draft(folder))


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


def _chosen(model: Any) -> dict[str, dict[str, Any]]:
    """For each adapter, what PEFT would save, under the keys that it would use.

    What the script has changed of the base model comes too, and PEFT loads it like the rest.
    """
    ParallelModel.of(model).adopt()
    state, offered = local_state(model), _offered(model)
    keys = {id(value): key for key, value in offered.items()}
    steered = set(map(id, steered_tensors(model)))
    prefix, chosen = "" if _is_peft_model(model) else _PREFIX, {}
    for name in _places(model):
        theirs = importlib.import_module("peft").get_peft_model_state_dict(model, offered, name)
        own = {key: state[keys[id(v)]] if id(v) in keys else v for key, v in theirs.items()}
        lacking = steered - set(map(id, own.values()))
        own |= {key: value for key, value in state.items() if id(value) in lacking}
        chosen[name] = {prefix + key: value for key, value in own.items()}
    return chosen


def _offered(model: Any) -> dict[str, Any]:
    """With stand-ins for what PEFT would gather."""
    state = local_state(model)
    return {key: torch.empty(1) if hasattr(v, "to_local") else v for key, v in state.items()}


def _write(model: Any, whole: dict[str, dict[str, Tensor]], draft: Draft) -> None:
    try:
        draft.begin()
        if _is_peft_model(model):
            if (card := draft.folder / "README.md").is_file():  # PEFT adds to it.
                shutil.copy(card, draft.staging)
            state = _offered(model)
            model.save_pretrained(str(draft.staging), state_dict=state, save_embedding_layers=False)
        else:
            model.peft_config[next(iter(whole))].save_pretrained(str(draft.staging))
        for name, place in _places(model).items():
            _write_weights(whole[name], draft.staging / place / WEIGHTS)
        _publish(draft)
    finally:
        draft.discard()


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
