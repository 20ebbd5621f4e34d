"""Blocks whose one method is long in the ways that strain the dataflow."""

_HEAD = """\
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, chosen):
        out = torch.zeros_like(x)
"""
_LOOP = "for i, expert in enumerate(self.experts):"
_ROWS = "    rows = torch.where(chosen == i)[0]"


def _block(lines):
    return _HEAD + "".join(f"        {line}\n" for line in [*lines, "return out"])


def chained_calls(count):
    """One loop with calls of unknown functions, each on the last one's result, in both halves."""
    half = count // 2
    before = [f"    h{n + 1} = before{n}(h{n})" for n in range(half)]
    after = [f"    y = after{n}(y)" for n in range(half)]
    call = f"    y = expert(h{half})"
    return _block(
        [_LOOP, _ROWS, "    h0 = x[rows].clone()", *before, call, *after, "    out[rows] += y"]
    )


def many_loops(count):
    call = "    out = out.index_add(0, torch.where(chosen == i)[0], expert(x[chosen == i]))"
    return _block([_LOOP, call] * count)
