"""A Lightning strategy that trains mixture-of-experts models expert-parallel."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from .._checkpoints.replacement import DRAFT, flush, replacing
from .._checkpoints.state import full_state_dict, on_cpu
from .._compat.trainers import after_writes
from .._errors import refusal
from .._parallel_model import ParallelModel
from .._ranks.layout import Layout
from .._setup.plan import PlanSource
from .._sharding.tensor import ShardedTensor
from .._training.clipping import clip_grad_norm_
from .._training.gradients import no_sync, reduce_gradients
from .._training.joining import join
from ._buffers import BufferSync
from ._shared import (
    OPTIMIZER_STATE,
    Rebalancer,
    Settings,
    is_sharded_fully,
    load_optimizers,
    save_optimizers,
)

__all__ = ["ExpertParallelStrategy"]

_LABEL = "ExpertParallelStrategy"
_STATE_KEY = "epweave_optimizer_state"  # In a checkpoint: a folder, relative to the checkpoint's.


class ExpertParallelStrategy(DDPStrategy):
    """Parallelizes the LightningModule, unless a part of it already is. There is no DDP wrapper.

    A checkpoint has the whole model's weights. The optimizers' state lies in a folder beside it.
    """

    def __init__(
        self,
        ep_size: int | None = None,
        plan: PlanSource | None = None,
        *,
        rebalance_every: int | None = None,
        bias_update_rate: float | None = None,
        accelerator: Any = None,
        parallel_devices: Any = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self._settings = Settings(_LABEL, ep_size, plan, rebalance_every, bias_update_rate)
        self._rebalancer = Rebalancer(self._settings, self._in_training)
        self._is_deferred = False
        self._joining, self._buffers = _Joining(), _Broadcasting()
        self._loaded_from = Path()

    def setup(self, trainer: Any) -> None:
        self._settings.apply(self.lightning_module)
        if self._joining not in trainer.callbacks:
            trainer.callbacks[:] = self._joining, *trainer.callbacks, self._buffers
        # Lightning clips through the precision plugin, whichever that is.
        self.precision_plugin.clip_grad_by_norm = self._clip
        if trainer.state.fn == "fit":
            super().setup(trainer)
            for optimizer in self.optimizers:
                self._rebalancer.watch(optimizer)
            return
        # DDP's own would gather all experts, to broadcast them.
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self.setup_precision_plugin()

    def _in_training(self) -> tuple[list[Any], list[Optimizer]]:
        return [self.lightning_module], self.optimizers

    def configure_ddp(self) -> None:
        """A parallel model averages its own gradients."""

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._buffers.before_forward(self.lightning_module)
        return super().training_step(*args, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        was_deferred, self._is_deferred = self._is_deferred, True
        try:
            with no_sync(self.lightning_module):
                yield
        finally:
            self._is_deferred = was_deferred

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        loss: Tensor = super().backward(*args, **kwargs)
        if not self._is_deferred:
            reduce_gradients(self.lightning_module)  # For what lies outside the parallelized part.
        return loss

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        self._joining.meet()  # A loader without a length gives no other sign of its end.
        return super().reduce(*args, **kwargs)

    def _clip(self, optimizer: Optimizer, clip_val: float) -> None:
        parameters = list(self.precision_plugin.main_params(optimizer))
        clip_grad_norm_(self.lightning_module, clip_val, parameters=parameters)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return full_state_dict(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}  # `save_checkpoint` writes it, once the place is known.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """The state goes to a new folder, and the file that names it is replaced last."""
        layout, has_state = self._layout(), bool(checkpoint.get("optimizer_states"))
        if "://" in str(filepath):
            if has_state:
                raise refusal(_LABEL, f"{filepath} is a URL", "Save to a folder that ranks share")
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        earlier = list(_states_of(filepath).glob("*"))
        if has_state:
            with replacing(_states_of(filepath) / secrets.token_hex(4), layout) as (folder, draft):
                save_optimizers(self.lightning_module, self.optimizers, draft)
            checkpoint[_STATE_KEY] = str(Path(*folder.parts[-3:]))
        with layout.failing_together(f"saving {filepath}"):
            if self.is_global_zero:
                # A callback may have added sharded tensors, as WeightAveraging does.
                checkpoint = apply_to_collection(checkpoint, ShardedTensor, on_cpu)
                self._write(checkpoint, Path(filepath), storage_options, earlier)

    def _write(self, checkpoint: Any, path: Path, options: Any, earlier: list[Path]) -> None:
        # Lightning's own writer copies into place, if the system's temporary folder is elsewhere.
        writer = getattr(self.checkpoint_io, "checkpoint_io", self.checkpoint_io)
        is_stock = type(writer) is TorchCheckpointIO
        draft = path.absolute().with_name(f"{DRAFT}-{path.name}.part") if is_stock else path

        def commit() -> None:
            if is_stock:
                flush(draft)
                os.replace(draft, path)
                flush(path.parent)
            for folder in earlier:
                shutil.rmtree(folder, ignore_errors=True)

        super().save_checkpoint(checkpoint, str(draft), options)
        after_writes(self.checkpoint_io, commit)

    def remove_checkpoint(self, filepath: Any) -> None:
        """The checkpoint that takes its place may still be on its way to the disk."""
        remove_file, states = super().remove_checkpoint, list(_states_of(filepath).glob("*"))

        def remove() -> None:
            remove_file(filepath)
            for folder in states:
                shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                _states_of(filepath).rmdir()

        if self.is_global_zero:
            after_writes(self.checkpoint_io, remove)

    def _layout(self) -> Layout:
        return ParallelModel.of(self.lightning_module).layout

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        self._loaded_from = Path(os.path.realpath(checkpoint_path)).parent
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _STATE_KEY not in checkpoint and any(checkpoint["optimizer_states"]):
            super().load_optimizer_state_dict(checkpoint)  # A stock strategy wrote it.
            return
        folder = self._loaded_from / checkpoint.get(_STATE_KEY, OPTIMIZER_STATE)
        load_optimizers(self.lightning_module, self.optimizers, folder)


def _states_of(checkpoint: Any) -> Path:
    path = Path(checkpoint)
    return path.parent / OPTIMIZER_STATE / path.name


class _Broadcasting(BufferSync, Callback):
    """The last callback, since others may change buffers before DDP would send them."""

    def on_validation_epoch_start(self, trainer: Any, module: Any) -> None:
        self.broadcast(module)

    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start


class _Joining(Callback):
    """Lets ranks evaluate different numbers of batches, except under FSDP2.

    A rank that has run out must serve its experts to the others before it reduces any metric. So
    this is the first callback.
    """

    def __init__(self) -> None:
        self._open = contextlib.ExitStack()
        self._module: Any = None

    def meet(self) -> None:
        if self._module is not None:
            self._open.close()
            self._open.enter_context(join(self._module))

    def _enter(self, trainer: Any, module: Any) -> None:
        if not is_sharded_fully(module):
            self._open.enter_context(join(module))
            self._module = module

    def _after_batch(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, number: int, loader: int = 0
    ) -> None:
        counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else counts
        if number + 1 == counts[loader]:
            self.meet()

    def _leave(self, trainer: Any, module: Any) -> None:
        self._module = None
        self._open.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._module = None
        with contextlib.suppress(type(exception)):  # Lightning raises it, after its other hooks.
            self._open.__exit__(type(exception), exception, exception.__traceback__)

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _enter
    on_validation_batch_end = on_test_batch_end = _after_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _leave
