"""Tests, once and without other ranks, that a stacked module can be taken apart.

The user's module is opaque. So a copy of it, with made-up weights, is run whole and then through
the very steps of an exchange: sliced, renumbered, top-k split, and with two batches joined. Only
a candidate of the call that gives the same result both ways is used.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat.torch import version_of
from .._errors import refusal
from .._ranks.placement import Placement
from .._routing import candidates, through_slices
from .._routing.noise import Noise
from .._routing.routed import Routed
from .._routing.signature import Arguments, CallSignature, Run, UnsupportedCallError
from .._sharding.stacked_weights import StackedWeights
from .probe_modules import bare_copy, close, without_side_effects

Result = TypeVar("Result")

_MOST_CANDIDATES = 16
_CROWD = 66  # Rows piled on one expert, to set off a capacity limit.


def probe(weights: StackedWeights, kind: str, call: Arguments) -> CallSignature:
    """The signature of `call`. Raises if there is none in which the module can be sharded."""
    causes = []
    for candidate in itertools.islice(candidates(kind, call, weights.count), _MOST_CANDIDATES):
        try:
            return _attempt(weights, call[candidate.x].device, _Trial.complete, candidate)
        except UnsupportedCallError as error:
            causes.append(str(error))
    shapes = ", ".join(
        f"{v.dtype}{list(v.shape)}" if isinstance(v, Tensor) else type(v).__name__
        for v in call.values()
    )
    cause = causes[0] if causes else f"its arguments ({shapes}) fit no known kind of call"
    raise refusal(
        weights.label,
        f"{type(weights.module).__name__} cannot be split over {weights.count} experts: {cause}",
        "Move whatever looks across experts or tokens into the block, so that the module only "
        "applies each chosen expert to its row and returns one tensor",
    )


def probe_stray(
    weights: StackedWeights, signature: Routed, device: torch.device, number: int
) -> None:
    """Raises unless a slice treats an index that names no expert as the whole module does.

    Only numbers that really occur are tried: on a GPU, a bad index is fatal to the process.
    """
    try:
        _attempt(weights, device, _Trial.try_stray, signature, number)
    except UnsupportedCallError as error:
        raise refusal(
            weights.label,
            f"the index {number} names none of the {weights.count} experts, and {error}",
            "Give such choices a weight of zero and a real expert's number, and apply any "
            "identity in the block",
        ) from None


def _attempt(
    weights: StackedWeights, device: torch.device, step: Callable[..., Result], *args: Any
) -> Result:
    failure = None
    for windows in (True, False):  # Some modules reshape their weights, which windows forbid.
        try:
            with without_side_effects(device):
                return step(_Trial(weights, device, windows), *args)
        except UnsupportedCallError:
            raise
        except Exception as error:
            failure = f"it fails on a test input ({type(error).__name__}: {error})"
    raise UnsupportedCallError(failure)


class _Trial:
    def __init__(self, weights: StackedWeights, device: torch.device, windows: bool) -> None:
        self.weights = weights
        self.noise = Noise(device)
        self.windows = windows
        self.tokens = weights.count // 2 * 2 + 10  # Even, and more than there are experts.
        self.tensors: dict[str, Tensor] = {}
        self.whole = self._runner(range(weights.count))
        # Offsets of one and of a half expose anything that depends on an expert's number.
        owners = [min(e, 1) + (e > weights.count // 2) for e in range(weights.count)]
        self.placement = Placement(tuple(owners), max(owners) + 1)
        self.slices = [self._runner(held) for held in self.placement.held]

    def complete(self, candidate: CallSignature) -> CallSignature:
        limits = [
            value
            for module in self.weights.module.modules()
            for name, value in vars(module).items()
            if "capacity" in name and type(value) is int and value < 1 << 16
        ]
        crowd = max([_CROWD, *(2 * limit + 2 for limit in limits)])
        cause = "its result has no row for each token"
        for signature in candidate.completions(self.noise, self.tokens, self.whole):
            spread = signature.sample(self.noise, self.tokens, crowded=False)
            if self._agrees(signature, [spread, signature.sample(self.noise, crowd, crowded=True)]):
                return signature
            cause = (
                "its result changes when it is given some of the experts, one choice a row, or "
                "other ranks' rows too (normalised weights, a capacity limit, or a rule that "
                "depends on an expert's number would each do that)"
            )
        raise UnsupportedCallError(cause)

    def try_stray(self, signature: Routed, number: int) -> None:
        call = signature.sample(self.noise, self.tokens, crowded=False)
        call[signature.index.key].view(-1)[::3] = number
        if not self._agrees(signature, [call]):
            raise UnsupportedCallError("a slice of the module treats it differently from the whole")

    def _agrees(self, signature: CallSignature, calls: Sequence[Arguments]) -> bool:
        expected = [self.whole(call) for call in calls]
        results = through_slices(signature, calls, self.placement, self.slices)
        pairs = zip(results, expected, strict=True)
        return all(close(result, whole, self.weights.module) for result, whole in pairs)

    def _runner(self, experts: Sequence[int]) -> Run:
        module = bare_copy(self.weights.module, lambda name, t: self._stand_in(name, t, experts))

        def run(call: Arguments) -> Tensor:
            with self.weights.recounted(module, experts):
                return checked_call(lambda args, kwargs: module.forward(*args, **kwargs), call)

        return run

    def _stand_in(self, name: str, real: Tensor, experts: Sequence[int]) -> Tensor:
        shape, rows = self.weights.stacked.get(name, ((), 0))
        if name not in self.tensors:
            if name in self.weights.tables:
                whole = self.weights.tables[name].to(real.device, real.dtype, copy=True)
            elif rows:
                whole = self.noise.weight(shape, real.dtype, windows=self.windows)
            else:
                whole = self.noise.instead_of(real)
            self.tensors[name] = whole
        whole = self.tensors[name]
        return whole[experts[0] * rows : (experts[-1] + 1) * rows] if rows else whole


def checked_call(function: Any, call: Arguments) -> Tensor:
    """Calls `function(args, kwargs)`, which must return a tensor and leave its inputs alone."""
    tensors = [v for v in call.values() if isinstance(v, Tensor) and not v.is_inference()]
    versions = [version_of(tensor) for tensor in tensors]
    args = [call[key] for key in sorted(key for key in call if isinstance(key, int))]
    result = function(args, {key: value for key, value in call.items() if isinstance(key, str)})
    if not isinstance(result, Tensor):
        raise UnsupportedCallError(f"it returns a {type(result).__name__}, not a tensor")
    if versions != [version_of(tensor) for tensor in tensors]:
        raise UnsupportedCallError("it changes its input in place")
    return result
