"""For each pinned transformers: the installed package, a rewritten copy, and ranks that use it."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import pytest
from copies import installed_transformers, rewritten_copy
from ranks import Ranks

_APART = {"4.57": "transformers_4", "5.27": "transformers_newest"}
_PRELOAD = ["pytest", "parity", "transformers.modeling_utils"]


class Release(NamedTuple):
    original: Path
    rewritten: Path
    ranks: Ranks


@pytest.fixture(scope="session")
def installed(request):
    """A function from a release's number to its package, and what to put on the import path."""

    def find(number):
        if number not in _APART:
            return installed_transformers(), []
        folder = request.getfixturevalue(_APART[number])  # With the libraries that it needs.
        return folder / "transformers", [folder]

    return find


@pytest.fixture(scope="session")
def release(installed, binary, tmp_path_factory):
    """A function from a release's number to its `Release`."""

    @functools.cache
    def prepare(number):
        original, path = installed(number)
        copy = rewritten_copy(original, tmp_path_factory.mktemp(f"transformers-{number}"), binary)
        return Release(
            original, copy, stack.enter_context(Ranks(2, [copy.parent, *path], _PRELOAD))
        )

    with contextlib.ExitStack() as stack:
        yield prepare


@pytest.fixture(scope="session")
def unedited(installed):
    """A function from a release's number to ranks that import it as it was installed."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda n: stack.enter_context(Ranks(2, installed(n)[1], _PRELOAD)))
