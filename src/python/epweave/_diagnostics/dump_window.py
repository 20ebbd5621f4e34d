"""One rank's tensors from one window, kept in a hidden folder until one rename publishes them."""

from __future__ import annotations

import json
import shutil
import uuid
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

FORMAT = 1
KIND = "epweave-dump"
MANIFEST = "manifest.json"


class DumpWindow:
    """Its methods raise OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[dict[str, Any]] = []
        self._require_absent()
        self._draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
        self._draft.mkdir(parents=True)
        self._files = 0

    def add(self, tensors: list[tuple[dict[str, Any], Tensor]]) -> None:
        name = f"{self._files:06}.safetensors"
        self._files += 1
        try:
            save_file({str(at): t for at, (_, t) in enumerate(tensors)}, self._draft / name)
        except (SafetensorError, KeyError, ValueError) as error:  # The last two are for a dtype.
            raise OSError(str(error)) from error
        for at, (entry, tensor) in enumerate(tensors):
            dtype = str(tensor.dtype).removeprefix("torch.")
            entry.update(file=name, key=str(at), shape=list(tensor.shape), dtype=dtype)
            self.entries.append(entry)

    def publish(self, about: dict[str, Any]) -> None:
        manifest = {"format": FORMAT, "kind": KIND, **about, "tensors": self.entries}
        (self._draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        self._require_absent()
        self._draft.rename(self.path)  # Even in a race, this cannot replace a folder with files.

    def discard(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

    def _require_absent(self) -> None:
        if self.path.exists():
            raise FileExistsError(f"{self.path} exists, and a dump is never overwritten")
