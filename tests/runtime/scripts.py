"""Runs a data-parallel script twice on the same ranks, with the line and without it.

What it returns is compared. `run.model()` is the script's model, with or without the line, and
`run.wrapped()` the same inside DDP.
"""

import copy
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from meshes import plan_for, simple
from parity import assert_close, loss_of, whole
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

import epweave


@dataclasses.dataclass
class Run:
    plain: Any
    line: Any
    wrap: Any
    path: Path

    def model(self):
        return self.line(self.plain())

    def wrapped(self):
        return self.wrap(self.model())


def rank():
    return dist.get_rank()


def batch(step, number=None):
    seed = 100 * step + (rank() if number is None else number)
    return torch.randint(32, (6, 8), generator=torch.Generator().manual_seed(seed))


def loss(model, step=0):
    return loss_of(model(batch(step))) / 10


def train(model, optimizer, steps=range(2), before_step=lambda: None, extra=lambda: 0):
    for step in steps:
        (loss(model, step) + extra()).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, **options)


def inner(model):
    return getattr(model, "module", model)


def experts(model):
    return [p for name, p in model.named_parameters() if ".experts." in name]


def weights(model):
    return inner(model).state_dict()


def _plain_values(result):
    def plain(leaf):
        return whole(leaf).detach().clone() if torch.is_tensor(leaf) else leaf

    return pytree.tree_flatten_with_path(pytree.tree_map(plain, result))[0]


def _scattered(model):
    """As after `rebalance`: no rank's experts are neighbours."""
    plan = plan_for(model, [[0, 2], [1, 3]], dp_size=dist.get_world_size())
    return epweave.parallelize(model, plan=plan)


def _no_change(*_):
    pass


def _gathered(model):
    for name, module in model.named_modules():
        if name.endswith((".experts", ".experts.0")):
            module.register_forward_pre_hook(_no_change)
    return epweave.parallelize(model, ep_size=2)


LINES = {
    "gathered": (_gathered, DistributedDataParallel),
    "even": (functools.partial(epweave.parallelize, ep_size=2), DistributedDataParallel),
    "scattered": (_scattered, DistributedDataParallel),
    "fsdp": (functools.partial(epweave.parallelize, ep_size=2), epweave.fully_shard),
}


def compare(folder, function, lines, temporary):
    for kind in ("stacked", "listed"):
        plain = functools.partial(copy.deepcopy, simple(folder, kind, experts=4, layers=1))
        found = {}
        for name in ("without", *lines):
            line, wrap = LINES.get(name, (lambda model: model, DistributedDataParallel))
            found[name] = _plain_values(function(Run(plain, line, wrap, temporary / (kind + name))))
            dist.barrier()
            for (path, actual), (_, expected) in zip(found[name], found["without"], strict=True):
                where = f"{kind}, {name}, {pytree.keystr(path)}"
                if torch.is_tensor(expected):
                    assert_close(actual, expected, where, 1e-4)
                else:
                    assert actual == expected, where
