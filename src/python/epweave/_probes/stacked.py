"""Tests, without other ranks, that a stacked module can be taken apart.

The user's module is opaque, so only a reading of its call that passes a trial is used. That is
tried again with gradients when they are first needed, and whenever the batch has doubled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat.transformers import copies_weights_for_each_row
from .._errors import ExpertParallelError, refusal
from .._routing import candidates
from .._routing.noise import Noise
from .._routing.routed import Routed
from .._routing.signature import Arguments, CallSignature, Counts, UnsupportedCallError
from .checks import SetChecks
from .comparing import unmoved
from .probe_modules import MOST_ELEMENTS, is_out_of_memory, without_side_effects
from .trial import Trial

Result = TypeVar("Result")

_MOST_CANDIDATES = 16
_CROWD = 66  # Rows piled on one expert, to set off a capacity limit.
_CHANGES = (
    "its result changes when it is given some of the experts, one choice a row, or other ranks' "
    "rows too (normalised weights, a capacity limit, a scale taken over the batch, or a rule that "
    "depends on an expert's number would each do that)"
)


class Probed:
    """A signature, and how far it has been tried. Layers that are alike share one."""

    def __init__(self, checks: SetChecks, kind: str, call: Arguments) -> None:
        """Raises if there is no reading of `call` in which the module can be sharded."""
        self.signature = _signature_of(checks, kind, call)
        self.elements = 0  # The hidden states may be this large,
        self.load = _CROWD  # and one expert may get this many rows.
        self.has_gradients = False

    def covers(self, call: Arguments) -> bool:
        fits: bool = call[self.signature.x].numel() <= self.elements
        return fits and (self.has_gradients or not torch.is_grad_enabled())

    def extend(self, checks: SetChecks, call: Arguments) -> None:
        signature = self.signature
        x = call[signature.x]
        if torch.is_grad_enabled() and not self.has_gradients:
            what = _if_possible(checks, x.device, "its gradients", _try_gradients, signature)
            if what:
                raise _cannot_split(
                    checks,
                    f"the gradient of {what} changes when it is given some of the experts, or "
                    "other ranks' rows too (a `detach` by an expert's number, or a loss injected "
                    "in backward, would each do that)",
                )
            self.has_gradients = True
        if x.numel() > self.elements:
            ranks, what = checks.experts.channel.size, "a batch of this size"
            if _if_possible(checks, x.device, what, _differs_at_size, signature, call, ranks):
                raise _cannot_split(checks, f"for {x.shape[:-1].numel()} rows, {_CHANGES}")
            self.elements = 2 * x.numel() - 1 if x.numel() <= MOST_ELEMENTS else 1 << 62

    def check_load(self, checks: SetChecks, counts: Counts, device: torch.device) -> None:
        """On the owner, which alone knows how many rows an expert gets from all ranks together."""
        load = max(map(sum, zip(*(line[1:] for line in counts), strict=True)), default=0)
        if load <= self.load:
            return
        what = "this many rows for one expert"
        for rows in (2 * load, load):
            if not _if_possible(checks, device, what, _differs_crowded, self.signature, rows):
                self.load = rows
                return
        self.load = 1 << 62
        checks.warn(
            f"an expert now gets {load} rows from all ranks together, and with that many "
            "the module treats them differently, as a capacity limit would",
            "Apply the limit in the block, by giving dropped choices a weight of zero",
        )


def probe_stray(checks: SetChecks, signature: Routed, device: torch.device, number: int) -> None:
    """Raises unless a slice treats an index that names no expert as the whole module does.

    Only numbers that really occur are tried: on a GPU, a bad index is fatal to the process.
    """
    weights = checks.experts.weights
    try:
        _attempt(checks, device, _try_stray, signature, number)
    except UnsupportedCallError as error:
        raise refusal(
            weights.label,
            f"the index {number} names none of the {weights.count} experts, and {error}",
            "Give such choices a weight of zero and a real expert's number, and apply any "
            "identity in the block",
        ) from None


def _signature_of(checks: SetChecks, kind: str, call: Arguments) -> CallSignature:
    causes = []
    count = checks.experts.weights.count
    for candidate in itertools.islice(candidates(kind, call, count), _MOST_CANDIDATES):
        try:
            signature, buffer = _attempt(checks, call[candidate.x].device, _complete, candidate)
        except UnsupportedCallError as error:
            causes.append(str(error))
            continue
        if buffer and checks.experts.channel.size > 1:
            checks.warn(
                f"the experts update their buffer `{buffer}`, and it will not hold what one "
                "process would, since they get all ranks' rows at once, one choice a row",
                "Keep that buffer on the block, and update it there",
            )
        return signature
    shapes = ", ".join(
        f"{v.dtype}{list(v.shape)}" if isinstance(v, Tensor) else type(v).__name__
        for v in call.values()
    )
    raise _cannot_split(
        checks, causes[0] if causes else f"its arguments ({shapes}) fit no known kind of call"
    )


def _cannot_split(checks: SetChecks, cause: str) -> ExpertParallelError:
    weights = checks.experts.weights
    return refusal(
        weights.label,
        f"{type(weights.module).__name__} cannot be split over {weights.count} experts: {cause}",
        "Move whatever looks across experts or tokens into the block, so that the module only "
        "applies each chosen expert to its row and returns one tensor",
    )


class _NoMemoryError(ExpertParallelError):
    pass


def _attempt(
    checks: SetChecks, device: torch.device, step: Callable[..., Result], *args: Any
) -> Result:
    weights, failure = checks.experts.weights, None
    for windows in (True, False):  # Some modules reshape their weights, which windows forbid.
        try:
            with without_side_effects(device, checks.state):
                return step(Trial(weights, device, windows), *args)
        except UnsupportedCallError:
            raise
        except Exception as error:
            failure = f"it fails on a test input ({type(error).__name__}: {error})"
            if is_out_of_memory(error):
                break
    else:
        raise UnsupportedCallError(failure)
    raise _NoMemoryError(
        f"{weights.label}: there is not enough free memory on {device} to probe a copy of "
        f"{type(weights.module).__name__}, which is no fault of that module. Free some, for "
        "example by running one small batch before the optimizer or a cache is made."
    )


def _if_possible(
    checks: SetChecks, device: torch.device, what: str, step: Callable[..., Result], *args: Any
) -> Result | None:
    """Only a difference counts. What fails on a copy either fails for real too, or is harmless."""
    try:
        return _attempt(checks, device, step, *args)
    except UnsupportedCallError:
        return None
    except _NoMemoryError:
        checks.warn(
            f"there was not enough free memory on {device} to probe the experts for {what}",
            "Run `python -m epweave verify` on the model instead",
        )
        return None


def _samples(trial: Trial, signature: CallSignature, crowd: int = _CROWD) -> list[Arguments]:
    spread = signature.sample(trial.noise, trial.tokens, crowded=False)
    return [spread, signature.sample(trial.noise, crowd, crowded=True)]


def _complete(trial: Trial, candidate: CallSignature) -> tuple[CallSignature, str | None]:
    limits = [
        value
        for module in trial.weights.module.modules()
        for name, value in vars(module).items()
        if "capacity" in name and type(value) is int and value < 1 << 16
    ]
    crowd = max([_CROWD, *(2 * limit + 2 for limit in limits)])
    cause = "its result has no row for each token"
    same = functools.partial(unmoved, module=trial.weights.module)
    for signature in candidate.completions(trial.noise, trial.tokens, trial.whole(), same):
        calls = _samples(trial, signature, crowd)
        cause = _CHANGES
        if trial.agrees(signature, calls, rounds=2) and trial.ignores_other_rows(signature, calls):
            return _with_real_dtype(trial, signature), trial.buffer_that_differs(signature, calls)
    raise UnsupportedCallError(cause)


def _with_real_dtype(trial: Trial, signature: CallSignature) -> CallSignature:
    """Where the eager form was tried, the real one says on two tokens what type it returns."""
    if not copies_weights_for_each_row(trial.weights.module):
        return signature
    result = trial.whole(is_eager=False)(signature.sample(trial.noise, 2, crowded=False))
    return replace(signature, output=signature.output._replace(dtype=result.dtype))


def _as_eager(trial: Trial, signature: CallSignature) -> CallSignature:
    if not copies_weights_for_each_row(trial.weights.module):
        return signature
    result = trial.whole()(signature.sample(trial.noise, 2, crowded=False))
    return replace(signature, output=signature.output._replace(dtype=result.dtype))


def _try_stray(trial: Trial, signature: Routed, number: int) -> None:
    is_costly = copies_weights_for_each_row(trial.weights.module)
    call = signature.sample(trial.noise, 2 if is_costly else trial.tokens, crowded=False)
    call[signature.index.key].view(-1)[::3] = number
    if not trial.agrees(signature, [call], is_eager=False):
        raise UnsupportedCallError("a slice of the module treats it differently from the whole")


def _try_gradients(trial: Trial, signature: CallSignature) -> str | None:
    return trial.gradient_that_differs(_as_eager(trial, signature), _samples(trial, signature))


def _differs_at_size(trial: Trial, signature: CallSignature, real: Arguments, ranks: int) -> bool:
    """With the real routing, as if every rank had brought it."""
    x = real[signature.x]
    if x.numel() > MOST_ELEMENTS:
        call = signature.sample(trial.noise, _most_tokens(signature, x.device), crowded=False)
    else:
        call = {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in real.items()}
        for value in call.values():
            if isinstance(value, Tensor) and value.is_floating_point():
                value.nan_to_num_(0, 0, 0)
        call[signature.x] = trial.noise.rows(tuple(x.shape), x.dtype, signed=True)
        if isinstance(signature, Routed):  # Numbers that name no expert have their own probe.
            call[signature.index.key].clamp_(0, signature.experts - 1)
    copies = max(1, min(ranks, MOST_ELEMENTS // call[signature.x].numel()))
    return not trial.agrees(_as_eager(trial, signature), [call] * copies)


def _differs_crowded(trial: Trial, signature: CallSignature, rows: int) -> bool:
    tokens = min(rows, _most_tokens(signature, trial.noise.device))
    call = signature.sample(trial.noise, (tokens + 3) // 4 * 2, crowded=True)
    return not trial.agrees(_as_eager(trial, signature), [call, call])


def _most_tokens(signature: CallSignature, device: torch.device) -> int:
    two: int = signature.sample(Noise(device), 2, crowded=True)[signature.x].numel()
    return max(2, MOST_ELEMENTS // two * 2)
