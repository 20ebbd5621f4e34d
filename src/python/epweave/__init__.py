"""Run a mixture-of-experts model expert-parallel, once `epweave rewrite` has split its blocks.

Names are imported on first use, so that this package loads without torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._boundary import local_experts as local_experts
    from ._clipping import clip_grad_norm_ as clip_grad_norm_
    from ._dump import dump as dump
    from ._errors import ExpertParallelError as ExpertParallelError
    from ._gradients import reduce_gradients as reduce_gradients
    from ._launch import LaunchBoundary as LaunchBoundary
    from ._launch import LaunchGraph as LaunchGraph
    from ._loading import from_pretrained as from_pretrained
    from ._parallel_model import expert_parameters as expert_parameters
    from ._parallelize import parallelize as parallelize
    from ._profile import profile as profile
    from ._saving import save_pretrained as save_pretrained
    from ._state import full_state_dict as full_state_dict
    from ._training_state import TrainingState as TrainingState

_EXPORTS = {
    "ExpertParallelError": "_errors",
    "LaunchBoundary": "_launch",
    "LaunchGraph": "_launch",
    "TrainingState": "_training_state",
    "clip_grad_norm_": "_clipping",
    "dump": "_dump",
    "expert_parameters": "_parallel_model",
    "from_pretrained": "_loading",
    "full_state_dict": "_state",
    "local_experts": "_boundary",
    "parallelize": "_parallelize",
    "profile": "_profile",
    "reduce_gradients": "_gradients",
    "save_pretrained": "_saving",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'epweave' has no attribute {name!r}")
    value = getattr(importlib.import_module(f".{_EXPORTS[name]}", __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
