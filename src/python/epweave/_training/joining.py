"""Keeps a rank that has finished serving its experts until the others have finished too."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .._errors import ExpertParallelError, refusal
from .._parallel_model import ParallelModel
from .._ranks.channel import DONE, JOINED, Channel, Header


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Lets the ranks make different numbers of passes without gradients. Every rank enters this.

    A rank that reaches the end serves its experts to the others until all have. Without this, a
    rank that runs alone fetches their weights, which is slower.
    """
    channel, label = ParallelModel.of(model).layout.channel, type(model).__name__
    for module in model.modules():
        if isinstance(module, FSDPModule):
            raise refusal(
                label,
                "FSDP2 gathers weights in each pass, so every rank must make each one",
                "Give a rank that has run out of batches a dummy one",
            )
        if isinstance(module, DistributedDataParallel) and module.require_forward_param_sync:
            module.require_forward_param_sync = False  # It would broadcast buffers on one rank.
    with _together(channel, JOINED):
        try:
            yield
        except ExpertParallelError:
            raise
        except Exception as error:
            channel.fail(label, error, wait=False)


def serve_until_all_finish(model: nn.Module, channel: Channel) -> None:
    """Applies to generation, and to a forward pass of the whole model without gradients."""
    model.register_forward_hook(functools.partial(_after_forward, channel))
    wrappers: dict[str, Callable[..., Any]] = {
        "generate": functools.partial(_generate, channel),
        "generate_batch": functools.partial(_generate, channel),
        "init_continuous_batching": _without_cuda_graphs,
    }
    for module, name in itertools.product(model.modules(), wrappers):
        if callable(getattr(type(module), name, None)):
            method = getattr(module, name)
            wrapper = functools.partial(wrappers[name], method)
            vars(module)[name] = functools.update_wrapper(wrapper, method)


@torch.compiler.disable
def _after_forward(channel: Channel, *_: Any) -> None:
    # A rank may have skipped the last block, which the others still need it for.
    if not channel.generating and not torch.is_grad_enabled():
        channel.sync_header(Header(DONE))


def _generate(channel: Channel, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _together(channel, DONE):
        return generate(*args, **kwargs)


def _without_cuda_graphs(make_manager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers would capture the whole pass, in which an exchange waits for the hosts."""
    manager = make_manager(*args, **kwargs)
    if hasattr(manager, "continuous_batching_config"):
        manager.continuous_batching_config.use_cuda_graph = (False, False)
    return manager


@contextlib.contextmanager
def _together(channel: Channel, end: str) -> Iterator[None]:
    is_nested, channel.generating = channel.generating, True
    try:
        yield
    finally:
        channel.generating = is_nested
    if not is_nested:
        channel.sync_header(Header(end))
