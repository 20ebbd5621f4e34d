"""The scheduled executor against one process, in outputs and every gradient."""

import copy
import functools
import gc
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from parity import (
    Unnoticed,
    assert_close,
    assert_matches_one_process,
    assert_same_gradients,
    loss_of,
    tokens,
)
from test_contract import CASES, build, different_batches, first_batch_empty, loops
from test_training import build as build_model
from test_training import first_batch_empty as first_ids_empty
from test_training import ids, own_batch, starve_the_last_rank
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import epweave
from epweave._ranks.layout import world_layout
from epweave._ranks.placement import Placement
from epweave._setup import parallelize as _parallelize

scheduled = functools.partial(epweave.parallelize, executor="scheduled")
matches = functools.partial(assert_matches_one_process, parallelize=scheduled)
ONE_OF_EACH = [
    "Plain",
    "Offsets",
    "ExpertMajor",
    "SoftMixture",
    "Loop",
    "Uneven",
    "DiscardsOutputs",
]
each_kind = pytest.mark.parametrize("kind", ["stacked", "listed"])


@pytest.fixture
def source(repository):
    return repository / "fixtures/runtime/format_1/models.py"


def lopsided(model):
    """Rank 0 has no expert, rank 1 has one, and the rest are dealt out in turn."""

    def place(found, size):
        count = sum(found.weights.runs)
        return Placement(tuple(1 if e == 2 else 2 + e % 2 for e in range(count)), size)

    return _parallelize.apply(model, world_layout(None, None), place, "scheduled")


def _every_call(case):
    if dist.get_world_size() == 4:
        matches(build(case), first_batch_empty, parallelize=lopsided)
        return
    matches(build(case, count=5), different_batches)
    with torch.inference_mode():
        matches(build(case), first_batch_empty)


@pytest.mark.parametrize(
    ("size", "case"), [*((2, c) for c in CASES), *((4, c) for c in ONE_OF_EACH)]
)
def test_every_way_of_calling_experts(groups, size, case):
    groups[size].run(_every_call, case)


def _idle(source, kind):
    for ep_size in (None, 1) if dist.get_world_size() == 2 else (2, None):
        parallelize = functools.partial(scheduled, ep_size=ep_size)
        model = starve_the_last_rank(build_model(source, kind, experts=7))
        matches(model, own_batch, parallelize=parallelize)
        matches(build_model(source, kind, experts=7), first_ids_empty, parallelize=parallelize)
    matches(build_model(source, kind), lambda model, rank: own_batch(model, rank)[1])


@each_kind
@pytest.mark.parametrize("size", [2, 4])
def test_idle_and_uneven_experts(groups, size, source, kind):
    groups[size].run(_idle, source, kind)


def _frozen(source, kind):
    for trained in ("experts", "router", "layers.1.moe.router", "layers.0.moe.experts"):
        model = build_model(source, kind)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        matches(model, first_ids_empty)


def _checkpointed(source, kind):
    saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    selective = functools.partial(create_selective_checkpoint_contexts, saved)
    for options in ({"use_reentrant": True}, {}, {"context_fn": selective}):

        def parallelize(model, options=options):
            for layer in scheduled(model).layers:
                options = {"use_reentrant": False} | options
                layer.forward = functools.partial(checkpoint, layer.forward, **options)

        matches(build_model(source, kind), first_ids_empty, parallelize=parallelize)
        matches(starve_the_last_rank(build_model(source, kind)), own_batch, parallelize=parallelize)


def _autocast(source, kind):
    def run(model, rank):
        with torch.autocast("cpu", torch.bfloat16):
            return own_batch(model, rank)

    matches(build_model(source, kind, layers=1), run, tolerance=2e-2)


