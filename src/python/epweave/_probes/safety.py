"""Decides whether tokens can surely be sent to a set of experts. If not, their block gathers.

The decision comes from the code, and holds until something that the code reads is changed. So each
call looks at those settings, which takes no collective and no wait for the device. Their checksum
travels in the header, since an expert would serve every rank with its own rank's settings.
"""

from __future__ import annotations

import enum
import itertools
import operator
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import global_call_hooks, version_of, without_dispatch_modes
from .._compat.training import gradient_hooks
from .._compat.transformers import is_choice_of_kernel
from .._ranks.channel import Channel, Header
from .._sharding.listed_weights import ListedWeights
from .._sharding.sliced_weights import InlineWeights, SlicedWeights
from .._sharding.weights import Weights
from .doubts import (
    BlockCode,
    Doubt,
    doubts_of_experts,
    doubts_of_gradients,
    doubts_of_stacks,
    stateless_members,
)
from .effects import ANY_ATTRIBUTE
from .reach import MISSING, Place, Reach
from .wrappers import expert_code

IN_DOUBT = -1  # In place of a checksum.

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, enum.Enum, range, slice)
_MOST_SUMMED = 1 << 20  # Elements of one tensor.


class MustGather(BaseException):
    """This call cannot be dispatched. It is no error, so code that reports errors lets it pass.

    With a doubt, only this rank knows. Without one, every rank of the group has raised it.
    """

    def __init__(self, doubt: Doubt | None = None) -> None:
        super().__init__(doubt)
        self.doubt = doubt


class Safety:
    def __init__(self, weights: Weights, blocks: list[nn.Module]) -> None:
        self._weights, self._blocks = weights, blocks
        self.doubt: Doubt | None = None
        self.checksum = 0  # Of the settings that ranks must share, or `IN_DOUBT`.
        self.outline: Hashable = None  # Differs whenever a probe should be repeated.
        self._module: nn.Module | None = None

    def __getstate__(self) -> tuple[Weights, list[nn.Module]]:
        """A copy of the model has other objects, which it must find for itself."""
        return self._weights, self._blocks

    def __setstate__(self, state: tuple[Weights, list[nn.Module]]) -> None:
        Safety.__init__(self, *state)

    def look(self) -> None:
        """Brings the decision up to date."""
        module = self._weights.module
        if self._weights.is_open:  # As in backward. Its counts are then this rank's own.
            return
        if module is not self._module or [*map(len, self._tables)] != self._lengths:
            self._find()
        values = [read() for read in self._reads]
        modes = [each.training is module.training for each in self._modules]
        versions = [*map(_version, self._tensors)]
        marks = modes, versions, self._in_training()
        if not all(map(operator.is_, values, self._values)) or marks != self._marks:
            self._note_changes(values)

    def settings(self) -> list[tuple[str, str]]:
        """Each with its label, in an order and a form that all ranks share."""
        pairs = zip(self._places, self._summaries, strict=True)
        found = [(p.label, summary) for p, summary in pairs if not is_choice_of_kernel(p.name[1:])]
        return [*sorted(found), ("training", repr(self._marks[0]))]

    def _find(self) -> None:
        weights, blocks = self._weights, self._blocks
        members, holder = _members(weights, blocks), weights.module
        is_listed = isinstance(weights, ListedWeights | SlicedWeights)
        around = [BlockCode(block, members.values()) for block in blocks if is_listed]
        reach = Reach(blocks, set(map(id, members.values())) if len(members) > 1 else ())
        for label, member in members.items():
            reach.call(member, label)
        if isinstance(weights, InlineWeights):
            reach.look_at(holder)
        for block in blocks:
            for function in expert_code(block).values():
                reach.call(function, "")
        for code in (
            code for code in around if code.has_rounds
        ):  # It may call any of their methods.
            reach.mention(name for name in code.whole.effects.mentioned if name != ANY_ATTRIBUTE)
        doubts = itertools.chain(doubts_of_stacks(weights), *(c.doubts(reach) for c in around))
        self._of_code = next(doubts_of_experts(reach), None) or next(doubts, None)

        parameters = (shard for shard in weights.shards() if isinstance(shard.tensor, nn.Parameter))
        hooks = [(each.name, table) for each in parameters for table in gradient_hooks(each.tensor)]
        self._of_gradients = next(doubts_of_gradients(hooks), None)
        hooks += (pair for each in (reach, *(c.whole for c in around)) for pair in each.hooks)
        self._tables = [*reach.tables, *(table for _, table in hooks), *global_call_hooks()]
        self._module, self._lengths = holder, [*map(len, self._tables)]
        self._modules = reach.modules
        self._places = [place for place in reach.places if place.name not in reach.caches]
        self._reads = [place.read for place in self._places]
        self._values = [read() for read in self._reads]
        self._summaries = [*map(_summary, self._values)]
        self._conclude()

    def _note_changes(self, values: list[Any]) -> None:
        written = {
            id(t)
            for t, was in zip(self._tensors, self._marks[1], strict=True)
            if _version(t) != was
        }
        for at, (old, new) in enumerate(zip(self._values, values, strict=True)):
            if new is old and id(new) not in written:
                continue
            if not all(isinstance(each, (*_PLAIN, frozenset, Tensor)) for each in (old, new)):
                self._find()
                return
            self._summaries[at] = _summary(new)
        self._values = values
        self._conclude()

    def _in_training(self) -> Doubt | None:
        """Also without gradients, for the first pass of reentrant checkpointing."""
        is_training = self._weights.module.training or torch.is_grad_enabled()
        return self._of_gradients if is_training else None

    def _conclude(self) -> None:
        tensors = [(p, v) for p, v in zip(self._places, self._values, strict=True) if _is_value(v)]
        self._tensors = [tensor for _, tensor in tensors]
        training = self._weights.module.training
        modes = [each.training is training for each in self._modules]
        self._marks = modes, [*map(_version, self._tensors)], self._in_training()
        computed = next((_is_computed(p) for p, tensor in tensors if tensor.requires_grad), None)
        self.doubt = self._of_code or computed or self._in_training()
        self.checksum = IN_DOUBT if self.doubt else zlib.crc32(repr(self.settings()).encode())
        self.outline = zlib.crc32(repr((self._summaries, modes)).encode())


