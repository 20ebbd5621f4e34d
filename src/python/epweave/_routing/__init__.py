"""The ways in which a module with stacked weights can be called, and how each is taken apart.

Names and order of arguments mean nothing here. Each kind of `CallSignature` proposes candidates
from a call's types and shapes, and a probe accepts the first that gives the whole module's result.
A signature is pure: it needs no process group, and it travels in the header.
"""

from __future__ import annotations

from collections.abc import Iterator

from .dense import Broadcast, ExpertMajor
from .routed import Routed
from .signature import Arguments, CallSignature
from .sorted import Sorted

_LIKELIEST_FIRST: dict[str, tuple[type[CallSignature], ...]] = {
    "routed": (Routed, Sorted, Broadcast, ExpertMajor),
    "sorted": (Sorted, Routed, Broadcast, ExpertMajor),
    "dense": (ExpertMajor, Broadcast, Routed, Sorted),
}
KINDS = tuple(_LIKELIEST_FIRST)


def candidates(kind: str, call: Arguments, experts: int) -> Iterator[CallSignature]:
    for signature in _LIKELIEST_FIRST[kind]:
        yield from signature.candidates(call, experts)
