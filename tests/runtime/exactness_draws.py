"""Makes models at random, as cases.py takes them, from traits aimed at what epweave assumes."""

import random
import re
import textwrap
from collections import defaultdict

from exactness_traits import LISTED, LOOP, STACKED

_HEAD = """\
import contextlib
import types

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import lib
from lib import *

H, E, STEPS = 8, 4, 2
<top>


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / (1 + len(g)) ** 0.5


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g, torch.ones(())


def quantised(x):
    step = (x.detach().abs().amax() if len(x) else 1) / 7
    return x + ((x / step).round() * step - x).detach()


def call(m, x, rank):
    first = torch.randn(x.shape, generator=torch.Generator().manual_seed(rank))
    step, context = int(not torch.equal(x, first)), contextlib.nullcontext()
    <call>
    with context:
        y = m(x)
    return y.clone()


def extra(m):
    total = 0.0
    <extra>
    return total
"""

_LISTED = """

def experts_of(m):
    return [e for e in m.modules() if isinstance(e, Expert)]


class Teller(nn.Module):
    def __init__(self, shared, name):
        super().__init__()
        self.shared, self.name = shared, name

    def forward(self, h, i):
        setattr(self.shared, self.name, i + 1)
        return h


class Halving(nn.Module):
    def forward(self, level):
        return level.mul_(0.5).clone()


class Expert(nn.Module):
    def __init__(self, number, shared):
        super().__init__()
        self.number, self.shared, self.f = number, shared, nn.Linear(H, H)
        <init>

    def forward(self, x):
        <before>
        y = self.f(x).tanh()
        <after>
        return y


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.shared = nn.Linear(H, E), types.SimpleNamespace()
        <share>
        self.experts = nn.ModuleList(Expert(n, self.shared) for n in range(E))
        <built>

    <methods>

    def forward(self, x):
        w, idx = self.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        <start>
        <loop>
            rows, slot = torch.where(idx == i)
            if len(rows) == 0:
                continue
            h = x[rows].clone()
            <first>
            y = expert(h)
            <called>
            <second>
            <store>
            <last>
        <end>
        return out


class Block(Base):
    pass
    <overrides>
"""

_STACKED = """

class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.w = E, nn.Parameter(torch.randn(E, H, H) / 3)
        <init>

    def forward(self, x, idx, w):
        <before>
        out = torch.zeros_like(x)
        for e in range(self.num_experts):
            rows, slot = torch.where(idx == e)
            W = self.w[e]
            <each>
            out = out.index_add(0, rows, torch.tanh(x[rows] @ W) * w[rows, slot, None])
        <after>
        return out


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(H, E), Experts()
        <built>

    <methods>

    def forward(self, x):
        w, idx = self.gate(x).softmax(-1).topk(2)
        out = self.experts(x, idx, w)
        <end>
        return out
"""

_LOOPS = [
    "for i, expert in enumerate(self.experts):",
    "for i in range(E):\n    expert = self.experts[i]",
    "for i in idx.unique().tolist():\n    expert = self.experts[i]",
]
_STORES = [
    "out = out.index_add(0, rows, y * w[rows, slot, None])",
    "out = out + torch.zeros_like(x).index_copy(0, rows, y * w[rows, slot, None])",
]
_RISKY = [(kind, trait) for kind in (LISTED, LOOP, STACKED) for trait in kind[1]]
_HARMLESS = [(kind, trait) for kind in (LISTED, LOOP, STACKED) for trait in kind[0]]
EACH_TRAIT_ONCE = len(_RISKY) + len(_HARMLESS)


def draw(seed):
    """The source of a case, and whether it has only harmless traits.

    The first seeds have one trait each, so that no other hides it. Later ones mix them.
    """
    rng = random.Random(seed)
    is_harmless = seed >= len(_RISKY) if seed < EACH_TRAIT_ONCE else rng.random() < 0.4
    if seed < EACH_TRAIT_ONCE:
        kind, trait = [*_RISKY, *_HARMLESS][seed]
        traits = [trait]
    else:
        kind, trait = rng.choice(_HARMLESS if is_harmless else _RISKY)
        kinds = [STACKED] if kind is STACKED else [LISTED, LOOP]
        others = [other for each in kinds for other in each[0] if other is not trait]
        traits = [trait, *rng.sample(others, rng.randint(1, 3))]
        if not is_harmless and rng.random() < 0.2:
            traits.append(rng.choice(kind[1]))
        rng.shuffle(traits)
    holes = defaultdict(list, loop=[rng.choice(_LOOPS)], store=[rng.choice(_STORES)])
    is_large = rng.random() < 0.3 if seed >= EACH_TRAIT_ONCE else kind is STACKED
    holes["top"].append(f"ROWS = {(250, 320) if is_large else (12, 20)}")
    for number, each in enumerate(traits):
        for hole, lines in each.items():
            text = lines.replace("#", str(number))
            holes[hole].append(f"total = total + {text}" if hole == "extra" else text)
    # These choose the input and reshape the result, so they come last and only once.
    holes["first"].sort(key="h = x".__eq__)
    del holes["called"][1:]

    def filled(match):
        return "".join(textwrap.indent(text, match[1]) + "\n" for text in holes[match[2]])

    template = _HEAD + (_STACKED if kind is STACKED else _LISTED)
    return re.sub(r"(?m)^( *)<(\w+)>\n", filled, template), is_harmless
