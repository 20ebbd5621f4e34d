"""`python -m epweave verify`: proves on this machine that a rewrite computes what it should."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from .._client import Report
from .._errors import ExpertParallelError, refusal
from .model_source import ModelSource, add_model_argument
from .verify_processes import (
    BFLOAT16,
    LARGE,
    STEPS,
    Comparison,
    Original,
    Verification,
    run_original,
    run_rank,
)

_CHECKS = ("toggle off", "outputs", "gradients", "idle rank", LARGE, STEPS, BFLOAT16)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--ranks", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--records", metavar="FILE", help="rewrite as `rewrite --records` would")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        help="the error allowed, relative to a tensor's largest element (default: 1e-4)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.ranks < 2:
        raise refusal("--ranks", "one rank exchanges nothing", "Ask for two or more")
    source = ModelSource(arguments.model)
    if source.folder is not None:  # Once here, and not in every process. It holds no model.
        importlib.import_module("transformers.modeling_utils")
    with tempfile.TemporaryDirectory(prefix="epweave-verify-") as folder:
        job = Verification(source, arguments.records, arguments.ranks, arguments.tolerance, folder)
        (reference,) = _in_processes([(run_original, job)])
        _check_blocks(source, reference)
        if outdated := _outdated(reference.blocks):
            print(*outdated, sep="\n")
            return 1
        by_rank = _in_processes([(run_rank, job, rank, reference) for rank in range(job.ranks)])
    comparisons, warned = zip(*by_rank, strict=True)
    return _report(reference, comparisons, [text for texts in warned for text in texts])


def _check_blocks(source: ModelSource, reference: Original) -> None:
    if not any(block["regions"] for block in reference.blocks):
        raise refusal(
            source.spec, "it has no block that epweave can split", "Run `epweave explain` on it"
        )


def _outdated(blocks: Sequence[Report]) -> list[str]:
    words = {state: state for state in ("stale", "edited", "obsolete")}
    if any(block["state"] == "current" for block in blocks):  # Then none is rewritten in memory.
        words["new"] = "not rewritten, though others are"
    return [
        f"{block['class']} in {block['path']} is {words[block['state']]}; run `epweave rewrite`"
        for block in blocks
        if block["state"] in words
    ]


def _report(
    reference: Original, by_rank: Sequence[Sequence[Comparison]], warned: Sequence[str]
) -> int:
    for block in reference.blocks:
        state = "rewritten in memory" if block["state"] == "new" else block["state"]
        print(f"{block['class']} in {block['path']}: {state}")
    print(f"\n{'check':<13}{'mode':<7}{'tensors':>8}{'error':>10}  result")
    failures = []
    rows = sorted(zip(*by_rank, strict=True), key=lambda row: _CHECKS.index(row[0].check))
    for row in rows:
        found = [
            f"{each.mismatch} on rank {rank}" for rank, each in enumerate(row) if each.mismatch
        ]
        failures += [f"{row[0].check} ({row[0].mode}): {text}" for text in found]
        tensors, error = sum(each.tensors for each in row), max(each.error for each in row)
        verdict = "DIFFERS" if found else "same"
        print(f"{row[0].check:<13}{row[0].mode:<7}{tensors:>8}{error:>10.1e}  {verdict}")
    for what, reason in reference.skipped.items():
        print(f"\n{what} was not checked: {reason}")
    for text in dict.fromkeys(warned):
        print(f"\nwarning: {text}")
    failures += ["the runtime warns that it may not compute what one process does"] * bool(warned)
    if failures:
        print(f"\nmismatch: {failures[0]}")
        return 1
    print(f"\nOn {len(by_rank)} ranks it computes what the original does in one process.")
    return 0


def _in_processes(calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Runs each call in a process of its own. This one runs no model, so it is safe to fork."""
    context = multiprocessing.get_context("fork")
    sys.stdout.flush()
    pipes, processes, results = [], [], {}
    try:
        for function, *arguments in calls:
            ours, theirs = context.Pipe(duplex=False)
            processes.append(context.Process(target=_answer, args=(theirs, function, arguments)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        while waiting := [pipe for at, pipe in enumerate(pipes) if at not in results]:
            at = pipes.index(wait(waiting)[0])  # type: ignore[arg-type]
            try:
                succeeded, results[at] = pickle.loads(pipes[at].recv_bytes())
            except EOFError:
                succeeded, results[at] = False, f"process {at} died, perhaps for lack of memory"
            if not succeeded:
                raise ExpertParallelError(results[at])
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[at] for at in range(len(calls))]


def _answer(pipe: Connection, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    torch.set_num_threads(1)  # Sums then round alike in every process.
    try:
        answer = True, function(*arguments)
    except ExpertParallelError as error:
        answer = False, str(error)
    except Exception:
        answer = False, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(answer))
    multiprocessing.parent_process().join()  # type: ignore[union-attr]  # Peers may still read.
