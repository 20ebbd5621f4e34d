"""What every transfer does on the way back, whatever it moves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._errors import refusal
from .._ranks.channel import Channel
from .exchange import Exchange
from .timeline import COMBINE, COMPUTE, DISPATCH, WAIT

# Gradients are dispatched along the way by which results were combined.
OPPOSITE = {DISPATCH: COMBINE, COMBINE: DISPATCH}


def new_anchor(ctx: Any, like: Tensor) -> Tensor:
    """The first output of a transfer's autograd function.

    Activation checkpointing recomputes when a saved tensor is first read, and only as far as the
    last one saved. Saving this keeps the ranks in step whatever else they saved.
    """
    anchor = like.new_empty(0)
    ctx.save_for_backward(anchor)
    ctx.set_materialize_grads(False)
    return anchor


@contextlib.contextmanager
def going_back(exchange: Exchange, stage: str, served_rows: int) -> Iterator[None]:
    """Surrounds the collective that undoes `stage`."""
    for callback in exchange.before_backward:
        callback()
    timeline = exchange.timeline
    if stage == COMBINE:
        timeline.begin_backward(exchange.device, exchange.serial)
    timeline.enter(WAIT)
    try:
        exchange.checks.check(exchange.channel, exchange.header(f"backward of {stage}"))
        with torch.no_grad():
            yield
    except BaseException:
        timeline.call.cancel()
        raise
    if stage == COMBINE:
        timeline.enter(COMPUTE, rows=served_rows)
    else:
        timeline.call.complete()


def first_order(
    channel: Channel,
    label: str,
    results: Sequence[Tensor | None],
    sources: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Under `create_graph`, makes gradients that crossed ranks raise if they are differentiated.

    `sources` lead to all that they depend on. Torch's `once_differentiable` leads nowhere, so
    `autograd.grad` leaves it out and is silently wrong.
    """
    if not torch.is_grad_enabled():
        return list(results)
    live = [source for source in sources if source is not None]
    return [r if r is None else _FirstOrder.apply(channel, label, r, *live) for r in results]


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: Channel, label: str, result: Tensor, *_: Tensor) -> Tensor:
        ctx.channel, ctx.label = channel, label
        return result.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        error = refusal(
            ctx.label,
            "a gradient that crossed ranks is differentiated again, as in a gradient penalty",
            "Take second derivatives on a copy of the model that is not parallel",
        )
        channel: Channel = ctx.channel
        channel.fail(ctx.label, error)
