"""What a stacked set asks of the probes. It asks again only for what they have not covered."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import torch

from .._probes.probe_modules import structure_key
from .._probes.safety import MustGather
from .._probes.stacked import Probed, Verdicts, probe_out_of_range
from .._routing.routed import Routed
from .._routing.signature import Arguments, CallSignature
from .headers import CallSettings

if TYPE_CHECKING:
    from .stacked_set import StackedSet

_SIGNATURES_KEPT = 16
_FINDINGS_KEPT = 1024


class Signatures:
    """Each method raises `MustGather` if the module cannot be split."""

    def __init__(self, experts: StackedSet) -> None:
        self._experts = experts
        self._probed: list[tuple[object, Probed]] = []
        self._indices = Verdicts()

    def of(self, call: Arguments) -> CallSignature:
        """Which argument is what."""
        experts, module = self._experts, self._experts.weights.module
        experts.safety.look()
        if experts.safety.doubt is not None:
            raise MustGather(experts.safety.doubt)
        some = next(module.parameters(), None)
        device = torch.device("cpu") if some is None else some.device
        dtype = None if some is None else some.dtype
        conditions = CallSettings.now(device), module.training, dtype, experts.safety.outline
        for probed_under, probed in self._probed:
            if probed_under == conditions and probed.fits(call):
                break
        else:
            probed = self._probe(conditions, call)
        return probed.cover(experts.weights, call, experts.channel.size)

    def check_out_of_range(
        self, signature: CallSignature, device: torch.device, numbers: Iterable[int]
    ) -> None:
        for number in numbers if isinstance(signature, Routed) else ():
            trial = self._experts.weights, signature, device, number
            self._indices.once((signature, number), probe_out_of_range, *trial)

    def _probe(self, conditions: Hashable, call: Arguments) -> Probed:
        experts, weights = self._experts, self._experts.weights
        # Layers are mostly alike, and a probe of a large one is not free.
        key = conditions, experts.kind, weights.count, structure_key(weights.module)
        alike: list[Probed] = experts.findings.setdefault(key, [])
        probed = next((probed for probed in alike if probed.fits(call)), None)
        if probed is None:
            probed = Probed(experts.kind, call)
            alike[:] = [probed, *alike[:_SIGNATURES_KEPT]]
        if len(experts.findings) > _FINDINGS_KEPT:  # A setting keeps changing.
            del experts.findings[next(iter(experts.findings))]
        self._probed = [(conditions, probed), *self._probed[:_SIGNATURES_KEPT]]
        return probed
