"""Finds out whether experts read their weights again in backward, as under their own checkpoint.

Borrowed weights are in the module only during the call, so such experts are not lent.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._routing.noise import Noise
from .._routing.signature import CallSignature
from .._sharding.stacked_weights import StackedWeights
from .probe_modules import bare_copy, without_side_effects
from .trial import Trial


def may_lend_stack(weights: StackedWeights, signature: CallSignature, device: torch.device) -> bool:
    def attempt(*, windows: bool) -> bool:
        with without_side_effects(device), torch.enable_grad():
            trial = Trial(weights, device, windows)
            copy, call = trial.whole(), signature.sample(trial.noise, 2, crowded=True)
            call[signature.x] = call[signature.x].detach().requires_grad_()
            return _goes_back_without(copy.module, copy(call))

    try:
        return attempt(windows=True)
    except RuntimeError:  # Some modules reshape their weights, which windows forbid.
        return attempt(windows=False)


def may_lend_expert(expert: nn.Module, like: Tensor) -> bool:
    with without_side_effects(like.device), torch.enable_grad():
        noise = Noise(like.device)
        copy = bare_copy(expert, lambda _, real: noise.instead_of(real).to(like.device))
        x = noise.rows(tuple(like[:2].shape), like.dtype, signed=True)
        return _goes_back_without(copy, copy.forward(x.requires_grad_()))


def _goes_back_without(copy: nn.Module, result: Tensor) -> bool:
    """Raises if it does not."""
    for module in list(copy.modules()):
        vars(module).clear()
    result.sum().backward()
    return True
