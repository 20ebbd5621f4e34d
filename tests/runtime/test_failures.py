"""When one rank fails or goes elsewhere, the others say which and why, long before the timeout."""

import contextlib
import gc
import logging
import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from meshes import assert_state, simple
from parity import whole
from test_checkpoints import assert_stored
from test_training import each_kind
from training_loops import mean_loss, own_loss, pair, refused, sgd, train

import epweave
from epweave._ranks import peers


def no_room(*_, **__):
    raise torch.OutOfMemoryError("no room")


def _in_an_expert(_):
    return mock.patch.object(torch.nn.functional, "silu", no_room)


def _in_backward(model):
    return model.layers[1].mix.weight.register_hook(no_room)


def _before_backward_reaches_the_model(model):
    return model.register_forward_hook(lambda *a: a[2][0].register_hook(no_room) and None)


def _in_a_dense_layer(model):
    return model.layers[1].mix.register_forward_hook(no_room)


def _out_of_memory(folder, kind, failing, saved):
    model, reference = pair(folder, kind)
    optimizers = sgd(model), sgd(reference)
    train(model, optimizers[0], 3)  # Until the shortest path is taken.
    train(reference, optimizers[1], 3, mean_loss)
    is_failing, said = dist.get_rank() == 1, ""
    try:
        with failing(model) if is_failing else contextlib.nullcontext():
            train(model, optimizers[0])
    except (torch.OutOfMemoryError, epweave.ExpertParallelError) as error:
        said = str(error)
        dcp.save({"run": epweave.TrainingState(model, optimizers[0])}, checkpoint_id=saved / "run")
        epweave.save_pretrained(model, saved / "model")
    assert "no room" in said if is_failing else "raised on rank" in said and "timed out" not in said
    assert_stored(saved / "model", {key: whole(value) for key, value in model.state_dict().items()})

    model.zero_grad()  # And the run can go on.
    train(model, optimizers[0], 2)
    train(reference, optimizers[1], 2, mean_loss)
    assert_state(model, reference, 1e-4)


@each_kind
@pytest.mark.parametrize("failing", [_in_an_expert, _in_backward, _in_a_dense_layer])
def test_out_of_memory_on_one_rank(two_ranks, rewritten_fixtures, kind, failing, tmp_path):
    two_ranks.run(_out_of_memory, rewritten_fixtures, kind, failing, tmp_path)


@pytest.mark.parametrize("failing", [_in_backward, _before_backward_reaches_the_model])
def test_out_of_memory_reaches_other_expert_groups(
    four_ranks, rewritten_fixtures, failing, tmp_path
):
    four_ranks.run(_out_of_memory, rewritten_fixtures, "stacked", failing, tmp_path)


# For a rank's own use, and for another that reads its experts.
_COPYING = "epweave._checkpoints.state.on_cpu", "epweave._sharding.store.Store._copied"


def _out_of_memory_in_a_save(folder, kind, saved):
    model, reference = pair(folder, kind)
    for failing in range(2):
        for save in (epweave.full_state_dict, lambda m: epweave.save_pretrained(m, saved)):
            with contextlib.ExitStack() as stack:
                for copying in _COPYING if dist.get_rank() == failing else ():
                    stack.enter_context(mock.patch(copying, no_room))
                with pytest.raises(
                    (torch.OutOfMemoryError, epweave.ExpertParallelError),
                    match=f"no room|rank {failing} is out of memory",
                ):
                    save(model)
    epweave.save_pretrained(model, saved)
    assert_stored(saved, reference.state_dict())


@each_kind
def test_out_of_memory_in_a_save(two_ranks, rewritten_fixtures, kind, tmp_path):
    two_ranks.run(_out_of_memory_in_a_save, rewritten_fixtures, kind, tmp_path)


def _saving_alone(folder, saved):
    model, _ = pair(folder, "stacked")
    if dist.get_rank() == 1:
        with refused(
            match=r"rank 0: it is in `save_pretrained` at .*test_failures.py.* every rank"
        ):
            own_loss(model)
    epweave.save_pretrained(model, saved)


def test_a_rank_that_saves_alone_is_named(two_ranks, rewritten_fixtures, tmp_path):
    two_ranks.run(_saving_alone, rewritten_fixtures, tmp_path)


def _slow_peer(folder):
    model, _ = pair(folder, "stacked")
    log = logging.getLogger("epweave")
    with mock.patch.object(peers, "LOG_AFTER", 0), mock.patch.object(log, "warning") as warning:
        if dist.get_rank() == 1:
            time.sleep(2)
        own_loss(model)
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_a_long_wait_is_logged_with_the_missing_ranks_place(two_ranks, rewritten_fixtures):
    said = two_ranks.run(_slow_peer, rewritten_fixtures)[0][0]
    assert "at StackedMoE (layers.0.moe.experts), forward: rank 1 is in `_slow_peer` at" in said


def _dead_peer(folder):
    model, _ = pair(folder, "listed")
    train(model, sgd(model))
    if dist.get_rank() == 1:
        os._exit(1)
    with refused() as caught:
        own_loss(model)
    raise RuntimeError(caught.value)


def test_a_dead_peer_is_named(two_ranks, rewritten_fixtures):
    said = r"lost a peer at ListedMoE .*: rank 1 has died or exited.* that rank's own log"
    with pytest.raises(AssertionError, match=said):
        two_ranks.run(_dead_peer, rewritten_fixtures, grace=30)


def _many_worlds(folder, stores):
    rank, counts = dist.get_rank(), []
    for number in range(4):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{stores}/{number}", rank=rank, world_size=2)
        model = epweave.fully_shard(epweave.parallelize(simple(folder, "stacked", layers=1)))
        train(model, sgd(model))
        del model
        for thread in threading.enumerate():
            if thread.name == "epweave":
                thread.join(0.05)
        gc.collect()
        counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
    return counts


def test_a_new_world_frees_the_last_ones_descriptors(two_ranks, rewritten_fixtures, tmp_path):
    try:
        for counts in two_ranks.run(_many_worlds, rewritten_fixtures, tmp_path):
            assert all(
                last <= second for last, second in zip(counts[-1], counts[1], strict=True)
            ), counts
    finally:
        two_ranks.restart()
