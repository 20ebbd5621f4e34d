"""Starts torch.distributed for a script that loads its model first, and sees who is loading."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from .._compat.torch import default_store, set_timeout

PATIENCE = timedelta(seconds=120)


@dataclass
class _History:
    was_started: bool = False
    is_ours: bool = False  # The script has yet to ask for the group that is there.
    meetings: Counter[str] = field(default_factory=Counter)


_history = _History()


def ensure_ranks() -> bool:
    """False if the script has destroyed its group, after which other ranks may have exited."""
    if dist.is_initialized() or _history.was_started:
        return dist.is_initialized()
    backend = "gloo"
    if (device := torch.accelerator.current_accelerator(check_available=True)) is not None:
        index = int(os.environ.get("LOCAL_RANK", "0")) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    _history.is_ours = True
    return True


def note_started() -> None:
    _history.was_started = True


def hand_over(timeout: timedelta | None) -> bool:
    """Whether the group that a script now asks for is there already."""
    is_there, _history.is_ours = _history.is_ours and dist.is_initialized(), False
    if is_there and timeout is not None:
        set_timeout(timeout)
    return is_there


def all_come_within(name: str, patience: timedelta) -> bool:
    """For a call that some ranks may skip. One that is late waits as long, and gets False too."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store, counter = default_store(), f"epweave/{attempt}/{name}"
    number = int(store.compare_set(counter, "", "0"))
    have_come = _meet(f"{counter}/{number}", patience)
    store.compare_set(counter, str(number), str(number + 1))
    return have_come


def all_arrive(name: str) -> bool:
    """Whether all ranks get here at about one time. Every rank that comes gets the same answer."""
    _history.meetings[name] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return _meet(f"epweave/{attempt}/{_history.meetings[name]}/{name}", PATIENCE)


def _meet(key: str, patience: timedelta) -> bool:
    store = default_store()
    if store.add(f"{key}/arrived", 1) == dist.get_world_size():
        store.compare_set(key, "", "all")
    try:
        store.wait([key], patience)
    except RuntimeError:
        store.compare_set(key, "", "some")
    return bool(store.get(key) == b"all")
