"""The keywords that scripts pass to transformers' `from_pretrained` by habit."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import Any

import torch

from .._compat.transformers import passed_on_by_auto_class
from .._errors import refusal

# These say how to get at the weights, and change nothing about the model.
_WITHOUT_EFFECT = """
    adapter_kwargs allow_all_kernels disable_mmap ignore_mismatched_sizes low_cpu_mem_usage
    max_memory name_or_path offload_buffers offload_folder offload_state_dict resume_download
    tqdm_class use_safetensors weights_only
""".split()  # noqa: SIM905

_ONLY_WHEN_OFF = """
    device_mesh distributed_config from_flax from_tf fusion_config gguf_file kernel_config
    key_mapping load_in_4bit load_in_8bit output_loading_info proxies state_dict tp_plan tp_size
    use_kernels variant
""".split()  # noqa: SIM905


def drop_habitual(options: dict[str, Any]) -> None:
    for name in (*_WITHOUT_EFFECT, *passed_on_by_auto_class()):
        options.pop(name, None)
    for name in _ONLY_WHEN_OFF:
        if options.pop(name, None):
            raise refusal(
                "from_pretrained",
                f"it cannot load a parallel model with `{name}`",
                "Leave that out, or load the model without epweave",
            )


def quantization(options: dict[str, Any]) -> tuple[bool, Any]:
    """Whether to dequantise the checkpoint's experts, and any settings for four bits."""
    dequantize, given = options.pop("dequantize", False), options.pop("quantization_config", None)
    if given is None:
        return bool(dequantize), None
    if isinstance(given, dict):
        auto = importlib.import_module("transformers.quantizers").AutoQuantizationConfig
        given = auto.from_dict(given)
    if getattr(given, "load_in_4bit", False):
        importlib.import_module("bitsandbytes")  # Before anything is downloaded.
        return True, given
    if not getattr(given, "dequantize", False):
        raise refusal(
            "from_pretrained",
            f"it cannot quantise a model as this {type(given).__name__} asks",
            "Pass BitsAndBytesConfig(load_in_4bit=True), or nothing for a quantised checkpoint",
        )
    return True, None


def device_of(device_map: Any) -> torch.device | None:
    """A strategy such as "auto" means this rank's own device, since the others have theirs."""
    if isinstance(device_map, Mapping):
        if len(places := set(device_map.values())) != 1 or "disk" in places:
            raise refusal(
                "from_pretrained",
                "`device_map` spreads the model over several places, and a rank has one device",
                "Name one device, and start a rank for each",
            )
        (device_map,) = places
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        device_map = int(os.environ.get("LOCAL_RANK", "0"))
    if isinstance(device_map, int):
        return torch.device(accelerator.type, device_map) if accelerator else torch.device("cpu")
    return None if device_map is None else torch.device(device_map)
