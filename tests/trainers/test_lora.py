"""Stock PEFT on the experts of a parallel model, against stock PEFT on one process."""

import warnings

import pytest
import torch
import torch.distributed as dist
from parity import assert_close, assert_same_gradients, loss_of
from runs import launched

import epweave

TARGETS = {
    "stacked": {"target_modules": ["mix"], "target_parameters": ["up", "down", "experts.bias"]},
    "listed": {"target_modules": "all-linear"},
}


def _base(kind, experts=5, layers=2, transposed=False):
    import models

    torch.manual_seed(0)
    model = models.Model(kind, experts, layers)
    for layer in model.layers:
        layer.moe.experts.is_transposed = transposed
    return model


def _adapted(model, kind, **settings):
    import peft

    settings = {"r": 3, "init_lora_weights": False, **TARGETS[kind], **settings}
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def _reloaded(folder, base):
    import peft

    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)


def _ids(rank):
    return torch.randint(32, (2, 5 + rank), generator=torch.Generator().manual_seed(rank))


def _train(model, ranks):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.01, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        (sum(loss_of(model(_ids(rank))) for rank in ranks) / len(ranks)).backward()
        optimizer.step()


def _assert_same_output(model, reference):
    ids = _ids(dist.get_rank())
    with torch.no_grad():
        assert_close(model(ids)[0], reference(ids)[0], "logits", 1e-4)


def _assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


