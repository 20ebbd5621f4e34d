"""Tests, without other ranks, that a stacked module can be taken apart.

The user's module is opaque, so only a reading of its call that passes a trial is used. That is
tried again with gradients when they are first needed, and whenever the batch has doubled. Each
function here raises `MustGather` if the module fails.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat.torch import is_out_of_memory
from .._compat.transformers import copies_weights_for_each_row
from .._routing import candidates
from .._routing.routed import Routed
from .._routing.signature import Arguments, CallSignature, UnsupportedCallError, is_integer
from .._sharding.stacked_weights import StackedWeights
from .comparing import unmoved
from .doubts import Doubt
from .probe_modules import MOST_ELEMENTS, without_side_effects
from .safety import MustGather
from .trial import Trial

Result = TypeVar("Result")

NO_MEMORY = Doubt("there was not enough free memory to probe the experts", "Free some")
_MOST_CANDIDATES = 16
_CROWD = 66  # Rows piled on one expert, to set off a capacity limit.
_LARGE, _OUTLIER = 60, 3000  # Factors for all features, and for one.
_OUT_OF_RANGE = re.compile(r"IndexError|out of (range|bounds)|class values|num_classes", re.I)
_CHANGES = (
    "its result changes when it is given some of the experts, one choice a row, or other ranks' "
    "rows too (normalised weights, a cap, a capacity limit, a scale taken over the batch, or a "
    "rule that depends on an expert's number would each do that)"
)
# Autograd's nodes that give no gradient to an element that they made zero, and that pass it on.
_MASKS = re.compile(r"(Softmax|Relu|Threshold|MaskedFill|Where)Backward")
_FILLS = re.compile(r"(Scatter|ScatterAdd|IndexPut|IndexPutImpl|IndexAdd|IndexCopy)Backward")
_PASSES = re.compile(r"(ToCopy|Clone|Div|Mul|T|Transpose|Permute|Expand|\w*View|\w*queeze)Backward")


class Verdicts(dict[Hashable, Doubt | None]):
    def once(self, key: Hashable, probe: Callable[..., object], *args: Any) -> None:
        """Runs the probe, or repeats its verdict. Lack of memory is none."""
        if key not in self:
            try:
                probe(*args)
                self[key] = None
            except MustGather as failure:
                if failure.doubt is NO_MEMORY:
                    raise
                self[key] = failure.doubt
        if self[key] is not None:
            raise MustGather(self[key])


class Probed:
    """What is known of one kind of call. Layers that are alike share it."""

    def __init__(self, kind: str, call: Arguments) -> None:
        self._kind, self._outline = kind, _outline_of(call)
        self._signature: CallSignature | None = None
        self._verdicts = Verdicts()
        self._elements = 0  # The hidden states may be this large.

    def fits(self, call: Arguments) -> bool:
        return self._signature.fits(call) if self._signature else self._outline == _outline_of(call)

    def cover(self, weights: StackedWeights, call: Arguments, ranks: int) -> CallSignature:
        """Tries what earlier calls have not needed."""
        if self._signature is None:
            self._verdicts.once("signature", self._read, weights, call)
        signature = self._signature
        assert signature is not None
        x = call[signature.x]
        for key in getattr(signature, "unmasked", ()) if torch.is_grad_enabled() else ():
            if call[key].requires_grad and not _are_zeros_constant(call[key].grad_fn):
                cause = "it reads the weights of experts that are not chosen, and those zeros"
                raise cannot_split(weights, f"{cause} may carry a gradient")
        # Reentrant checkpointing's first pass must go the way of its second, for dropout's sake.
        if torch.is_grad_enabled() or weights.module.training:
            self._verdicts.once("gradients", _attempt, weights, x.device, _try_gradients, signature)
        if x.numel() > self._elements:
            trial = weights, x.device, _try_size, signature, call, ranks
            self._verdicts.once(self._elements, _attempt, *trial)
            self._elements = 2 * x.numel() - 1 if x.numel() <= MOST_ELEMENTS else 1 << 62
        return signature

    def _read(self, weights: StackedWeights, call: Arguments) -> None:
        self._signature = _signature_of(weights, self._kind, call)


def _outline_of(call: Arguments) -> dict[Any, Any]:
    """Calls that agree in this fail alike. One without rows cannot speak for others."""
    return {
        key: (value.dtype, value.dim(), not value.numel())
        if isinstance(value, Tensor)
        else type(value)
        for key, value in call.items()
    }


def probe_out_of_range(
    weights: StackedWeights, signature: CallSignature, device: torch.device, number: int
) -> None:
    """A slice must treat an index that names no expert as the whole module does.

    Only numbers that really occur are tried: on a GPU, a bad index is fatal to the process.
    """
    _attempt(weights, device, _try_out_of_range, signature, number)


def has_right_gradients(
    weights: StackedWeights, signature: CallSignature, device: torch.device
) -> bool:
    try:
        _attempt(weights, device, _try_gradients, signature)
    except MustGather:
        return False
    return True


def cannot_split(weights: StackedWeights, cause: str) -> MustGather:
    name = type(weights.module).__name__
    return MustGather(
        Doubt(
            f"{name} cannot be split over {weights.count} experts: {cause}",
            "Move whatever looks across experts or tokens into the block, so that the module only "
            "applies each chosen expert to its row and returns one tensor",
        )
    )


def _signature_of(weights: StackedWeights, kind: str, call: Arguments) -> CallSignature:
    readings = list(itertools.islice(candidates(kind, call, weights.count), _MOST_CANDIDATES))
    integers = [key for key, value in call.items() if is_integer(value)]
    roles = {tuple(a.role for a in each.arguments if a.key in integers) for each in readings}
    failures = []
    for reading in readings:
        device = call[reading.x].device
        if len(roles) > 1 and device.type != "cpu" and _indexes_out_of_range(weights, reading):
            continue
        try:
            return _attempt(weights, device, _complete, reading)
        except MustGather as failure:
            if failure.doubt is NO_MEMORY:
                raise
            failures.append(failure)
    shapes = ", ".join(
        f"{v.dtype}{list(v.shape)}" if isinstance(v, Tensor) else type(v).__name__
        for v in call.values()
    )
    unknown = cannot_split(weights, f"its arguments ({shapes}) fit no known kind of call")
    raise failures[0] if failures else unknown


def _indexes_out_of_range(weights: StackedWeights, reading: CallSignature) -> bool:
    """A wrong reading can. That is an exception on the CPU, and ends the process on a GPU."""
    try:
        _attempt(weights, torch.device("cpu"), _complete, reading)
    except MustGather as failure:
        return bool(_OUT_OF_RANGE.search(str(failure.doubt)))
    return False


def _attempt(
    weights: StackedWeights, device: torch.device, step: Callable[..., Result], *args: Any
) -> Result:
    for windows in (True, False):  # Some modules reshape their weights, which windows forbid.
        try:
            with without_side_effects(device):
                return step(Trial(weights, device, windows), *args)
        except UnsupportedCallError as error:
            raise cannot_split(weights, str(error)) from None
        except Exception as error:
            if is_out_of_memory(error):
                raise MustGather(NO_MEMORY) from None
            cause = f"it fails on a test input ({type(error).__name__}: {error})"
    raise cannot_split(weights, cause)


def _are_zeros_constant(node: Any) -> bool:
    """Whether a gradient for the zeros in what this node made would go nowhere."""
    if node is None:
        return False
    name, inputs = node.name(), [each for each, _ in node.next_functions]
    if _MASKS.match(name) or (name.startswith("MulBackward") and None in inputs[:2]):
        return True
    if _FILLS.match(name):
        return inputs[0] is None or _are_zeros_constant(inputs[0])
    is_product = name.startswith("MulBackward")
    return bool(_PASSES.match(name)) and any(map(_are_zeros_constant, inputs[: 1 + is_product]))


def _samples(trial: Trial, signature: CallSignature) -> list[Arguments]:
    """One that uses every expert, with some weights of zero, and one that crowds a few."""
    spread = signature.sample(trial.noise, trial.tokens, crowded=False)
    for key, value in spread.items():
        if key != signature.x and isinstance(value, Tensor) and value.is_floating_point():
            value.view(-1)[2::7] = 0
    return [spread, signature.sample(trial.noise, _CROWD, crowded=True)]


def _extremes(signature: CallSignature, call: Arguments) -> list[Arguments]:
    """Real activations have a few features that are thousands of times the rest."""
    x = call[signature.x]
    with_outlier = x.clone()
    with_outlier[..., -1] *= _OUTLIER
    return [call | {signature.x: each} for each in (x * _LARGE, with_outlier)]


def _complete(trial: Trial, candidate: CallSignature) -> CallSignature:
    cause = "its result has no row for each token"
    same = functools.partial(unmoved, module=trial.weights.module)
    for signature in candidate.completions(trial.noise, trial.tokens, trial.whole(), same):
        calls, cause = _samples(trial, signature), _CHANGES
        if (
            trial.agrees(signature, calls)
            and trial.ignores_other_rows(signature, calls)
            and trial.agrees(signature, _extremes(signature, calls[0]), roughly=True)
        ):
            return _with_dtype_of(trial, signature, is_eager=False)
    raise UnsupportedCallError(cause)


def _with_dtype_of(trial: Trial, signature: CallSignature, *, is_eager: bool) -> CallSignature:
    """Where the eager form is tried in place of the real one, the two may return other types."""
    if not copies_weights_for_each_row(trial.weights.module):
        return signature
    result = trial.whole(is_eager=is_eager)(signature.sample(trial.noise, 2, crowded=False))
    return replace(signature, output=signature.output._replace(dtype=result.dtype))


def _try_out_of_range(trial: Trial, signature: Routed, number: int) -> None:
    is_costly = copies_weights_for_each_row(trial.weights.module)
    call = signature.sample(trial.noise, 2 if is_costly else trial.tokens, crowded=False)
    call[signature.index.key].view(-1)[::3] = number
    if not trial.agrees(signature, [call], is_eager=False):
        raise UnsupportedCallError(f"a slice treats the index {number} differently from the whole")


def _try_gradients(trial: Trial, signature: CallSignature) -> None:
    eager = _with_dtype_of(trial, signature, is_eager=True)
    if what := trial.gradient_that_differs(eager, _samples(trial, signature)):
        raise UnsupportedCallError(
            f"the gradient of {what} changes when it is given some of the experts, or other "
            "ranks' rows too (a `detach` by an expert's number, or a loss injected in backward, "
            "would each do that)"
        )


def _try_size(trial: Trial, signature: CallSignature, real: Arguments, ranks: int) -> None:
    """As if every rank brought the real routing, and then twice as many rows for one expert."""
    x, eager = real[signature.x], _with_dtype_of(trial, signature, is_eager=True)
    each = signature.sample(trial.noise, 2, crowded=True)[signature.x].numel()
    pairs = max(1, min(ranks * x.numel(), MOST_ELEMENTS // 2) // each)
    trials = [[signature.sample(trial.noise, 2 * pairs, crowded=True)] * 2]
    if x.numel() <= MOST_ELEMENTS:
        call = {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in real.items()}
        for value in call.values():
            if isinstance(value, Tensor) and value.is_floating_point():
                value.nan_to_num_(0, 0, 0)
        call[signature.x] = trial.noise.rows(tuple(x.shape), x.dtype, signed=True)
        if isinstance(signature, Routed):  # Numbers that name no expert have their own probe.
            call[signature.index.key].clamp_(0, signature.experts - 1)
        trials.append([call] * min(ranks, MOST_ELEMENTS // x.numel()))
    if not all(trial.agrees(eager, calls) for calls in trials):
        raise UnsupportedCallError(f"for {x.shape[:-1].numel()} rows, {_CHANGES}")
