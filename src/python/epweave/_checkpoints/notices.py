"""What loading has to say when it goes on regardless."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch.distributed as dist

from .._errors import ExpertParallelWarning

_KEYS_SHOWN = 4


def warn_once_for_all(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        warnings.warn(text, ExpertParallelWarning, stacklevel=4)


def listed(keys: Sequence[str]) -> str:
    shown = ", ".join(f"`{key}`" for key in keys[:_KEYS_SHOWN])
    return shown if len(keys) <= _KEYS_SHOWN else f"{shown} and {len(keys) - _KEYS_SHOWN} more"
