"""A block's choices: kept for recomputation, recorded, replayed and counted."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from parity import assert_close, assert_matches_one_process, loss_of, tokens
from test_checkpoints import refused
from test_training import load
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import epweave
from epweave._compat.torch import is_in_backward
from epweave._replay.tapes import Tape

each_block = pytest.mark.parametrize("block", ["Stacked", "Listed", "Chained"])
REPLAYABLE = ["top_two", "one_by_one", "within_a_group"]


@pytest.fixture
def source(rewritten_fixtures):
    return rewritten_fixtures / "routers.py"


def build(source, block, router="top_two"):
    module = load(source)
    torch.manual_seed(0)
    return module.Model(getattr(module, block)(getattr(module, router)))


def batch(seed):
    return tokens(seed, 2, 5, 8).requires_grad_()


def _offloading(function, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return function(x)


def checkpointed(function, how):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.topk.default][how == "selective" :]
    selective = functools.partial(create_selective_checkpoint_contexts, saved[:1])
    for step in how.split():
        options = {"context_fn": selective} if step.startswith("selective") else {}
        if step == "offloading":
            function = functools.partial(_offloading, function)
        else:
            options["use_reentrant"] = step == "reentrant"
            function = functools.partial(checkpoint, function, **options)
    return function


def with_near_ties(model):
    """All scores differ by rounding alone, which goes the other way in a recomputation."""

    def round_off(_, __, scores):
        noise = 3e-6 * scores.detach().sum(1, keepdim=True).mul(9).add(torch.arange(6)).cos()
        return scores - scores.detach() + noise * (-1 if is_in_backward() else 1)

    model.moe.router.register_forward_hook(round_off)
    return model


def _recomputes(source, block, router, how):
    def run(model, rank):
        is_parallel = "_ep_boundary" in vars(model.moe)
        call = checkpointed(model, how) if is_parallel else model
        return [call(batch(rank + 2 * micro_batch)) for micro_batch in range(2)]

    model = with_near_ties(build(source, block, router))
    assert_matches_one_process(model, run, tolerance=2e-4, steps=1)


@each_block
@pytest.mark.parametrize(
    "how",
    [
        "plain",
        "reentrant",
        "selective",
        "selective_of_scores",
        "offloading plain",
        "plain plain",
        "plain reentrant",
        "reentrant plain",
        "reentrant reentrant",
    ],
)
def test_recomputation_chooses_as_the_first_pass_did(two_ranks, source, block, how):
    two_ranks.run(_recomputes, source, block, "top_two", how)


@each_block
@pytest.mark.parametrize("router", [*REPLAYABLE[1:], "by_sorting", "by_a_threshold"])
def test_whatever_the_router(two_ranks, source, block, router):
    two_ranks.run(_recomputes, source, block, router, "plain")


def _in_any_order(source, how):
    model = epweave.parallelize(with_near_ties(build(source, "Listed")))
    inputs = [batch(dist.get_rank() + 2 * n) for n in range(3)]
    expected = [torch.autograd.grad(loss_of(model(x)), x)[0] for x in inputs]
    losses = [loss_of(checkpointed(model, how)(x)) for x in inputs]
    for at, is_retained in [(1, True), (0, False), (1, False), (2, False)]:
        inputs[at].grad = None
        losses[at].backward(retain_graph=is_retained)
        assert_close(inputs[at].grad, expected[at], f"micro-batch {at}", 2e-4)
    with torch.no_grad():
        losses.append(checkpointed(model, how)(inputs[0]))
    gc.collect()
    assert sum(type(each) is Tape for each in gc.get_objects()) <= 2 * (how == "reentrant")


@pytest.mark.parametrize("how", ["plain", "reentrant"])
def test_micro_batches_go_backward_in_any_order_and_free_their_choices(two_ranks, source, how):
    two_ranks.run(_in_any_order, source, how)


def _index_from_elsewhere(source, is_compiled):
    """As a kernel's is, or that of compiled code."""
    model = build(source, "Stacked").moe
    first = tokens(dist.get_rank(), 10, 6).topk(2).indices
    given = []
    model.choose = lambda scores: (scores.sigmoid()[:, :2], given.pop())
    epweave.parallelize(model)
    if is_compiled:
        torch.compiler.reset()
        model.compile(backend="aot_eager")
    gradients = []
    for second in (first, (first + 3) % 6, first.flip(0)):
        given[:], x = [second, first], batch(dist.get_rank())
        loss_of(checkpointed(model, "plain")(x)).backward()
        gradients.append(x.grad)
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_stacked_call_keeps_its_index_wherever_that_came_from(two_ranks, source, is_compiled):
    two_ranks.run(_index_from_elsewhere, source, is_compiled)


