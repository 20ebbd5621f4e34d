"""The releases of other libraries that are supported. On any other, a run starts by saying so."""

from __future__ import annotations

import importlib
import re
import warnings

import torch.distributed as dist

from .._errors import ExpertParallelWarning

Release = tuple[int, int]

SUPPORTED: dict[str, list[tuple[Release, Release]]] = {
    "torch": [((2, 13), (2, 13))],
    "transformers": [((4, 57), (4, 57)), ((5, 17), (5, 27))],
}


def supported(library: str) -> str:
    spans = (dict.fromkeys(f"{a}.{b}" for a, b in span) for span in SUPPORTED[library])
    return " and ".join(" to ".join(span) for span in spans)


def check_versions(*, with_transformers: bool) -> None:
    for library in ("torch", "transformers") if with_transformers else ("torch",):
        version = importlib.import_module(library).__version__
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        is_known = any(first <= release <= last for first, last in SUPPORTED[library])
        if not is_known and (not dist.is_initialized() or dist.get_rank() == 0):
            warnings.warn(
                f"epweave supports {library} {supported(library)}, and this is {version}. "
                "Loading, training or saving may fail. Install a supported release, or try "
                "`python -m epweave verify` and a save before a long run.",
                ExpertParallelWarning,
                stacklevel=3,
            )
