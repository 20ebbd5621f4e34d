"""What a rank says in its header about the call that it brings, and what the group makes of it."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .._errors import refusal
from .packing import Spec


class CallSettings(NamedTuple):
    """What all ranks that bring a call must agree on, and all that a helper needs to serve it."""

    device: str
    autocast: torch.dtype | None
    signature: Hashable  # How the experts are called. Its meaning is the expert set's.

    @classmethod
    def now(cls, device: torch.device, signature: Hashable = None) -> CallSettings:
        return cls(device.type, _autocast_dtype(device.type), signature)

    def applied(self) -> contextlib.AbstractContextManager[Any]:
        if _autocast_dtype(self.device) == self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.device, self.autocast, enabled=self.autocast is not None)


def _autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class Way(enum.Enum):
    """Which dispatcher takes the tokens."""

    ALL_TO_ALL = enum.auto()
    BROADCAST = enum.auto()
    CHUNKS = enum.auto()


class ChunkKind(NamedTuple):
    """What stays the same of a chunk from call to call. The rest is numbers."""

    tensors: tuple[tuple[int, torch.dtype, bool], ...]  # Dimensions, dtype and requires_grad.
    structure: bytes


class Call(NamedTuple):
    settings: CallSettings
    way: Way
    columns: tuple[Spec, ...] = ()  # One row of a buffer.
    kinds: tuple[ChunkKind, ...] = ()
    travels: bool = True  # Whether any of it leaves this rank.

    @property
    def needs_grad(self) -> bool:
        in_chunks = (needs for kind in self.kinds for *_, needs in kind.tensors)
        return any(spec.requires_grad for spec in self.columns) or any(in_chunks)


class CallHeader(NamedTuple):
    call: Call | None  # None from a rank that only joins in.
    recording: bool
    training: bool
    checksum: int  # Of the settings that its experts read.


def check_agreement(label: str, stated: Sequence[CallHeader], backward: bool) -> None:
    calls = [each.call for each in stated if each.call is not None]
    if any(call.settings != calls[0].settings for call in calls[1:]):
        cause = "call the experts with different kinds of argument, dtypes or autocast"
    elif backward and not all(each.recording for each in stated):
        cause = "disagree on whether gradients are enabled"
    elif any(each.training != stated[0].training for each in stated):
        cause = "disagree on train() and eval()"
    else:
        return
    raise refusal(label, f"the ranks {cause}", "Run the model the same way on every rank")
