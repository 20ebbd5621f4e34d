"""What all signatures share: the roles of arguments, and the steps of a call."""

from __future__ import annotations

import abc
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ranks.placement import Placement
from .noise import Noise
from .rows import Reordering

Arguments = dict[int | str, Any]  # Arguments by position or keyword.
Run = Callable[[Arguments], Tensor]  # Calls the module on one rank's slice.
Same = Callable[[Tensor, Tensor], bool]  # Whether two of its results differ only by rounding.
Origins = list[tuple[int, int, Tensor]]  # An expert, a line of counts, and their rows' numbers.
# For each rank, or each sender: its number of rows, and then the tokens for each of that rank's
# experts. The first is less than the sum of the rest where a row goes to several experts.
Counts = Sequence[Sequence[int]]

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


class UnsupportedCallError(Exception):
    """The cause, to be put in an error that names the block."""


class Role(enum.Enum):
    CONSTANT = enum.auto()
    TOKEN = enum.auto()  # (T, ...): goes wherever its token goes.
    INDEX = enum.auto()  # (T, k) or (T,): the chosen experts.
    SLOT = enum.auto()  # Shaped like the index: one value for each choice.
    COLUMN = enum.auto()  # (T, E): one value for each expert.
    COUNTS = enum.auto()  # (E,): how many of the sorted rows each expert takes.
    ENDS = enum.auto()  # (E,): their running total.
    BOUNDS = enum.auto()  # (E + 1,): the same, from zero.


