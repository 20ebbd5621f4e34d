"""Counting each expert's tokens, and moving experts in the middle of a run."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from meshes import assert_state, batch, mesh_of, shard_dense_layers, simple, styled
from parity import assert_close, loss_of
from test_checkpoints import assert_stored
from test_training import each_kind
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import epweave
from epweave._balancing.moves import Move


def skewed(model):
    """The first rank's experts get nearly all the tokens."""
    for layer in model.layers:
        layer.moe.router.bias.data[:3] += 2
    return model


def placements(model):
    return [epweave.local_experts(layer.moe) for layer in model.layers]


def adamw(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == 1], "weight_decay": 0}]
    groups.append({"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.1})
    return torch.optim.AdamW(groups, lr=1e-2, eps=1e-3, foreach=False)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, foreach=False)


class Pair:
    """A parallel model and one process, which take the same steps."""

    def __init__(self, model, distribute, optimizer_of=sgd, batches=None, own=None):
        self.reference, self.model = copy.deepcopy(model), model
        self.called = distribute(model)
        self.optimizers = optimizer_of(self.reference), optimizer_of(model)
        self.batches = batches or dist.get_world_size()
        self.own = dist.get_rank() if own is None else own
        self.steps = 0

    def backward(self):
        self.steps += 1
        seeds = range(4 * self.steps, 4 * self.steps + self.batches)
        losses = [loss_of(self.reference(batch(seed))) for seed in seeds]
        (sum(losses) / self.batches).backward()
        loss = loss_of(self.called(batch(seeds[self.own])))
        assert_close(loss, losses[self.own], "loss", 1e-4, 1)
        loss.backward()
        epweave.reduce_gradients(self.called)

    def train(self, steps=2):
        for _ in range(steps):
            self.backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def rebalance(self, **options):
        return epweave.rebalance(self.called, self.optimizers[1], **options)

    def check_a_rebalanced_run(self):
        self.train()
        before = placements(self.model)
        changes = self.rebalance()
        assert any(change.after < 0.9 * change.before for change in changes.values())
        assert [*map(len, before)] == [*map(len, placements(self.model))]
        self.train()
        assert_state(self.called, self.reference, 1e-4)
        return before


def _counts(source, kind):
    reference, chosen = simple(source, kind), {}
    model = epweave.parallelize(copy.deepcopy(reference), 2)
    for name in ("layers.0.moe", "layers.1.moe"):
        chosen[name] = found = []
        router = reference.get_submodule(name).router
        router.register_forward_hook(
            lambda *a, found=found: found.append(a[2].topk(2)[1].flatten())
        )
    for step in range(2):
        loss_of(
            checkpoint(model, batch(4 * step + dist.get_rank()), use_reentrant=False)
        ).backward()
        for rank in range(4):
            reference(batch(4 * step + rank))
    expected = {name: torch.cat(found).bincount(minlength=6) for name, found in chosen.items()}
    for reset in (False, True):
        torch.testing.assert_close(epweave.expert_loads(model, reset=reset), expected)
    assert not any(load.any() for load in epweave.expert_loads(model).values())


@each_kind
def test_loads_are_those_of_all_ranks_without_recomputation(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_counts, rewritten_fixtures, kind)


def _midway(source, kind, executor, folder):
    def distribute(model):
        return epweave.parallelize(model, executor=executor)

    pair = Pair(skewed(simple(source, kind)), distribute, adamw)
    parameters = {id(parameter) for parameter in pair.model.parameters()}
    assert pair.check_a_rebalanced_run() != placements(pair.model)
    assert parameters == {id(parameter) for parameter in pair.model.parameters()}

    epweave.save_pretrained(pair.model, folder / "model")
    state = epweave.full_state_dict(pair.model)
    dist.broadcast_object_list(whole := [state])
    assert_stored(folder / "model", whole[0])
    dcp.save({"run": epweave.TrainingState(pair.model, pair.optimizers[1])}, checkpoint_id=folder)
    pair.model = pair.called = distribute(simple(source, kind))
    pair.optimizers = pair.optimizers[0], adamw(pair.model)
    dcp.load({"run": epweave.TrainingState(pair.model, pair.optimizers[1])}, checkpoint_id=folder)
    pair.train(1)
    assert_state(pair.model, pair.reference, 1e-4)


@each_kind
@pytest.mark.parametrize("executor", ["collective", "scheduled"])
def test_a_run_that_rebalances_midway(two_ranks, rewritten_fixtures, kind, executor, tmp_path):
    two_ranks.run(_midway, rewritten_fixtures, kind, executor, tmp_path)


def _on_four_ranks(source, kind, how):
    model, options = skewed(styled(source, kind)), {}
    if how == "ddp":
        for expert in model.layers[0].moe.experts if kind == "listed" else ():
            expert.register_buffer("scale", torch.rand(()))

        def distribute(model):
            return DistributedDataParallel(epweave.parallelize(model, 2))
    elif how == "tp":
        mesh = mesh_of(dp=2, tp=2)
        options = {"batches": 2, "own": mesh.get_local_rank("dp")}

        def distribute(model):
            return shard_dense_layers(epweave.parallelize(model, 2, mesh=mesh), mesh["tp"])
    elif how == "fully_shard":

        def distribute(model):
            return epweave.fully_shard(epweave.parallelize(model, 2))
    else:
        distribute = epweave.parallelize
    Pair(model, distribute, **options).check_a_rebalanced_run()


@each_kind
@pytest.mark.parametrize("how", ["uneven", "ddp", "tp", "fully_shard"])
def test_with_other_parallelism(four_ranks, rewritten_fixtures, kind, how):
    four_ranks.run(_on_four_ranks, rewritten_fixtures, kind, how)


def _when(source, kind):
    pair = Pair(skewed(simple(source, kind)), epweave.parallelize)
    assert pair.rebalance() == {}
    pair.train(1)
    assert pair.rebalance(min_gain=0.9) == {}
    assert pair.rebalance() == {}  # Nothing has been counted since.
    pair.backward()
    loads = epweave.expert_loads(pair.model)  # Its reset is its own.
    changes = pair.rebalance()  # With gradients that are still to be used.
    assert changes
    for name, change in changes.items():
        share = (loads[name][:3].sum() / loads[name].sum()).item()
        assert change.before == pytest.approx(2 * share, 1e-2)
        held = epweave.local_experts(pair.model.get_submodule(name))
        assert change.moved == 2 * len({*held} - {3 * dist.get_rank() + n for n in range(3)})
    pair.train(1)
    assert_state(pair.model, pair.reference, 1e-4)


@each_kind
def test_it_needs_a_gain_and_takes_gradients_along(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_when, rewritten_fixtures, kind)


def _failures(source, kind):
    pair = Pair(skewed(simple(source, kind)), epweave.parallelize)
    pair.train(1)
    before = placements(pair.model)
    prepare, seen = Move.prepare, set()

    def out_of_memory_in_the_second_layer(move, *arguments):
        if dist.get_rank() == 1 and seen and move not in seen:
            raise MemoryError("no room")
        seen.add(move)
        return prepare(move, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Move, "prepare", out_of_memory_in_the_second_layer)
        with pytest.raises((MemoryError, epweave.ExpertParallelError), match="no room"):
            pair.rebalance(min_gain=0)
    assert placements(pair.model) == before
    pair.check_a_rebalanced_run()


@each_kind
def test_a_failure_leaves_the_model_as_it_was(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_failures, rewritten_fixtures, kind)


def _unlike(source):
    model = skewed(simple(source, "listed"))
    first, second = (layer.moe.experts for layer in model.layers)
    first[0][1] = torch.nn.Tanh()
    first[3][0].weight.requires_grad_(False)
    for width, expert in enumerate(second, 20):
        expert[0], expert[2] = torch.nn.Linear(16, width), torch.nn.Linear(width, 16)
    pair = Pair(model, epweave.parallelize)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = pair.check_a_rebalanced_run()
    assert placements(model)[0] != before[0]
    assert placements(model)[1] == before[1]
    said = [str(warning.message) for warning in caught]
    assert any("layers.1.moe" in s and "cannot change" in s for s in said) == (dist.get_rank() == 0)


def test_only_experts_of_one_size_change_places(two_ranks, rewritten_fixtures):
    two_ranks.run(_unlike, rewritten_fixtures)


def _stages(source):
    mesh = mesh_of(pp=2, dp=2)
    stage = mesh.get_local_rank("pp")
    model = skewed(simple(source, "listed" if stage else "stacked", layers=1 + stage))
    for parameter in model.parameters():
        parameter.data.mul_(1 + stage / 8)  # Equal weights on two stages would be a tie.
    own = mesh.get_local_rank("dp")
    pair = Pair(model, lambda m: epweave.parallelize(m, mesh=mesh), batches=2, own=own)
    pair.train(1)
    assert len(pair.rebalance()) == 1 + stage
    pair.train()


def test_pipeline_stages_move_their_own(four_ranks, rewritten_fixtures):
    four_ranks.run(_stages, rewritten_fixtures)


def _adapters(source, kind):
    import peft

    targets = {"target_parameters": ["up", "down"], "target_modules": []}
    targets = targets if kind == "stacked" else {"target_modules": r".*experts\.\d\.[02]"}
    settings = peft.LoraConfig(r=2, init_lora_weights=False, **targets)
    model = peft.inject_adapter_in_model(settings, skewed(simple(source, kind)))
    pair = Pair(model, epweave.parallelize, adamw)
    assert pair.check_a_rebalanced_run() != placements(model)


@each_kind
def test_adapters_move_with_their_experts(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_adapters, rewritten_fixtures, kind)
