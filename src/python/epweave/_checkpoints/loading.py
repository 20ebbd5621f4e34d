"""`from_pretrained`: builds a model without weights, shards it, and reads only what is left."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from .._compat.transformers import is_model_class
from .._errors import refusal
from .._parallel_model import ParallelModel
from .._ranks.replicas import copy_from_first_rank
from .._setup.in_memory import rewritten_in_memory
from .._setup.parallelize import apply, arrange, place_evenly
from .._setup.plan import PlanSource
from . import pretrained
from .reading import Reader
from .tensor_files import TensorFiles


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
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Loads a safetensors checkpoint as a parallel model, in evaluation mode.

    Every rank calls this, and reads the dense weights and its own experts. `cls` is a transformers
    class, for which `options` change the config, or anything that `cls(**options)` builds a module
    from. The arguments from `ep_size` to `timeout` are those of `parallelize`.
    """
    layout, read_plan = arrange(ep_size, mesh, plan, sequence_parallel, timeout)
    dtype = None if dtype in (None, "auto") else pretrained.as_dtype(dtype)
    target = torch.get_default_device() if device is None else torch.device(device)
    with layout.failing_together("from_pretrained"):
        is_transformers = is_model_class(cls)
        path = pretrained.local_folder(folder) if is_transformers else Path(folder)
        files = TensorFiles(path)
        with _parameters_on_meta():
            if is_transformers:
                model = pretrained.build(cls, path, dtype, files.dtype, options)
            else:
                model = _build(cls, dtype, options)
    with rewritten_in_memory(model, layout):
        with layout.failing_together("from_pretrained"):
            reader = Reader(model, files, str(path), target, is_stage=layout.pipelined)
            reader.read_tables()
        apply(model, layout, read_plan or place_evenly, executor)
    with layout.failing_together("from_pretrained"):
        new = reader.read_rest(ParallelModel.of(model).local_shards(), progress)
    copy_from_first_rank(type(model).__name__, [tensor.data for tensor in new], layout.data)
    return model


def _build(cls: Callable[..., Any], dtype: torch.dtype | None, options: dict[str, Any]) -> Any:
    model = cls(**options)
    if not isinstance(model, nn.Module):
        raise refusal(
            "from_pretrained",
            f"its first argument gave a {type(model).__name__}, not a module",
            "Pass the model's class, or a function that builds the model",
        )
    if dtype is not None:
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
    return model.eval()


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers and plain tensors stay real: checkpoints lack many, such as rotary frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: Tensor | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        # Remembered on the original, so that registering it twice still ties the two.
        state = vars(parameter)
        if "_ep_on_meta" not in state:
            empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(empty).update(state)
            state["_ep_on_meta"] = empty
        return state["_ep_on_meta"]

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _DataToMeta():
        yield


class _DataToMeta(TorchFunctionMode):
    """Lets `parameter.data = values` initialise a parameter that has been put on meta."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_setter = getattr(func, "__name__", "") == "__set__"
        if is_setter and func.__self__ is Tensor.data and args[0].is_meta:
            args = args[0], args[1].to("meta")
        return func(*args, **(kwargs or {}))
