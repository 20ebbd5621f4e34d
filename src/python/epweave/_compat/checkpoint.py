"""Private names of torch that tell which activation checkpoints a call is in."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch.autograd.function import FunctionCtx

from . import defined_in

_HOME = "torch.utils.checkpoint"


class Recomputation(NamedTuple):
    checkpoint: object
    run: Hashable  # A graph that is retained is recomputed more than once.
    is_last: bool = False


@defined_in("torch._C")
def first_passes() -> list[object]:
    """The checkpoints that will run this call again: non-reentrant frames, and autograd nodes."""
    found = [names["frame"] for _, names in _checkpoint_hooks() if "frame" in names]
    # Only an autograd function's forward, or inference mode, turns this off.
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        found += _running_functions()
    return found


@defined_in("torch._C", "torch._C._autograd")
def recomputation() -> Recomputation | None:
    """What is being recomputed, if anything. Any node in backward may be a reentrant checkpoint."""
    for hook, names in _checkpoint_hooks():
        if "target_frame_ref" in names:
            return Recomputation(names["target_frame_ref"](), hook)
    if (node := torch._C._current_autograd_node()) is None:
        return None
    is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
    return Recomputation(node, torch._C._current_graph_task_id(), is_last)


@defined_in(_HOME)
def ends_a_recomputation(error: Exception) -> bool:
    """A non-reentrant checkpoint raises this, and catches it, once it has all that it needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


@defined_in("torch._C._autograd")
def _checkpoint_hooks() -> list[tuple[object, dict[str, Any]]]:
    """Each checkpoint's pack hook and its free variables, innermost first, also under others."""
    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    packs = [pack for pack, _ in stack if getattr(pack, "__module__", "") == _HOME]
    return [(pack, _free_variables(inspect.unwrap(pack))) for pack in packs]


def _free_variables(function: Any) -> dict[str, Any]:
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _running_functions() -> Iterator[object]:
    """Their nodes, which only the stack has. This finds other libraries' checkpoints too."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            node: Any = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, FunctionCtx) and getattr(node, "next_functions", None):
                yield node
