"""`from_pretrained`: builds a model without weights, shards it, and reads only what is left."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy

from .._compat.transformers import is_model, is_model_class
from .._compat.versions import check_versions
from .._errors import refusal
from .._parallel_model import ParallelModel, unwrapped
from .._ranks.layout import Layout
from .._ranks.replicas import copy_from_first_rank, open_host_group
from .._setup.base_values import note_base_values
from .._setup.in_memory import rewritten_in_memory
from .._setup.parallelize import apply, arrange, place_evenly
from .._setup.plan import PlanSource
from .._setup.ties import check_ties_between_stages
from .._training.fully_shard import fully_shard as shard_fully
from . import hub, keywords, pretrained
from .building import Blueprint
from .dequantize import QuantizedFiles
from .empty_model import EmptyModel, parameters_on_meta
from .notices import listed
from .quantized import QuantizedExperts, quantize_dense
from .reading import Reader
from .state import local_state
from .tensor_files import TensorFiles

_WHERE = "from_pretrained"


def from_pretrained(
    cls: Callable[..., Any],
    folder: str | os.PathLike[str],
    ep_size: int | None = None,
    *,
    mesh: DeviceMesh | None = None,
    plan: PlanSource | None = None,
    sequence_parallel: bool | None = None,
    executor: str = "collective",
    timeout: timedelta | None = None,
    gather: bool = True,
    fully_shard: bool | Mapping[str, Any] = False,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Loads a safetensors checkpoint as a parallel model, in evaluation mode.

    Every rank calls this, and reads the dense weights and its own experts. `cls` is a transformers
    class, for which `options` are those of its own `from_pretrained` and `dequantize`, or
    anything that `cls(**options)` builds a module from. The arguments from `ep_size` to `gather`
    are those of `parallelize`. With `fully_shard`, which is True or the options of
    `epweave.fully_shard`, a rank reads only its part of each weight. Experts stay as an FP8
    or MXFP4 checkpoint has them, or get the four bits that a `quantization_config` asks for.
    """
    check_versions(with_transformers=is_model_class(cls))
    layout, read_plan = arrange(ep_size, mesh, plan, sequence_parallel, timeout)
    open_host_group(layout)
    sharding = {} if fully_shard is True else None if fully_shard is False else fully_shard
    dequantize, four_bits = False, None
    adapter = None
    if is_model_class(cls):
        folder, adapter = _without_adapter(folder, options, layout)
        keywords.drop_habitual(options)
        dequantize, four_bits = keywords.quantization(options)
        named = options.pop("device_map", None)
        # As in transformers, since trainers do not move a model of bitsandbytes.
        mapped = keywords.device_of("auto" if named is None and four_bits else named)
        device = mapped if device is None else device
    if device is None:
        device = torch.get_default_device() if sharding is None else layout.mesh.device_type
    target = torch.device(device)
    build = _build_with_transformers if is_model_class(cls) else _build_plain
    model, files = build(cls, folder, dtype, options, layout)
    is_quantized = four_bits is not None or (isinstance(files, QuantizedFiles) and not dequantize)
    if is_quantized and sharding is not None:
        raise refusal(
            _WHERE,
            "`fully_shard` would divide experts that are to stay quantised",
            "Call epweave.fully_shard once the adapters are on, or pass only dequantize=True",
        )

    with rewritten_in_memory(model, layout):
        with layout.failing_together(_WHERE):
            empty = EmptyModel(model, files, os.fspath(folder), target)
            new = empty.before_sharding()
        empty.reader.check_unused(layout)
        copy_from_first_rank(type(model).__name__, [tensor.data for tensor in new], layout.data)
        apply(model, layout, read_plan or place_evenly, executor, gather)
    if sharding is not None:
        shard_fully(model, **sharding)
    is_offloaded = isinstance((sharding or {}).get("offload_policy"), CPUOffloadPolicy)
    with layout.failing_together(_WHERE):
        experts = QuantizedExperts(empty.reader, four_bits, target) if is_quantized else None
        empty.after_sharding(is_offloaded=is_offloaded, progress=progress)
        if four_bits is not None:
            quantize_dense(model, four_bits)
        if experts is not None:  # Last, so that the dense layers have shrunk by then.
            experts.read(progress=progress)
    check_ties_between_stages(model, layout)
    note_base_values(model)
    if adapter is not None:
        with layout.failing_together(_WHERE):
            model.load_adapter(**adapter)  # type: ignore[operator]
    return model


def load_into(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Fills a parallel model's own tensors from what `save_pretrained` wrote. Collective."""
    model = unwrapped(model)
    parallel = ParallelModel.of(model)
    parallel.adopt()
    state = {key: value for key, value in local_state(model).items() if isinstance(value, Tensor)}
    layout, shapes = parallel.layout, {key: tuple(value.shape) for key, value in state.items()}
    with layout.failing_together("load_into"):
        reader = Reader(model, TensorFiles(Path(folder)), os.fspath(folder), shapes)
        stored = {id(state[key]) for key in state if key in reader.stored}
        skipped = pretrained.keys_not_saved(model, state) if is_model(model) else ()
        if keys := [k for k, t in state.items() if id(t) not in stored and k not in skipped]:
            raise reader.misfit(f"it lacks {listed(keys)}")
    reader.check_unused(layout)
    with layout.failing_together("load_into"):
        reader.read(state, progress=False)


def _without_adapter(name: Any, options: dict[str, Any], layout: Layout) -> tuple[Any, Any]:
    """The base model's name, and the keywords of `load_adapter` if there is an adapter too."""
    given = hub.hub_options(options)
    with layout.failing_together(_WHERE):
        try:
            base, adapter, kept = hub.base_and_adapter(name, options)
        except OSError as error:  # transformers hides what the Hub said.
            raise error.__cause__ or error from None
    for key in given.keys() - kept.keys():
        del options[key]
    named = {"adapter_name": options.pop("adapter_name", "default"), "adapter_kwargs": given}
    return base, adapter and {"peft_model_id": adapter, **named}


def _build_with_transformers(
    cls: Any, name: str | os.PathLike[str], dtype: Any, options: dict[str, Any], layout: Layout
) -> tuple[nn.Module, TensorFiles]:
    older_name = options.pop("torch_dtype", None)
    dtype = _chosen(dtype or older_name)
    blueprint = Blueprint.read(cls, hub.locate(name, options, layout), options)
    with layout.failing_together(_WHERE):
        files = blueprint.open_tensors(dtype)
        # As in transformers, only weights that the checkpoint lacks draw random numbers.
        with torch.random.fork_rng([]), parameters_on_meta():
            return blueprint.build(), files


def _build_plain(
    cls: Any, folder: str | os.PathLike[str], dtype: Any, options: dict[str, Any], layout: Layout
) -> tuple[nn.Module, TensorFiles]:
    dtype = _chosen(dtype)
    with layout.failing_together(_WHERE):
        files = TensorFiles(Path(folder))
        with parameters_on_meta():
            model = cls(**options)
        if not isinstance(model, nn.Module):
            raise refusal(
                _WHERE,
                f"its first argument gave a {type(model).__name__}, not a module",
                "Pass the model's class, or a function that builds the model",
            )
        for parameter in model.parameters():
            if dtype is not None and parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        return model.eval(), files


def _chosen(dtype: Any) -> torch.dtype | None:
    return None if dtype in (None, "auto") else pretrained.as_dtype(dtype)
