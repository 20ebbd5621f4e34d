"""Who writes what, when the ranks save together."""

import copy
import errno
import itertools
import os
import re

import pytest
import torch
import torch.distributed as dist
from meshes import plan_for, simple
from test_checkpoints import assert_stored, refused, write
from test_training import each_kind

import epweave
from epweave._checkpoints.loading import load_into
from epweave._checkpoints.tensor_files import Draft
from epweave._ranks.layout import Layout

HELD = [[1, 4], [], [0, 2, 5], [3]]


def saved_by_this_rank(model, folder, **options):
    """The keys of each shard that it wrote, with None for each time that the ranks met."""
    events, add_shard, meet = [], Draft.add_shard, Layout.from_everyone
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Draft, "add_shard", lambda *a: events.append(list(a[1])) or add_shard(*a))
        patch.setattr(Layout, "from_everyone", lambda *a: events.append(None) or meet(*a))
        epweave.save_pretrained(model, folder, **options)
    return events


def experts_in(events):
    keys = " ".join(key for shard in events if shard for key in shard)
    return sorted({int(number) for number in re.findall(r"experts\.(\d+)\.", keys)})


def _placed(source, kind):
    reference = simple(source, kind)
    plan = plan_for(reference, HELD, dp_size=4)
    return epweave.parallelize(copy.deepcopy(reference), plan=plan), reference


def _together(source, kind, folder):
    model, reference = _placed(source, kind)
    events = saved_by_this_rank(model, folder, max_shard_bytes=4_000)
    assert_stored(folder, reference.state_dict())
    assert any(events)
    assert not any(first and second for first, second in itertools.pairwise(events))
    assert experts_in(events) == (HELD[dist.get_rank()] if kind == "listed" else [])


@each_kind
def test_each_rank_writes_and_they_meet_after_each_shard(
    four_ranks, rewritten_fixtures, kind, tmp_path
):
    four_ranks.run(_together, rewritten_fixtures, kind, tmp_path)


def _apart(source, kind, folder):
    model, reference = _placed(source, kind)
    machine = dist.get_rank() // 2
    events = saved_by_this_rank(model, folder / str(machine), max_shard_bytes=4_000)
    assert any(events) == (machine == 0)
    assert os.listdir(folder) == ["0"]
    assert_stored(folder / "0", reference.state_dict())


@each_kind
def test_ranks_that_do_not_see_the_folder_send(four_ranks, rewritten_fixtures, kind, tmp_path):
    four_ranks.run(_apart, rewritten_fixtures, kind, tmp_path)


def _one_disk_full(source, folder):
    model, reference = _placed(source, "listed")
    epweave.save_pretrained(model, folder)
    before = sorted(os.listdir(folder))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 3:
            patch.setattr(Draft, "add_shard", full)
        with pytest.raises((OSError, epweave.ExpertParallelError), match="No space left"):
            epweave.save_pretrained(model, folder)
    dist.barrier()
    assert sorted(os.listdir(folder)) == before
    assert_stored(folder, reference.state_dict())


def test_nothing_is_committed_if_one_writer_fails(four_ranks, rewritten_fixtures, tmp_path):
    four_ranks.run(_one_disk_full, rewritten_fixtures, tmp_path)


def _changed_by_one_rank(source, kind, folder):
    model, reference = _placed(source, kind)
    name, weight = next((n, p) for n, p in model.named_parameters() if ".experts." in n)
    with torch.no_grad():
        reference.get_parameter(name).mul_(2)
        if dist.get_rank() == 2:  # It holds expert 0.
            weight.mul_(2)
    if kind == "listed":
        epweave.save_pretrained(model, folder)
        assert_stored(folder, reference.state_dict())
    else:
        with refused(match="have made different changes"):
            epweave.save_pretrained(model, folder)
        assert not os.listdir(folder)
        dist.barrier()
        write(reference.state_dict(), folder)
        load_into(model, folder)  # Which is the remedy.
        epweave.save_pretrained(model, folder / "again")
        assert_stored(folder / "again", reference.state_dict())


@each_kind
def test_a_save_is_no_mix_of_the_ranks_changes(four_ranks, rewritten_fixtures, kind, tmp_path):
    four_ranks.run(_changed_by_one_rank, rewritten_fixtures, kind, tmp_path)


def _filled_by_parts(source, folder):
    model, reference = _placed(source, "stacked")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if hasattr(weight, "to_local"):  # All then have one history, and other values.
                weight.zero_().to_local().copy_(
                    reference.get_parameter(name)[HELD[dist.get_rank()]]
                )
    epweave.save_pretrained(model, folder)
    assert_stored(folder, reference.state_dict())


def test_weights_that_were_filled_by_parts_are_saved(four_ranks, rewritten_fixtures, tmp_path):
    four_ranks.run(_filled_by_parts, rewritten_fixtures, tmp_path)
