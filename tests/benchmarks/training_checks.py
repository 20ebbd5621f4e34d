"""What the checks add to a step of `training_step`, on two CPU ranks with one thread each.

They are too small to show in the difference between two steps, so each is timed where it runs.
The look for overflow runs in every step, and the comparison of replicas once in a period.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / "runtime")]


def measure(shape, turns):
    """The median seconds of a step and of each check in it."""
    import torch
    import torch.distributed as dist
    from training_step import OURS, TOKENS, VOCABULARY, train, whole_model

    import epweave
    from epweave._guards.replica_checks import PERIOD, ReplicaChecks
    from epweave._parallel_model import ParallelModel
    from epweave._training import reduction

    seconds = {"step": [], "overflow": [], "replicas": []}

    def timed(name, function):
        def run(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[name].append(time.perf_counter() - start)
            return result

        return run

    model = epweave.parallelize(whole_model(shape)).train()
    checks, parallel = ReplicaChecks.of(model), ParallelModel.of(model)
    checks.passes = PERIOD  # Past the early ones.
    with mock.patch.object(reduction, "all_finite", timed("overflow", reduction.all_finite)):
        for _ in range(turns):
            ids = torch.randint(VOCABULARY, (2, *TOKENS))[dist.get_rank()]
            timed("step", train)(OURS, model, ids)
            dist.barrier()
            timed("replicas", checks.check)(model, parallel, frozen=False)
    return {name: statistics.median(taken) for name, taken in seconds.items()}, PERIOD


def main(turns=9):
    import training_checks  # The ranks find `measure` by this name, and not as `__main__`.
    from ranks import Ranks
    from training_step import SHAPES

    with Ranks(2, preload=["transformers.modeling_utils"]) as ranks:
        for shape in SHAPES:
            by_rank = ranks.run(training_checks.measure, shape, turns, seconds=900)
            step, overflow, replicas = map(max, *(times.values() for times, _ in by_rank))
            period = by_rank[0][1]
            print(
                f"{shape}: a step takes {1000 * step:.0f} ms, of which overflow takes "
                f"{1000 * overflow:.1f} ms. Replicas take {1000 * replicas:.1f} ms in {period} "
                f"steps. Together they add {(overflow + replicas / period) / (step - overflow):.2%}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    main(parser.parse_args().turns)
