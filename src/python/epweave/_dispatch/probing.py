"""What a stacked set asks of the probes. It asks again only for what they have not covered."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import torch

from .._probes.probe_modules import structure_key
from .._probes.stacked import Probed, probe_stray
from .._routing.routed import Routed
from .._routing.signature import Arguments, CallSignature, Counts
from .headers import CallSettings

if TYPE_CHECKING:
    from .stacked_set import StackedSet

_SIGNATURES_KEPT = 16


class Signatures:
    def __init__(self, experts: StackedSet) -> None:
        self._experts = experts
        self._probed: list[tuple[object, Probed]] = []
        self._indices_tried: set[tuple[CallSignature, int]] = set()

    def of(self, call: Arguments) -> CallSignature:
        """Which argument is what. Raises if the module cannot be split."""
        module, checks = self._experts.weights.module, self._experts.checks
        some = next(module.parameters(), None)
        device = torch.device("cpu") if some is None else some.device
        checks.before_exchange()
        dtype, outline = None if some is None else some.dtype, checks.settings.outline
        conditions = CallSettings.now(device), module.training, dtype, outline
        for probed_under, probed in self._probed:
            if probed_under == conditions and probed.signature.fits(call):
                break
        else:
            probed = self._probe(conditions, call)
        if not probed.covers(call):
            probed.extend(checks, call)
        return probed.signature

    def check_load(self, counts: Counts, tokens: int, device: torch.device) -> None:
        if self._probed and tokens > (probed := self._probed[0][1]).load:
            probed.check_load(self._experts.checks, counts, device)

    def check_out_of_range(
        self, signature: CallSignature, device: torch.device, numbers: Iterable[int]
    ) -> None:
        for number in numbers:
            if isinstance(signature, Routed) and (signature, number) not in self._indices_tried:
                probe_stray(self._experts.checks, signature, device, number)
                self._indices_tried.add((signature, number))

    def _probe(self, conditions: Hashable, call: Arguments) -> Probed:
        experts, weights = self._experts, self._experts.weights
        # Layers are mostly alike, and a probe of a large one is not free.
        key = conditions, experts.kind, weights.local, weights.count, structure_key(weights.module)
        alike: list[Probed] = experts.findings.setdefault(key, [])
        probed = next((probed for probed in alike if probed.signature.fits(call)), None)
        if probed is None:
            probed = Probed(experts.checks, experts.kind, call)
            alike[:] = [probed, *alike[:_SIGNATURES_KEPT]]
        self._probed = [(conditions, probed), *self._probed[:_SIGNATURES_KEPT]]
        return probed
