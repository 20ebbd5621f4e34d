"""Rewritten source, trained in the ways that hang or go silently wrong elsewhere."""

import copy
import functools
import importlib.util
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from parity import (
    FIXTURES,
    assert_close,
    assert_matches_one_process,
    assert_same_gradients,
    loss_of,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import epweave

each_kind = pytest.mark.parametrize("kind", ["stacked", "listed"])


def load(path):
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def source(rewritten_fixtures):
    return rewritten_fixtures / "models.py"


def build(source, kind, **options):
    torch.manual_seed(0)
    return load(source).Model(kind, **options)


def ids(seed, rows=2):
    return torch.randint(32, (rows, 5 + seed % 3), generator=torch.Generator().manual_seed(seed))


def own_batch(model, rank):
    return model(ids(rank))


def first_batch_empty(model, rank):
    return model(ids(rank, rows=rank))


def starve_the_last_rank(model):
    for layer in model.layers:
        layer.moe.router.bias.data[:2] = 10
    return model


def _idle_and_empty(source, kind):
    for run in (own_batch, first_batch_empty):
        assert_matches_one_process(build(source, kind), run)
        model, _ = assert_matches_one_process(starve_the_last_rank(build(source, kind)), run)
    if dist.get_rank() == dist.get_world_size() - 1:
        idle = [parameter.grad for parameter in model.layers[0].moe.experts.parameters()]
        assert idle
        assert all(grad is None or not grad.to_local().any() for grad in idle)


@each_kind
def test_a_rank_without_tokens_or_without_a_batch(any_ranks, source, kind):
    any_ranks.run(_idle_and_empty, source, kind)


def _frozen(source, kind):
    for frozen in (
        lambda name: "experts" in name,
        lambda name: "experts" not in name,
        lambda name: "layers.1.moe.router" not in name,
        lambda name: "layers.0.moe.experts.0" not in name and "experts.bias" not in name,
    ):
        for run in (own_batch, first_batch_empty):
            model = build(source, kind)
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(not frozen(name))
            assert_matches_one_process(model, run)


@each_kind
def test_frozen_parts(two_ranks, source, kind):
    two_ranks.run(_frozen, source, kind)


def _only_the_aux_loss(source, kind):
    model, _ = assert_matches_one_process(
        build(source, kind), lambda model, rank: first_batch_empty(model, rank)[1]
    )
    assert all(parameter.grad is None for parameter in model.layers[1].moe.experts.parameters())


@each_kind
def test_experts_that_do_not_reach_the_loss_have_no_gradient(two_ranks, source, kind):
    two_ranks.run(_only_the_aux_loss, source, kind)


def _checkpointed(source, kind, mode):
    options = {"use_reentrant": mode == "reentrant"}
    if mode == "selective":
        saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)

    def parallelize(model):
        for layer in epweave.parallelize(model).layers:
            layer.forward = functools.partial(checkpoint, layer.forward, **options)

    for run in (own_batch, first_batch_empty):
        for model in (build(source, kind), starve_the_last_rank(build(source, kind))):
            assert_matches_one_process(model, run, parallelize=parallelize)


@each_kind
@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant", "selective"])
def test_activation_checkpointing(two_ranks, source, kind, mode):
    two_ranks.run(_checkpointed, source, kind, mode)


def _only_the_router_trains(source, kind):
    def run(moe, rank):
        x = torch.ones(3 * rank, 16).cumsum(1).sin()
        return checkpoint(moe, x, use_reentrant=False)[0]

    moe = build(source, kind).layers[0].moe
    moe.experts.requires_grad_(False)
    assert_matches_one_process(moe, run)


@each_kind
def test_checkpointing_when_only_the_router_trains(two_ranks, source, kind):
    two_ranks.run(_only_the_router_trains, source, kind)


def _autocast(source, kind):
    def run(model, rank):
        with torch.autocast("cpu", torch.bfloat16):
            return first_batch_empty(model, rank)

    assert_matches_one_process(build(source, kind, layers=1), run, tolerance=2e-2)
    assert_matches_one_process(build(source, kind, layers=1).bfloat16(), own_batch, tolerance=2e-2)


@each_kind
def test_bf16_with_fp32_routing_weights(two_ranks, source, kind):
    two_ranks.run(_autocast, source, kind)


