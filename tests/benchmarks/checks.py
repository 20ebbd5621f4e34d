"""What the run-time checks add to the steps of `training_step`, and what a probe takes in memory.

The checks cost less than a step's jitter, so their own CPU time is summed, against the step's.
"""

import argparse
import os
import re
import sys
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / "runtime")]

FIRST_STEPS = 4


class Clock:
    def __init__(self):
        self.seconds = 0.0

    def around(self, function):
        def timed(*args, **kwargs):
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.thread_time() - start

        return timed


def time_the_checks():
    from epweave._probes.safety import Safety
    from epweave._probes.shortcuts import Shortcuts
    from epweave._probes.stacked import Probed

    clock = Clock()
    for owner, name in (
        (Safety, "look"),
        (Shortcuts, "allow"),
        (Probed, "__init__"),
        (Probed, "cover"),
    ):
        setattr(owner, name, clock.around(getattr(owner, name)))
    return clock


def shares(steps):
    import torch
    from training_step import TOKENS, VOCABULARY, decode, train, whole_model

    import epweave

    model, clock, lines = epweave.parallelize(whole_model("wide")), time_the_checks(), []
    torch.manual_seed(torch.distributed.get_rank())
    for step, size, later in ((train, TOKENS, steps), (decode, (1, 1), 250)):
        model.train(step is train)
        for title, count in (("first", FIRST_STEPS), ("next", later)):
            clock.seconds, start = 0.0, time.thread_time()
            for _ in range(count):
                step("", model, torch.randint(VOCABULARY, size))
            share = clock.seconds / (time.thread_time() - start)
            total = f"{1000 * clock.seconds:.1f} ms in all"
            lines.append(f"{step.__name__}, the {title} {count} steps: {share:.3%}, {total}")
    return lines


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def probe_memory(implementation):
    """The peak of one layer's first call on four tokens, in layers of weights."""
    import torch
    from training_step import whole_model

    import epweave

    model = whole_model("narrow")
    model.set_experts_implementation(implementation)
    block = model.model.layers[0].mlp
    layer = sum(weight.nbytes for weight in block.experts.parameters())
    epweave.parallelize(model.eval())
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    with torch.no_grad():
        block(torch.randn(1, 4, 512))
    return (_resident("VmHWM") - before) / layer


def main():
    import checks  # The ranks find functions by this name, and not as `__main__`.
    from ranks import Ranks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors leave the peak.
    with Ranks(2, [os.environ["EPWEAVE_TRANSFORMERS_NEWEST"]]) as ranks:
        for name in ("grouped_mm", "batched_mm"):
            peak = max(ranks.run(checks.probe_memory, name, seconds=900))
            print(f"The first call under {name} peaks at {peak:.2f} layers", flush=True)
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
    for kind, library in (("Stacked", "NEWEST"), ("Listed", "4")):
        with Ranks(2, [os.environ[f"EPWEAVE_TRANSFORMERS_{library}"]]) as ranks:
            print(kind, *ranks.run(checks.shares, steps, seconds=1800)[0], sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
