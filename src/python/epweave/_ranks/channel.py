"""The ranks of one expert group, and the headers by which they stay in step.

Whenever a rank is about to dispatch, it first calls `Channel.sync_header` with a header that says
where it is. Headers travel between the hosts, apart from the rows, so a missing rank is an
exception and not an abort. Every rank sees every header, so all of them reach the same verdict: go
ahead, help a rank that is at another block, or raise.
"""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from .._compat.torch import devices_of
from .._errors import ExpertParallelError, refusal
from .frames import Frames
from .frames import Header as Header
from .peers import AWAY, NO_GRAD, Peers
from .peers import DONE as DONE
from .peers import PeersAway as PeersAway
from .server import Server

# The stages that `sync_header` itself acts on, with those of `peers`. Any other text is a stage
# that all ranks must share.
FORWARD = "forward"
JOINED = "the end of epweave.join"

_log = logging.getLogger("epweave")
_COPY_STRIDE = 1 << 32
_NO_SUCH_COPY = -1  # As a digest, which is a hash and so never -1.
_PLAIN_MODEL = "Trace a model that is not parallel, and has loaded this one's state_dict()"
_SAME_ORDER = (
    "While gradients are on, every rank must enter the same blocks in the same order, "
    "forward and backward; call a block with zero rows where a rank has nothing for it"
)


def different_weights(where: str) -> ExpertParallelError:
    return refusal(
        where,
        "the ranks have made different changes to the experts' weights, and each has kept only "
        "its own experts' part of its own",
        "Load the checkpoint on every rank, initialise from one seed, and take the same steps",
    )


class GroupHeaders(NamedTuple):
    """By rank: its header and what it told this rank alone. None where a rank only helps."""

    headers: Sequence[Header | None]
    counts: Sequence[Sequence[int]]
    private: Sequence[Any]


class Helpable(Protocol):
    label: str

    @property
    def weights(self) -> Any:
        """Has `module`, `digest` and `reconcile`."""

    def assist(self, headers: GroupHeaders) -> None:
        """Serves the other ranks' rows in an exchange to which this rank brings none."""


