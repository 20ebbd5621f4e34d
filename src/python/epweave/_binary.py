"""Find the native program that was installed with this package."""

from __future__ import annotations

import os
from importlib import metadata
from pathlib import Path


def binary_path() -> Path:
    """The `epweave` program. PATH is not searched: it may lead to another version."""
    if chosen := os.environ.get("EPWEAVE_BINARY"):
        if not _is_program(Path(chosen)):
            raise FileNotFoundError(f"EPWEAVE_BINARY is {chosen!r}, which is not a program.")
        return Path(chosen).absolute()

    site = Path(__file__).parent.parent
    candidates = [
        Path(os.path.normpath(site / file))
        for distribution in metadata.distributions(name="epweave", path=[str(site)])
        for file in distribution.files or ()
        if file.name == "epweave"
    ]
    # `pip install --target` moves the program here after it has written the file record.
    candidates.insert(0, site / "bin" / "epweave")
    for candidate in candidates:
        if _is_program(candidate):
            return candidate
    raise FileNotFoundError(
        f"The epweave package in {site} was not installed with its program. Install it with "
        "`pip install .`, or in a checkout use `./run build` and set EPWEAVE_BINARY."
    )


def _is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK)
