"""One sharded set of experts at run time: it agrees each exchange with the group, and runs it."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .._compat.torch import is_in_backward, is_in_dual_level, unwatched
from .._errors import refusal
from .._launch import LaunchBoundary, LaunchGraph
from .._probes.safety import Safety
from .._probes.shortcuts import Shortcuts
from .._ranks.channel import FORWARD, Channel, GroupHeaders, Header, PeersAway
from .._ranks.frames import NO_PAYLOADS
from .._ranks.placement import Placement
from .._sharding.weights import Weights
from .chunks import ChunkDispatcher, TokenChunk
from .dispatcher import Announcement, Combined, Permuted, TokenDispatcher
from .exchange import BackwardChecks, Exchange
from .headers import CallHeader, CallSettings, Way, check_agreement
from .lending import Lender
from .packing import Spec
from .tensor_parallel import TensorParallel
from .timeline import COMBINE, DISPATCH, STAGES, WAIT, Timeline

Permute = Callable[..., Permuted]  # Takes a `Timeline`, and perhaps the `way` to take.


class ExpertSet(abc.ABC):
    may_split = False  # Whether the rows that one rank has for an expert may go to several.

    def __init__(
        self,
        name: str,
        weights: Weights,
        placement: Placement,
        channel: Channel,
        executor: ChunkDispatcher,
        findings: dict[Hashable, Any],
        tensor: Channel | None,
    ) -> None:
        """`tensor` has the ranks that bring the same tokens as this one."""
        self.name = name  # The set's dotted name in the model.
        self.label = weights.label
        self.weights = weights
        self.channel = channel
        self.executor = executor
        self.dispatchers: dict[Way, TokenDispatcher] = {executor.way: executor}
        self.tensor = None if tensor is None else TensorParallel(tensor, self.label)
        self.block = channel.register(self)
        self.blocks: list[nn.Module] = []  # Those that call this set.
        self.beside: list[Weights] = []  # Other sets' weights, which an RPC may use too.
        self.findings = findings  # What probes found, shared by a model's sets.
        # Each open `begin` on this set. They hear of every exchange, whichever method makes it.
        self.listeners: weakref.WeakSet[Any] = weakref.WeakSet()
        # Run on every rank as backward enters an exchange.
        self.before_backward: list[Callable[[], None]] = []
        self.safety = Safety(weights, self.blocks)
        self.shortcuts = Shortcuts(self.safety, findings)
        self.routing: Any = None  # The `SetRouting` that is told of this rank's choices.
        # One behind each exchange whose graph lives. To ask for its gradient is to go through that.
        self.leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.lender = Lender(self)
        self._backward_checks = BackwardChecks()
        self.place(placement)

    def __deepcopy__(self, memo: dict[int, Any]) -> ExpertSet:
        twin = memo[id(self)] = copy.copy(self)
        others = "findings", "listeners", "leaves", "boundary", "shortcuts"
        state = {name: value for name, value in vars(self).items() if name not in others}
        vars(twin).update(copy.deepcopy(state, memo))
        twin.block = self.channel.register_copy(twin, self.block)
        twin.listeners, twin.leaves = weakref.WeakSet(), weakref.WeakValueDictionary()
        twin.shortcuts = Shortcuts(twin.safety, twin.findings)
        twin.place(twin.placement)
        return twin

    def place(self, placement: Placement) -> None:
        """Sends tokens by this placement from now on. The weights must be there already."""
        self.placement = placement
        # The tokens that each of this rank's experts has served, but for recomputation.
        self.tokens_per_expert = [0] * len(placement.held[self.channel.rank])
        config = self.executor.prepare(placement, self.channel)
        self.boundary = LaunchBoundary(config, {}, argument_count=1, graph=self._graph)

    def route(
        self, permute: Permute, device: torch.device, headers: GroupHeaders | None = None
    ) -> Combined:
        """The way of every token. Collective. `headers` are the group's, if it has sent them."""
        with unwatched(), self.boundary.launch("forward", device) as launched:
            timeline = Timeline(self.boundary, launched)
            permuted = permute(timeline)
            headers = headers or self._announce(permuted, timeline)
            while _is_mixed(headers):
                if permuted.way is Way.BROADCAST:
                    permuted = permute(timeline, way=Way.ALL_TO_ALL)
                headers = self._announce(permuted, timeline)
            if loans := self.lender.agree(headers, permuted, timeline):
                if permuted.way is not Way.CHUNKS:
                    permuted = permute(timeline, way=Way.CHUNKS)
                permuted = self.lender.redirect(loans, permuted, headers)
                headers = self._announce(permuted, timeline)
            exchange = self._agree(headers, timeline, device)
            if not exchange.calls:
                return permuted.unpermute(Combined([], exchange.idle_anchor(permuted.after), False))

            dispatcher = self.dispatchers[exchange.calls[0].way]
            with self.channel.abandoning(self.label):
                batches, metadata = dispatcher.dispatch(exchange, permuted.tokens, permuted.after)
                for batch in batches:
                    with exchange.settings.applied(), batch.keeping_errors(exchange):
                        batch.results = self.run_experts(exchange, batch.tokens)
                return permuted.unpermute(dispatcher.combine(metadata))

    @abc.abstractmethod
    def run_experts(self, exchange: Exchange, tokens: Any) -> Any:
        """From a `Batch`'s tokens to its results."""

    @abc.abstractmethod
    def may_lend(self, permuted: Permuted) -> bool:
        """Whether any rank can run the experts on these tokens, given their weights."""

    def result_of(self, settings: CallSettings, backward: bool) -> Spec | None:
        """See `Exchange.result`."""
        return None

    def exchange(self, chunks: Sequence[TokenChunk] = (), after: Tensor | None = None) -> Combined:
        """Has each chunk served by its owner. With none, only joins in. Collective."""
        device = chunks[0].tensors[0].device if chunks else self.device
        try:
            combined = self.route(functools.partial(self._permute_chunks, chunks, after), device)
        except PeersAway:
            if chunks:
                raise
            combined = Combined([], after, False)
        self.tell_listeners(combined.anchor)
        return combined

    def assist(self, headers: GroupHeaders) -> None:
        caller: Any = next(filter(None, headers.headers))
        if not _is_mixed(headers):
            with torch.no_grad(), _in_mode(self.weights.module, caller.details.training):
                self.route(lambda _: Permuted(), self.device, headers)

    def _permute_chunks(
        self, chunks: Sequence[TokenChunk], after: Tensor | None, timeline: Timeline
    ) -> Permuted:
        def show(combined: Combined) -> Combined:
            if (observer := timeline.call.observer) is not None and observer.wants_tensors:
                for chunk, reply in zip(chunks, combined.results, strict=False):
                    observer.see(DISPATCH, "input", chunk.tensors[0], chunk.expert)
                    observer.see(COMBINE, "output", reply.tensors[0], chunk.expert)
            return combined

        settings = CallSettings.now(chunks[0].tensors[0].device) if chunks else None
        return self.in_chunks(settings, chunks, after, show, self.tensor is not None)

    def in_chunks(
        self,
        settings: CallSettings | None,
        chunks: Sequence[TokenChunk],
        after: Tensor | None,
        unpermute: Callable[[Combined], Combined],
        deals: bool,
    ) -> Permuted:
        """`deals` says that tensor-parallel ranks have yet to divide the chunks."""
        gather = None
        if self.tensor is not None and deals:
            chunks, after, gather = self.tensor.deal_chunks(chunks, self.channel.size, after)
        tensors = [tensor for chunk in chunks for tensor in chunk.tensors]
        finish = unpermute if gather is None else lambda own: unpermute(gather(own))
        return Permuted(Way.CHUNKS, settings, chunks, tensors, after, finish)

    def tell_listeners(self, anchor: Tensor | None) -> None:
        for listener in self.listeners:
            listener.exchanged(anchor)

    def count(self, served: Iterable[tuple[int, int]]) -> None:
        """Takes pairs of a local expert's number and its tokens."""
        if not is_in_backward():
            for number, tokens in served:
                self.tokens_per_expert[number] += tokens

    @property
    def device(self) -> torch.device:
        some = next(self.weights.module.parameters(), None)
        return torch.device("cpu") if some is None else some.device

    def _announce(self, permuted: Permuted, timeline: Timeline) -> GroupHeaders:
        """The header collective."""
        channel, (call, counts, payload) = self.channel, Announcement()
        if permuted.settings is not None:
            call, counts, payload = self.dispatchers[permuted.way].announce(
                permuted.settings, permuted.tokens, channel.rank, channel.size
            )
        timeline.enter(WAIT)
        if is_in_dual_level():
            self._refuse_tangents(permuted.tensors)
        recording = torch.is_grad_enabled()
        # A trainable router counts too: checkpointing repeats the exchange for its sake, on the
        # ranks that had rows, and the others must do the same.
        backward = recording and (
            (call is not None and call.needs_grad)
            or any(p.requires_grad for block in self.blocks for p in block.parameters())
        )
        details = CallHeader(call, recording, self.weights.module.training, self.safety.checksum)
        room = NO_PAYLOADS if backward else permuted.room
        header = Header(FORWARD, self.block, 0, backward, None, details, payload, room)
        busiest, excess = self.lender.hint(permuted)
        return channel.sync_header(header._replace(busiest=busiest, excess=excess), None, counts)

    def _agree(self, headers: GroupHeaders, timeline: Timeline, device: torch.device) -> Exchange:
        stated = _details_of(headers)
        calls = [each.call for each in stated if each.call is not None]
        backward, result = any(header and header.backward for header in headers.headers), None
        if calls:
            check_agreement(self.label, stated, backward)
            if device.type != calls[0].settings.device:  # This rank has no weights to go by.
                device = torch.device(calls[0].settings.device)
            self.channel.check_device(self.label, device)
            self.channel.exchanges += 1
            result = self.result_of(calls[0].settings, backward)
        return Exchange(
            self.channel,
            self.label,
            self.block,
            self.channel.exchanges,
            device,
            self.placement,
            headers,
            calls,
            result,
            backward,
            self.before_backward,
            self._backward_checks,
            self.leaves,
            timeline,
            self.routing and self.routing.sent,
        )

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


def _details_of(headers: GroupHeaders) -> list[CallHeader]:
    """Equal ones arrive as one object, which saves comparing one for every rank."""
    present: list[Any] = [header.details for header in headers.headers if header is not None]
    return list({id(details): details for details in present}.values())


def _is_mixed(headers: GroupHeaders) -> bool:
    """Whether some ranks broadcast their tokens and others had too many. All then try again."""
    ways = {each.call.way for each in _details_of(headers) if each.call is not None}
    return Way.BROADCAST in ways and len(ways) > 1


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
