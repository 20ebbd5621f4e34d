"""Generates expert loops at random. Only some are legal to split; running them tells which."""

import random
import textwrap

PRELUDE = """\
import torch
from torch import nn


def scale_(tensor, factor):
    tensor.mul_(factor)
    return tensor


def same(tensor):
    return tensor


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 4)
        self.keep = nn.Identity()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4))

    def remember(self, value):
        self.memory = value.detach().mean()
        return value
"""

LOOPS = [
    "for i, expert in enumerate(self.experts):",
    "for i in range(len(self.experts)):\n    expert = self.experts[i]",
    "for expert, i in zip(self.experts, range(4)):",
    "for i in chosen.unique().tolist():\n    expert = self.experts[i]",
    "for k in range(2):\n    for i, expert in enumerate(self.experts):",
    "i = -1\nwhile i < 3:\n    i += 1\n    expert = self.experts[i]",
]

# Each list has what is always safe to split, and then what may not be.
SOURCES = (
    ["src = x", "src = x * 2", "src = x.view(-1, 6)", "src = out.clone() + x"],
    [
        "src = out",
        "src = out.view(-1, 6)",
        "src = out.t().t()",
        "src = self.keep(out)",
        "src = same(out)",
        "src = [out][0]",
        "src, _ = out, None",
        "box = []\nbox.append(out)\nsrc = box[0]",
        "box = {'a': out}\nsrc = box['a']",
        "self.held = out\nsrc = self.held",
        "src = x if len(x) > 99 else out",
        "src = torch.as_tensor(out)",
        "src = out.mul_(1)",
    ],
)
BEFORE = (
    [
        "if len(rows) == 0:\n    continue",
        "if i == 3:\n    break",
        "factor = i + 1",
        "seen += len(rows)",
        "offset += (chosen == i).sum()",
        "inp = inp * 2",
        "inp = inp.clone()\ninp += 1",
        "bias = x.mean(0) * i",
    ],
    [
        "inp = inp + carry",
        "inp = inp.to(out.dtype)",
        "inp = inp + out[rows]",
        "inp = inp + self.memory",
        "inp = inp + len(pieces)",
        "inp = inp + (pieces[-1].sum() if pieces else 0)",
        "inp = inp * expert[0].bias",
        "inp = inp + self.experts[0][0].weight.sum()",
        "if carry > 0.05:\n    continue",
        "bias += 1",
        "bias.add_(i)",
        "scale_(bias, 2)",
        "bias[0] = i",
        "if i == 1:\n    factor = 3",
        "notes.append(i)",
        "alias = offset",
        "if spare is None:\n    spare = x[:1].clone()\nspare += 1\n"
        "inp, rows = spare[:], rows.new_zeros(1)",
    ],
)
AFTER = (
    [
        "y = y * factor",
        "y = y + bias",
        "y = y + offset",
        "y = y * weights[rows, i, None]",
        "y = y.clone()\ny *= 2",
        "total = total + y.sum()",
        "pieces.append(y)",
    ],
    [
        "carry = y.sum()",
        "carry = carry + 0.03",
        "y = self.remember(y)",
        "if y.sum() > 0:\n    break",
        "if y.sum() > 0:\n    continue",
        "if i == 2:\n    break",
        "offset += 1",
        "seen += 1",
        "y = y + seen",
        "y = y + alias",
        "y = y + len(notes)",
        "factor = factor + 1",
        "factor = y.sum()",
        "scale_(out, 0.5)",
        "out.view(-1)[0] += 1",
        "bias.mul_(2)",
        "rows = rows.flip(0)",
        "i = i * 1",
    ],
)
STORES = [
    "out[rows] += y",
    "out.index_add_(0, rows, y)",
    "out = out.index_add(0, rows, y)",
    "out[rows] = y",
]
LAST = (
    ["", "seen += 1"],
    ["offset = offset + 2", "carry = total", "offset += seen", "total = total + 1"],
)
RESULTS = (
    ["out + total", "out + seen + offset"],
    ["out + factor", "out + i", "out + bias + carry"],
)


def _indented(text, levels):
    return textwrap.indent(text, "    " * levels)


def shape(name, seed):
    """The source of one class, and whether it was made only of safe parts."""
    rng = random.Random(seed)
    risk = rng.choice([0, 0.15, 0.35])
    risky = []

    def pick(parts):
        risky.append(rng.random() < risk)
        return rng.choice(parts[risky[-1]])

    def some(parts):
        return "\n".join(pick(parts) for _ in range(rng.randrange(4)))

    source, loop = pick(SOURCES), rng.choice(LOOPS)
    call = f"y = expert(inp)\n{some(AFTER)}\n{rng.choice(STORES)}"
    if rng.random() < 0.4:
        call = f"if len(rows) > 0 and i != 1:\n{_indented(call, 1)}"
    body = (
        f"rows = torch.where(chosen == i)[0]\ninp = src[rows]\n{some(BEFORE)}\n{call}\n{pick(LAST)}"
    )
    statements = f"""\
weights = self.gate(x).softmax(-1)
chosen = weights.argmax(-1)
out, bias, pieces, notes = x.clone(), torch.ones(6), [], []
self.memory = carry = total = seen = offset = alias = 0
factor, spare = 1, None
{source}
{loop}
{_indented(body, 1 + loop.startswith("for k"))}
return {pick(RESULTS)}"""
    text = f"\n\nclass {name}(Base):\n    def forward(self, x):\n{_indented(statements, 2)}\n"
    return text, not any(risky)
