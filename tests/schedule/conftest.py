"""Groups of ranks that last for this folder's tests. See ../runtime/ranks.py."""

import pytest
from ranks import Ranks


@pytest.fixture(scope="module")
def groups():
    """By size. A group starts when it is first used."""
    preload = ["pytest", "parity"]
    with Ranks(2, preload=preload) as two, Ranks(4, preload=preload) as four:
        yield {2: two, 4: four}
