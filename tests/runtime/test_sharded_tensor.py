"""Random operations on experts' parameters and gradients give what they give on plain ones."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from meshes import plan_for, simple
from parity import whole
from training_loops import mean_loss, own_loss

import epweave


def axis(t, r):
    return r.randrange(t.dim())


def some_slice(t, r):
    starts = [r.randrange(length) for length in t.shape]
    return tuple(
        slice(a, r.randint(a + 1, n), r.randint(1, 2)) for a, n in zip(starts, t.shape, strict=True)
    )


def plain(t, r):
    """An operand that broadcasts to `t`."""
    shape = [r.choice([1, length, length]) for length in t.shape][r.randrange(t.dim() + 1) :]
    return torch.randn(shape, generator=torch.Generator().manual_seed(r.randrange(1000)))


def indices(t, r):
    return torch.tensor(r.sample(range(len(t)), r.randint(1, len(t))))


# Each takes a tensor, another of its shape, and a source of random choices.
VIEWS = [
    lambda t, u, r: t[some_slice(t, r)],
    lambda t, u, r: t.select(0, r.randrange(len(t))),
    lambda t, u, r: t.transpose(axis(t, r), axis(t, r)),
    lambda t, u, r: t.unsqueeze(axis(t, r)),
    lambda t, u, r: t.chunk(2, axis(t, r))[-1],
    lambda t, u, r: t.unbind(axis(t, r))[0],
    lambda t, u, r: t.flatten(),
    lambda t, u, r: t.reshape(-1, t.shape[-1]),
    lambda t, u, r: t.diagonal() if t.dim() > 1 else t,
    lambda t, u, r: t.detach(),
    lambda t, u, r: t.data,
]
READS = [
    lambda t, u, r: t + u,
    lambda t, u, r: t * plain(t, r),
    lambda t, u, r: plain(t, r) - t,
    lambda t, u, r: torch.where(t > 0, t, u),
    lambda t, u, r: torch.addcmul(t, t, u, value=0.5).tanh(),
    lambda t, u, r: t.clone(),
    lambda t, u, r: t.double().float(),
    lambda t, u, r: t.contiguous(),
    lambda t, u, r: copy.deepcopy(t.detach()),
    lambda t, u, r: torch.ones_like(t),
    lambda t, u, r: t.new_ones(t.shape),
    lambda t, u, r: torch.randn_like(t),
    lambda t, u, r: F.dropout(t.contiguous(), 0.5),
    lambda t, u, r: t.expand(2, *t.shape) * 2,
    lambda t, u, r: r.choice([torch.sum, torch.mean, torch.max, torch.min, torch.norm])(t),
    lambda t, u, r: r.choice([torch.sum, torch.amax, torch.logsumexp])(t, axis(t, r)),
    lambda t, u, r: t.mean(axis(t, r), keepdim=True),
    lambda t, u, r: t.norm(r.choice([0, 1, 3, torch.inf])),
    lambda t, u, r: t.var(axis(t, r), correction=0),
    lambda t, u, r: t.max(axis(t, r)).values,
    lambda t, u, r: t.median(),
    lambda t, u, r: (t > 0.1).sum().float(),
    lambda t, u, r: torch.stack([(t > 9).any(), t.isfinite().all(), (t > 0).all()]).float(),
    lambda t, u, r: t.softmax(axis(t, r)),
    lambda t, u, r: t.cumsum(axis(t, r)),
    lambda t, u, r: t.sort(axis(t, r)).values,
    lambda t, u, r: t.flip(axis(t, r)).roll(1, axis(t, r)),
    lambda t, u, r: t[indices(t, r)],
    lambda t, u, r: t[t > 0].sum(),
    lambda t, u, r: torch.cat([t, u], axis(t, r)),
    lambda t, u, r: torch.stack([t, u]),
    lambda t, u, r: t @ (u.mT if u.dim() > 1 else u),
    lambda t, u, r: torch.einsum("...i,...i->...", t, u),
    lambda t, u, r: F.normalize(t + 2, dim=axis(t, r)),
    lambda t, u, r: F.pad(t, (1, 1)),
    lambda t, u, r: torch.tensor(t.tolist()),
    lambda t, u, r: torch.tensor(t.detach().numpy()),
    lambda t, u, r: torch.zeros(t.shape).copy_(t),
    lambda t, u, r: torch.tensor(float(torch.equal(t, u)) + 2 * torch.allclose(t, t)),
    lambda t, u, r: torch.stack(torch._foreach_norm([t, u, torch.ones(3)])),
    lambda t, u, r: torch._foreach_mul([t, u], [u, t])[1],
]
WRITES = [
    lambda t, u, r: t.mul_(0.5),
    lambda t, u, r: t.add_(u.clone(), alpha=0.1),
    lambda t, u, r: t.sub_(plain(t, r)),
    lambda t, u, r: t.clamp_(-0.3, 0.3),
    lambda t, u, r: t.copy_(u.clone()),
    lambda t, u, r: t.copy_(plain(t, r)),
    lambda t, u, r: t.fill_(r.random()),
    lambda t, u, r: t.normal_(),
    lambda t, u, r: t.masked_fill_(u < 0, 0.25),
    lambda t, u, r: t.div_(t.norm() + 1),
    lambda t, u, r: t.index_fill_(0, indices(t, r), 0.5),
    lambda t, u, r: t.cumsum_(axis(t, r)).tanh_(),
    lambda t, u, r: torch.add(u.clone(), 1, out=t),
    lambda t, u, r: t.__setitem__(some_slice(t, r), 0.125) or t,
    lambda t, u, r: t.__setitem__(indices(t, r), -0.5) or t,
    lambda t, u, r: (torch._foreach_lerp_([t], [u.clone()], 0.25), t)[1],
]


def program(model, seed, *, alone):
    """Yields each result. A rank that is alone may not write, since the ranks would part."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    parameters = list(model.layers[0].moe.experts.parameters())
    pool = [t for p in r.sample(parameters, 2) for t in (p, p.grad) if t is not None]
    for _ in range(10):
        t = r.choice(pool[-3:] if r.random() < 0.6 else pool)
        u = r.choice([other for other in pool if other.shape == t.shape])
        kinds = [VIEWS, READS, READS] if alone else [VIEWS, READS, WRITES]
        result = r.choice(r.choice(kinds))(t, u, r)
        pool += [result] if result.dim() and 0 < result.numel() < 1 << 14 else []
        yield result
    yield from pool  # Writes have reached the tensors that share memory, and no other.


