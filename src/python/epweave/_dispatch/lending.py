"""Lends a hot expert's weights to an idle rank for one batch, with a part of its rows.

The weights travel as one more chunk, so autograd brings their gradient home as it does a row's.
docs/balancing.md states the cost model.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._errors import refusal
from .._ranks.channel import GroupHeaders, Header
from .._routing.loans import Costs, Loan, plan_loans
from .._sharding.local import is_quantized
from .anchors import anchored
from .chunks import LOAN, Reply, TokenChunk
from .dispatcher import Combined, Permuted
from .headers import Way
from .timeline import Timeline

if TYPE_CHECKING:
    from .expert_set import ExpertSet

_SETTING = "EPWEAVE_LENDING"
_LATENCY = 2e-3  # Seconds, for two more headers and a second permutation.
_PAYS = 1000  # The excess at which a loan could just pay.


class Rates(NamedTuple):
    """For each second."""

    flops: float
    bytes: float


class Lender:
    def __init__(self, experts: ExpertSet) -> None:
        self._experts = experts
        self._is_on, self._rates = setting()
        total = sum(shard.tensor.numel() for shard in experts.weights.shards())
        self._weights = max(1, total // max(1, sum(experts.weights.runs)))  # Of one expert.

    def hint(self, permuted: Permuted) -> tuple[int, int]:
        """For the header: the rank to which most rows go, and how far that is above the mean."""
        if not self._is_on or (loads := self._loads(permuted)) is None:
            return 0, 0
        rows = [sum(map(loads.__getitem__, held)) for held in self._experts.placement.held]
        excess = max(rows) - sum(rows) / len(rows)
        return rows.index(max(rows)), int(_PAYS * excess / sum(self._costs(permuted, loads)))

    def agree(
        self, headers: GroupHeaders, permuted: Permuted, timeline: Timeline
    ) -> Sequence[Loan]:
        """Collective, but only if the hints say that one rank is overloaded."""
        excess: Counter[int] = Counter()
        for header in filter(None, headers.headers):
            excess[header.busiest] += header.excess
        if max(excess.values()) < _PAYS or not all(headers.headers):
            return ()
        experts = self._experts
        channel, loads, costs = experts.channel, self._loads(permuted), None
        with channel.sharing_errors(experts.label):
            if loads is not None and not timeline.is_dumped and self._may_lend(permuted):
                costs = self._costs(permuted, loads)
        backward = all(each and each.backward for each in headers.headers)
        header = Header("comparing loads", experts.block, 0, backward, costs)
        told = channel.sync_header(header, None, [loads or ()] * channel.size)
        everyone: list[Any] = [each and each.body for each in told.headers]
        if not all(everyone):
            return ()
        highest = Costs(*map(max, *everyone))
        by_expert = list(zip(*told.counts, strict=True))
        return plan_loans(by_expert, experts.placement, highest, may_split=experts.may_split)

    def redirect(self, loans: Sequence[Loan], given: Permuted, headers: GroupHeaders) -> Permuted:
        """Sends some of the rows, which are in chunks, to borrowers, and the weights with them."""
        experts, weights, rank = self._experts, self._experts.weights, self._experts.channel.rank
        by_expert: dict[int | None, list[Loan]] = {}
        for loan in loans:
            if loan.rows[rank]:
                by_expert.setdefault(loan.expert, []).append(loan)
        parts = [_parts(chunk, by_expert.get(chunk.expert, ()), rank) for chunk in given.tokens]
        chunks = [part for each in parts for part in each]

        own = [loan for loan in loans if experts.placement.owners[loan.expert] == rank]
        experts.count((weights.local.index(loan.expert), sum(loan.rows)) for loan in own)
        lent = weights.lend({loan.expert for loan in own})
        chunks += (TokenChunk(b, e, lent[e], 0, LOAN) for e, b, _ in own)

        def unpermute(combined: Combined) -> Combined:
            replies = iter(combined.results)
            joined = [_joined([next(replies) for _ in each]) for each in parts]
            return given.unpermute(combined._replace(results=joined))

        # This rank may have brought no call, and only lend.
        calls: list[Any] = [each.details for each in headers.headers if each]
        settings = given.settings or next(each.call.settings for each in calls if each.call)
        return Permuted(Way.CHUNKS, settings, chunks, given.tensors, self._tied(given), unpermute)

    def _may_lend(self, permuted: Permuted) -> bool:
        is_plain = not any(is_quantized(entry.tensor) for entry, _ in self._experts.weights.held())
        return self._is_on and is_plain and self._experts.may_lend(permuted)

    def _tied(self, given: Permuted) -> Tensor | None:
        """A pass that asks only for the weights' gradients must send them home from borrowers."""
        weights = self._experts.weights
        some = (weights.held(weights.local[0]) or weights.held()) if weights.local else []
        trained = [rows for rows in weights.local_rows(some) if rows.requires_grad]
        if not trained:
            return given.after
        start = trained[0].new_empty(0) if given.after is None else given.after
        tied: Tensor = anchored(start, trained)[0]
        return tied

    def _loads(self, permuted: Permuted) -> list[int] | None:
        """This rank's rows for each expert. None if they cannot go elsewhere."""
        placement = self._experts.placement
        if (
            permuted.way is Way.BROADCAST
            or placement.size == 1
            or self._experts.executor.per_expert
        ):
            return None
        if permuted.way is Way.ALL_TO_ALL:
            pairs = zip(placement.owners, placement.local_numbers, strict=True)
            return [permuted.tokens.counts[owner][1 + number] for owner, number in pairs]
        loads = [0] * len(placement.owners)
        for chunk in permuted.tokens:
            if chunk.expert is None or chunk.structure:
                return None
            loads[chunk.expert] += chunk.rows
        return loads

    def _costs(self, permuted: Permuted, loads: Sequence[int]) -> Costs:
        """As for a forward pass alone, so that recomputation lends as the first pass did."""
        some = next(self._experts.weights.module.parameters(), None)
        if some is None:
            return Costs(math.inf, math.inf)
        is_near = self._experts.channel.transport.is_one_machine
        flops, rate = self._rates or _usual_rates(some.device, is_near)
        row, moved = 2 * self._weights / flops, 0.0
        if permuted.way is Way.ALL_TO_ALL and (rows := len(permuted.tensors[0])):
            # Each choice then travels by itself, there and back.
            moved = 2 * (sum(loads) / rows - 1) * sum(each.nbytes for each in permuted.tensors)
        return Costs(self._weights * some.itemsize / rate / row, (_LATENCY + moved / rate) / row)


