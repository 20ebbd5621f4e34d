"""One sharded set of experts at run time: it agrees each exchange with the group, and runs it."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .._compat.torch import is_in_backward, is_in_dual_level
from .._errors import refusal
from .._launch import LaunchBoundary, LaunchGraph
from .._probes.checks import SetChecks
from .._ranks.channel import FORWARD, Channel, GroupHeaders, Header
from .._ranks.frames import NO_PAYLOADS
from .._ranks.placement import Placement
from .._sharding.weights import Weights
from .exchange import (
    BackwardChecks,
    Chunks,
    CombineResult,
    Exchange,
    Executor,
    Reply,
    ReplySpec,
    TokenChunk,
)
from .gradient_scale import with_scaled_gradients
from .headers import (
    Call,
    CallHeader,
    CallSettings,
    Way,
    check_agreement,
    describe_chunks,
    read_chunks,
)
from .tensor_parallel import TensorParallel
from .timeline import COMBINE, DISPATCH, STAGES, WAIT, Timeline


class Agreement(NamedTuple):
    """What a header collective settled."""

    exchange: Exchange
    calls: list[Call]  # Each different one that a rank brought. They have the same settings.
    headers: GroupHeaders

    @property
    def settings(self) -> CallSettings:
        return self.calls[0].settings

    @property
    def is_mixed(self) -> bool:
        """Whether some ranks sent tokens with the header and others not. All then try again."""
        return any(call.way is not self.calls[0].way for call in self.calls)


class ExpertSet(abc.ABC):
    def __init__(
        self,
        name: str,
        weights: Weights,
        placement: Placement,
        channel: Channel,
        executor: Executor,
        tensor: Channel | None = None,
    ) -> None:
        """`tensor` has the ranks that bring the same tokens as this one."""
        self.name = name  # The set's dotted name in the model.
        self.label = weights.label
        self.weights = weights
        self.channel = channel
        self.executor = executor
        self.tensor = None if tensor is None else TensorParallel(tensor, self.label)
        self.block = channel.register(self)
        self.blocks: list[nn.Module] = []  # Those that call this set.
        self.beside: list[Weights] = []  # Other sets' weights, which an RPC may use too.
        self.findings: dict[Hashable, Any] = {}  # What probes found, shared by a model's sets.
        # Each open `begin` on this set. They hear of every exchange, whichever method makes it.
        self.listeners: weakref.WeakSet[Any] = weakref.WeakSet()
        # Run on every rank as backward enters an exchange.
        self.before_backward: list[Callable[[], None]] = []
        # Goes with each header. If any rank's is not zero, all compare the experts' settings.
        self.stamp = 0
        self.checks = SetChecks(self)
        self._backward_checks = BackwardChecks()
        self.place(placement)

    def __deepcopy__(self, memo: dict[int, Any]) -> ExpertSet:
        twin = memo[id(self)] = copy.copy(self)
        others = "findings", "listeners", "boundary"
        state = {name: value for name, value in vars(self).items() if name not in others}
        vars(twin).update(copy.deepcopy(state, memo))
        twin.block = self.channel.register_copy(twin, self.block)
        twin.listeners = weakref.WeakSet()
        twin.place(twin.placement)
        return twin

    def place(self, placement: Placement) -> None:
        """Sends tokens by this placement from now on. The weights must be there already."""
        self.placement = placement
        # The tokens that each of this rank's experts has served, but for recomputation.
        self.tokens_per_expert = [0] * len(placement.held[self.channel.rank])
        config = self.executor.prepare(placement, self.channel)
        self.boundary = LaunchBoundary(config, {}, argument_count=1, graph=self._graph)

    @abc.abstractmethod
    def serve(
        self, settings: CallSettings, chunks: Sequence[TokenChunk], timeline: Timeline
    ) -> list[Reply]:
        """Runs this rank's experts."""

    def predict(
        self, agreement: Agreement, outgoing: Sequence[TokenChunk]
    ) -> list[ReplySpec] | None:
        """See `Chunks.replies`."""
        return None

    def run_local(
        self, expert: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Every real call of this rank's experts goes through here."""
        run = functools.partial(self.checks.run, expert, args, kwargs)
        weights = [self.weights, *self.beside]
        return with_scaled_gradients(run, (args, kwargs), weights, self.channel.size)

    def exchange(
        self,
        settings: CallSettings | None = None,
        outgoing: Sequence[TokenChunk] = (),
        after: Tensor | None = None,
    ) -> CombineResult:
        """Has each chunk served by its owner. With no arguments, only joins in. Collective.

        `after` is an earlier anchor, which backward reaches when it has left this exchange.
        """
        self.checks.before_exchange()
        with self.boundary.launch("forward", self._device(settings, outgoing)) as call:
            combined = self.exchange_chunks(
                Timeline(self.boundary, call), settings, outgoing, after
            )
            if call.observer is not None and call.observer.wants_tensors:
                for chunk, reply in zip(outgoing, combined.replies, strict=True):
                    call.observer.see(DISPATCH, "input", chunk.tensors[0], chunk.expert)
                    call.observer.see(COMBINE, "output", reply.tensors[0], chunk.expert)
        self.tell_listeners(combined.anchor)
        return combined

    def exchange_chunks(
        self,
        timeline: Timeline,
        settings: CallSettings | None,
        outgoing: Sequence[TokenChunk],
        after: Tensor | None = None,
        *,
        is_split: bool = False,
    ) -> CombineResult:
        """`is_split` says that tensor-parallel ranks have divided the tokens already."""
        if self.tensor is not None and not is_split:
            run = functools.partial(self.exchange_chunks, timeline, settings, is_split=True)
            return self.tensor.deal_chunks(outgoing, self.channel.size, after, run)
        call, counts = None, None
        if settings is not None:
            kinds, counts = describe_chunks(outgoing, self.channel.size)
            travels = any(chunk.peer != self.channel.rank for chunk in outgoing)
            call = Call(settings, Way.CHUNKS, kinds=kinds, travels=travels)
        tensors = [tensor for chunk in outgoing for tensor in chunk.tensors]
        agreement = self.agree(timeline, self._device(settings, outgoing), call, tensors, counts)
        if not agreement.calls:
            exchange = agreement.exchange
            anchor = exchange.idle_anchor() if exchange.backward and after is None else after
            return CombineResult([], anchor, anyone=False)
        return self.take_part(agreement, outgoing, after)

    def tell_listeners(self, anchor: Tensor | None) -> None:
        for listener in self.listeners:
            listener.exchanged(anchor)

    def agree(
        self,
        timeline: Timeline,
        device: torch.device,
        call: Call | None,
        tensors: Sequence[Tensor],
        counts: Sequence[Sequence[int]] | None,
        payload: bytes | bytearray = b"",
        wanted_room: int = 0,
    ) -> Agreement:
        """The header collective. Only a rank that sent a payload can get a mixed agreement."""
        timeline.enter(WAIT)
        if is_in_dual_level():
            self._refuse_tangents(tensors)
        recording = torch.is_grad_enabled()
        # A trainable router counts too: checkpointing repeats the exchange for its sake, on the
        # ranks that had rows, and the others must do the same.
        backward = recording and (
            (call is not None and call.needs_grad)
            or any(p.requires_grad for block in self.blocks for p in block.parameters())
        )
        details = CallHeader(call, recording, self.weights.module.training, self.stamp)
        wanted_room = NO_PAYLOADS if backward else wanted_room
        header = Header(FORWARD, self.block, 0, backward, None, details, payload, wanted_room)
        while True:
            agreement = self._agreement(
                self.channel.sync_header(header, None, counts), timeline, device
            )
            if payload or not agreement.is_mixed:
                return agreement

    def assist(self, headers: GroupHeaders) -> None:
        device = self._device(None, ())
        with torch.no_grad(), self.boundary.launch("forward", device) as call:
            agreement = self._agreement(headers, Timeline(self.boundary, call), device)
            if agreement.calls and not agreement.is_mixed:
                caller: Any = next(filter(None, headers.headers))
                with _in_mode(self.weights.module, caller.details.training):
                    self.take_part(agreement, (), None)

    def _agreement(
        self, headers: GroupHeaders, timeline: Timeline, device: torch.device
    ) -> Agreement:
        present: list[Any] = [header for header in headers.headers if header is not None]
        # Equal headers arrive as one object, which saves comparing one for every rank.
        stated: list[CallHeader] = list({id(h.details): h.details for h in present}.values())
        calls = [each.call for each in stated if each.call is not None]
        backward = any(header.backward for header in present)
        if calls:
            check_agreement(self.label, stated, backward)
            if device.type != calls[0].settings.device:  # This rank has no weights to go by.
                device = torch.device(calls[0].settings.device)
            self.channel.check_device(self.label, device)
            self.channel.exchanges += 1
            if any(each.stamp for each in stated):
                everyone: Sequence[Any] = headers.headers
                self.checks.compare_settings(
                    [header and header.details.stamp for header in everyone]
                )
        exchange = Exchange(
            self.channel,
            self.label,
            self.block,
            self.channel.exchanges,
            device,
            backward,
            self.before_backward,
            self._backward_checks,
            timeline,
        )
        return Agreement(exchange, calls, headers)

    def take_part(
        self, agreement: Agreement, outgoing: Sequence[TokenChunk], after: Tensor | None
    ) -> CombineResult:
        exchange, headers = agreement.exchange, agreement.headers
        everyone: Sequence[Any] = headers.headers
        incoming = [
            spec
            for peer, (header, line) in enumerate(zip(everyone, headers.counts, strict=True))
            if line
            for spec in read_chunks(peer, header.details.call.kinds, line)
        ]
        self.count([self.counts_of(spec.expert, spec.rows) for spec in incoming])
        if (observer := exchange.timeline.call.observer) is not None:
            observer.note(exchange.serial, self._loads_of(outgoing))
        chunks = Chunks(
            outgoing,
            incoming,
            travels=any(call.travels for call in agreement.calls),
            serve=functools.partial(self._serve_on, agreement.settings, exchange.timeline),
            replies=self.predict(agreement, outgoing),
        )
        return self.executor.run(exchange, chunks, after)

    def counts_of(self, expert: int | None, tokens: int) -> list[int]:
        """By local expert, for a chunk that is served here."""
        held = len(self.tokens_per_expert)
        if expert is None:
            return [tokens // held] * held
        counts = [0] * held
        counts[self.placement.local_numbers[expert]] = tokens
        return counts

    def count(self, served: Sequence[Sequence[int]]) -> None:
        if not is_in_backward():
            self.tokens_per_expert = [*map(sum, zip(self.tokens_per_expert, *served, strict=True))]

    def _loads_of(self, outgoing: Sequence[TokenChunk]) -> list[int]:
        loads = [0] * len(self.placement.owners)
        for chunk in outgoing:
            experts = self.placement.held[chunk.peer] if chunk.expert is None else [chunk.expert]
            for expert in experts:
                loads[expert] += chunk.rows // len(experts)
        return loads

    def _refuse_tangents(self, tensors: Sequence[Tensor]) -> None:
        for tensor in (*tensors, *self.weights.module.parameters()):
            if forward_ad.unpack_dual(tensor).tangent is not None:
                cause = "forward-mode derivatives (jvp) do not cross ranks"
                remedy = "Use backward, or a copy of the model that is not parallel"
                self.channel.fail(self.label, refusal(self.label, cause, remedy))

    def _graph(self) -> LaunchGraph:
        # Plans name the block, and this set's name goes on to its attribute there.
        inner = next(n for n, m in self.blocks[0].named_modules() if m is self.weights.module)
        ranks = tuple(self.channel.ranks)
        owners = tuple(ranks[owner] for owner in self.placement.owners)
        return LaunchGraph(self.name.removesuffix(inner).rstrip("."), STAGES, owners, ranks)

    def _serve_on(
        self, settings: CallSettings, timeline: Timeline, chunks: Sequence[TokenChunk]
    ) -> list[Reply]:
        with settings.applied():
            return self.serve(settings, chunks, timeline) if chunks else []

    def _device(
        self, settings: CallSettings | None, outgoing: Sequence[TokenChunk]
    ) -> torch.device:
        own = outgoing[0].tensors[0] if outgoing else next(self.weights.module.parameters(), None)
        return torch.device(settings.device if settings else "cpu") if own is None else own.device


@contextlib.contextmanager
def _in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """A rank that only serves may not have called `eval()` when the others did."""
    modes = {each: each.training for each in module.modules() if module.training != training}
    for each in modes:
        each.training = training
    try:
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode
