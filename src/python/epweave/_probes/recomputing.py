"""Finds out whether experts read their weights again in backward, as under their own checkpoint.

Borrowed weights are in the module only during the call, so such experts are not lent.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._routing.noise import Noise
from .._routing.signature import CallSignature
from .._sharding.stacked_weights import StackedWeights
from .probe_modules import bare_copy, without_side_effects
from .trial import Trial


def stack_recomputes(
    weights: StackedWeights, signature: CallSignature, device: torch.device
) -> bool:
    def attempt(*, windows: bool) -> tuple[nn.Module, Tensor]:
        trial = Trial(weights, device, windows)
        copy, call = trial.whole(), signature.sample(trial.noise, 2, crowded=True)
        call[signature.x] = call[signature.x].detach().requires_grad_()
        return copy.module, copy(call)

    # Some modules reshape their weights, which windows forbid.
    ways = lambda: attempt(windows=True), lambda: attempt(windows=False)
    return all(_needs_its_module(way, device) for way in ways)


def expert_recomputes(expert: nn.Module, like: Tensor) -> bool:
    def attempt() -> tuple[nn.Module, Tensor]:
        noise = Noise(like.device)
        copy = bare_copy(expert, lambda _, real: noise.instead_of(real).to(like.device))
        x = noise.rows(tuple(like[:2].shape), like.dtype, signed=True)
        return copy, copy.forward(x.requires_grad_())

    return _needs_its_module(attempt, like.device)


def _needs_its_module(
    attempt: Callable[[], tuple[nn.Module, Tensor]], device: torch.device
) -> bool:
    """Only speed depends on a yes, so any failure is one."""
    try:
        with without_side_effects(device), torch.enable_grad():
            copy, result = attempt()
            for module in list(copy.modules()):
                vars(module).clear()
            result.sum().backward()
    except Exception:
        return True
    return False