def _compilations(source, block, is_followed):
    graphs = []
    model = build(source, block)
    with pytest.MonkeyPatch.context() as patch:
        if not is_followed:
            patch.setattr("epweave._replay.routers.Router._enter", None, raising=True)
            patch.setattr(torch.nn.Module, "register_forward_pre_hook", lambda *_, **__: None)
            patch.setattr("epweave._replay.routers.Router._leave", lambda *_: None)
            patch.setattr("epweave._replay.counts.Padding._leave", lambda *_: None)
        epweave.parallelize(model)
    torch.compiler.reset()
    model.compile(backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
    for how in ("", "", "plain", "plain"):
        call = functools.partial(model, attention_mask=torch.arange(10).view(2, 5) > 1)
        loss_of(checkpointed(call, how)(batch(0))).backward()
    return graphs


@pytest.mark.parametrize("block", ["Stacked", "Listed"])
def test_it_adds_no_graph_and_no_compilation(two_ranks, source, block):
    followed, _ = two_ranks.run(_compilations, source, block, True)
    assert followed == two_ranks.run(_compilations, source, block, False)[0] != []


def _route(rank):
    """For both calls of the block. Each token's experts are of one group."""
    order = tokens(rank + 7, 4, 5, 3).argsort()[..., :2]
    return order + 3 * (tokens(rank + 9, 4, 5, 1) > 0)


def _replays(source, block, router, how):
    def run(model, rank):
        if "_ep_boundary" not in vars(model.moe):
            rows = list(_route(rank).view(2, 10, 2))
            model.moe.choose = lambda s: (s.softmax(-1).gather(1, rows[0]), rows.pop(0))
            return model(batch(rank))
        with epweave.replay_routing(model, {"moe": _route(rank).to(torch.int16)}):
            return checkpointed(model, how)(batch(rank))

    assert_matches_one_process(build(source, block, router), run)


@each_block
@pytest.mark.parametrize(
    ("router", "how"), [*zip(REPLAYABLE, ["offloading", "plain", "reentrant"], strict=True)]
)
def test_a_replay_trains_the_live_router(two_ranks, source, block, router, how):
    two_ranks.run(_replays, source, block, router, how)


def _records(source, block, router):
    reference, chosen = build(source, block, router).moe, []
    model = epweave.parallelize(copy.deepcopy(reference))
    x = batch(dist.get_rank())
    expected = reference.choose(reference.router(x.view(10, 8)))[1].view(2, 5, 2)
    with epweave.record_routing(model) as routes:
        loss_of(checkpointed(model, "plain")(x)).backward()
    chosen.append(routes[""])
    with torch.inference_mode(), epweave.record_routing(model) as routes:
        steps = torch.cat([model(part) for part in x.split([3, 1, 1], 1)], 1)
    torch.testing.assert_close([*chosen, routes[""]], [expected] * 2)

    other = {"": _route(0)[:2].index_fill(1, torch.tensor([0, 4]), -1)}
    with torch.no_grad(), epweave.replay_routing(model, other):
        whole = model(x)
        parts = torch.cat([model(part) for part in x.split([3, 1, 1], 1)], 1)
    torch.testing.assert_close(parts, whole)
    torch.testing.assert_close(whole[:, ::4], steps[:, ::4])
    assert not torch.allclose(whole, steps)


@each_block
@pytest.mark.parametrize("router", REPLAYABLE)
def test_a_record_joins_the_steps_of_decoding(two_ranks, source, block, router):
    two_ranks.run(_records, source, block, router)


def _refusals(source):
    def replay(routes, match, block="Stacked", router="top_two", change=lambda model: None):
        model = build(source, block, router)
        change(model)
        epweave.parallelize(model)
        with refused(match=match), epweave.replay_routing(model, routes):
            model(batch(0))

    def checkpoint_the_router(model):
        model.moe.choose = checkpointed(model.moe.choose, "plain")

    def choose_twice(model):
        choose = model.moe.choose
        model.moe.choose = lambda s: choose(s + choose(-s)[1].sum())

    route = _route(0)
    replay({"mlp": route}, "no block 'mlp'")
    replay({}, "has none for it")
    replay({"moe": route.float()}, "not a table of integers")
    replay({"moe": route[:1]}, "after 0 tokens it is given a batch of")
    replay({"moe": route.repeat(2, 1, 1)}, "given only 20 tokens")
    replay({"moe": route[..., :1]}, "as many experts as the router chooses")
    replay({"moe": route + 9}, "other experts than the route's")
    replay({"moe": route}, "other experts than the route's", router="by_sorting")
    replay({"moe": route}, "cannot be recorded or replayed", "Listed", "by_sorting")
    replay({"moe": route}, "cannot be recorded or replayed", "Listed", "among_the_sorted")
    replay({"moe": route}, "other experts than the route's", router="among_the_sorted")
    replay({"moe": route}, "cannot be recorded or replayed", change=choose_twice)
    replay({"moe": route}, "checkpoints its router", change=checkpoint_the_router)
    assert not torch.overrides.has_torch_function([route])


def test_what_cannot_be_replayed_is_an_error(two_ranks, source):
    two_ranks.run(_refusals, source)


def _compiled_replay(source):
    model, routes = epweave.parallelize(build(source, "Stacked")), {"moe": _route(0)}
    gradients, call = [], checkpointed(model, "reentrant")
    for _ in range(2):
        with epweave.replay_routing(model, routes):
            loss_of(call(x := batch(0))).backward()
            late = loss_of(call(batch(0)))
        gradients.append(x.grad)
        model.compile(backend="eager")
    torch.testing.assert_close(*gradients)
    with refused(match="backward pass inside"):
        late.backward()


def test_a_compiled_model_replays_too(two_ranks, source):
    two_ranks.run(_compiled_replay, source)


def _counts(source, block, how):
    reference, chosen = build(source, block), []
    model = epweave.parallelize(copy.deepcopy(reference))
    reference.moe.router.register_forward_hook(lambda *a: chosen.append(a[2].topk(2).indices))
    masks = [torch.arange(5) < torch.tensor([[2], [4]]), torch.ones(2, 5, dtype=torch.long)]
    for rank in range(2):
        reference(batch(rank))
    real = [index[masks[at // 2].flatten() > 0] for at, index in enumerate(chosen)]

    call = checkpointed(functools.partial(model, attention_mask=masks[dist.get_rank()]), how)
    loss_of(call(batch(dist.get_rank()))).backward()
    for quiet in (torch.no_grad, torch.inference_mode):
        with quiet():
            call(batch(dist.get_rank()))
    every_row = epweave.expert_loads(model, reset=False, all_rows=True)["moe"]
    passes = 0 if block == "Chained" else 3  # It gathers, and so sends no rows.
    assert torch.equal(every_row, passes * torch.cat(chosen).flatten().bincount(minlength=6))
    load = epweave.expert_loads(model)["moe"]
    assert load.tolist() == torch.cat(real).flatten().bincount(minlength=6).tolist()


@each_block
@pytest.mark.parametrize("how", ["", "plain", "reentrant"])
def test_loads_count_the_real_tokens_of_training(two_ranks, source, block, how):
    two_ranks.run(_counts, source, block, how)
