"""One sharded set of experts at run time: it turns chunks into an exchange and launches it."""

from __future__ import annotations

import abc
import contextlib
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._dispatch.exchange import ChunkSpec, CombineResult, Exchange, Executor, Spec, TokenChunk
from .._dispatch.watch import COMBINE, DISPATCH, STAGES, WAIT, Watch
from .._errors import refusal
from .._launch import LaunchBoundary, LaunchGraph
from .._ranks.channel import FORWARD, Channel, GroupHeaders, Header
from .._ranks.placement import Placement
from .._sharding.weights import Weights


class CallSettings(NamedTuple):
    """What all ranks that bring a call must agree on, and all that a helper needs to serve it."""

    device: str
    autocast: torch.dtype | None
    signature: Hashable  # How the experts are called. Its meaning is the subclass's.

    @classmethod
    def now(cls, device: torch.device, signature: Hashable = None) -> CallSettings:
        on = torch.is_autocast_enabled(device.type)
        return cls(device.type, torch.get_autocast_dtype(device.type) if on else None, signature)

    def applied(self) -> contextlib.AbstractContextManager[Any]:
        if CallSettings.now(torch.device(self.device), self.signature) == self:
            return contextlib.nullcontext()
        return torch.autocast(self.device, self.autocast, enabled=self.autocast is not None)