def _usual_rates(device: torch.device, is_one_machine: bool) -> Rates:
    if device.type == "cpu":
        return Rates(5e10 * torch.get_num_threads(), 1e9)
    return Rates(4e14, 5e10 if is_one_machine else 2e10)


def setting() -> tuple[bool, Rates | None]:
    """Whether to lend at all, and the rates if the user has stated them."""
    text = os.environ.get(_SETTING, "").strip()
    if text in ("", "off"):
        return not text, None
    try:
        rates = Rates(*map(float, text.split(",")))
        if all(0 < rate < math.inf for rate in rates):
            return True, rates
    except (TypeError, ValueError):
        pass
    remedy = "Set it to `off`, or to FLOP/s and bytes/s, as in `4e14,2e11`"
    raise refusal(_SETTING, f"{text!r} is neither `off` nor two positive numbers", remedy)


def _parts(chunk: TokenChunk, loans: Sequence[Loan], rank: int) -> list[TokenChunk]:
    if not loans:
        return [chunk]
    shares = [(loan.borrower, loan.rows[rank]) for loan in loans]
    if shares[0][1] >= chunk.rows:
        return [chunk._replace(peer=shares[0][0])]
    if kept := chunk.rows - sum(rows for _, rows in shares):
        shares.append((chunk.peer, kept))
    pieces = zip(*(each.split([rows for _, rows in shares]) for each in chunk.tensors), strict=True)
    return [
        TokenChunk(peer, chunk.expert, tensors, rows)
        for (peer, rows), tensors in zip(shares, pieces, strict=True)
    ]


def _joined(replies: Sequence[Reply]) -> Reply:
    if len(replies) == 1:
        return replies[0]
    return Reply((torch.cat([reply.tensors[0] for reply in replies]),))
