"""Expert parallelism together with data, tensor, sequence and pipeline parallelism."""

import copy
import functools
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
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
from parity import assert_close, loss_of, tokens
from test_contract import CASES
from test_contract import build as build_case
from test_training import each_kind, starve_the_last_rank
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.checkpoint import checkpoint

import epweave
from epweave._diagnostics.traces import read_traces
from epweave._parallel_model import ParallelModel

refused = functools.partial(pytest.raises, epweave.ExpertParallelError)


def _data_axes(folder, kind):
    rank = dist.get_rank()
    for sizes, ep_size, group in (
        ({"ep": 2, "dp": 2}, None, [rank & 1, rank | 2]),
        ({"dp": 2, "cp": 2}, None, [0, 1, 2, 3]),
    ):
        model, mesh = simple(folder, kind, experts=5, layers=1), mesh_of(**sizes)
        distribute = functools.partial(epweave.parallelize, ep_size=ep_size, mesh=mesh)
        assert_trains_like_one_process(model, distribute)
        layout = ParallelModel.of(model).layout
        assert (layout.channel.ranks, layout.mesh) == (group, mesh)
    mesh = ParallelModel.of(epweave.parallelize(simple(folder, kind), 2)).layout.mesh
    assert (mesh.mesh_dim_names, mesh.mesh.tolist()) == (("ep",), [rank & 2, rank | 1])


@each_kind
def test_uneven_experts_and_clipping_on_a_mesh(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_data_axes, rewritten_fixtures, kind)


