"""What happens in place of the libraries' own calls. Each gets the stock one, and `--ep-size`."""

from __future__ import annotations

import importlib
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from .._checkpoints.by_name import has_experts, load_sharded
from .._errors import ExpertParallelWarning
from .._parallel_model import ParallelModel, is_parallel
from .._ranks import start
from .._setup.parallelize import parallelize

Stock = Callable[..., Any]

said: set[str] = set()

# Our own line says what was done.
logging.getLogger("epweave").addFilter(lambda record: "in memory" not in record.getMessage())


def init_process_group(stock: Stock, _: int | None, *args: Any, **kwargs: Any) -> None:
    if not start.hand_over(kwargs.get("timeout")):
        stock(*args, **kwargs)
    start.note_started()


def from_pretrained(stock: Stock, ep_size: int | None, cls: Any, *args: Any, **kwargs: Any) -> Any:
    def arrange(name: str) -> dict[str, Any] | None:
        if not start.ensure_ranks():
            cause = "after the process group was destroyed"
        elif start.all_arrive(name):
            return {"ep_size": ep_size}
        else:
            cause = f"while other ranks did not, for {start.PATIENCE.seconds} seconds"
        text = f"{name}: this rank loads it {cause}, and so holds all of its experts"
        warnings.warn(text, ExpertParallelWarning, stacklevel=5)
        return None

    model = load_sharded(stock, arrange, cls, *args, **kwargs)
    if isinstance(model, nn.Module) and is_parallel(model):
        _say(model)
    return model


def wrap_in_ddp(
    stock: Stock, ep_size: int | None, ddp: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    group = kwargs.get("process_group") or kwargs.get("device_mesh")
    is_over_all = dist.is_initialized() and (not group or group.size() == dist.get_world_size())
    if is_over_all and not is_parallel(module) and has_experts(module):
        _say(parallelize(module, ep_size))
    stock(ddp, module, *args, **kwargs)


def prepare(stock: Stock, ep_size: int | None, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    ours = _integration("accelerate").Accelerator
    if isinstance(accelerator, ours):
        return stock(accelerator, *args, **kwargs)
    if not (models := [a for a in args if isinstance(a, nn.Module) and has_experts(a)]):
        return stock(accelerator, *args, **kwargs)
    ours._take_over(accelerator, _settings(accelerator, ep_size))
    prepared = accelerator.prepare(*args, **kwargs)
    _say(models[0])
    return prepared


def create_accelerator(stock: Stock, ep_size: int | None, trainer: Any) -> None:
    if not _takes_over(trainer, trainer.model, ep_size):
        stock(trainer)


def call_model_init(
    stock: Stock, ep_size: int | None, trainer: Any, *args: Any, **kwargs: Any
) -> Any:
    model = stock(trainer, *args, **kwargs)
    _takes_over(trainer, model, ep_size)
    return model


def _takes_over(trainer: Any, model: nn.Module | None, ep_size: int | None) -> bool:
    """Puts our Trainer just before the stock one among its bases, so that overrides still run."""
    if model is None:
        return False
    integration, cls = _integration("transformers"), type(trainer)
    if isinstance(trainer, integration.TrainerMixin) or not has_experts(model):
        return False
    bases: tuple[Any, ...] = (integration.Trainer,)
    bases = bases if issubclass(integration.Trainer, cls) else (cls, *bases)
    trainer.__class__ = type(cls.__name__, bases, {"__module__": cls.__module__})
    trainer._settings, trainer.model = _settings(trainer, ep_size), model
    integration.TrainerMixin.create_accelerator_and_postprocess(trainer)
    _say(model)
    return True


def _integration(name: str) -> Any:
    return importlib.import_module(f"..integrations.{name}", __package__)


def _settings(user: object, ep_size: int | None) -> Any:
    return _integration("_shared").Settings(type(user).__name__, ep_size, None, None)


def _say(model: nn.Module) -> None:
    parallel = ParallelModel.of(model)
    count = sum(len(expert_set.placement.owners) for expert_set in parallel.sets)
    layers = len(parallel.sets)
    text = (
        f"epweave: spread {count} experts, of {layers} layer{'s' * (layers != 1)}, over "
        f"{parallel.layout.channel.size} of the {dist.get_world_size()} ranks."
    )
    if text not in said and dist.get_rank() == 0:
        print(text, file=sys.stderr, flush=True)
    said.add(text)
