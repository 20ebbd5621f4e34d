"""A script's own collectives. A sharded tensor stands for one that every rank has whole."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .._errors import refusal
from .._ranks.replicas import comm_device
from .execution import Args, Kwargs, Operator, copies_of, mapped, operands_in, write
from .tensor import ShardedTensor

_IN_AND_OUT = ("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_")


def run(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if operator.name in ("allreduce_", "broadcast_") and len(args[0]) == 1:
        (tensor,), group = args[0], dist.ProcessGroup.unbox(args[1])
        device = comm_device(group, tensor.device)
        stamps = torch.tensor([tensor.stamp, -tensor.stamp], device=device)
        dist.all_reduce(stamps, dist.ReduceOp.MAX, group)
        if not stamps.sum().item():
            # All have one value, so the result is a multiple of it, if it is not a power.
            known = torch.tensor([1.0, 2.0], device=device)
            _, work = operator.function([known], *args[1:], **kwargs)
            _wait(work)
            factor, double = known.tolist()
            if double == 2 * factor:
                if factor != 1:
                    tensor.mul_(factor if tensor.is_floating_point() else int(factor))
                return args[0], work
        elif operator.name == "broadcast_":
            raise refusal(
                "broadcast",
                "the ranks have made different changes to an expert's tensor, and each has kept "
                "only its own part of its own change",
                "Load or step the experts on every rank; each then does only its share",
            )

    if operator.name.startswith("recv"):
        raise refusal(
            "recv",
            "its target is sharded, and the other ranks would not get their parts",
            "Receive into torch.empty(shape)",
        )
    outputs = operands_in(args[:1], {}) if operator.name.endswith("_") else []
    targets = [tensor for tensor in outputs if type(tensor) is ShardedTensor]
    inputs = operands_in(args[1:], kwargs)
    unread = [
        t for t in targets if operator.name not in _IN_AND_OUT and all(t is not i for i in inputs)
    ]
    copies = copies_of(operands_in(args, kwargs), unread)
    given = mapped(lambda tensor: copies.get(id(tensor), tensor), args, kwargs)
    out = operator.function(*given[0], **given[1])
    work = out[-1] if isinstance(out, tuple) else out
    if targets:  # A send must not wait here, and gloo lets it be waited for only once.
        _wait(work)
    for target in targets:
        write(target, copies[id(target)])
    return (args[0], work) if isinstance(out, tuple) else work


def _wait(work: Any) -> None:
    if work is not None and (unboxed := dist.Work.unbox(work)) is not None:
        unboxed.wait()