@torch.no_grad()
def _compare(model, reference, seed, alone):
    expected = [each.clone() for each in program(reference, seed, alone=alone)]
    for step, actual in enumerate(program(model, seed, alone=alone)):
        where = f"seed {seed}, step {step}"
        torch.testing.assert_close(
            whole(actual), expected[step], rtol=1e-4, atol=1e-4, msg=lambda m, w=where: f"{w}: {m}"
        )


def _draws(folder, kind, seeds, alone):
    reference = simple(folder, kind, layers=1)
    plan = plan_for(reference, [[0, 1, 4], [2, 3, 5]], dp_size=dist.get_world_size())
    model = epweave.parallelize(copy.deepcopy(reference), plan=plan)
    start = copy.deepcopy(reference.state_dict())
    for seed in seeds:
        for each, loss in ((model, own_loss), (reference, mean_loss)):
            each.load_state_dict(start)
            each.zero_grad()
            loss(each).backward()
        # To the bit, so that a comparison such as `t > 0.1` cannot go by rounding.
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            if theirs.grad is not None:
                theirs.grad.copy_(ours.grad)
        if not alone or dist.get_rank() == seed % dist.get_world_size():
            _compare(model, reference, seed, alone)
        dist.barrier()


@pytest.mark.parametrize("kind", ["stacked", "listed"])
@pytest.mark.parametrize("alone", [False, True], ids=["all ranks", "one rank"])
def test_random_operations(two_ranks, rewritten_fixtures, kind, alone):
    two_ranks.run(_draws, rewritten_fixtures, kind, range(12 if alone else 60), alone)


@pytest.mark.parametrize("kind", ["stacked", "listed"])
@pytest.mark.parametrize("alone", [False, True], ids=["all ranks", "one rank"])
def test_random_operations_with_replicas(four_ranks, rewritten_fixtures, kind, alone):
    four_ranks.run(_draws, rewritten_fixtures, kind, range(200, 204 if alone else 220), alone)
