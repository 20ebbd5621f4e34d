"""The ways in which a module with stacked weights can be called, and how each is taken apart.

Names and order of arguments mean nothing here. Each kind of `Form` proposes readings of a call
from its types and shapes, and `_probe` accepts the first that gives the unsliced module's result.
A form is pure: it needs no process group, and it travels in the header.
"""

from __future__ import annotations

from collections.abc import Iterator

from .base import Call, Form
from .dense import Broadcast, ExpertMajor
from .routed import Routed
from .sorted import Sorted

_LIKELIEST_FIRST: dict[str, tuple[type[Form], ...]] = {
    "routed": (Routed, Sorted, Broadcast, ExpertMajor),
    "sorted": (Sorted, Routed, Broadcast, ExpertMajor),
    "dense": (ExpertMajor, Broadcast, Routed, Sorted),
}
KINDS = tuple(_LIKELIEST_FIRST)


def readings(kind: str, call: Call, experts: int) -> Iterator[Form]:
    for form in _LIKELIEST_FIRST[kind]:
        yield from form.readings(call, experts)