@launched()
def _round_trip(folder, kind, when, ep_size=None, **shape):
    rank, world = dist.get_rank(), dist.get_world_size()
    if when == "before":
        model = epweave.parallelize(_adapted(_base(kind, **shape), kind), ep_size)
    else:
        model = epweave.parallelize(_base(kind, **shape), ep_size)
        torch.manual_seed(rank)
        model = _adapted(model, kind)
    epweave.save_pretrained(model, folder / "start")
    reference = _reloaded(folder / "start", _base(kind, **shape))
    factors = [p for name, p in model.named_parameters() if "experts" in name and "lora" in name]
    held = [p.to_local() if hasattr(p, "to_local") else p for p in factors]
    assert sum(p.numel() for p in held) < sum(p.numel() for p in factors)

    _train(model, [rank])
    _train(reference, range(world))
    assert_same_gradients(model, reference, 1e-4)
    epweave.save_pretrained(model, folder / "end")
    _assert_same_weights(_reloaded(folder / "end", _base(kind, **shape)), reference)
    if rank == 0:
        model.save_pretrained(folder / "stock")
    dist.barrier()
    _assert_same_weights(_reloaded(folder / "stock", _base(kind, **shape)), reference)

    with model.disable_adapter():
        _assert_same_output(model, _base(kind, **shape))
    merged, reference = model.merge_and_unload(), reference.merge_and_unload()
    _assert_same_output(merged, reference)
    state = epweave.full_state_dict(merged)
    if rank == 0:
        torch.testing.assert_close(state, reference.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", TARGETS)
def test_training_saving_and_merging(two, tmp_path, kind, when):
    two.run(_round_trip, tmp_path, kind, when)


@pytest.mark.parametrize("kind", TARGETS)
def test_replicas_get_the_same_adapters(four, tmp_path, kind):
    four.run(_round_trip, tmp_path, kind, "after", ep_size=2)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("transposed", [False, True])
def test_ranks_with_one_expert_and_with_none(four, tmp_path, when, transposed):
    four.run(_round_trip, tmp_path, "stacked", when, experts=3, transposed=transposed)


def test_all_linear_names_the_experts_of_every_rank(two, tmp_path):
    """With few layers, PEFT keeps the full names that it found."""
    two.run(_round_trip, tmp_path, "listed", "after", experts=2, layers=1)


def _loaded(folder, kind, when):
    reference = _adapted(_base(kind), kind)
    if dist.get_rank() == 0:
        reference.save_pretrained(folder)
    dist.barrier()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        if when == "before":
            model = epweave.parallelize(_reloaded(folder, _base(kind)))
        else:
            model = _reloaded(folder, epweave.parallelize(_base(kind)))
        _assert_same_output(model, reference)
        model.load_adapter(folder, "second", low_cpu_mem_usage=when == "before")
    model.set_adapter("second")
    _assert_same_output(model, reference)
    epweave.save_pretrained(model, folder / "both")
    _assert_same_weights(_reloaded(folder / "both/second", _base(kind)), reference)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", TARGETS)
def test_loading_an_ordinary_adapter(two, tmp_path, kind, when):
    two.run(_loaded, tmp_path, kind, when)


def _fully_sharded(folder, when):
    from epweave._checkpoints.adapters import load_adapters

    def make():
        model = epweave.parallelize(_base("stacked"), ep_size=2)
        if when == "before":
            return epweave.fully_shard(_adapted(model, "stacked"))
        return _adapted(epweave.fully_shard(model), "stacked")

    model = make()
    epweave.save_pretrained(model, folder / "start")
    reference = _reloaded(folder / "start", _base("stacked"))
    _train(model, [dist.get_rank()])
    _train(reference, range(dist.get_world_size()))
    epweave.save_pretrained(model, folder / "end")
    _assert_same_weights(_reloaded(folder / "end", _base("stacked")), reference)
    load_adapters(model := make(), folder / "end")
    _assert_same_output(model, reference)


@pytest.mark.parametrize("when", ["before", "after"])
def test_under_fully_shard(four, tmp_path, when):
    four.run(_fully_sharded, tmp_path, when)


def _distinct(folder, kind):
    model = epweave.parallelize(_base(kind, experts=4))
    torch.manual_seed(1)
    epweave.save_pretrained(_adapted(model, kind, init_lora_weights=True), folder)
    reference = _reloaded(folder, _base(kind, experts=4))
    _assert_same_output(reference, _base(kind, experts=4))
    weights = reference.named_parameters()
    rows = [
        row[0].item() for name, p in weights if "experts" in name and "lora_A" in name for row in p
    ]
    assert len(set(rows)) == len(rows) > 0


@pytest.mark.parametrize("kind", TARGETS)
def test_one_seed_gives_each_expert_its_own_adapter(two, tmp_path, kind):
    two.run(_distinct, tmp_path, kind)


def _rebalanced(folder, kind):
    def skewed():
        base = _base(kind)
        base.layers[0].moe.router.bias.data[:2] += 3
        return base

    model = _adapted(epweave.parallelize(skewed()), kind)
    _train(model, [dist.get_rank()])
    epweave.save_pretrained(model, folder)
    assert epweave.rebalance(model)
    _assert_same_output(model, _reloaded(folder, skewed()))


@pytest.mark.parametrize("kind", TARGETS)
def test_adapters_move_with_their_experts(two, tmp_path, kind):
    two.run(_rebalanced, tmp_path, kind)


def _count_in_the_block():
    model = epweave.parallelize(_adapted(_base("stacked"), "stacked"))
    block, seen = model.layers[0].moe, []
    block.router.register_forward_hook(lambda *_: seen.append(block.experts.num_experts))
    model(_ids(0))
    assert seen == [5]


def test_a_block_reads_the_true_count_from_the_wrapper(two):
    two.run(_count_in_the_block)


def _beside_a_merged_model():
    from epweave._training.gradients import GradientSync

    earlier, model = (epweave.parallelize(_base("listed")) for _ in range(2))
    ids = set(map(id, model.parameters()))
    # As when its adapters have been freed, and a new parameter lies where one of them did.
    GradientSync.all_in(earlier)[0].parameter_ids.add(min(ids))
    assert GradientSync.holding(ids) == GradientSync.all_in(model)
    other = torch.nn.Parameter(torch.zeros(1))
    GradientSync.all_in(earlier)[0].parameter_ids.add(id(other))
    assert GradientSync.holding({id(other)}) == []


def test_a_step_does_not_take_another_models_freed_adapters_for_its_own(two):
    two.run(_beside_a_merged_model)