class Argument(NamedTuple):
    key: int | str
    role: Role
    lead: int = 1  # How many dimensions count tokens: 2 for (batch, sequence, ...).
    tail: tuple[int, ...] = ()  # The dimensions after those.
    dtype: torch.dtype | None = None
    value: Any = None  # A constant's value; for counts, "list", "tuple", "cpu" or "device".

    def flat(self, call: Arguments) -> Tensor:
        tensor: Tensor = call[self.key]
        return tensor.flatten(0, self.lead - 1)

    def shaped(self, rows: Tensor, batch: int = 1) -> Tensor:
        """Undoes `flat`."""
        if self.lead == 1:
            return rows
        return rows.unflatten(0, (batch, *[1] * (self.lead - 2), len(rows) // batch))


class Output(NamedTuple):
    """What the probe saw the unsliced module return."""

    dtype: torch.dtype
    lead: int
    tail: tuple[int, ...]
    layout: str = ""  # A signature's own note of how experts or choices appear in it.


_UNKNOWN = Output(torch.float32, 1, ())


class Permutation(NamedTuple):
    columns: tuple[Tensor, ...]  # Each is (S, ...): the rows to send, in order of rank.
    counts: Counts
    by_expert: bool  # Whether each rank's rows are in order of expert, and can run apart.
    unpermute: Callable[[Tensor], Tensor]  # From a result for each row, (S, ...), to the call's.
    out_of_range: tuple[int, ...] = ()  # The extreme indices that name no expert.


class LocalCall(NamedTuple):
    """How the module is called on the rows that have arrived at a rank."""

    arguments: Arguments
    finish: Callable[[Tensor], Tensor]  # From the module's result to (R, ...): one for each row.


@dataclass(frozen=True)
class CallSignature(abc.ABC):
    arguments: tuple[Argument, ...]
    x: int | str  # The key of the hidden states.
    experts: int
    output: Output = _UNKNOWN

    @classmethod
    @abc.abstractmethod
    def candidates(cls, call: Arguments, experts: int) -> Iterator[CallSignature]:
        """Each way to read the call as this signature, with `output` still unknown."""

    @abc.abstractmethod
    def sample(self, noise: Noise, tokens: int, crowded: bool) -> Arguments:
        """A made-up call that uses every expert, or, if crowded, piles its rows on a few."""

    @abc.abstractmethod
    def completions(
        self, noise: Noise, tokens: int, run: Run, same: Same
    ) -> Iterator[CallSignature]:
        """This signature with each `output` that fits what the unsliced module does."""

    @abc.abstractmethod
    def permute(self, call: Arguments, placement: Placement, per_expert: bool) -> Permutation:
        """`per_expert` asks for rows that can run one expert at a time, where that is possible."""

    @abc.abstractmethod
    def local_call(
        self, columns: Sequence[Tensor], counts: Counts, placement: Placement, rank: int
    ) -> LocalCall:
        """`columns` are (R, ...), as they arrived, and `counts` has a line for each sender."""

    def result_shape(self, placement: Placement) -> tuple[int, ...]:
        """Of one row of what a `LocalCall` finishes with."""
        return self.output.tail

    def origins(
        self, columns: Sequence[Tensor], counts: Counts, placement: Placement, rank: int
    ) -> Origins:
        """Whose rows the module is given. Empty if the experts cannot be told apart."""
        runs = [
            (expert, sender, line[1 + slot])
            for slot, expert in enumerate(placement.held[rank])
            for sender, line in enumerate(counts)
            if line[1 + slot]
        ]
        rows = torch.arange(sum(run[-1] for run in runs), device="cpu").split([r[-1] for r in runs])
        return [
            (expert, sender, part) for (expert, sender, _), part in zip(runs, rows, strict=False)
        ]

    def fits(self, call: Arguments) -> bool:
        """Whether a call has the types and shapes for which this signature was proved."""
        if len(call) != len(self.arguments) or any(a.key not in call for a in self.arguments):
            return False
        tokens = set()
        for argument in self.arguments:
            value = call[argument.key]
            if argument.role is Role.CONSTANT:
                if type(value) is not type(argument.value) or value != argument.value:
                    return False
            elif not isinstance(value, Tensor):
                if type(value).__name__ != argument.value:
                    return False
            elif (
                value.dtype != argument.dtype
                or value.dim() != argument.lead + len(argument.tail)
                or value.shape[argument.lead :] != argument.tail
            ):
                return False
            elif argument.lead:
                tokens.add(value.shape[: argument.lead].numel())
        return len(tokens) == 1

    def having(self, *roles: Role) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role in roles]

    def constants(self) -> Arguments:
        return {argument.key: argument.value for argument in self.having(Role.CONSTANT)}

    @property
    def hidden(self) -> Argument:
        return next(argument for argument in self.arguments if argument.key == self.x)

    def made_up(self, noise: Noise, argument: Argument, tokens: int) -> Tensor:
        assert argument.dtype is not None
        return noise.rows((tokens, *argument.tail), argument.dtype, signed=argument.key == self.x)

    def outputs(self, call: Arguments, result: Tensor) -> Iterator[Output]:
        """The ways to read `result` as one row for each token."""
        lead = call[self.x].shape[: self.hidden.lead]
        for shape in {lead, (lead.numel(),)}:
            if result.shape[: len(shape)] == shape:
                yield Output(result.dtype, len(shape), tuple(result.shape[len(shape) :]))

    def like_tokens(self, call: Arguments, rows: Tensor) -> Tensor:
        """Gives one row for each token the leading shape that the module would have."""
        if self.output.lead == 1:
            return rows
        return rows.unflatten(0, call[self.x].shape[: self.output.lead])


def args_and_kwargs(call: Arguments) -> tuple[list[Any], dict[str, Any]]:
    args = [call[key] for key in sorted(key for key in call if isinstance(key, int))]
    return args, {key: value for key, value in call.items() if isinstance(key, str)}


def is_hidden(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def hidden_keys(call: Arguments) -> list[int | str]:
    """The arguments that could be the hidden states, widest first."""
    keys = [key for key, value in call.items() if is_hidden(value)]
    return sorted(keys, key=lambda key: -call[key].shape[-1])


def per_token(key: int | str, value: Any, x: Tensor) -> Iterator[Argument]:
    """The ways to read an argument as a constant, or as something for each token of `x`."""
    if isinstance(value, _CONSTANTS):
        yield Argument(key, Role.CONSTANT, value=value)
    elif isinstance(value, Tensor):
        lead = x.shape[:-1]
        for shape in [lead] if value is x else dict.fromkeys([(lead.numel(),), tuple(lead)]):
            if value.shape[: len(shape)] == shape:
                tail = tuple(value.shape[len(shape) :])
                yield Argument(key, Role.TOKEN, len(shape), tail, value.dtype)


def combinations(
    call: Arguments, options: Callable[[int | str], Iterator[Argument]]
) -> Iterator[tuple[Argument, ...]]:
    return itertools.product(*(options(key) for key in call))


def counts_by_rank(tokens_per_expert: Sequence[int], placement: Placement) -> list[list[int]]:
    """For rows that each go to one expert."""
    lines = [[tokens_per_expert[expert] for expert in held] for held in placement.held]
    return [[sum(line), *line] for line in lines]


def by_rank(
    columns: Sequence[Tensor],
    tokens_per_expert: Sequence[int],
    placement: Placement,
    finish: Callable[[Tensor], Tensor],
    *,
    by_expert: bool,
) -> Permutation:
    """For rows that come in order of expert."""
    order = [expert for held in placement.held for expert in held]
    moved = Reordering.of(tokens_per_expert, order, columns[0].device)
    counts = counts_by_rank(tokens_per_expert, placement)
    sent = tuple(map(moved.apply, columns))
    return Permutation(sent, counts, by_expert, lambda rows: finish(moved.undo(rows)))


def by_local_expert(counts: Counts, device: torch.device) -> Reordering:
    """From the order in which rows arrive, by sender, to that of the experts."""
    slots = len(counts[0]) - 1
    order = [sender * slots + slot for slot in range(slots) for sender in range(len(counts))]
    return Reordering.of([count for line in counts for count in line[1:]], order, device)