def _backward_in_other_ways(source, kind):
    """For one weight only, which skips some steps, and then twice over a graph that was kept."""
    model = build_model(source, kind)
    reference = copy.deepcopy(model)
    for rank in range(2):
        loss_of(own_batch(reference, rank)).backward()
    loss = loss_of(own_batch(scheduled(model), dist.get_rank()))
    weight = [*model.layers[1].moe.experts.parameters()][-1]
    (alone,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert all(parameter.grad is None for parameter in model.parameters())
    loss.backward(retain_graph=True)
    assert torch.equal(alone, weight.grad)
    loss.backward()
    epweave.reduce_gradients(model)
    assert_same_gradients(model, reference)


def _serves_a_block_that_it_skips(source, kind):
    model = build_model(source, kind, layers=3)
    reference = copy.deepcopy(model)
    for each in (scheduled(model), reference):
        each.layers[2 * dist.get_rank()].forward = lambda x: (x, 0)
    with torch.no_grad():
        for seed in range(2):
            assert_close(model(ids(seed))[0], reference(ids(seed))[0], "logits")


def _keeps_no_activations(source, kind):
    model = scheduled(build_model(source, kind, layers=1))
    seen = []
    for module in model.layers[0].moe.experts.modules():
        module.register_forward_hook(
            Unnoticed(lambda _, args, y: seen.extend(map(weakref.ref, (*args, y))))
        )
    gc.disable()
    try:
        for _ in range(2):
            loss_of(own_batch(model, dist.get_rank())).backward()
        assert seen
        assert not any(ref() is not None for ref in seen)
    finally:
        gc.enable()


@each_kind
@pytest.mark.parametrize(
    "check",
    [
        _frozen,
        _checkpointed,
        _autocast,
        _backward_in_other_ways,
        _serves_a_block_that_it_skips,
        _keeps_no_activations,
    ],
)
def test_training(groups, source, kind, check):
    groups[2].run(check, source, kind)


class _Sums(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum(0, keepdim=True)


class _EveryExpertSums(loops.Loop):
    def __init__(self):
        super().__init__(5)
        self.experts = nn.ModuleList(_Sums(12, 3 + e) for e in range(5))

    def forward(self, x):
        if not self.ep_enable:
            return [expert(x) for expert in self.experts]
        calls = self._ep_boundary.begin(self.experts)
        return calls.finish([y for y, _ in calls.map((e, x, None) for e in self.experts)])


def _result_with_other_rows():
    torch.manual_seed(0)
    matches(nn.Sequential(nn.Linear(12, 12), _EveryExpertSums()), different_batches, steps=3)


def test_a_result_whose_shape_cannot_be_guessed(groups):
    groups[2].run(_result_with_other_rows)


def _order():
    """Logs this rank's posts, its waits and its experts, each once for a run of the same."""
    model = build("Loop")
    x, log = tokens(dist.get_rank(), 2, 40, 12), []
    for number, expert in enumerate(model[1].experts):
        expert.register_forward_pre_hook(Unnoticed(lambda *_, number=number: log.append(number)))
        expert[0].register_full_backward_pre_hook(
            Unnoticed(lambda *_, number=number: log.append(number))
        )
    post = dist.batch_isend_irecv
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", lambda ops: log.append("post") or post(ops))
        scheduled(model)(x).sum().backward()
    return [entry for at, entry in enumerate(log) if entry == "post" or entry != log[at - 1]]


def test_all_rows_are_sent_first_and_each_result_before_the_next_expert_runs(groups):
    def pipeline(experts):
        return ["post"] * 3 + [entry for expert in experts for entry in (expert, "post")]

    assert groups[2].run(_order) == [
        pipeline([0, 1, 2]) + pipeline([2, 1, 0]),
        pipeline([3, 4, 5]) + pipeline([5, 4, 3]),
    ]


def _failing_expert():
    model = scheduled(build("Loop"))
    x = tokens(dist.get_rank(), 2, 40, 12)
    expected = model(x)
    hook = model[1].experts[4].register_forward_hook(Unnoticed(lambda *_: 1 / 0))
    kind = ZeroDivisionError if dist.get_rank() else epweave.ExpertParallelError
    with pytest.raises(kind, match="division by zero"):
        model(x)
    hook.remove()
    assert torch.equal(model(x), expected)


def test_an_experts_error_is_raised_on_every_rank_and_leaves_them_in_step(groups):
    groups[2].run(_failing_expert)


def _without_the_binary():
    model = build("Loop", count=11)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank():
            patch.setenv("EPWEAVE_BINARY", "/nowhere")
        with pytest.raises((FileNotFoundError, epweave.ExpertParallelError), match="not a program"):
            scheduled(model)
    matches(model, different_batches)


def test_a_missing_binary_is_raised_on_every_rank_and_leaves_the_model_whole(groups):
    groups[2].run(_without_the_binary)


def _stalls():
    def until_the_other_has_given_up(*_):
        hook.remove()
        dist.barrier()

    model = scheduled(build("Loop"), timeout=timedelta(seconds=2))
    hook = model[1].experts[4].register_forward_hook(Unnoticed(until_the_other_has_given_up))
    with pytest.raises(epweave.ExpertParallelError, match=r"(out|peer) at Loop \(1.experts\)"):
        model(tokens(0, 2, 40, 12))
    if dist.get_rank() == 0:
        dist.barrier()


def test_a_rank_that_stalls_midway_gives_a_timeout_naming_the_block(groups):
    groups[2].run(_stalls)
