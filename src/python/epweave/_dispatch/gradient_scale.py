"""Turns an expert's gradient, which sums over its group's batches, into their mean.

Only what comes through the exchange is divided, on the edges by which the experts' autograd graph
reaches their weights. So a penalty on the weights, a loss on the experts' activations and a dense
parameter that the experts use all get the gradient that one process would give them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import unserializable_hook

from .._compat.torch import is_in_backward, pytree
from .._compat.training import gradient_hooks
from .._sharding.weights import Weights

Result = TypeVar("Result")
_SEEN = "epweave scaled"  # In a node's metadata: its edges to the weights have been dealt with.

# The group's size, for each Python function of an expert whose backward is running. One may start
# a backward pass of its own, as reentrant checkpointing does, over a graph that was never walked.
_running: list[int] = []


def with_scaled_gradients(
    run: Callable[[], Result], inputs: Any, weights: Sequence[Weights], size: int
) -> Result:
    """`run` gives `inputs` to the local experts. They and its result are pytrees."""
    if size == 1 or not torch.is_grad_enabled():
        return run()
    starts = {tensor.grad_fn for tensor in _tensors(inputs)}  # Before it changes any in place.
    result = run()
    shards = (shard for each in weights for shard in each.local_shards())
    trained = [shard.tensor for shard in shards if shard.tensor.requires_grad]
    if not trained:
        return result
    if not is_in_backward():
        _running.clear()  # In case a backward pass raised.
    own = {id(tensor) for tensor in trained}
    if any(id(tensor) in own for tensor in _tensors(result)):  # It has no edge to hook.
        result = pytree.tree_map_only(Tensor, lambda t: t.view_as(t) if id(t) in own else t, result)

    ends = {tensor.grad_fn for tensor in trained} - {None}  # Weights that were computed.
    seen = {None, *ends, *starts}
    waiting = [tensor.grad_fn for tensor in _tensors(result)]
    nests = False
    while waiting:
        node = waiting.pop()
        if node in seen or _SEEN in node.metadata:
            continue
        node.metadata[_SEEN] = True
        to_weights = []
        for at, (child, _) in enumerate(node.next_functions):
            if _is_weight(child, own, ends):
                to_weights.append(at)
            elif child is not None and child.next_functions:
                waiting.append(child)
        is_python = isinstance(node, BackwardCFunction)
        if to_weights:
            node.register_hook(functools.partial(_divide, to_weights, size, not is_python))
        if is_python:
            node.register_prehook(functools.partial(_enter, size))
            node.register_hook(_leave)
            nests = True
    for tensor in trained if nests else ():
        if tensor.is_leaf and _divide_if_nested not in gradient_hooks(tensor):
            tensor.register_hook(_divide_if_nested)
    return result


def _tensors(value: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_weight(node: Any, own: set[int], ends: set[Any]) -> bool:
    """Also a cast, slice or transpose of one. Autocast shares those with other uses."""
    while node is not None and node not in ends:
        children = node.next_functions
        if not children:
            return id(getattr(node, "variable", None)) in own
        if len(children) > 1 or isinstance(node, BackwardCFunction) or _SEEN in node.metadata:
            return False
        node = children[0][0]
    return node is not None


def _divide(
    places: Sequence[int],
    size: int,
    is_builtin: bool,
    produced: Sequence[Tensor | None],
    given: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    results = list(produced)
    for at in places:
        if (gradient := produced[at]) is not None:
            others = (*given, *produced[:at], *produced[at + 1 :])
            in_place = is_builtin and not torch.is_grad_enabled() and _is_alone(gradient, others)
            results[at] = gradient.div_(size) if in_place else gradient / size
    return tuple(results)


def _is_alone(tensor: Tensor, others: Sequence[Tensor | None]) -> bool:
    """Whether it fills memory that nothing else uses. A sum passes its gradient on as it is."""
    tensors = [tensor, *(other for other in others if other is not None)]
    if any(type(each) is not Tensor or each.layout != torch.strided for each in tensors):
        return False
    mine, *theirs = (each.untyped_storage() for each in tensors)
    return mine.nbytes() == tensor.nbytes and all(s.data_ptr() != mine.data_ptr() for s in theirs)


def _enter(size: int, _: Any) -> None:
    _running.append(size)


def _leave(*_: Any) -> None:
    _running.pop()


@unserializable_hook
def _divide_if_nested(gradient: Tensor | None) -> Tensor | None:
    return gradient / _running[-1] if _running and gradient is not None else None
