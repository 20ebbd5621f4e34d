"""Loading and saving plain modules, and resuming through torch.distributed.checkpoint."""

import copy
import errno
import functools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from meshes import assert_state, batch, mesh_of, plan_for, shard_dense_layers, simple, styled
from parity import FIXTURES, assert_close, held, loss_of, tokens
from safetensors.torch import load_file, save_file
from test_contract import CASES
from test_contract import build as build_case
from test_training import each_kind, load, starve_the_last_rank
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard

import epweave
from epweave._checkpoints.tensor_files import Draft, TensorFiles

refused = functools.partial(pytest.raises, epweave.ExpertParallelError)
quietly = functools.partial(epweave.from_pretrained, progress=False)


def write(state, folder):
    if dist.get_rank() == 0:
        folder.mkdir(exist_ok=True)
        save_file({k: v.clone() for k, v in state.items()}, folder / "model.safetensors")
    dist.barrier()
    return folder


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def assert_stored(folder, state):
    torch.testing.assert_close(stored(folder), dict(state), rtol=0, atol=0)
    dist.barrier()


def _round_trip(source, kind, folder):
    reference = simple(source, kind)
    write(reference.state_dict(), folder)
    plan = plan_for(reference, [[1, 4], [], [0, 2, 5], [3]], dp_size=4)
    sizes, read = [], TensorFiles.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorFiles, "read", lambda *a: sizes.append(read(*a).nbytes) or read(*a))
        model = quietly(load(source / "models.py").Model, folder, plan=plan, kind=kind)
    assert sum(sizes) == 4 * held(model)
    ids = batch(dist.get_rank())
    assert_close(model(ids)[0], reference(ids)[0], "logits")

    for _ in range(3):  # Over one file, over shards of the same names, and over other names.
        for each in (model, reference):
            each.head.bias.data += 1
        epweave.save_pretrained(model, folder, max_shard_bytes=10_000)
        assert_stored(folder, reference.state_dict())
        assert 3 < len(list(folder.glob("*.safetensors"))) == len(os.listdir(folder)) - 1
        dist.barrier()
    again = quietly(lambda: simple(source, kind), folder, 2, dtype=torch.bfloat16)
    assert_state(again, reference.bfloat16())


@each_kind
def test_a_plain_module_reads_only_its_own_part(four_ranks, rewritten_fixtures, kind, tmp_path):
    four_ranks.run(_round_trip, rewritten_fixtures, kind, tmp_path)


def _every_form(folder):
    for case in CASES:
        reference = build_case(case)
        model = quietly(functools.partial(build_case, case), write(reference.state_dict(), folder))
        assert_state(model, reference)
        x = tokens(dist.get_rank(), 2, 3, 12)
        with torch.no_grad():
            assert_close(loss_of(model(x)), loss_of(reference.eval()(x)), case)


def test_biases_scales_and_tables_load_with_their_experts(two_ranks, tmp_path):
    two_ranks.run(_every_form, tmp_path)


def _listed_scales(source, folder):
    def build():
        model = simple(source, "listed")
        for expert in model.layers[0].moe.experts:
            expert.register_buffer("scale", torch.ones(()))
            expert.register_forward_hook(lambda module, _, output: output * module.scale)
        return model

    reference = build()
    for number, expert in enumerate(reference.layers[0].moe.experts):
        expert.scale += number
    model = quietly(build, write(reference.state_dict(), folder))
    assert_state(model, reference)
    ids = batch(dist.get_rank())
    assert_close(model(ids)[0], reference(ids)[0], "logits")


def test_buffers_of_listed_experts_load(two_ranks, rewritten_fixtures, tmp_path):
    two_ranks.run(_listed_scales, rewritten_fixtures, tmp_path)


def _misfits(source, kind, folder):
    def build():
        model = simple(source, kind)
        model.head.weight = model.embed.weight
        model.head.bias.data = torch.ones(32)
        return model

    state = build().state_dict()
    expert = [key for key in state if ".experts." in key][-1]
    for changed, message in (
        ({k: v for k, v in state.items() if k != expert}, f"it lacks `{expert}`"),
        (state | {"extra": torch.ones(1)}, "the model has no `extra`"),
        (state | {expert: torch.ones(3)}, rf"gives `{expert}` the shape \(3,\)"),
        (state | {"head.weight": state["head.weight"] + 1}, "different values for the tied"),
    ):
        with refused(match=message):
            quietly(build, write(changed, folder))
    model = quietly(build, write({k: v for k, v in state.items() if k != "embed.weight"}, folder))
    assert model.head.weight is model.embed.weight
    assert torch.equal(model.embed.weight, state["embed.weight"])

    with refused(match="there is no such folder"):
        quietly(build, folder / "absent")
    if dist.get_rank() == 0:
        os.truncate(folder / "model.safetensors", 5000)
    dist.barrier()
    with refused(match=r"model\.safetensors: it cannot be read"):
        quietly(build, folder)


