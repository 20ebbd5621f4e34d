"""The rule for every save: the last good checkpoint stays until the new one is whole.

A checkpoint is written to a hidden draft, and flushed. One rename then makes it count. If its
folder is new, that rename is all. If the folder exists, it may hold other files or be a mount
point, so the draft is renamed to `PENDING` inside it, and its entries are moved from there. Whoever
comes after a crash finishes those moves.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from .._errors import refusal
from .._ranks.layout import Layout

DRAFT = ".epweave-draft"
PENDING = ".epweave-pending"
_STALE = ".epweave-stale.json"  # In a pending draft: the old checkpoint's entries that it lacks.


class Replacement(NamedTuple):
    folder: Path
    draft: Path  # It has the same name, and is alone in its parent.


@contextlib.contextmanager
def replacing(
    folder: str | os.PathLike[str],
    layout: Layout | None,
    *,
    superseded: Sequence[str] = (),
    beside: Path | None = None,
) -> Iterator[Replacement]:
    """Gives an empty draft, which becomes rank 0's `folder` unless a rank fails. Collective.

    Without a layout, this rank works alone. Entries of the folder that match a pattern of
    `superseded` go, even if the draft has none of that name. Others stay. `beside` is where a new
    folder is drafted, by default in its parent.
    """
    with drafting(folder, layout, beside) as replacement:
        with _together(layout, folder):
            yield replacement
        with _together(layout, folder):
            if _leads(layout):
                _commit(replacement, superseded)


@contextlib.contextmanager
def drafting(
    folder: str | os.PathLike[str], layout: Layout | None, beside: Path | None = None
) -> Iterator[Replacement]:
    """Gives a draft that every rank sees, and then removes it. Collective."""
    own = None
    try:
        with _together(layout, folder):
            if _leads(layout):
                finish_replacing(target := Path(folder))
                name = Path(os.path.abspath(target)).name or "root"
                parent = target if target.is_dir() else beside or target.parent
                own = Replacement(target, new_draft(parent, name) / name)
                own.draft.mkdir()
        replacement = own if layout is None else layout.from_everyone(own)[0]
        assert replacement is not None
        sees = [True] if layout is None else layout.from_everyone(replacement.draft.is_dir())
        if not all(sees):
            raise refusal(
                str(replacement.folder),
                f"rank {sees.index(False)} does not see this folder of rank 0, and each rank "
                "writes its own part of a checkpoint",
                "Save to a folder that all ranks share",
            )
        yield replacement
    finally:
        if own is not None:
            shutil.rmtree(own.draft.parent, ignore_errors=True)


def new_draft(parent: Path, name: str) -> Path:
    """Also removes the drafts of this name that killed processes have left."""
    for left in parent.glob(glob.escape(f"{DRAFT}-{name}-") + "[0-9a-f]" * 8):
        shutil.rmtree(left, ignore_errors=True)
    draft = parent / f"{DRAFT}-{name}-{secrets.token_hex(4)}"
    draft.mkdir(parents=True)
    return draft


def ready_to_load(folder: str | os.PathLike[str], layout: Layout) -> Path:
    """Rank 0's folder, or where that is out of sight this rank's own copy. Collective."""
    with layout.failing_together(str(folder)):
        if _leads(layout):
            finish_replacing(Path(folder))
    first: Path = layout.from_everyone(Path(folder))[0]
    return first if first.exists() else Path(folder)


def finish_replacing(folder: Path) -> None:
    """Can be cut short and begun again. The old entries go first, so that nobody reads a mix."""
    pending = folder / PENDING
    if not pending.is_dir():
        return
    names = sorted(set(os.listdir(pending)) - {_STALE})
    stale = json.loads((pending / _STALE).read_bytes()) if names else []
    for path in list(folder.iterdir()):
        if path.name in (*names, *stale):
            remove(path)
    for name in names:
        os.replace(pending / name, folder / name)
    flush(folder)
    shutil.rmtree(pending)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _commit(replacement: Replacement, superseded: Sequence[str]) -> None:
    folder, draft = replacement
    if exists := folder.is_dir():
        old = {path.name for pattern in superseded for path in folder.glob(pattern)}
        (draft / _STALE).write_text(json.dumps(sorted(old - set(os.listdir(draft)))))
    for path in (*draft.rglob("*"), draft):
        if not path.is_symlink():
            flush(path)
    target = folder / PENDING if exists else folder
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(draft, target)
    flush(target.parent)
    finish_replacing(folder)


def _leads(layout: Layout | None) -> bool:
    return layout is None or dist.get_rank() == 0


def _together(layout: Layout | None, folder: object) -> contextlib.AbstractContextManager[None]:
    return layout.failing_together(f"saving {folder}") if layout else contextlib.nullcontext()