def from_all(channel: Channel, block: int, own: Hashable) -> list[Any]:
    """For ranks that only help, and so have not said what their settings are. Collective."""
    asked = channel.sync_header(Header("comparing the experts' settings", block, details=own))
    return [header.details for header in asked.headers if header]


def _members(weights: Any, blocks: Sequence[nn.Module]) -> dict[str, Any]:
    """The modules that run as experts, by labels."""
    is_block = any(weights.module is block for block in blocks)
    if not isinstance(weights, ListedWeights):
        return {} if is_block else {"experts": weights.module}
    listed = [weights[key] for key in weights.keys]
    members = [*listed, *(() if is_block else stateless_members(weights.module))]
    return {f"experts[{n}]": each for n, each in enumerate(members) if isinstance(each, nn.Module)}


def _is_computed(place: Place) -> Doubt:
    return Doubt(
        f"the experts read `{place.label}`, which has a gradient that belongs to one rank",
        "Pass it to them as an argument",
    )


def _is_value(value: Any) -> bool:
    return type(value) is Tensor and not isinstance(value, nn.Parameter)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _summary(value: Any) -> str:
    """Equal on two ranks for equal values. Reading a tensor waits for its device."""
    if isinstance(value, torch.dtype):  # A save on one rank turns its config's into this name.
        return repr(str(value).removeprefix("torch."))
    if isinstance(value, _PLAIN) or value is MISSING:
        return repr(value)
    if isinstance(value, frozenset):  # Each process hashes strings in its own way.
        return repr(sorted(map(_summary, value)))
    if _is_value(value) and not value.is_meta and value.layout == torch.strided:
        with without_dispatch_modes():
            flat = value.detach().flatten()
            sample = flat[:: 1 + len(flat) // _MOST_SUMMED].contiguous().view(torch.uint8)
            data = bytearray(len(sample) + 1)
            torch.frombuffer(data, dtype=torch.uint8)[1:].copy_(sample)
        checksum = zlib.crc32(data)
        return f"a tensor of the shape {tuple(value.shape)} with the checksum {checksum:x}"
    return str(getattr(value, "__qualname__", type(value).__name__))
