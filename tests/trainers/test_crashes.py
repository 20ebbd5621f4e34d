"""A rank is killed, or its disk fills, at a random point of each kind of save.

Each life of a job is a pair of new processes. It resumes, checks that its state is one step's, and
saves the next step while the fault strikes.
"""

import errno
import itertools
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from jobs import JOBS
from ranks import Ranks
from runs import PRELOAD, launched

LIVES = int(os.environ.get("EPWEAVE_CRASHES", "6"))
_CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "open")


@pytest.fixture(scope="module")
def parent(small_models):
    with Ranks(1, [small_models], PRELOAD) as ranks:
        ranks.run(_leave_the_group)
        yield ranks


def _leave_the_group():
    dist.destroy_process_group()


def _strike(fault):
    """A limit on the size of files also stops writers that are not Python's, midway."""
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "killed while writing":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    if fault == "full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _live(job, folder, notes, rank, fault):
    """Notes the step that it resumed, and then a dot for each use of the folder."""
    counter, is_armed = itertools.count(), []

    def audit(event, args):
        is_relative = event in ("os.remove", "os.rmdir") and args[-1] not in (None, -1)
        if is_armed and event in _CHANGES and (is_relative or str(folder) in str(args[0])):
            os.write(notes, b".")
            if fault and (rank, next(counter)) == fault[:2]:
                _strike(fault[2])

    def resumed(step):
        os.write(notes, f"{step} ".encode())
        dist.barrier()
        is_armed.append(True)

    sys.addaudithook(audit)
    with launched():
        JOBS[job](folder, folder.exists(), 1, resumed)


def _life(job, folder, fault=None):
    """By rank: the step that it resumed, its uses of the folder, and whether it lived."""
    children = []
    with tempfile.TemporaryDirectory() as meeting:
        for rank in range(2):
            heard, notes = os.pipe()
            if (child := os.fork()) == 0:
                try:
                    place, timeout = f"file://{meeting}/store", timedelta(seconds=60)
                    dist.init_process_group("gloo", place, timeout, 2, rank)
                    _live(job, folder, notes, rank, fault)
                    os._exit(0)
                except BaseException:
                    os.write(notes, traceback.format_exc()[-4000:].encode())
                finally:
                    os._exit(1)
            os.close(notes)
            children.append((child, heard))
        results = []
        for child, heard in children:
            with open(heard, encoding="utf-8", errors="replace") as file:
                step, _, rest = (said := file.read()).partition(" ")
            lived = os.waitpid(child, 0)[1] == 0
            assert step.isdecimal(), f"it could not resume: {said}"
            assert lived or fault, said
            results.append((int(step), len(rest) - len(rest.lstrip(".")), lived))
    return results


def _lives(job, folder):
    draw = random.Random(job)
    _life(job, folder)
    uses = [count for _, count, _ in _life(job, folder)]
    possible, deaths = {2}, 0
    for life in range(LIVES):
        rank = 1 if uses[1] and life % 3 == 2 else 0
        # One from each stretch of the save, since its last moments matter most and are few.
        at = int((life + draw.random()) * uses[rank] / LIVES)
        kind = draw.choice(["killed", "killed", "killed while writing", "full", "nearly full"])
        (step, _, lived), (other, *_) = _life(job, folder, (rank, at, kind))
        assert other == step in possible, (rank, at, kind)
        possible, deaths = {step + 1} if lived else {step, step + 1}, deaths + (not lived)
    assert _life(job, folder)[0][0] in possible
    assert deaths >= LIVES // 2
    assert [*Path(folder).rglob(".epweave-pending")] == []


@pytest.mark.parametrize("job", JOBS)
def test_a_resume_gives_one_whole_step(parent, tmp_path, job):
    parent.run(_lives, job, tmp_path / "run", seconds=60 * LIVES)
