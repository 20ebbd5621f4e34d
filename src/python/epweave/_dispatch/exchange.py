"""One exchange: tokens are dispatched to their experts' ranks, and the results are combined."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._ranks.channel import Channel, GroupHeaders, Header
from .._ranks.placement import Placement
from .anchors import anchored
from .headers import Call, CallSettings
from .packing import Spec
from .timeline import Timeline

_CHECKED_HEADERS = 4  # Two backward passes.


class BackwardChecks:
    """An expert set's first backward passes send headers, which find a skipped one at once."""

    def __init__(self) -> None:
        self._left = _CHECKED_HEADERS

    def check(self, channel: Channel, header: Header) -> None:
        if self._left:
            channel.sync_header(header)
            self._left -= 1
        else:
            channel.skip_header(header)


@dataclass(frozen=True)
class Exchange:
    """What the ranks' headers settled."""

    channel: Channel
    label: str  # The expert set's dotted name and its block's class.
    block: int
    serial: int  # The same on every rank of the group.
    device: torch.device
    placement: Placement
    headers: GroupHeaders
    calls: list[Call]  # Each different one that a rank brought. They have the same settings.
    # One row of what the experts return. On every rank or on none it is None, which means that
    # only the owners can say, after they have run, and that they share any error then.
    result: Spec | None
    backward: bool  # Whether any rank needs a backward pass. If so, every rank must enter it.
    before_backward: Sequence[Callable[[], None]]  # Run before any expert gets its gradient.
    checks: BackwardChecks
    leaves: MutableMapping[int, Tensor]  # See `ExpertSet.leaves`.
    timeline: Timeline
    count_sent: Callable[[Iterable[tuple[int, int]]], None] | None

    @property
    def settings(self) -> CallSettings:
        return self.calls[0].settings

    def header(self, stage: str) -> Header:
        return Header(stage, self.block, self.serial)

    def note_loads(self, sent: Iterable[tuple[int, int]]) -> None:
        """Tells any tool how many tokens this rank sends to which expert."""
        if (observer := self.timeline.call.observer) is not None:
            loads = [0] * len(self.placement.owners)
            for expert, tokens in sent:
                loads[expert] += tokens
            observer.note(self.serial, loads)
            sent = enumerate(loads)
        if self.count_sent is not None:
            self.count_sent(sent)

    def first_anchor(self, after: Tensor | None) -> Tensor:
        leaf = torch.empty(0, device=self.device, requires_grad=True)
        self.leaves[id(leaf)] = leaf
        return leaf if after is None else anchored(after, [leaf])[0]

    def idle_anchor(self, after: Tensor | None) -> Tensor | None:
        """Lets a loss of nothing but empty batches go backward, and meet the other groups."""
        if after is not None or not self.backward:
            return after
        anchor, callbacks = self.first_anchor(None), self.before_backward

        def announce(_: Tensor | None) -> None:
            for callback in callbacks:
                callback()

        anchor.register_hook(announce)
        return anchor
