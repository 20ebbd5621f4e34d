"""Train one step of the rewritten model.py on two ranks, with an installed epweave."""

import copy
import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import epweave


def run_rank(rank):
    from model import SparseBlock

    timeout = datetime.timedelta(seconds=120)
    rendezvous = Path("rendezvous").resolve().as_uri()
    dist.init_process_group("gloo", rendezvous, timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    whole = SparseBlock()
    batches = torch.randn(2, 5, 8)
    parallel = epweave.parallelize(copy.deepcopy(whole))
    assert len(parallel.experts.weight.to_local()) == 2

    output = parallel(batches[rank])
    output.sum().backward()
    expected = [whole(batch) for batch in batches]
    (sum(each.sum() for each in expected) / 2).backward()
    torch.testing.assert_close(output, expected[rank])
    for model in (parallel, whole):
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.testing.assert_close(parallel.gate.weight, whole.gate.weight)
    torch.testing.assert_close(parallel.experts.weight.full_tensor(), whole.experts.weight)
    dist.destroy_process_group()


if __name__ == "__main__":
    assert Path(epweave.__file__).is_relative_to(sys.prefix)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.path.insert(0, os.getcwd())
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
