"""Finds a transformers checkpoint in a folder or on the Hugging Face Hub: one commit for all."""

from __future__ import annotations

import importlib
import json
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from .._compat.transformers import adapter_found_by_auto_class
from .._errors import refusal
from .._ranks.layout import Layout
from .notices import warn_once_for_all
from .tensor_files import INDEX, SINGLE, indexed_files

Result = TypeVar("Result")

OPTIONS = (
    "revision",
    "code_revision",
    "subfolder",
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
)
_WHERE = "from_pretrained"


@dataclass(frozen=True)
class Source:
    name: str  # As it was given.
    options: dict[str, Any]  # As transformers takes them, with the revision made a commit.
    layout: Layout
    neighbours: list[int]  # The ranks that share this one's cache.
    folder: Path

    def in_turn(self, work: Callable[[dict[str, Any]], Result]) -> Result:
        """Gives `work` the options, first on one rank of each cache, since it may write there."""
        is_first = dist.get_rank() == self.neighbours[0]
        for first_turn in (True, False):
            with self.layout.failing_together(_WHERE):
                if first_turn == is_first:
                    result = work(self.options | ({} if is_first else {"force_download": False}))
        return result


def base_and_adapter(given: Any, options: dict[str, Any]) -> tuple[Any, str | None, dict[str, Any]]:
    """A folder of PEFT's stands for its base model with the adapter on it, as in transformers.

    Also gives the Hub's options for the base model. This does not communicate.
    """
    utils, name = importlib.import_module("transformers.utils"), os.fspath(given)
    hub = hub_options(options)
    if (adapter := adapter_found_by_auto_class(options)) or not utils.is_peft_available():
        return given, adapter, hub
    if Path(name, hub.get("subfolder", ""), "config.json").is_file():
        is_beside = Path(name, hub.get("subfolder", ""), "adapter_config.json").is_file()
        return given, name if is_beside else None, hub
    is_there = os.path.isdir(name) or _is_on_the_hub(given)
    if not is_there or (path := utils.find_adapter_config_file(name, **hub)) is None:
        return given, None, hub
    base = json.loads(Path(path).read_bytes())["base_model_name_or_path"]
    return base, name, {key: hub[key] for key in hub.keys() - {"revision", "subfolder"}}


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in OPTIONS if options.get(key) and key != "code_revision"}


def _is_on_the_hub(given: str | os.PathLike[str]) -> bool:
    is_name = isinstance(given, str) and bool(re.fullmatch(r"\w[^/]*/[^/]+", given))
    return is_name and not os.path.exists(given)


def locate(given: str | os.PathLike[str], options: dict[str, Any], layout: Layout) -> Source:
    """Takes the Hub's options out of `options`, and downloads what is missing. Collective."""
    own = {key: options.pop(key) for key in OPTIONS if key in options}
    own = {key: value for key, value in own.items() if value is not None}
    name, is_hub = os.fspath(given), _is_on_the_hub(given)
    place = socket.gethostname(), str(own.get("cache_dir"))
    everyone = layout.from_everyone((place, is_hub))
    if len({on_hub for _, on_hub in everyone}) > 1:
        raise refusal(name, "only some ranks have this folder", "Copy it to every machine")
    neighbours = [rank for rank, (other, _) in enumerate(everyone) if other == place]
    source = Source(name, own, layout, neighbours, Path(name, own.get("subfolder", "")))
    if is_hub:
        return _downloaded(source)
    if own.get("revision", "main") != "main":
        warn_once_for_all(f"{name}: this is a local folder, so `revision` has no effect on it")
    return source


def _downloaded(source: Source) -> Source:
    layout, me = source.layout, dist.get_rank()
    found = None
    with layout.failing_together(_WHERE):
        if me == 0:
            found = _commit_and_files(source)
    commit, fetched, shards = layout.from_everyone(found)[0]
    source = replace(source, options=source.options | {"revision": commit})

    # Ranks meet after each file, so that none waits longer than one download takes.
    wanted = shards if 0 in source.neighbours else [*fetched, *shards]
    own = wanted[source.neighbours.index(me) :: len(source.neighbours)]
    for at in range(max(layout.from_everyone(len(own)))):
        with layout.failing_together(_WHERE):
            if at < len(own):
                _fetch(source, own[at])
    with layout.failing_together(_WHERE):
        paths = [_fetch(source, name, force_download=False) for name in (*fetched, *shards)]
    return replace(source, folder=paths[0].parent)


def _commit_and_files(source: Source) -> tuple[str, list[str], list[str]]:
    """The commit, the files that were fetched to find it, and the shards that are still to come."""
    paths: dict[str, Path] = {}
    pinned: dict[str, str] = {}
    absent = None
    for name in ("config.json", "generation_config.json", SINGLE, INDEX):
        try:
            paths[name] = _fetch(source, name, **pinned)
        except _AbsentError as error:
            absent = error
            continue
        # The cache keeps each commit's files in a folder of that name.
        depth = len(Path(source.options.get("subfolder", "")).parts)
        pinned["revision"] = paths[name].parents[depth].name
    if SINGLE not in paths and INDEX not in paths:
        raise refusal(
            source.name,
            f"it is no folder, and no safetensors weights were found on the Hub ({absent})",
            "Check the name, `revision`, `subfolder` and `local_files_only`",
        )
    shards = [] if SINGLE in paths else indexed_files(paths[INDEX].parent)
    return pinned["revision"], list(paths), shards


class _AbsentError(OSError):
    pass


def _fetch(source: Source, name: str, **changes: Any) -> Path:
    hub = importlib.import_module("huggingface_hub")
    options = {key: value for key, value in source.options.items() if key != "code_revision"}
    try:
        return Path(hub.hf_hub_download(source.name, name, **options | changes))
    except importlib.import_module("huggingface_hub.errors").EntryNotFoundError as error:
        raise _AbsentError(f"{name}: {' '.join(str(error).split())}") from None
