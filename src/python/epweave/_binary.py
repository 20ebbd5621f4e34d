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

    this_file = Path(__file__).resolve()
    site = Path(__file__).parent.parent
    for distribution in metadata.distributions(name="epweave"):
        files = [Path(str(file.locate())).resolve() for file in distribution.files or ()]
        if this_file not in files:
            continue
        # `pip install --target` moves the program to bin/ after it has written the record.
        for path in [site / "bin" / "epweave", *files]:
            if path.name == "epweave" and _is_program(path):
                return path
    raise FileNotFoundError(
        f"The epweave package in {site} was not installed with its program. Install it with "
        "`pip install .`, or in a checkout use `./run build` and set EPWEAVE_BINARY."
    )


def _is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK)
