"""Says which rank a collective is waiting for, where that rank is, and what the likely cause is."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Sequence

from .._errors import ExpertParallelError, refusal
from .frames import Header
from .server import GONE, Server

LOG_AFTER = 30  # Seconds.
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
        self.header = header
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
