"""The same checks as on the simulated device, on real ones. Run it as a script.

With one card, NCCL runs at world size 1, and two ranks share the card over gloo. With more, NCCL
runs on two.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "runtime"))

import checks


def run_checks(rank, size, backend, kind, folder):
    device = torch.device(kind, rank % torch.get_device_module(kind).device_count())
    torch.get_device_module(kind).set_device(device)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    # gloo cannot send from a GPU point to point.
    executors = ["collective", "scheduled"] if backend == "nccl" else ["collective"]
    for executor in executors:
        for case in ("stacked", "listed", *checks.BLOCKS):
            checks.matches_one_process(case, lambda model: model.to(device), executor=executor)
            if rank == 0:
                print(
                    f"passed: {case}, {executor}, {size} ranks of {backend} on {kind}", flush=True
                )
    dist.destroy_process_group()


def main(kind="cuda"):
    if not torch.get_device_module(kind).is_available():
        sys.exit(f"This torch ({torch.__version__}) finds no {kind} device.")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    runs = [(2, "gloo")]
    if kind == "cuda":
        runs += [(size, "nccl") for size in (1, 2) if size <= torch.cuda.device_count()]
    for size, backend in runs:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_checks, (size, backend, kind, folder), nprocs=size)


if __name__ == "__main__":
    main(*sys.argv[1:])
