"""Runs a script as Python would, and wraps a few calls of the libraries that it imports.

Nothing is imported ahead of the script, which may first set variables that torch reads.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .._compat.versions import require
from .._errors import refusal

_WHERE = "epweave run"

# By the module that defines it: a function of `calls`, and what that takes the place of.
_CALLS = {
    "torch.distributed.distributed_c10d": {"init_process_group": "init_process_group"},
    "torch.nn.parallel.distributed": {"wrap_in_ddp": "DistributedDataParallel.__init__"},
    "accelerate.accelerator": {"prepare": "Accelerator.prepare"},
    "transformers.modeling_utils": {"from_pretrained": "PreTrainedModel.from_pretrained"},
    "transformers.trainer": {
        "create_accelerator": "Trainer.create_accelerator_and_postprocess",
        "call_model_init": "Trainer.call_model_init",
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--ep-size N] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--ep-size",
        type=int,
        metavar="N",
        help="how many ranks hold one copy of the experts (default: all)",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    words = [*(arguments.module or ()), *arguments.script]
    words = words[1:] if words[:1] == ["--"] else words
    size, world = arguments.ep_size, int(os.environ.get("WORLD_SIZE", "1"))
    if not words:
        raise refusal(_WHERE, "there is nothing to run", "Name a script, or a module after -m")
    if size is not None and (size < 1 or world % size):
        raise refusal(
            _WHERE,
            f"--ep-size {size} does not divide the number of ranks, which is {world}",
            "Start it with `torchrun --nproc-per-node N -m epweave run`, for a multiple N of it",
        )
    if arguments.module is None and not Path(words[0]).exists():
        raise refusal(words[0], "there is no such script", "For a module, put -m before its name")
    sys.argv[:] = words
    try:
        with _Watcher(size):
            if arguments.module is not None:
                runpy.run_module(words[0], run_name="__main__", alter_sys=True)
            else:
                _run_script(Path(words[0]))
    except Exception:
        # The script's errors need their tracebacks, which the other commands' do not get.
        sys.excepthook(*sys.exc_info())
        return 1
    calls = sys.modules.get(f"{__package__}.calls")
    if not (calls and calls.said) and os.environ.get("RANK", "0") == "0":
        print("epweave: the script gave it no model with experts.", file=sys.stderr)
    return 0


def _run_script(script: Path) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(script.resolve().parent)  # `python -m` has put the current folder there.
    runpy.run_path(sys.argv[0], run_name="__main__")


class _Watcher(importlib.abc.MetaPathFinder):
    """Wraps each of `_CALLS` as soon as its module has run, before another can import the name."""

    def __init__(self, ep_size: int | None) -> None:
        self._ep_size = ep_size
        self._finding: set[str] = set()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)
        for name in _CALLS.keys() & sys.modules.keys():
            self._wrap_calls(sys.modules[name])

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        if name not in _CALLS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        self._wrap_calls(module)

    def _wrap_calls(self, module: ModuleType) -> None:
        for ours, theirs in _CALLS.get(module.__name__, {}).items():
            *path, name = theirs.split(".")
            owner = functools.reduce(getattr, path, module)
            stock = vars(owner)[name]
            self._undo.callback(setattr, owner, name, stock)
            if isinstance(stock, classmethod):
                setattr(owner, name, classmethod(self._wrapped(stock.__func__, ours)))
            else:
                setattr(owner, name, self._wrapped(stock, ours))

    def _wrapped(self, stock: Callable[..., Any], ours: str) -> Callable[..., Any]:
        @functools.wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            require("torch")
            calls = importlib.import_module(".calls", __package__)
            return getattr(calls, ours)(stock, self._ep_size, *args, **kwargs)

        return call
