"""A rank that exits straight after a collective."""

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
