"""The ways in which a module with stacked weights can be called, and how each is taken apart.

Names and order of arguments mean nothing here. Each kind of `CallSignature` proposes candidates
from a call's types and shapes, and a probe accepts the first that gives the whole module's result.
A signature is pure: it needs no process group, and it travels in the header.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._ranks.placement import Placement
from .dense import Broadcast, ExpertMajor
from .routed import Routed
from .signature import Arguments, CallSignature, Run
from .sorted import Sorted

_LIKELIEST_FIRST: dict[str, tuple[type[CallSignature], ...]] = {
    "routed": (Routed, Sorted, Broadcast, ExpertMajor),
    "sorted": (Sorted, Routed, Broadcast, ExpertMajor),
    "dense": (ExpertMajor, Broadcast, Routed, Sorted),
}
KINDS = tuple(_LIKELIEST_FIRST)


def candidates(kind: str, call: Arguments, experts: int) -> Iterator[CallSignature]:
    for signature in _LIKELIEST_FIRST[kind]:
        yield from signature.candidates(call, experts)


def through_slices(
    signature: CallSignature,
    calls: Sequence[Arguments],
    placement: Placement,
    runners: Sequence[Run],
    per_expert: bool = False,
) -> list[Tensor]:
    """What an exchange would give each call, in one process. `runners` has each rank's slice."""
    sent = [signature.permute(call, placement, per_expert) for call in calls]
    parts = [[c.split([line[0] for line in p.counts]) for c in p.columns] for p in sent]
    results: list[list[Tensor]] = [[] for _ in calls]
    for rank, run in enumerate(runners):
        counts = [permutation.counts[rank] for permutation in sent]
        if any(line[0] for line in counts):
            columns = [torch.cat([c[rank] for c in column]) for column in zip(*parts, strict=True)]
            arguments, finish = signature.local_call(columns, counts, placement, rank)
            rows = finish(run(arguments))
            for result, part in zip(results, rows.split([n[0] for n in counts]), strict=True):
                result.append(part)
    return [p.unpermute(torch.cat(result)) for p, result in zip(sent, results, strict=True)]
