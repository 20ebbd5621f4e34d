"""Keeps a rank that has finished serving its experts until the others have finished too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._ranks.channel import DONE, Channel, Header


def serve_until_all_finish(model: nn.Module, channel: Channel) -> None:
    """Applies to `generate`, and to a forward pass of the whole model without gradients."""
    scope = _Scope(channel)
    model.register_forward_hook(scope.after_forward)
    for module in model.modules():
        if callable(getattr(type(module), "generate", None)):
            vars(module)["generate"] = scope.around(module.generate)


class _Scope:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    @torch.compiler.disable
    def after_forward(self, *_: Any) -> None:
        # A rank may have skipped the last block, which the others still need it for.
        if not self.channel.generating and not torch.is_grad_enabled():
            self.channel.sync_header(Header(DONE))

    def around(self, generate: Any) -> Callable[..., Any]:
        channel = self.channel

        @functools.wraps(generate)
        def generate_together(*args: Any, **kwargs: Any) -> Any:
            if channel.generating:
                return generate(*args, **kwargs)
            channel.generating = True
            try:
                result = generate(*args, **kwargs)
            finally:
                channel.generating = False
            channel.sync_header(Header(DONE))
            return result

        return generate_together