class Channel(Peers):
    def __init__(
        self, group: dist.ProcessGroup, control: dist.ProcessGroup, server: Server
    ) -> None:
        super().__init__(group, control, server)
        self.sets: weakref.WeakValueDictionary[int, Helpable] = weakref.WeakValueDictionary()
        self.next_block = 0
        self.exchanges = 0
        self.generating = False
        self._devices = sorted({device.type for device in devices_of(group)})
        self._copies: Counter[int] = Counter()
        self.on_meeting: list[Callable[[Sequence[int]], None]] = []
        self._has_said_alone = False

    def __deepcopy__(self, _: Any) -> Channel:
        return self  # A copy of a model runs on the same ranks.

    def register(self, expert_set: Helpable) -> int:
        self.sets[self.next_block] = expert_set
        self.next_block += 1
        return self.next_block - 1

    def register_copy(self, expert_set: Helpable, original: int) -> int:
        """Its number leaves other models' as they are, since only some ranks may make a copy."""
        self._copies[original % _COPY_STRIDE] += 1
        block = original % _COPY_STRIDE + self._copies[original % _COPY_STRIDE] * _COPY_STRIDE
        self.sets[block] = expert_set
        return block

    def sync_header(
        self,
        header: Header,
        private: Sequence[Any] | None = None,
        counts: Sequence[Sequence[int]] | None = None,
    ) -> GroupHeaders:
        """Returns once the group is at `header`'s place. `private[r]` and `counts[r]` go to rank r.

        A pass without gradients is served by ranks at any other header, and if some are at none,
        this raises `PeersAway`.
        """
        self._finish_telling()
        self._has_raised = False
        if header.stage == FORWARD:
            if torch.jit.is_tracing():
                cause = "a trace cannot hold what other ranks compute"
                raise refusal(self.sets[header.block].label, cause, _PLAIN_MODEL)
            header = self._for_a_block(header)
        try:
            return self._meet(header, private, counts)
        except ExpertParallelError:
            self._has_raised = True
            raise

    def _meet(self, header: Header, private: Any, counts: Any) -> GroupHeaders:
        while True:
            headers, told, notes, _ = self._checked(header, counts, private)
            is_away = any(other.stage == AWAY for other in headers)
            self._is_alone = is_away and header.stage in (NO_GRAD, DONE)
            if is_away and header.stage == NO_GRAD:
                raise self._going_alone()
            if is_away or (turn := self._whose_turn(header, headers)) is None:
                if header.stage == DONE:
                    return GroupHeaders(headers, told, notes)
                continue
            if self.transport.is_broken:
                self.transport.mend()
            there = [other.place == turn.place for other in headers]
            if turn.stage in (FORWARD, NO_GRAD) and not self._have_same_weights(turn, headers):
                if header.place == turn.place:
                    raise PeersAway
                continue
            if all(there):
                for callback in self.on_meeting:
                    callback(self.ranks)
                return GroupHeaders(headers, told, notes)
            first = GroupHeaders(
                [h if is_there else None for h, is_there in zip(headers, there, strict=True)],
                [line if is_there else () for line, is_there in zip(told, there, strict=True)],
                [note if is_there else None for note, is_there in zip(notes, there, strict=True)],
            )
            if header.place == turn.place:
                return first
            self.sets[turn.block].assist(first)

    def _for_a_block(self, header: Header) -> Header:
        weights = self.sets[header.block].weights
        digest = weights.digest() if self.size > 1 else 0
        if torch.is_grad_enabled():
            return header._replace(digest=digest)
        # One rank may be evaluating while another trains under reentrant checkpointing.
        mode = weights.module.training + 2 * any(map(torch.is_autocast_enabled, self._devices))
        return header._replace(stage=NO_GRAD, serial=mode, digest=digest)

    def _checked(self, header: Header, counts: Any = None, private: Any = None) -> Frames:
        trail = self._trail
        frames = self._swap(header, counts, private)
        if any(other.stage == AWAY for other in frames.headers):
            self._trail = trail
        elif len(frames.trails) > 1:
            self.transport.is_broken = True
            raise refusal(
                "the ranks are out of step",
                f"before {self._describe(header)}, they ran backward through different "
                "exchanges, so their gradients are wrong",
                _SAME_ORDER,
            )
        return frames

    def _whose_turn(self, header: Header, headers: list[Header]) -> Header | None:
        """A header of those that go next. None if ranks that have ended a pass are to leave."""
        if all(other.place == header.place for other in headers):
            return header
        passes = [other for other in headers if other.stage == NO_GRAD]
        if all(h.stage in (FORWARD, DONE, JOINED) and not h.backward for h in headers):
            passes = [other for other in headers if other.stage == FORWARD]
        if passes:
            return min(passes, key=lambda other: other.place)
        if any(other.stage == DONE for other in headers):
            return None
        raise self._out_of_step(headers)

    def _have_same_weights(self, turn: Header, headers: list[Header]) -> bool:
        """With gradients, it is an error if they have not."""
        block = self.sets.get(turn.block)
        if any(other.place != turn.place for other in headers):  # Those that help have yet to say.
            digest = block.weights.digest() if block else _NO_SUCH_COPY
            headers = self._checked(Header("serving", turn.block, digest=digest)).headers
        digests = {other.digest for other in headers}
        is_known = block is not None and _NO_SUCH_COPY not in digests
        if block and is_known and (len(digests) == 1 or block.weights.reconcile()):
            return True
        if turn.stage == NO_GRAD:
            return False
        raise different_weights(block.label) if block and is_known else self._out_of_step(headers)

    def _going_alone(self) -> PeersAway:
        if not self._has_said_alone:
            self._has_said_alone = True
            _log.warning(
                "Rank %d runs the model while others do not, so it fetches their experts' weights, "
                "which is slow. To have them serve it, put `with epweave.join(model):` around this "
                "on every rank.",
                self.ranks[self.rank],
            )
        return PeersAway()

    def skip_header(self, header: Header) -> None:
        """Goes on unchecked. The next `sync_header` raises if the ranks skipped different ones."""
        self._trail = hash((self._trail, header.block, header.serial, len(header.stage)))

    def check_device(self, where: str, device: torch.device) -> None:
        if device.type not in self._devices and self.size > 1:
            raise refusal(
                where,
                f"its tokens are on {device.type}, and the process group "
                f"({dist.get_backend(self.group)}) can send only from {' or '.join(self._devices)}",
                "Move the model and the batch to this rank's device, as in "
                "torch.cuda.set_device(int(os.environ['LOCAL_RANK'])); model.cuda(), or call "
                "init_process_group with a backend for this one",
            )
        if device.type != "cpu":
            self.link.device = device

    def _describe(self, header: Header) -> str:
        block = self.sets.get(header.block)
        return f"{block.label}, {header.stage}" if block else header.stage

    def _out_of_step(self, headers: list[Header]) -> ExpertParallelError:
        places: dict[tuple[str, int], list[int]] = {}
        for rank, header in zip(self.ranks, headers, strict=True):
            places.setdefault((self._describe(header), header.serial), []).append(rank)
        return refusal(
            "the ranks are out of step",
            "; ".join(f"ranks {ranks} are at {place}" for (place, _), ranks in places.items()),
            _SAME_ORDER,
        )
