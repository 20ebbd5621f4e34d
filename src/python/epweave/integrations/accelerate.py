"""An `Accelerator` that trains mixture-of-experts models expert-parallel."""

from __future__ import annotations

import contextlib
import os
import shutil
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn

from .._checkpoints.replacement import ready_to_load, replacing
from .._checkpoints.state import full_state_dict
from .._compat.trainers import prepared_loaders, prepared_models, prepared_optimizers
from .._compat.versions import require
from .._errors import ExpertParallelError, NoExpertsError, refusal
from .._parallel_model import ParallelModel, is_parallel, unwrapped
from .._ranks.layout import Layout
from .._setup.plan import PlanSource
from .._training.clipping import clip_grad_norm_
from .._training.gradients import no_sync, reduce_gradients
from .._training.joining import join
from . import _fsdp
from ._buffers import BufferSync
from ._shared import (
    OPTIMIZER_STATE,
    Rebalancer,
    Settings,
    is_sharded_fully,
    load_optimizers,
    numbered,
    save_model,
    save_optimizers,
)

__all__ = ["Accelerator"]

require("accelerate")

# What an earlier `save_state` may have written, that a later one would take for its own.
_STATE_FILES = (
    *("model.safetensors", "model_[0-9].safetensors", "optimizer.bin", "optimizer_[0-9].bin"),
    *(OPTIMIZER_STATE, "scaler.pt", "random_states_*.pkl", "custom_checkpoint_*.pkl"),
)


