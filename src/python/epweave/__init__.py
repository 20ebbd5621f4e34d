"""Run a mixture-of-experts model expert-parallel. Start with `parallelize`.

Names are imported on first use, so that this package loads without torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._balancing.loads import expert_loads as expert_loads
    from ._balancing.rebalance import rebalance as rebalance
    from ._boundary.boundary import local_experts as local_experts
    from ._checkpoints.loading import from_pretrained as from_pretrained
    from ._checkpoints.merged import full_tensors as full_tensors
    from ._checkpoints.saving import save_pretrained as save_pretrained
    from ._checkpoints.state import full_state_dict as full_state_dict
    from ._checkpoints.training_state import TrainingState as TrainingState
    from ._diagnostics.dump import dump as dump
    from ._diagnostics.profile import profile as profile
    from ._errors import ExpertParallelError as ExpertParallelError
    from ._errors import ExpertParallelWarning as ExpertParallelWarning
    from ._launch import LaunchBoundary as LaunchBoundary
    from ._launch import LaunchGraph as LaunchGraph
    from ._parallel_model import expert_parameters as expert_parameters
    from ._replay.routes import record_routing as record_routing
    from ._replay.routes import replay_routing as replay_routing
    from ._setup.describe import describe as describe
    from ._setup.parallelize import parallelize as parallelize
    from ._training.clipping import clip_grad_norm_ as clip_grad_norm_
    from ._training.fully_shard import fully_shard as fully_shard
    from ._training.gradients import no_sync as no_sync
    from ._training.gradients import reduce_gradients as reduce_gradients
    from ._training.initialization import initialize as initialize
    from ._training.joining import join as join

_EXPORTS = {
    "ExpertParallelError": "_errors",
    "ExpertParallelWarning": "_errors",
    "LaunchBoundary": "_launch",
    "LaunchGraph": "_launch",
    "TrainingState": "_checkpoints.training_state",
    "clip_grad_norm_": "_training.clipping",
    "describe": "_setup.describe",
    "dump": "_diagnostics.dump",
    "expert_loads": "_balancing.loads",
    "expert_parameters": "_parallel_model",
    "from_pretrained": "_checkpoints.loading",
    "full_state_dict": "_checkpoints.state",
    "full_tensors": "_checkpoints.merged",
    "fully_shard": "_training.fully_shard",
    "initialize": "_training.initialization",
    "join": "_training.joining",
    "local_experts": "_boundary.boundary",
    "no_sync": "_training.gradients",
    "parallelize": "_setup.parallelize",
    "profile": "_diagnostics.profile",
    "rebalance": "_balancing.rebalance",
    "record_routing": "_replay.routes",
    "reduce_gradients": "_training.gradients",
    "replay_routing": "_replay.routes",
    "save_pretrained": "_checkpoints.saving",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'epweave' has no attribute {name!r}")
    if _EXPORTS[name] != "_errors":
        # First, since the import itself would fail on an old torch.
        importlib.import_module("._compat.versions", __name__).require("torch")
    value = getattr(importlib.import_module(f".{_EXPORTS[name]}", __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
