"""DDP, FSDP2, optimizers and adapters around a parallel model."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from meshes import (
    assert_gradients,
    assert_state,
    assert_trains_like_one_process,
    batch,
    mesh_of,
    simple,
    styled,
)
from parity import loss_of
from test_training import each_kind, starve_the_last_rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import epweave

refused = functools.partial(pytest.raises, epweave.ExpertParallelError)


def _ddp(folder, kind):
    def around_the_model(model):
        return DistributedDataParallel(epweave.parallelize(model, 2))

    def around_a_parent(parent):
        epweave.parallelize(parent[0], 2)
        return DistributedDataParallel(parent, gradient_as_bucket_view=True)

    assert_trains_like_one_process(simple(folder, kind, experts=5), around_the_model)
    assert_trains_like_one_process(starve_the_last_rank(simple(folder, kind)), around_the_model)
    assert_trains_like_one_process(nn.Sequential(simple(folder, kind)), around_a_parent)


@each_kind
def test_plain_ddp_also_around_a_parent(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_ddp, rewritten_fixtures, kind)


def _ddp_accumulates(folder, kind):
    model = simple(folder, kind)
    reference = copy.deepcopy(model)
    (sum(loss_of(reference(batch(seed))) for seed in range(4)) / 2).backward()
    wrapped = DistributedDataParallel(epweave.parallelize(model))
    with wrapped.no_sync():
        loss_of(wrapped(batch(dist.get_rank()))).backward()
    loss_of(wrapped(batch(2 + dist.get_rank()))).backward()
    epweave.reduce_gradients(wrapped)
    assert_gradients(model, reference)


@each_kind
def test_accumulation_under_ddp(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_ddp_accumulates, rewritten_fixtures, kind)


def _fsdp(folder, kind):
    def distribute(model, documented, mesh):
        epweave.parallelize(model, 2)
        experts = epweave.expert_parameters(model)
        for part in (*model.layers, model):
            fully_shard(part, mesh=mesh, ignored_params=experts if documented else None)
        for parameter in model.parameters():
            assert isinstance(parameter, DTensor) != (parameter in experts)
        return model

    world = dist.get_world_size()
    flat, hybrid = mesh_of(dp=world), mesh_of(dp_replicate=world // 2, dp_shard=2)
    for documented, mesh in ((True, flat if world == 2 else hybrid), (False, flat)):
        options = {"documented": documented, "mesh": mesh}
        model = simple(folder, kind, experts=5, layers=1)
        assert_trains_like_one_process(model, functools.partial(distribute, **options))


@each_kind
def test_fsdp2_shards_only_the_dense_part(any_ranks, rewritten_fixtures, kind):
    any_ranks.run(_fsdp, rewritten_fixtures, kind)


def _wrong_order(folder, kind):
    wrapped = DistributedDataParallel(simple(folder, kind))
    with refused(match="wrapped in DistributedDataParallel first"):
        epweave.parallelize(wrapped)
    epweave.parallelize(wrapped.module)
    with refused(match="wrapped in DistributedDataParallel first"):
        wrapped(batch(0))
    with refused(match="DTensor.*Call parallelize before"):
        epweave.parallelize(fully_shard(simple(folder, kind), mesh=mesh_of(dp=2)))

    on_cpu = functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    with refused(match="FSDP1 and epweave .* epweave.fully_shard"):
        epweave.parallelize(on_cpu(simple(folder, kind)))
    with refused(match="FSDP1 and epweave .* epweave.fully_shard"):
        on_cpu(epweave.parallelize(simple(folder, kind)))
    dist.barrier()

    model = epweave.parallelize(simple(folder, kind))
    model.head = nn.Linear(16, 32)
    model.head.bias.data += dist.get_rank()
    nn.init.zeros_(model.head.weight)
    with refused(match=r"`head\.bias`: its weight differs between the ranks"):
        torch.optim.SGD(model.parameters()).step()


@each_kind
def test_wrapping_that_would_mix_experts_is_refused(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_wrong_order, rewritten_fixtures, kind)


def _optimizers(folder, kind):
    for implementation in ("foreach", "fused"):
        for fsdp in (False, True):
            model = styled(folder, kind, layers=1)
            reference = copy.deepcopy(model)
            experts = epweave.expert_parameters(epweave.parallelize(model))
            groups = model.parameters()
            if fsdp:
                fully_shard(model, mesh=mesh_of(dp=2), ignored_params=experts)
                groups = [
                    {"params": [p for p in model.parameters() if (p in experts) == is_expert]}
                    for is_expert in (False, True)
                ]
            settings = {"lr": 1e-2, "eps": 1e-4, implementation: True}
            optimizers = [
                torch.optim.AdamW(p, **settings) for p in (groups, reference.parameters())
            ]
            for step in range(3):
                (sum(loss_of(reference(batch(2 * step + r))) for r in range(2)) / 2).backward()
                loss_of(model(batch(2 * step + dist.get_rank()))).backward()
                epweave.reduce_gradients(model)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert_state(model, reference, 1e-4)


@each_kind
def test_foreach_and_fused_adamw(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_optimizers, rewritten_fixtures, kind)


def _norms(folder):
    model = simple(folder, "listed", experts=3)
    reference = copy.deepcopy(model)
    (sum(loss_of(reference(batch(seed))) for seed in range(4)) / 4).backward()
    loss_of(epweave.parallelize(model)(batch(dist.get_rank()))).backward()
    epweave.reduce_gradients(model)
    norms = [epweave.clip_grad_norm_(model, 1e9, order) for order in (1, 3)]
    expected = [nn.utils.clip_grad_norm_(reference.parameters(), 1e9, order) for order in (1, 3)]
    torch.testing.assert_close(norms, expected)
    assert_gradients(model, reference)
    if dist.get_rank() == 1:
        next(model.layers[0].moe.experts[1].parameters()).grad.to_local().fill_(torch.nan)
    assert epweave.clip_grad_norm_(model, 1, torch.inf).isnan()
    return [norm.item() for norm in norms]


def test_every_rank_gets_the_same_norm(four_ranks, rewritten_fixtures):
    first, *others = four_ranks.run(_norms, rewritten_fixtures)
    assert others == [first] * 3


def _gradient_that_is_a_view(folder):
    model = simple(folder, "stacked", layers=1)
    reference = copy.deepcopy(model)
    for each in (epweave.parallelize(model), reference):
        up = each.layers[0].moe.experts.up
        up.grad = up.detach().mT.contiguous().mT
    expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    torch.testing.assert_close(epweave.clip_grad_norm_(model, 0.1), expected)
    assert_gradients(model, reference)


def test_a_gradient_that_is_a_view_is_clipped_once(two_ranks, rewritten_fixtures):
    two_ranks.run(_gradient_that_is_a_view, rewritten_fixtures)


def _hard_steps(folder, kind):
    def checkpointed(model):
        for layer in epweave.parallelize(model).layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        return model

    def sharded(model):
        for part in (*checkpointed(model).layers, model):
            fully_shard(part, mesh=mesh_of(dp=2))
        return model

    assert_trains_like_one_process(
        starve_the_last_rank(styled(folder, kind)),
        lambda model: DistributedDataParallel(checkpointed(model), find_unused_parameters=True),
        run=lambda model, number: model(batch(number, rows=number)),
    )
    assert_trains_like_one_process(
        starve_the_last_rank(styled(folder, kind)),
        sharded,
        run=lambda model, number: model(batch(number)) * number,
    )

    model = simple(folder, kind, layers=1)
    reference = copy.deepcopy(model)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(epweave.parallelize(model), mesh=mesh_of(dp=2), mp_policy=policy)
    with torch.autocast("cpu", torch.bfloat16):
        expected = sum(loss_of(reference(batch(seed))) for seed in range(2)) / 2
        loss = loss_of(model(batch(dist.get_rank())))
    (expected + loss).backward()
    epweave.reduce_gradients(model)
    expected = nn.utils.clip_grad_norm_(reference.parameters(), 1)
    torch.testing.assert_close(epweave.clip_grad_norm_(model, 1), expected, rtol=2e-2, atol=0)


@each_kind
def test_wrappers_with_idle_ranks_checkpointing_and_bf16(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_hard_steps, rewritten_fixtures, kind)