class Accelerator(accelerate.Accelerator):
    """`prepare` parallelizes each model that has experts, and treats any other as usual.

    A parallel model is not wrapped in DDP. All ranks must call `save_state` and `load_state`.
    """

    def __init__(
        self,
        *args: Any,
        ep_size: int | None = None,
        plan: PlanSource | None = None,
        rebalance_every: int | None = None,
        bias_update_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._start(Settings("Accelerator", ep_size, plan, rebalance_every, bias_update_rate))

    @classmethod
    def _take_over(cls, stock: Any, settings: Settings, fsdp: Any = None) -> Accelerator:
        """For a trainer that makes its own, and has already handed out its methods."""
        stock.__class__ = cls
        ours: Accelerator = stock
        ours._start(settings, fsdp)
        return ours

    def _start(self, settings: Settings, fsdp: Any = None) -> None:
        self._settings = settings
        self._fsdp = _fsdp.take_plugin(self, fsdp)
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._deferred: list[nn.Module] = []
        self._no_experts: ExpertParallelError | None = None
        self._rebalancer = Rebalancer(settings, self._in_training)
        kind = self.distributed_type.value
        if not kind.startswith(("NO", "MULTI_")) or self.parallelism_config is not None:
            raise refusal(
                settings.label,
                "it does not work with accelerate's FSDP1, DeepSpeed, XLA or parallelism_config",
                "Turn that off. To shard the dense weights, use FSDP2",
            )
        started = dist.get_world_size() if dist.is_initialized() else os.getenv("WORLD_SIZE", "1")
        if int(started) != self.num_processes:
            raise refusal(
                settings.label,
                f"{started} processes were started, and accelerate runs each of them alone",
                "On CPUs, pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator",
            )
        if not dist.is_initialized():  # One process takes the same path, and the same checkpoints.
            backend = dist.get_default_backend_for_device(self.device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def _parallelize(self, model: nn.Module) -> None:
        self._settings.apply(model)
        if self._fsdp is not None:
            _fsdp.shard(model, self._fsdp)
        # Later models, such as a reference, get the layout of the first.
        size = ParallelModel.of(model).layout.channel.size
        self._settings = replace(self._settings, ep_size=size)

    def _parallel(self) -> list[nn.Module]:
        return [model for model in prepared_models(self) if is_parallel(model)]

    def _layout(self) -> Layout:
        return ParallelModel.of(self._parallel()[0]).layout

    def _in_training(self) -> tuple[list[nn.Module], list[Any]]:
        models = [model for model in self._parallel() if model in self._trained]
        return models, [plain_optimizer(optimizer) for optimizer in prepared_optimizers(self)]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        try:
            self._parallelize(model)
        except NoExpertsError as error:
            self._no_experts = error
            return super().prepare_model(model, device_placement, evaluation_mode)
        if not evaluation_mode:
            if model not in self._trained and getattr(self.ddp_handler, "broadcast_buffers", True):
                model.register_forward_pre_hook(BufferSync().before_forward)
            self._trained.add(model)
        self._follow_fsdp()
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, device_placement)
        self._rebalancer.watch(plain_optimizer(prepared))
        self._follow_fsdp()
        return prepared

    def _follow_fsdp(self) -> None:
        for optimizer in prepared_optimizers(self):
            _fsdp.follow(optimizer)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        if not is_parallel(model):
            with super().no_sync(model):
                yield
            return
        self._deferred.append(model)
        try:
            with no_sync(model):
                yield
        finally:
            self._deferred.pop()

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self._no_experts is not None and not self._parallel():
            raise self._no_experts
        super().backward(loss, **kwargs)
        deferred = {module for model in self._deferred for module in model.modules()}
        for model in self._parallel():
            if model in self._trained and model not in deferred:
                reduce_gradients(model)  # For what lies outside the part that was parallelized.

    def lomo_backward(self, loss: Tensor, learning_rate: float) -> None:
        if self._parallel():
            raise refusal(
                self._settings.label,
                "LOMO steps during the backward pass, before the gradients have been averaged",
                "Use an optimizer that steps after it, such as Adafactor",
            )
        super().lomo_backward(loss, learning_rate)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        parameters = list(parameters)
        models, _ = self._in_training()
        if not models:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip_grad_norm_(_joined(models), max_norm, norm_type, parameters=parameters)

    @contextlib.contextmanager
    def join_uneven_inputs(
        self, joinables: list[Any], even_batches: bool | None = None
    ) -> Iterator[None]:
        """For a parallel model, the passes must be without gradients."""
        others = [j for j in joinables if not (isinstance(j, nn.Module) and is_parallel(j))]
        with contextlib.ExitStack() as stack:
            if others:
                stack.enter_context(super().join_uneven_inputs(others, even_batches))
            for loader in prepared_loaders(self) if even_batches is not None else ():
                sampler = loader.batch_sampler
                if hasattr(sampler, "even_batches"):
                    stack.callback(setattr, sampler, "even_batches", sampler.even_batches)
                    sampler.even_batches = even_batches
            for model in joinables:
                if model not in others:
                    stack.enter_context(join(model))
            yield

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Under FSDP2: the whole on the main process, and nothing on the others."""
        if not (is_parallel(model) and is_sharded_fully(model)):
            return super().get_state_dict(model, unwrap)
        return full_state_dict(model)

    def save_model(
        self,
        model: nn.Module,
        save_directory: str | os.PathLike[str],
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        if is_parallel(model) and safe_serialization:
            limit = accelerate.utils.convert_file_size_to_int(max_shard_size)
            save_model(model, save_directory, max_shard_bytes=limit)
        else:
            super().save_model(model, save_directory, max_shard_size, safe_serialization)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The hooks of `register_save_state_pre_hook` are given a draft of the folder."""
        if not self._parallel():
            return super().save_state(output_dir, *args, **kwargs)
        project = self.project_configuration
        if project.save_on_each_node:
            raise needs_a_shared_folder(self._settings.label)
        is_numbered = project.automatic_checkpoint_naming
        # accelerate takes everything among its numbered checkpoints for one.
        beside = Path(self.project_dir) if is_numbered else None
        if beside is not None:
            output_dir = beside / "checkpoints" / f"checkpoint_{self.save_iteration}"
            if self._layout().from_everyone(output_dir.exists())[0]:
                raise ValueError(f"{output_dir} already exists. Set `save_iteration` past it.")
        with replacing(output_dir, self._layout(), superseded=_STATE_FILES, beside=beside) as new:
            if optimizers := prepared_optimizers(self):
                model = _joined(prepared_models(self))
                plain = [plain_optimizer(optimizer) for optimizer in optimizers]
                save_optimizers(model, plain, new.draft / OPTIMIZER_STATE)
            project.automatic_checkpoint_naming = False  # It would delete the oldest first.
            try:
                with self._withholding_optimizers():
                    super().save_state(str(new.draft), *args, **kwargs)
            finally:
                project.automatic_checkpoint_naming = is_numbered
        with self._layout().failing_together(f"saving {new.folder}"):
            if is_numbered and project.total_limit is not None and self.is_main_process:
                older = [f for f in numbered(new.folder.parent, "checkpoint_") if f != new.folder]
                for folder in older[: max(0, len(older) + 1 - project.total_limit)]:
                    shutil.rmtree(folder)
        return new.folder

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("map_location", "cpu")  # The whole model may not fit on a device.
        if not self._parallel():
            super().load_state(input_dir, *args, **kwargs)
            return
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            own = numbered(Path(self.project_dir, "checkpoints"), "checkpoint_")
            input_dir = next(reversed(self._layout().from_everyone(own)[0]), None)
        if input_dir is None:
            raise ValueError("No input_dir provided, and there is no numbered checkpoint.")
        folder = ready_to_load(os.path.expanduser(input_dir), self._layout())
        is_stock = (folder / "optimizer.bin").exists()
        withholding: Any = contextlib.nullcontext if is_stock else self._withholding_optimizers
        with self.register_load_state_pre_hook(_as_loaders), withholding() as optimizers:
            super().load_state(str(folder), *args, **kwargs)
        if optimizers:
            load_optimizers(_joined(prepared_models(self)), optimizers, folder / OPTIMIZER_STATE)

    @contextlib.contextmanager
    def _withholding_optimizers(self) -> Iterator[list[Any]]:
        """accelerate would gather their state, and each rank would load all of it."""
        listed = prepared_optimizers(self)
        withheld, listed[:] = list(listed), []
        try:
            yield [plain_optimizer(optimizer) for optimizer in withheld]
        finally:
            listed[:0] = withheld


def plain_optimizer(optimizer: Any) -> Any:
    """The one inside accelerate's wrappers, whose steps depend on the state of the loop."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def needs_a_shared_folder(label: str) -> Exception:
    return refusal(
        label,
        "save_on_each_node is set, and no node has all the experts",
        "Unset it, and save to a folder that all ranks share",
    )


def _as_loaders(models: list[Any], _: str) -> None:
    """safetensors looks through a model's state for ties, which would gather all of it."""
    for at, model in enumerate(models):
        if is_parallel(model):
            load = unwrapped(model).load_state_dict
            models[at] = SimpleNamespace(state_dict=dict, load_state_dict=load)


def _joined(models: list[nn.Module]) -> nn.Module:
    return models[0] if len(models) == 1 else nn.ModuleList(models)
