"""For each pinned transformers: the installed package, a rewritten copy, and ranks that use it."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import pytest
from copies import installed_transformers, rewritten_copy
from ranks import Ranks


class Release(NamedTuple):
    original: Path
    rewritten: Path
    ranks: Ranks


@pytest.fixture(scope="session")
def release(request, binary, tmp_path_factory):
    """A function from "5.17" or "4.57" to its `Release`."""

    @functools.cache
    def prepare(number):
        if number.startswith("4"):
            original = request.getfixturevalue("transformers_4") / "transformers"
        else:
            original = installed_transformers()
        copy = rewritten_copy(original, tmp_path_factory.mktemp(f"transformers-{number}"), binary)
        # Release 4 needs the older libraries that lie beside it.
        path = [copy.parent, original.parent] if number.startswith("4") else [copy.parent]
        ranks = Ranks(2, path, preload=["pytest", "parity", "transformers.modeling_utils"])
        return Release(original, copy, stack.enter_context(ranks))

    with contextlib.ExitStack() as stack:
        yield prepare