def _tensor_parallel(folder, kind, dp, ep_size, sequence, fsdp):
    mesh = mesh_of(dp=dp, tp=4 // dp)

    def distribute(model):
        epweave.parallelize(model, ep_size, mesh=mesh, sequence_parallel=sequence)
        shard_dense_layers(model, mesh["tp"], sequence)
        if fsdp:
            for part in (*model.layers, model):
                fully_shard(part, mesh=mesh["dp"])
        return model

    own = mesh.get_local_rank("dp")
    assert_trains_like_one_process(styled(folder, kind, layers=1), distribute, dp, own)


@each_kind
@pytest.mark.parametrize(
    ("dp", "ep_size", "sequence", "fsdp"),
    [(2, 4, False, True), (1, 2, False, False), (2, 4, True, False), (2, 2, True, True)],
)
def test_tensor_parallelism(four_ranks, rewritten_fixtures, kind, dp, ep_size, sequence, fsdp):
    four_ranks.run(_tensor_parallel, rewritten_fixtures, kind, dp, ep_size, sequence, fsdp)


def _rows_served(folder, kind):
    model = epweave.parallelize(simple(folder, kind, layers=1), mesh=mesh_of(tp=2))
    with tempfile.TemporaryDirectory() as traces:
        with epweave.profile(traces):
            model(batch(0))
        profiled = read_traces(Path(traces))
    (launch,) = profiled.launches
    return sum(profiled.layers[launch.layer].loads), launch.rows


@each_kind
def test_replicated_tokens_reach_their_experts_once(two_ranks, rewritten_fixtures, kind):
    sent, served = zip(*two_ranks.run(_rows_served, rewritten_fixtures, kind), strict=True)
    assert sum(sent) == sum(served) == 2 * batch(0).numel()
    assert min(sent) > 0


def _every_form():
    distribute = functools.partial(epweave.parallelize, mesh=mesh_of(tp=2))
    for case in CASES:
        model = build_case(case)
        reference = copy.deepcopy(model)
        distribute(model)
        for shape in ((1, 5), (1, 1)):
            losses = [loss_of(each(tokens(0, *shape, 12))) for each in (model, reference)]
            assert_close(*losses, case)
            sum(losses).backward()
            epweave.reduce_gradients(model)
            assert_gradients(model, reference)
        with torch.inference_mode():
            assert_close(*(loss_of(each(tokens(0, 2, 3, 12))) for each in (model, reference)), case)


def test_every_form_of_call_takes_replicated_tokens(two_ranks):
    two_ranks.run(_every_form)


def _idle_under_tensor_parallelism(folder, kind):
    mesh = mesh_of(dp=2, tp=2)

    def distribute(model, reentrant):
        for layer in epweave.parallelize(model, mesh=mesh).layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
        return model

    for reentrant in (False, True):
        assert_trains_like_one_process(
            starve_the_last_rank(simple(folder, kind)),
            functools.partial(distribute, reentrant=reentrant),
            batches=2,
            own=mesh.get_local_rank("dp"),
            run=lambda model, number: model(batch(number, rows=number)),
        )


@each_kind
def test_idle_ranks_and_checkpointing_with_replicated_tokens(four_ranks, rewritten_fixtures, kind):
    four_ranks.run(_idle_under_tensor_parallelism, rewritten_fixtures, kind)


def _pipelined(folder, kind, cut, saved):
    mesh = mesh_of(pp=2, dp=2)
    stage, own = mesh.get_coordinate()
    reference = styled(folder, kind)

    def own_stage():
        model = styled(folder, kind)
        for number in range(cut, 2) if stage == 0 else range(cut):
            model.layers[number] = nn.Identity()
        setattr(model, "head" if stage == 0 else "embed", nn.Identity())
        return model

    epweave.save_pretrained(epweave.parallelize(own_stage(), mesh=mesh), saved)
    model = epweave.from_pretrained(own_stage, saved, mesh=mesh, progress=False)
    assert ParallelModel.of(model).layout.channel.ranks == [2 * stage, 2 * stage + 1]
    assert_state(model, reference)

    hidden = torch.zeros(2, 4, 16, requires_grad=True)
    ends = [batch(0), hidden, torch.zeros(2, 4, 32, requires_grad=True)][stage : stage + 2]
    part = PipelineStage(model, stage, 2, torch.device("cpu"), *ends, group=mesh.get_group("pp"))
    schedule = ScheduleGPipe(part, 2, loss_fn=lambda output, _: loss_of(output))
    ids = torch.cat([batch(4 * own), batch(4 * own + 2)])
    schedule.step(*[ids] * (stage == 0), target=ids)
    (sum(loss_of(reference(batch(seed))) for seed in (0, 2, 4, 6)) / 4).backward()
    assert_gradients(model, reference)
    expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    assert_close(epweave.clip_grad_norm_(model, 0.1), expected, "norm")
    with refused(match="spans pipeline stages"):
        nn.parallel.DistributedDataParallel(model)


@each_kind
@pytest.mark.parametrize("cut", [1, 2], ids=["a block in each stage", "a stage without one"])
def test_pipeline_parallelism(four_ranks, rewritten_fixtures, kind, cut, tmp_path):
    four_ranks.run(_pipelined, rewritten_fixtures, kind, cut, tmp_path)


def _refused_meshes(folder):
    model = styled(folder, "stacked")
    for arguments, message in (
        ({"mesh": (2, 2)}, "mesh is a tuple"),
        ({"mesh": mesh_of(dp=2, model=2)}, "axis named 'model'"),
        ({"mesh": mesh_of(dp=2, ep=2)["ep"]}, "2 of the world's 4 ranks"),
        ({"mesh": mesh_of(dp=2, ep=2), "ep_size": 4}, "ep_size=4 differs from the mesh's"),
        ({"mesh": mesh_of(pp=2, dp=2), "ep_size": 4}, "does not divide a pipeline stage"),
        ({"sequence_parallel": True}, "there is no tensor parallelism"),
    ):
        with refused(match=message):
            epweave.parallelize(model, **arguments)
    with refused(match="no block of this model has been rewritten"):
        epweave.parallelize(nn.Linear(2, 2), mesh=mesh_of(pp=2, dp=2))

    mesh = mesh_of(dp=2, tp=2)
    unseeded = copy.deepcopy(model)
    unseeded.head.bias.data += dist.get_rank()
    with refused(match=r"`head\.bias` differs between tensor-parallel ranks"):
        epweave.parallelize(unseeded, mesh=mesh)

    def parallel(**arguments):
        return epweave.parallelize(copy.deepcopy(model), **arguments)

    with refused(match="DistributedDataParallel does not work together with tensor parallelism"):
        nn.parallel.DistributedDataParallel(parallel(mesh=mesh))
    with refused(match="different tokens.*sequence_parallel=True"):
        shard_dense_layers(parallel(mesh=mesh), mesh["tp"], sequence=True)(batch(0))
    with refused(match="parallelize was not told of tensor parallelism"):
        epweave.reduce_gradients(shard_dense_layers(parallel(), mesh["tp"]))
    with refused(match=r"`embed\.weight`: under sequence parallelism"):
        epweave.reduce_gradients(parallel(mesh=mesh, sequence_parallel=True))
    with refused(match="sharded over the ranks"):
        epweave.reduce_gradients(fully_shard(parallel(), mesh=mesh["dp"]))
    apart = parallel(mesh=mesh, sequence_parallel=True)
    fully_shard(apart.layers[0].moe.router, mesh=mesh["dp"], reshard_after_forward=True)
    with refused(match="cannot be an FSDP2 unit of its own"):
        apart(batch(0))


def test_combinations_that_do_not_work_are_refused_by_name(four_ranks, rewritten_fixtures):
    four_ranks.run(_refused_meshes, rewritten_fixtures)
