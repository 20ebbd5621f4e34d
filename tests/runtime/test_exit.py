"""Ranks that exit straight after a collective, or before their peers."""

import os
import subprocess
import sys

# Widens the race: gloo's workers lag behind, and the main thread keeps the GIL until the end.
SCRIPT = """
import atexit, os, sys, time
import torch, torch.distributed as dist
from epweave._ranks.groups import own_group

def keep_the_gil():
    end = time.monotonic() + 0.5
    while time.monotonic() < end:
        pass

atexit.register(keep_the_gil)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = own_group([[0]], None)
dist.barrier(group)
core = {min(os.sched_getaffinity(0))}
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, core)
    if thread != os.getpid():
        os.setpriority(os.PRIO_PROCESS, thread, 19)
sys.setswitchinterval(100)
dist.all_reduce(torch.ones(3), group=group)
"""


def test_gloo_does_not_abort_the_exit():
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, env=settings, capture_output=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (0, b"")


ALONE = """
import sys, time
import torch, torch.distributed as dist
import epweave
from models import Model

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
torch.manual_seed(0)
plain, ids = Model("stacked"), torch.arange(8)
torch.manual_seed(0)
model = epweave.parallelize(Model("stacked"))
dist.destroy_process_group()
if rank == 0:
    time.sleep(1)
    torch.save(model, f"{folder}/model.pt")
    with torch.no_grad():
        for each in (model, torch.load(f"{folder}/model.pt", weights_only=False)):
            torch.testing.assert_close(each(ids), plain(ids))
"""


def test_a_rank_saves_and_evaluates_while_its_peer_exits(repository, tmp_path):
    path = os.pathsep.join([str(repository / "fixtures/runtime"), os.environ["PYTHONPATH"]])
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    commands = ([sys.executable, "-B", "-c", ALONE, str(rank), tmp_path] for rank in range(2))
    ranks = [subprocess.Popen(command, env=settings) for command in commands]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
