"""The only place that names a private part of another library.

Each use is a small function that says where its names are defined. A test looks for them there in
the installed versions, and so tells which one an upgrade broke.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def defined_in(*modules: str, versions: str = "") -> Callable[[Function], Function]:
    """`versions` is a specifier such as "<5", for names that only some releases have."""

    def note(function: Function) -> Function:
        vars(function)["defined_in"] = modules, versions
        return function

    return note