def _accumulate(source, kind, reduce_each_time):
    model = build(source, kind)
    reference = copy.deepcopy(model)
    for seed in range(6):
        (loss_of(reference(ids(seed))) / 2).backward()
    epweave.parallelize(model)
    for seed in range(dist.get_rank(), 6, 2):
        loss_of(model(ids(seed))).backward()
        if reduce_each_time:
            epweave.reduce_gradients(model)
    epweave.reduce_gradients(model)
    assert_same_gradients(model, reference)


@each_kind
@pytest.mark.parametrize("reduce_each_time", [False, True])
def test_gradient_accumulation(two_ranks, source, kind, reduce_each_time):
    two_ranks.run(_accumulate, source, kind, reduce_each_time)


def _adamw(source, kind):
    model = starve_the_last_rank(build(source, kind))
    reference = copy.deepcopy(model)
    # Made before parallelize, which must not leave it holding the wrong parameters.
    optimizers = [torch.optim.AdamW(m.parameters(), lr=1e-2) for m in (model, reference)]
    epweave.parallelize(model)
    for step in range(8):
        expected = [loss_of(reference(ids(2 * step + rank))) for rank in range(2)]
        (sum(expected) / 2).backward()
        loss = loss_of(model(ids(2 * step + dist.get_rank())))
        loss.backward()
        epweave.reduce_gradients(model)
        assert_close(loss, expected[dist.get_rank()], f"loss {step}", 1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)


@each_kind
def test_adamw_tracks_one_process(two_ranks, source, kind):
    two_ranks.run(_adamw, source, kind)


def _compiled(source, kind, backend):
    def parallelize(model):
        epweave.parallelize(model).compile(backend=backend)

    torch.compiler.reset()
    assert_matches_one_process(build(source, kind, layers=1), own_batch, parallelize=parallelize)


@each_kind
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_equals_eager(two_ranks, source, kind, backend):
    two_ranks.run(_compiled, source, kind, backend, seconds=600)


def _graph_breaks(path, kind):
    torch.compiler.reset()
    return torch._dynamo.explain(build(path, kind, layers=1))(ids(0)).graph_break_count


@each_kind
def test_the_toggle_adds_no_graph_break_when_off(source, kind):
    assert _graph_breaks(source, kind) == _graph_breaks(FIXTURES / "models.py", kind)


def _skips_layers(source, kind):
    model = build(source, kind, layers=3)
    reference = copy.deepcopy(model)
    epweave.parallelize(model)
    for each in (model, reference):
        each.layers[0 if dist.get_rank() == 0 else 2].forward = lambda x: (x, 0)
    with torch.no_grad():
        for seed in range(2):
            assert_close(model(ids(seed))[0], reference(ids(seed))[0], "logits")
    with pytest.raises(epweave.ExpertParallelError, match=r"out of step.*layers\.0\.moe"):
        model(ids(0))


@each_kind
def test_a_block_that_only_some_ranks_enter(two_ranks, source, kind):
    two_ranks.run(_skips_layers, source, kind)


def _absent_rank(source, kind):
    model = epweave.parallelize(build(source, kind), timeout=timedelta(seconds=2))
    if dist.get_rank() == 0:
        with pytest.raises(epweave.ExpertParallelError, match=r"timed out .*MoE \(layers\.0\.moe"):
            model(ids(0))
    dist.barrier()


def test_a_rank_that_never_joins_gives_a_timeout_naming_the_block(two_ranks, source):
    two_ranks.run(_absent_rank, source, "stacked")


def _stale(path):
    with pytest.raises(epweave.ExpertParallelError, match=r"ListedMoE: .*not current.*rewrite"):
        epweave.parallelize(build(path, "listed"))


def test_an_edit_that_the_wrapper_lacks_is_refused(two_ranks, source, tmp_path):
    before, _, after = source.read_text().partition("class ListedMoE")
    stale = tmp_path / "models.py"
    stale.write_text(before + "class ListedMoE" + after.replace("topk(2)", "topk(3)", 1))
    two_ranks.run(_stale, stale)


def _matches(path, kind):
    assert_matches_one_process(build(path, kind), first_batch_empty)


@each_kind
def test_source_rewritten_in_format_1_still_runs(two_ranks, kind):
    two_ranks.run(_matches, FIXTURES / "format_1/models.py", kind)
