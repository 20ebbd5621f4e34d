"""Runs a copy of a stacked module whole, and through the very steps of an exchange.

The copy has made-up weights. The steps are slicing, renumbering, splitting top-k choices, and
joining batches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._compat.torch import version_of
from .._compat.transformers import copies_weights_for_each_row, use_eager_experts
from .._ranks.placement import Placement
from .._routing import through_slices
from .._routing.noise import Noise
from .._routing.signature import Arguments, CallSignature, UnsupportedCallError, args_and_kwargs
from .._sharding.stacked_weights import StackedWeights
from .comparing import LOUDER, close, gradients_close, gradients_of, roughly_close, unmoved
from .probe_modules import bare_copy

_MOST_TRAINED = 1 << 22  # Weights whose gradients are compared.
_LARGEST_BUFFER = 1 << 20  # Larger ones are weights, of which all copies share one.


class TrialCopy:
    """The module as a rank that holds `experts` would have it."""

    def __init__(self, trial: Trial, experts: Sequence[int], *, is_eager: bool = True) -> None:
        self.weights, self.experts = trial.weights, experts
        self.module = bare_copy(self.weights.module, lambda n, t: trial.stand_in(n, t, experts))
        if is_eager and copies_weights_for_each_row(self.module):
            use_eager_experts(self.module)

    def __call__(self, call: Arguments) -> Tensor:
        tensors = [v for v in call.values() if isinstance(v, Tensor) and not v.is_inference()]
        versions, (args, kwargs) = [*map(version_of, tensors)], args_and_kwargs(call)
        with self.weights.recounted(self.module, self.experts):
            result = self.module.forward(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise UnsupportedCallError(f"it returns a {type(result).__name__}, not a tensor")
        if versions != [*map(version_of, tensors)]:
            raise UnsupportedCallError("it changes its input in place")
        return result


class Trial:
    def __init__(self, weights: StackedWeights, device: torch.device, windows: bool) -> None:
        self.weights = weights
        self.noise = Noise(device)
        self.windows = windows
        self.tokens = weights.count // 2 * 2 + 10  # Even, and more than there are experts.
        self.placement = _split_at(weights.count, [1, weights.count // 2 + 1])
        self._tensors: dict[str, Tensor] = {}
        self._trained = 0  # How many of the first experts have weights that take gradients.
        self._leaves: dict[str, Tensor] = {}

    def whole(self, *, is_eager: bool = True) -> TrialCopy:
        return TrialCopy(self, range(self.weights.count), is_eager=is_eager)

    def slices(self, placement: Placement, *, is_eager: bool = True) -> list[TrialCopy]:
        return [TrialCopy(self, held, is_eager=is_eager) for held in placement.held]

    def agrees(
        self,
        signature: CallSignature,
        calls: Sequence[Arguments],
        *,
        is_eager: bool = True,
        roughly: bool = False,
    ) -> bool:
        """Whether each call gets what the whole module would give it alone."""
        whole, slices = (
            self.whole(is_eager=is_eager),
            self.slices(self.placement, is_eager=is_eager),
        )
        expected = {key: whole(call) for key, call in {id(call): call for call in calls}.items()}
        compare = roughly_close if roughly else close
        pairs = zip(through_slices(signature, calls, self.placement, slices), calls, strict=True)
        return all(compare(y, expected[id(call)], self.weights.module) for y, call in pairs)

    def ignores_other_rows(self, signature: CallSignature, calls: Sequence[Arguments]) -> bool:
        """Whether the first call's result stays when only the values of the second change."""
        ours, theirs = calls
        first, again, beside_louder = (
            through_slices(signature, [ours, other], self.placement, self.slices(self.placement))[0]
            for other in (theirs, theirs, theirs | {signature.x: theirs[signature.x] * LOUDER})
        )
        module = self.weights.module
        return not unmoved(again, first, module) or unmoved(beside_louder, first, module)

    def gradient_that_differs(
        self, signature: CallSignature, calls: Sequence[Arguments]
    ) -> str | None:
        """Weights' gradients take memory, so of a large module only the first experts have them."""
        count, stacked = self.weights.count, self.weights.stacked
        each = sum(math.prod(shape[1:]) * rows for shape, rows in stacked.values())
        self._trained = trained = min(count, max(2, _MOST_TRAINED // (each or 1)))
        inputs = [
            (key, value.requires_grad_())
            for call in calls
            for key, value in call.items()
            if isinstance(value, Tensor) and value.is_floating_point()
        ]
        placement = _split_at(count, [1, trained // 2 + 1, trained])
        with torch.enable_grad():
            ours = through_slices(signature, calls, placement, self.slices(placement))
            whole = [self.whole()(call) for call in calls]
            # A slice that starts at the first expert numbers them as the whole module does.
            start = _split_at(count, [trained])
            first = (
                whole
                if trained == count
                else through_slices(signature, calls, start, self.slices(start))
            )
        module, given = self.weights.module, [value for _, value in inputs]
        for pair in zip(gradients_of(ours, given), gradients_of(whole, given), strict=True):
            for (key, value), a, b in zip(inputs, *pair, strict=True):
                # `Probed.cover` has seen to it that these zeros' gradients go nowhere.
                matters = value != 0 if key in getattr(signature, "unmasked", ()) else 1
                if not gradients_close(a * matters, b * matters, module):
                    return f"its argument {key}"
        leaves = list(self._leaves.values())
        for pair in zip(gradients_of(ours, leaves), gradients_of(first, leaves), strict=True):
            for name, a, b in zip(self._leaves, *pair, strict=True):
                parts = len(a) // stacked[name][1] if name in stacked else 1
                if not gradients_close(a, b, module, parts):
                    return f"`{name}`"
        return None

    def stand_in(self, name: str, real: Tensor, experts: Sequence[int]) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._made_up(name, real)
        whole = self._tensors[name]
        if not isinstance(real, nn.Parameter):
            part = self._cut(name, whole, experts)
            return part.clone() if whole.numel() <= _LARGEST_BUFFER else part
        is_trained = experts[-1] < self._trained or name not in self.weights.stacked
        if self._trained and is_trained and real.requires_grad:
            if name not in self._leaves:
                leaf = self._cut(name, whole, range(self._trained))
                self._leaves[name] = leaf.clone(
                    memory_format=torch.contiguous_format
                ).requires_grad_()
            with torch.enable_grad():
                return self._cut(name, self._leaves[name], experts)
        return self._cut(name, whole, experts)

    def _made_up(self, name: str, real: Tensor) -> Tensor:
        shape, rows = self.weights.stacked.get(name, ((), 0))
        if name in self.weights.tables:
            values = self.weights.tables[name] if isinstance(real, nn.Parameter) else real
            return values.detach().to(self.noise.device, real.dtype, copy=True)
        if rows:
            return self.noise.weight(shape, real.dtype, windows=self.windows)
        return self.noise.instead_of(real).to(self.noise.device)

    def _cut(self, name: str, whole: Tensor, experts: Sequence[int]) -> Tensor:
        rows = self.weights.stacked.get(name, ((), 0))[1]
        return whole[experts[0] * rows : (experts[-1] + 1) * rows] if rows else whole


def _split_at(count: int, starts: Sequence[int]) -> Placement:
    """Offsets of one and of a half expose anything that depends on an expert's number."""
    owners = tuple(sum(start <= expert for start in set(starts)) for expert in range(count))
    return Placement(owners, owners[-1] + 1)
