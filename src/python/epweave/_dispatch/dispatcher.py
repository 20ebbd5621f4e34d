"""What a back end must do to take tokens to their experts' ranks and bring the results back.

| Back end | Tokens | Travel |
|---|---|---|
| `all_to_all` | Rows of one width | In one buffer with split sizes |
| `broadcast` | A few rows, without gradients | To every rank, inside the header |
| `collective` | Chunks of any shapes | In one buffer of bytes |
| `scheduled` | The same | One expert at a time, while another computes |

`ExpertSet.route` is their only caller.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from .._routing.routed import LocalChoices
from .._routing.signature import Counts
from .exchange import Exchange
from .headers import Call, CallSettings, Way


class Announcement(NamedTuple):
    """What a rank's header says of its tokens."""

    call: Call | None = None
    counts: Counts | None = None  # Line r goes to rank r.
    payload: bytes | bytearray = b""  # Goes to every rank.


class Rows(NamedTuple):
    """Rows that have arrived for stacked experts."""

    columns: Sequence[Tensor]  # Each is (R, ...), with the rows of one sender after another's.
    counts: Counts  # A line for each sender.
    senders: Sequence[int]
    expert: int | None = None  # If all are for one.
    choices: LocalChoices | None = None  # If the dispatcher has worked them out already.
    out_of_range: tuple[int, ...] = ()  # Indices that name no expert, and that no sender checked.


@dataclass
class LocalBatch:
    """Tokens for this rank's experts. One of the other fields is set before the next is taken."""

    tokens: Any  # `Rows`, or a list of `TokenChunk`.
    results: Any = None  # (R, ...) for rows, and a `Reply` for each chunk.
    error: Exception | None = None  # The dispatcher tells it to all ranks.

    @contextlib.contextmanager
    def keeping_errors(self, exchange: Exchange) -> Iterator[None]:
        """Only where the other ranks wait to hear what the experts returned."""
        try:
            yield
        except Exception as error:
            if exchange.result is not None:
                raise
            self.error = error


class Combined(NamedTuple):
    results: Any  # For each row or chunk that this rank sent, in order.
    anchor: Tensor | None  # When backward follows.
    anyone: bool = True  # Whether any rank brought a call.


class Permuted(NamedTuple):
    """This rank's tokens, in the order in which they leave."""

    way: Way = Way.CHUNKS
    settings: CallSettings | None = None  # None on a rank that only serves.
    tokens: Any = ()  # As the dispatcher for `way` takes them.
    tensors: Sequence[Tensor] = ()  # All that are in `tokens`.
    after: Tensor | None = None  # An anchor that backward reaches when it has left this exchange.
    unpermute: Callable[[Combined], Combined] = lambda combined: combined
    room: int = 0  # What these tokens would take in a header, in bytes.


class TokenDispatcher(abc.ABC):
    way: ClassVar[Way]

    @abc.abstractmethod
    def announce(self, settings: CallSettings, tokens: Any, rank: int, ranks: int) -> Announcement:
        """Does not communicate. What all ranks announce comes back in `Exchange.headers`."""

    @abc.abstractmethod
    def dispatch(
        self, exchange: Exchange, tokens: Any, after: Tensor | None
    ) -> tuple[Iterable[LocalBatch], Any]:
        """Gives what arrives here, and the metadata for `combine`. Collective.

        `tokens` is empty on a rank that only serves. `after` is an earlier anchor, which backward
        reaches when it has left this exchange.
        """

    @abc.abstractmethod
    def combine(self, metadata: Any) -> Combined:
        """Returns each batch's results to the ranks that sent its tokens. Collective."""