@each_kind
def test_a_checkpoint_that_does_not_fit_is_refused(two_ranks, rewritten_fixtures, kind, tmp_path):
    two_ranks.run(_misfits, rewritten_fixtures, kind, tmp_path)


def _failing_saves(source, folder):
    reference = simple(source, "stacked")
    model = epweave.parallelize(copy.deepcopy(reference))
    save = functools.partial(epweave.save_pretrained, model, folder, max_shard_bytes=20_000)
    save()
    model.head.bias.data += 1
    shards = len(list(folder.glob("*.safetensors")))

    def failing(function, calls):
        allowed = iter(range(calls))

        def call(*args):
            if next(allowed, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*args)

        return call

    for holder, name, calls in [(Draft, "add_shard", 1)] + [
        (os, "replace", n) for n in (1, shards)
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(holder, name, failing(getattr(holder, name), calls))
            with pytest.raises((OSError, epweave.ExpertParallelError), match="No space left"):
                save()
        assert_state(quietly(lambda: simple(source, "stacked"), folder), reference)
        assert len(os.listdir(folder)) == shards + 1


def test_a_failed_save_leaves_the_old_checkpoint(two_ranks, rewritten_fixtures, tmp_path):
    two_ranks.run(_failing_saves, rewritten_fixtures, tmp_path)


def _stock(source, kind, folder):
    model = epweave.parallelize(simple(source, kind))
    optimizer = torch.optim.AdamW(model.parameters())
    both = get_state_dict(model, optimizer, options=StateDictOptions(cpu_offload=True))
    for state in (model.state_dict(), dict(enumerate(both))):
        for save in (dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()):
            save(state, checkpoint_id=folder)
    plain = simple(source, kind).state_dict()
    loaded = {key: torch.zeros_like(value) for key, value in plain.items()}
    dcp.load({0: loaded}, checkpoint_id=folder)
    torch.testing.assert_close(loaded, dict(plain), rtol=0, atol=0)

    other = torch.optim.AdamW(model.parameters(), fused=True)
    other.load_state_dict(optimizer.state_dict())
    state = {"state": epweave.TrainingState(model, other)}
    dcp.save(state, checkpoint_id=folder / "right")
    dcp.load(state, checkpoint_id=folder / "right")
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.compile(other.step, backend="eager")()


@each_kind
def test_stock_checkpointing(two_ranks, rewritten_fixtures, kind, tmp_path):
    two_ranks.run(_stock, rewritten_fixtures, kind, tmp_path)


def _step(model, optimizer, seeds):
    logits = [model(batch(seed)) for seed in seeds]
    losses = [
        nn.functional.cross_entropy(each.flatten(0, 1), batch(seed).roll(1, 1).flatten())
        for each, seed in zip(logits, seeds, strict=True)
    ]
    torch.stack(losses).mean().backward()
    if len(seeds) == 1:
        epweave.reduce_gradients(model)
        epweave.clip_grad_norm_(model, 1.0)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return [loss.item() for loss in losses]


def _fifty_steps(source, kind, folder):
    def start(lr=3e-3, **arguments):
        model = starve_the_last_rank(styled(source, kind, layers=1))
        if arguments:
            epweave.parallelize(model, **arguments)
        return model, torch.optim.AdamW(model.parameters(), lr=lr)

    def wake_the_idle(model):
        model.layers[0].moe.router.bias.data.zero_()

    def train(model, optimizer, steps, ranks):
        for step in steps:
            if step == 30:  # Experts with no optimizer state at the save now get their first.
                wake_the_idle(model)
            yield _step(model, optimizer, [4 * step + rank for rank in ranks])

    own = [dist.get_rank()]
    run = start(ep_size=4)
    losses = list(train(*run, range(25), own))
    dcp.save({"state": epweave.TrainingState(*run)}, checkpoint_id=folder)
    run = start(lr=1.0, ep_size=2)
    dcp.load({"state": epweave.TrainingState(*run)}, checkpoint_id=folder)
    losses += train(*run, range(25, 50), own)
    return losses, list(train(*start(), range(50), range(4))) if own == [0] else None


@each_kind
def test_fifty_steps_across_a_resume(four_ranks, rewritten_fixtures, kind, tmp_path):
    results = four_ranks.run(_fifty_steps, rewritten_fixtures, kind, tmp_path)
    expected = torch.tensor(results[0][1])
    error = (torch.cat([torch.tensor(own) for own, _ in results], 1) - expected).abs().max()
    print(f"the largest difference in loss is {error:.1e}")
    assert expected.shape == (50, 4)
    assert error < 1e-4


def _resume_on_another_mesh(source, kind, folder):
    def optimizer_of(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, foreach=False)

    reference = styled(source, kind)
    first, second = copy.deepcopy(reference), copy.deepcopy(reference)
    mesh = mesh_of(dp=2, tp=2)
    shard_dense_layers(epweave.parallelize(first, 2, mesh=mesh), mesh["tp"])
    fully_shard(first, mesh=mesh["dp"])
    epweave.parallelize(second, plan=plan_for(second, [[5], [1, 2, 4], [], [0, 3]], dp_size=4))
    runs = [(model, optimizer_of(model)) for model in (reference, first, second)]

    _step(*runs[0], [0, 1])
    _step(*runs[1], [mesh.get_local_rank("dp")])
    dcp.async_save({"state": epweave.TrainingState(*runs[1])}, checkpoint_id=folder).result()
    dcp.load({"state": epweave.TrainingState(*runs[2])}, checkpoint_id=folder)
    _step(*runs[0], [2, 3, 4, 5])
    _step(*runs[2], [2 + dist.get_rank()])
    assert_state(second, reference, 1e-4)

    dcp.save({"state": epweave.TrainingState(*runs[2])}, checkpoint_id=folder / "back")
    runs[1] = first, optimizer_of(first)
    dcp.load({"state": epweave.TrainingState(*runs[1])}, checkpoint_id=folder / "back")
    _step(*runs[0], [6, 7])
    _step(*runs[1], [6 + mesh.get_local_rank("dp")])
    epweave.save_pretrained(first, folder / "model")
    torch.testing.assert_close(stored(folder / "model"), reference.state_dict(), atol=1e-4, rtol=0)


@each_kind
def test_resuming_between_a_mesh_and_a_plan(four_ranks, rewritten_fixtures, kind, tmp_path):
    four_ranks.run(_resume_on_another_mesh, rewritten_fixtures, kind, tmp_path)


def _stored_format(source, version):
    block = epweave.parallelize(simple(source, "stacked", experts=2, layers=1).layers[0].moe)
    optimizer = torch.optim.SGD(block.parameters(), lr=1, momentum=0.5)
    state = epweave.TrainingState(block, optimizer)
    dcp.load({"state": state}, checkpoint_id=FIXTURES.parent / f"formats/training-state-v{version}")
    # There every weight of expert e is e + 1, and its momentum is the negative of that.
    assert block.experts.up.flatten(1).mean(1).tolist() == [1, 2]
    assert torch.equal(optimizer.state[block.experts.up]["momentum_buffer"], -block.experts.up)
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert block.router.weight not in optimizer.state
    with refused(match=r"newer epweave \(format 3"):
        state.load_state_dict(state.state_dict() | {"format": 3})


@pytest.mark.parametrize("version", [1, 2])
def test_training_state_of_each_format_loads(two_ranks, rewritten_fixtures, version):
    two_ranks.run(_stored_format, rewritten_fixtures, version)


def _other_routes(source, kind, folder):
    def start():
        model = epweave.parallelize(styled(source, kind, layers=1))
        return model, torch.optim.AdamW(model.parameters())

    def by_hand(state):
        both = {"runs": [state.state_dict() | {"step": 0}]}
        dcp.save({"runs": [saved.state_dict() | {"step": 0}]}, checkpoint_id=folder)
        dcp.load(both, checkpoint_id=folder)
        state.load_state_dict(both["runs"][0])

    def bare(state):
        dcp.save(saved.state_dict(), checkpoint_id=folder / "bare")
        dcp.load(loaded := state.state_dict(), checkpoint_id=folder / "bare")
        state.load_state_dict(loaded)

    def pickled(state):
        torch.save(saved.state_dict(), path := folder / f"{dist.get_rank()}.pt")
        state.load_state_dict(torch.load(path, weights_only=True))

    _step(*(first := start()), [dist.get_rank()])
    saved, runs = epweave.TrainingState(*first), [start() for _ in range(3)]
    by_hand(epweave.TrainingState(*runs[0]))
    pickled(epweave.TrainingState(*runs[1]))
    # This one has state of another kind, which must go.
    runs[2][1].state[next(runs[2][0].parameters())]["other"] = torch.ones(2)
    bare(epweave.TrainingState(*runs[2]))
    assert not any("other" in values for values in runs[2][1].state.values())
    for run in (first, *runs):
        _step(*run, [2 + dist.get_rank()])
        assert all(map(torch.equal, run[0].parameters(), first[0].parameters()))
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert len(keys) == 3 + 5 * len(first[0].state_dict())  # None for each expert of a stack.

    # What the checkpoint has no optimizer for is an error, and does not start afresh.
    dcp.save({"state": epweave.TrainingState(first[0])}, checkpoint_id=folder / "weights")
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"state": epweave.TrainingState(*start())}, checkpoint_id=folder / "weights")


@each_kind
def test_training_state_by_other_routes(two_ranks, rewritten_fixtures, kind, tmp_path):
    two_ranks.run(_other_routes, rewritten_fixtures, kind, tmp_path)
