"""A whole step of `training_step`'s Qwen3-MoE, with clipping and AdamW, beside DDP and FSDP2.

In brackets is epweave's time over that line's. Elapsed time needs two idle cores. Memory is what a
rank's resident set gains at its peak, with the model, its gradients and the optimizer's state. It
is read from /proc, with glibc told to give back what is freed, in ranks that are not timed.
"""

import functools
import gc
import os
import re
from pathlib import Path
from unittest import mock

from training_step import OURS, own_batch, whole_model
from turns import RANKS, parsed, report, take_turns


def with_epweave(model):
    import epweave

    return epweave.parallelize(model)


def with_both(model):
    import epweave

    return epweave.fully_shard(epweave.parallelize(model))


def with_ddp(model):
    from torch.nn.parallel import DistributedDataParallel

    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def with_fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


WAYS = {OURS: with_epweave, "epweave.fully_shard": with_both, "DDP": with_ddp, "FSDP2": with_fsdp}


def stepper(name, shape, quick):
    import torch

    model = WAYS[name](whole_model(shape, quick))
    return functools.partial(step, model, torch.optim.AdamW(model.parameters()), quick)


def step(model, optimizer, quick, _turn):
    import torch

    ids = own_batch(quick)
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def seconds(shape, turns, quick):
    return take_turns({name: stepper(name, shape, quick) for name in WAYS}, turns, warm_ups=2)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak(name, shape, quick):
    stepper(name, shape, True)(0)  # What is imported at a first step is not counted.
    gc.collect()
    before, run = resident("VmRSS"), stepper(name, shape, quick)
    run(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    run(1)
    return resident("VmHWM") - before


def main():
    import whole_step  # The ranks find its functions by this name, and not as `__main__`.
    from ranks import Ranks

    options = parsed(__doc__, ["wide", "narrow"], turns=5)
    preload = ["transformers.models.qwen3_moe.modeling_qwen3_moe"]
    for shape in options.cases:
        frees = mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="16384")
        with frees, Ranks(RANKS, preload=preload) as ranks:
            peaks = {n: max(ranks.run(whole_step.peak, n, shape, options.quick)) for n in WAYS}
        notes = {name: f"{size / 1e6:7.0f} MB at the peak" for name, size in peaks.items()}
        with Ranks(RANKS, preload=preload) as ranks:
            arguments = shape, options.turns, options.quick
            report(shape, ranks.run(whole_step.seconds, *arguments, seconds=1800), notes)


if __name__ == "__main__":
    main()
