"""Says which rank a collective is waiting for, where that rank is, and what the likely cause is."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Sequence

from .._compat.subclass import thread_exceptions
from .._compat.torch import is_out_of_memory
from .._errors import ExpertParallelError, refusal
from .frames import Header
from .server import GONE, Server

LOG_AFTER = 30  # Seconds.
WORLD = "a call that every rank makes"
SAME_WORK = (
    "Every rank must make each pass with gradients, each optimizer step, and each of epweave's "
    "calls, such as its saves; give a rank that has no data an empty batch"
)

_LOST_PEER = re.compile(r"closed|reset by peer|broken pipe", re.IGNORECASE)
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_log = logging.getLogger("epweave")


class Wait:
    def __init__(self, server: Server, header: Header, ranks: Sequence[int], swap: int) -> None:
        self._server, self._ranks = server, ranks
        self.header, self.thread = header, threading.current_thread()
        self.swap = swap  # Its number, if this is a swap of headers.
        self.start, self.checked, self.is_logged = time.monotonic(), 0.0, False

    def log(self, place: str) -> None:
        cause, remedy = self._who_is_missing()
        rank = self._server.rank
        _log.warning(
            "Rank %d has waited %d s at %s: %s. %s.", rank, LOG_AFTER, place, cause, remedy
        )

    def explained(self, error: Exception, place: str) -> ExpertParallelError:
        where, text = f"rank {self._server.rank}", str(error)
        if not (_TIMEOUT.search(text) or _LOST_PEER.search(text)):
            cause = f"could not communicate at {place} ({error})"
            return refusal(where, cause, "Check the process group and the devices")
        cause, remedy = self._who_is_missing()
        verb = "timed out" if _TIMEOUT.search(text) else "lost a peer"
        return refusal(where, f"{verb} at {place}: {cause}", remedy)

    def _who_is_missing(self) -> tuple[str, str]:
        own = self._server.own_whereabouts().text
        found = self._server.whereabouts([r for r in self._ranks if r != self._server.rank])
        dead = {rank: where for rank, where in found.items() if where is GONE}
        missing = dead or {r: where for r, where in found.items() if where.text != own} or found
        ranks: dict[str, list[int]] = {}
        for rank, where in missing.items():
            ranks.setdefault(where.text, []).append(rank)
        places = (f"rank {', '.join(map(str, each[:8]))} {text}" for text, each in ranks.items())
        cause = f"{'; '.join(places)}, and this one {own}"
        return cause, "Look for the cause in that rank's own log" if dead else SAME_WORK


def why_not_coming(server: Server) -> ExpertParallelError | None:
    """For ranks that wait in the model, if this one's script is sure never to join them."""
    where, main = f"rank {server.rank}", threading.main_thread()
    if server.is_leaving:
        cause = "it has reached the end of its script, and the others are still in the model"
        return refusal(where, cause, SAME_WORK)
    place, in_collective = server.own_whereabouts()
    waits = [wait for wait in list(server.waits) if wait.thread is main]
    error = thread_exceptions().get(main.ident or 0)
    error = error[1] if isinstance(error, tuple) else error  # Before Python 3.12.
    is_failure = is_out_of_memory(error) or isinstance(error, ExpertParallelError)
    in_own = in_collective and not waits  # A collective of the script's, such as a save's.
    if any(wait.header.stage == WORLD for wait in waits) or (is_failure and in_own):
        after = f", after {type(error).__name__}: {error}" if is_failure else ""
        cause = f"it {place}{after}, and waits there for the others, which are in the model"
        return refusal(where, cause, "Make that call on every rank, at the same step")
    return None
