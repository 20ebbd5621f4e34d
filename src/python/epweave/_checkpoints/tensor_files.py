"""Reads parts of the tensors in a folder of safetensors files, and replaces them safely."""

from __future__ import annotations

import importlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import refusal
from .notices import warn_once_for_all
from .replacement import DRAFT, flush, new_draft

SINGLE = "model.safetensors"
INDEX = f"{SINGLE}.index.json"
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# Mapped pages count as this process's memory until their file is closed.
PIECE_BYTES = 4 << 20


def _safetensors() -> Any:
    try:
        return importlib.import_module("safetensors.torch")
    except ImportError:
        raise refusal(
            "epweave", "checkpoints need the safetensors package", "Run `pip install safetensors`"
        ) from None


def indexed_files(folder: Path) -> list[str]:
    try:
        return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise refusal(
            str(folder / INDEX), f"it is not an index ({error!r})", "Copy the checkpoint again"
        ) from None


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtype: torch.dtype | None = None  # That of the first floating-point tensor.
        self.formats: dict[str, str] = {}  # As safetensors names them, such as "BF16".
        self._paths: dict[str, Path] = {}
        self._open: dict[Path, Any] = {}
        self._mapped = 0
        for path in self._files(folder):
            try:
                file = _safetensors().safe_open(path, "pt")
            except (OSError, importlib.import_module("safetensors").SafetensorError) as error:
                raise refusal(
                    str(path), f"it cannot be read ({error})", "Copy the checkpoint again"
                ) from None
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if self._paths.setdefault(key, path) != path:
                    raise refusal(
                        str(folder),
                        f"both {self._paths[key].name} and {path.name} hold `{key}`",
                        "Keep one checkpoint in a folder",
                    )
                part = file.get_slice(key)
                self.shapes[key] = tuple(part.get_shape())
                self.formats[key] = part.get_dtype()
                self.dtype = self.dtype or _FLOATS.get(part.get_dtype())

    @staticmethod
    def _files(folder: Path) -> list[Path]:
        # In transformers' order of preference.
        if (folder / SINGLE).is_file():
            if (folder / INDEX).is_file():
                warn_once_for_all(f"{folder}: {SINGLE} is read, and not the files of {INDEX}")
            return [folder / SINGLE]
        if (folder / INDEX).is_file():
            return [folder / name for name in indexed_files(folder)]
        if found := sorted(folder.glob("*.safetensors")):
            return found
        raise refusal(
            str(folder),
            "it has no safetensors files" if folder.is_dir() else "there is no such folder",
            "Give a folder that save_pretrained wrote; convert pickled weights to safetensors",
        )

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """A tensor, or some of its dimension 0. The result may be a view of the file."""
        if self._mapped >= PIECE_BYTES:
            self._open.clear()
            self._mapped = 0
        path = self._paths[key]
        if path not in self._open:
            self._open[path] = _safetensors().safe_open(path, "pt")
        file = self._open[path]
        tensor: Tensor = file.get_tensor(key) if rows is None else file.get_slice(key)[rows]
        self._mapped += tensor.nbytes
        return tensor


class Shard(NamedTuple):
    file: str
    keys: list[str]
    size: int


class Draft:
    """A checkpoint in the making. Until `commit`, the folder still loads as it did."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staging = folder / DRAFT  # Until `begin`.
        self.shards: list[Shard] = []  # Those that this process wrote. Others may add theirs.

    def begin(self) -> None:
        self.staging = new_draft(self.folder, "weights")

    def add_shard(self, tensors: dict[str, Tensor]) -> None:
        path = self.staging / f"{secrets.token_hex(8)}.shard"
        _safetensors().save_file(tensors, path, metadata={"format": "pt"})
        flush(path)
        self.shards.append(Shard(path.name, list(tensors), sum(t.nbytes for t in tensors.values())))

    def commit(self, shards: list[Shard]) -> None:
        """New shards take unused names, so one rename of the index switches all the weights."""
        folder, staging = self.folder, self.staging
        extras = [path.name for path in staging.iterdir() if path.suffix != ".shard"]
        try:
            old = indexed_files(folder)
        except (OSError, RuntimeError):
            old = []
        names = dict(zip(self._unused_names(len(shards)), shards, strict=True))
        weight_map = {key: name for name, shard in names.items() for key in shard.keys}
        index = {"metadata": {"total_size": sum(s.size for s in shards)}, "weight_map": weight_map}
        (staging / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        for name, shard in names.items():
            path = (staging / shard.file).rename(staging / name)
            shutil.copymode(staging / INDEX, path)  # safetensors ignores the umask.
        for name in (*extras, INDEX):
            flush(staging / name)
        try:
            for name in (*names, *extras):
                os.replace(staging / name, folder / name)
            flush(folder)
            os.replace(staging / INDEX, folder / INDEX)
        except OSError:
            for name in names:
                (folder / name).unlink(missing_ok=True)
            raise
        flush(folder)
        # A single file outranks an index, so where there is one, its removal is the switch.
        for name in (SINGLE, *old):
            if name not in names and Path(name).name == name and name.endswith(".safetensors"):
                (folder / name).unlink(missing_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def _unused_names(self, count: int) -> list[str]:
        stem = "model"
        while True:
            names = [f"{stem}-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]
            if not any(os.path.lexists(self.folder / name) for name in names):
                return names
            stem = f"model-{secrets.token_hex(2)}"