class ExpertSet(abc.ABC):
    def __init__(
        self,
        name: str,
        weights: Weights,
        placement: Placement,
        channel: Channel,
        executor: Executor,
    ) -> None:
        self.name = name  # The set's dotted name in the model.
        self.label = weights.label
        self.weights = weights
        self.placement = placement
        self.channel = channel
        self.executor = executor
        self.block = channel.register(self)
        self.blocks: list[nn.Module] = []  # Those that call this set.
        self.findings: dict[Hashable, Any] = {}  # What probes found, shared by a model's sets.
        # Each open `begin` on this set. They hear of every exchange, whichever method makes it.
        self.listeners: weakref.WeakSet[Any] = weakref.WeakSet()
        # Gradients that `reduce_gradients` has divided by the group's size, by id.
        self.averaged: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.boundary = LaunchBoundary(
            executor.prepare(placement, channel), {}, argument_count=1, graph=self._graph
        )

    @abc.abstractmethod
    def serve(
        self, settings: CallSettings, chunks: Sequence[TokenChunk], watch: Watch
    ) -> list[Tensor]:
        """Runs this rank's experts."""

    @abc.abstractmethod
    def predict(
        self, settings: CallSettings, outgoing: Sequence[TokenChunk], backward: bool
    ) -> list[Spec] | None:
        """See `Exchange.replies`."""

    def exchange(
        self,
        settings: CallSettings | None = None,
        outgoing: Sequence[TokenChunk] = (),
        loads: Sequence[int] = (),
        watch: Watch | None = None,
    ) -> CombineResult:
        """Has each chunk served by its owner. With no arguments, only joins in. Collective.

        A caller that has opened the launch itself passes its `watch`.
        """
        if watch is not None:
            return self._exchange(watch, settings, outgoing, loads)
        with self.boundary.launch("forward", self._device(settings, outgoing)) as call:
            combined = self._exchange(Watch(self.boundary, call), settings, outgoing, loads)
            if call.observer is not None and call.observer.wants_tensors:
                for chunk, result in zip(outgoing, combined.results, strict=True):
                    call.observer.see(DISPATCH, "input", chunk.tensors[0], chunk.expert)
                    call.observer.see(COMBINE, "output", result, chunk.expert)
        return combined

    def _exchange(
        self,
        watch: Watch,
        settings: CallSettings | None,
        outgoing: Sequence[TokenChunk],
        loads: Sequence[int],
    ) -> CombineResult:
        watch.enter(WAIT)
        announced: list[list[Any]] = [[] for _ in range(self.channel.size)]
        backward = False
        for peer, expert, tensors, rows in outgoing:
            specs = [Spec.of(tensor) for tensor in tensors]
            backward = backward or any(spec.requires_grad for spec in specs)
            announced[peer].append((expert, [tuple(spec) for spec in specs], rows))
        recording = torch.is_grad_enabled()
        if recording and not backward:
            # A trainable router counts too: checkpointing repeats the exchange for its sake, on
            # the ranks that had rows, and the others must do the same.
            backward = any(p.requires_grad for block in self.blocks for p in block.parameters())
        travels = any(chunk.peer != self.channel.rank for chunk in outgoing)
        body = settings, travels, recording, self.weights.module.training
        headers = self.channel.sync_header(
            Header(FORWARD, self.block, 0, backward, body), announced
        )
        combined = self._run(headers, list(outgoing), loads, watch)
        for listener in self.listeners:
            listener.exchanged(combined.anchor)
        return combined

    def assist(self, headers: GroupHeaders) -> None:
        with torch.no_grad(), self.boundary.launch("forward", self._device(None, ())) as call:
            self._run(headers, [], (), Watch(self.boundary, call))

    def _run(
        self, headers: GroupHeaders, outgoing: list[TokenChunk], loads: Sequence[int], watch: Watch
    ) -> CombineResult:
        present = [header for header in headers.headers if header is not None]
        offers, travels, recording, training = zip(*(h.body for h in present), strict=True)
        # Equal headers arrive as one object, which saves hashing a signature for every rank.
        offered = set({id(offer): offer for offer in offers}.values()) - {None}
        backward = any(header.backward for header in present)
        if not offered:  # The anchor lets a loss made of nothing but empty batches go backward.
            return CombineResult([], torch.empty(0, requires_grad=True) if backward else None)
        self._check_agreement(offered, backward and not all(recording), set(training))
        (settings,) = offered
        self.channel.exchanges += 1
        if watch.call.observer is not None:
            watch.call.observer.note(self.channel.exchanges, list(loads))
        exchange = Exchange(
            channel=self.channel,
            label=self.label,
            block=self.block,
            serial=self.channel.exchanges,
            device=self._device(settings, outgoing),
            backward=backward,
            travels=any(travels),
            outgoing=outgoing,
            rows_sent=sum(p.rows for p in outgoing if p.peer != self.channel.rank),
            incoming=[
                ChunkSpec(peer, expert, tuple(Spec(*spec) for spec in specs), rows)
                for peer, announced in enumerate(headers.private)
                for expert, specs, rows in announced or ()
            ],
            serve=functools.partial(self._serve_on, settings, watch),
            replies=self.predict(settings, outgoing, backward),
            before_backward=self.undo_averaging,
            watch=watch,
        )
        return self.executor.run(exchange)

    def _graph(self) -> LaunchGraph:
        # Plans name the block, and this set's name goes on to its attribute there.
        inner = next(n for n, m in self.blocks[0].named_modules() if m is self.weights.module)
        ranks = tuple(self.channel.ranks)
        owners = tuple(ranks[owner] for owner in self.placement.owners)
        return LaunchGraph(self.name.removesuffix(inner).rstrip("."), STAGES, owners, ranks)

    def _check_agreement(
        self, offered: set[CallSettings], mixed_grad: bool, training: set[bool]
    ) -> None:
        if len(offered) > 1:
            cause = "call the experts with different kinds of argument, dtypes or autocast"
        elif mixed_grad:
            cause = "disagree on whether gradients are enabled"
        elif len(training) > 1:
            cause = "disagree on train() and eval()"
        else:
            return
        raise refusal(self.label, f"the ranks {cause}", "Run the model the same way on every rank")

    def _serve_on(
        self, settings: CallSettings, watch: Watch, chunks: Sequence[TokenChunk]
    ) -> list[Tensor]:
        with settings.applied():
            return self.serve(settings, chunks, watch) if chunks else []

    def _device(
        self, settings: CallSettings | None, outgoing: Sequence[TokenChunk]
    ) -> torch.device:
        own = outgoing[0].tensors[0] if outgoing else next(self.weights.module.parameters(), None)
        return torch.device(settings.device if settings else "cpu") if own is None else own.device

    def undo_averaging(self) -> None:
        """More is about to be added to averaged gradients, so they become sums again."""
        for gradient in self.averaged.values():
            gradient.detach().mul_(self.channel.size)
        self.averaged.clear()
