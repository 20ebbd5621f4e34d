"""`epweave.fully_shard`: FSDP2 on the dense layers, and on the experts over their replicas."""

import copy
import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from meshes import (
    assert_gradients,
    assert_state,
    assert_trains_like_one_process,
    batch,
    mesh_of,
    shard_dense_layers,
    simple,
    styled,
)
from parity import assert_close
from test_shard_state import by_module, initialized, other_weights, pickled, unpickled
from test_training import each_kind, starve_the_last_rank
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.utils.checkpoint import checkpoint
from training_loops import mean_loss, own_loss, quiet, refused, train

import epweave


def sharded(model, ep_size=2, **options):
    return epweave.fully_shard(epweave.parallelize(model, ep_size), **options)


def sharded_pair(folder, kind, ep_size=2, **options):
    reference = simple(folder, kind, **options)
    return sharded(copy.deepcopy(reference), ep_size), reference


@quiet()
def _a_quarter_each(folder, kind):
    model, reference = sharded_pair(folder, kind, experts=8, layers=1)
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert 4 * held == sum(parameter.numel() for parameter in reference.parameters())
    for each, loss in ((model, own_loss), (reference, mean_loss)):
        loss(each).backward()
    assert_gradients(model, reference)
    if kind == "stacked":
        with refused(match="holds none of its experts"):
            sharded(simple(folder, kind, experts=3), 4)
    for ep_size, experts in ((2, 5), (1, 3), (4, 3 if kind == "listed" else 4)):
        distribute = functools.partial(sharded, ep_size=ep_size)
        assert_trains_like_one_process(simple(folder, kind, experts=experts, layers=1), distribute)


@each_kind
def test_each_rank_holds_a_quarter_and_matches_one_process(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_a_quarter_each, rewritten_fixtures, kind)


@quiet()
def _idle(folder, kind):
    def checkpointed(model, reentrant):
        for layer in epweave.parallelize(model, 2).layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
        return epweave.fully_shard(model)

    def few_tokens(model, number):  # The replicas use different experts, and rank 0 has no token.
        return model(batch(number)[:1, : min(number, 1)])

    assert_trains_like_one_process(simple(folder, kind), sharded, run=few_tokens)
    for reentrant in (False, True):
        distribute = functools.partial(checkpointed, reentrant=reentrant)
        assert_trains_like_one_process(starve_the_last_rank(simple(folder, kind)), distribute)

    reference = starve_the_last_rank(simple(folder, kind))
    model = sharded(copy.deepcopy(reference))
    sum(mean_loss(reference, step) for step in range(3)).backward()
    model.set_requires_gradient_sync(False)
    own_loss(model, 0).backward()
    model.set_requires_gradient_sync(True)
    with epweave.no_sync(model):
        own_loss(model, 1).backward()
    own_loss(model, 2).backward()
    assert_gradients(model, reference)


@each_kind
def test_idle_replicas_checkpointing_and_accumulation(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_idle, rewritten_fixtures, kind)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, foreach=True)


@quiet()
def _resume(folder, kind, saved):
    reference = simple(folder, kind, experts=5, layers=1)
    followed = adamw(reference)
    layouts = [sharded, functools.partial(epweave.parallelize, ep_size=4), sharded]
    layouts.append(functools.partial(sharded, ep_size=1))
    for step, distribute in enumerate(layouts):
        model = distribute((other_weights if step else simple)(folder, kind, experts=5, layers=1))
        optimizer = adamw(model)
        state = {"state": epweave.TrainingState(model, optimizer)}
        if step:
            dcp.load(state, checkpoint_id=saved / str(step - 1))
        train(model, optimizer, 2, before_step=lambda m=model: epweave.clip_grad_norm_(m, 0.1))
        clip = functools.partial(torch.nn.utils.clip_grad_norm_, list(reference.parameters()), 0.1)
        train(reference, followed, 2, mean_loss, clip)
        with torch.no_grad():  # This leaves the outermost unit gathered.
            own_loss(model)
        dcp.save(state, checkpoint_id=saved / str(step))
        assert_state(model, reference, 1e-4)


@each_kind
def test_a_run_resumes_on_another_layout(four_ranks, rewritten_fixtures, kind, tmp_path):
    four_ranks.run(_resume, rewritten_fixtures, kind, tmp_path)


def _state(folder, kind, saved):
    model, _ = sharded_pair(folder, kind, experts=5)
    reference = other_weights(folder, kind, experts=5)
    with quiet():
        model.load_state_dict(reference.state_dict())
        assert_state(model, reference)
        epweave.save_pretrained(model, saved)
        build = functools.partial(simple, folder, kind, experts=5)
        assert_state(epweave.from_pretrained(build, saved, progress=False), reference)

        plain = initialized(folder, kind, 1, by_module)
        expected = build()
        expected.load_state_dict(plain.state_dict())
        assert_state(initialized(folder, kind, 2, by_module, shard=epweave.fully_shard), expected)

    # FSDP2's own tensors need every rank. The experts' do not.
    if dist.get_rank() == 1:
        experts = {key: value for key, value in model.state_dict().items() if ".experts." in key}
        for key, value in unpickled(pickled(experts)).items():
            assert value.equal(reference.state_dict()[key])
    dist.barrier()


@each_kind
def test_whole_state_in_and_out(four_ranks, rewritten_fixtures, kind, tmp_path):
    four_ranks.run(_state, rewritten_fixtures, kind, tmp_path)


@quiet()
def _policies(folder, kind):
    reference = simple(folder, kind, layers=1)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(copy.deepcopy(reference), mp_policy=policy, offload_policy=OffloadPolicy())
    losses = mean_loss(reference.bfloat16()), own_loss(model)
    sum(losses).backward()
    assert {parameter.grad.dtype for parameter in epweave.expert_parameters(model)} == {torch.float}
    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1).float()
    assert_close(epweave.clip_grad_norm_(model, 1), expected, "norm", 2e-2)

    with refused(match="FSDP2 has been applied to it already"):
        epweave.fully_shard(model)
    with refused(match="FSDP2 gathers weights in each pass"), epweave.join(model):
        pass
    with refused(match="it is not parallel"):
        epweave.fully_shard(reference)


@each_kind
def test_mixed_precision_reaches_the_experts(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_policies, rewritten_fixtures, kind)


@quiet()
def _meshes(folder, kind):
    def with_tensor_parallelism(model, mesh):
        shard_dense_layers(epweave.parallelize(model, 2, mesh=mesh), mesh["tp"])
        return epweave.fully_shard(model)

    for mesh in (mesh_of(dp=2, tp=2), mesh_of(dp=1, cp=2, tp=2)):
        distribute = functools.partial(with_tensor_parallelism, mesh=mesh)
        own = dist.get_rank() // 2
        assert_trains_like_one_process(styled(folder, kind, layers=1), distribute, 2, own)

    def hybrid(model):
        mesh = mesh_of(dp_replicate=2, dp_shard=2)
        epweave.fully_shard(epweave.parallelize(model, 2, mesh=mesh))
        assert model.head.weight.device_mesh.shape == (2, 2)
        return model

    assert_trains_like_one_process(simple(folder, kind, layers=1), hybrid)


@each_kind
def test_with_tensor_parallelism_and_hybrid_sharding(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_meshes, rewritten_fixtures, kind)
