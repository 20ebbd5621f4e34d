"""`python -m epweave compare`: the first tensor that differs between two dumps."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._errors import refusal
from .dump_window import FORMAT, KIND, MANIFEST
from .stored import read_versioned

# Room for sums taken in another order, as a share of a tensor's largest element.
_ROUNDING = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_STAGE_ORDER = {"dispatch": 0, "compute": 1, "combine": 2}


class Key(NamedTuple):
    step: int
    layer: str
    call: int
    direction: str
    stage: str
    name: str
    expert: int | None
    source: int
    part: int

    def __str__(self) -> str:
        what = self.name if self.direction == "forward" else f"gradient of {self.name}"
        place = [f"step {self.step}", self.layer, f"call {self.call}" * bool(self.call)]
        place += [self.direction, self.stage, f"expert {self.expert}" * (self.expert is not None)]
        part = f", part {self.part}" * bool(self.part)
        return (
            f"{', '.join(filter(None, place))}: {what}{part}, for the batch of rank {self.source}"
        )


class Saved(NamedTuple):
    file: Path
    key: str
    rank: int
    turn: int

    def load(self) -> Tensor:
        try:
            with safe_open(self.file, "pt") as tensors:
                tensor: Tensor = tensors.get_tensor(self.key)
        except SafetensorError as error:
            raise refusal(str(self.file), f"it is damaged ({error})", "Dump again") from None
        return tensor


class Contents(NamedTuple):
    tensors: dict[Key, Saved]
    scope: Any  # Equal for dumps that should hold the same tensors. None if that cannot be said.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A", help="a folder that epweave.dump wrote")
    parser.add_argument("second", type=Path, metavar="B", help="another, of the same batches")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="the error allowed, as a share of a tensor's largest element (default: by dtype)",
    )


def run(arguments: argparse.Namespace) -> int:
    tolerance = arguments.tolerance
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise refusal("--tolerance", f"it is {tolerance}", "Give a number from 0")
    first, second = _read(arguments.first), _read(arguments.second)
    shared = first.tensors.keys() & second.tensors.keys()
    if not shared:
        raise refusal(
            f"{arguments.first} and {arguments.second}",
            "they have no tensor in common",
            "Dump the same steps of the same model",
        )
    alike = first.scope is not None and first.scope == second.scope
    everything = second.tensors | first.tensors
    keys = sorted(everything if alike else shared, key=lambda key: _order(key, everything[key]))
    for passed, key in enumerate(keys):
        a, b = first.tensors.get(key), second.tensors.get(key)
        if a and b:
            lines = _difference(a.load(), b.load(), tolerance)
        elif key.direction == "backward" and key.stage == "compute":
            continue  # Whether rows that play no part get one depends on how calls were joined.
        else:
            lines = [f"it is only in {'A' if a else 'B'}"]
        if lines:
            lines += [f"saved by rank {s.rank} in {n}" for n, s in (("A", a), ("B", b)) if s]
            print(f"First difference, after {passed} tensors that match:", key, sep="\n")
            print(*(f"  {line}" for line in lines), sep="\n")
            return 1
    print(f"All {len(shared)} tensors match.")
    if not alike and len(everything) > len(shared):
        print(f"{len(everything) - len(shared)} more are in only one dump, and were not compared.")
    return 0


def _read(folder: Path) -> Contents:
    # A hidden folder is a window that was never published.
    paths = sorted([*folder.glob(MANIFEST), *folder.glob(f"[!.]*/{MANIFEST}")])
    if not paths:
        raise refusal(str(folder), "there is no dump here", "Write one with epweave.dump")
    tensors, windows, partial = {}, [], False
    for path in paths:
        manifest = read_versioned(path, KIND, FORMAT)
        try:
            for entry in manifest["tensors"]:
                file = path.parent / Path(entry["file"]).name
                key = Key(*(entry[field] for field in Key._fields))
                tensors[key] = Saved(file, entry["key"], manifest["rank"], entry["turn"])
            windows.append((manifest["rank"], manifest["filters"], manifest["world_size"]))
            partial = partial or manifest["truncated"]
        except (KeyError, TypeError) as error:
            raise refusal(str(path), f"it is malformed ({error!r})", "Dump again") from None
    # Which rank saves an expert's tensors depends on the placement.
    partial = partial or len({rank for rank, *_ in windows}) != windows[0][2]
    return Contents(tensors, None if partial else (windows[0][1:], {key.step for key in tensors}))


def _order(key: Key, saved: Saved) -> tuple[Any, ...]:
    """As things happened, so that a cause comes before its effects."""
    result = (key.name == "output") == (key.direction == "forward")
    stage = _STAGE_ORDER.get(key.stage, 1), key.stage == "compute" and result
    expert = -1 if key.expert is None else key.expert
    return key.step, saved.turn, key.direction != "forward", stage, expert, key.source, key.name


def _difference(a: Tensor, b: Tensor, tolerance: float | None) -> list[str]:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return [f"it is {list(a.shape)} of {a.dtype} in A, and {list(b.shape)} of {b.dtype} in B"]
    if not a.numel():
        return []
    if tolerance is None or not a.is_floating_point():
        tolerance = _ROUNDING.get(a.dtype, 0.0)
    wide = torch.complex128 if a.is_complex() else torch.float64
    x, y = a.to(wide), b.to(wide)
    same = (x == y) | (x.isnan() & y.isnan()) if a.is_floating_point() else a == b
    errors = (x - y).abs().nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(same, 0)
    scale = min(float(t.abs().nan_to_num(nan=0, posinf=0).max()) for t in (x, y))
    wrong = ~same & (errors > tolerance * scale) if tolerance else ~same
    if not wrong.any():
        return []
    at = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    return [
        f"{int(wrong.sum())} of {a.numel()} elements differ by more than {tolerance * scale:.3g}",
        f"the largest error is {float(errors[at]):.6g}, at {list(at)}: "
        f"{a[at].item():.6g} in A, {b[at].item():.6g} in B",
    ]
