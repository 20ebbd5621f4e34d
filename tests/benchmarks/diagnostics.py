"""What the launch boundary and the profiler add to one MoE block, on two CPU ranks.

Times are CPU time, since neither waits for anything. The block is alone, so a whole model's share
is smaller. The profiler's figure includes writing the trace; it is the median over turns with and
without it, with quartiles. The idle boundary is too cheap to show in such a difference, so its
calls in a step are counted, and timed by themselves.
"""

import functools
import statistics
import tempfile
import time
import timeit
from unittest import mock

from overlap import EXECUTORS, KINDS, REPOSITORY, WIDTH, build_block, step, time_in_turns

STEPS = {"training, 512 tokens": (512, True, 1), "one token": (1, False, 40)}  # With repeats.


def idle_seconds(run):
    from epweave._launch import LaunchBoundary, LaunchGraph
    from epweave._watch import Watch

    def counted(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with counted(LaunchBoundary, "launch") as launches, counted(Watch, "enter") as stages:
        run()
    boundary = LaunchBoundary(None, argument_count=1, graph=LaunchGraph("", ()))

    def same_calls():
        for _ in range(launches.call_count):
            with boundary.launch("forward", None) as call:
                watch = Watch(boundary, call)
        for _ in range(stages.call_count):
            watch.enter("compute", 1, 2)

    return min(timeit.repeat(same_calls, timer=time.process_time, number=100, repeat=5)) / 100


def measure(turns):
    import torch
    import torch.distributed as dist

    import epweave

    lines = []
    for kind in KINDS:
        for executor in EXECUTORS:
            block = epweave.parallelize(build_block(kind), executor=executor)
            torch.manual_seed(1 + dist.get_rank())
            for title, (tokens, backward, repeats) in STEPS.items():
                x = torch.randn(tokens, WIDTH, requires_grad=True)
                once = functools.partial(step, block, x, backward)

                def plain(once=once, repeats=repeats):
                    for _ in range(repeats):
                        once()

                with tempfile.TemporaryDirectory() as folder:

                    def profiled(plain=plain):
                        with epweave.profile(folder):
                            plain()

                    off, on = time_in_turns([plain, profiled], turns, time.process_time)
                low, middle, high = statistics.quantiles(map(lambda a, b: b / a - 1, off, on), n=4)
                seconds = statistics.median(off) / repeats
                lines.append(
                    f"{kind:<8}{executor:<11}{title:<21}{1000 * seconds:6.1f} ms   "
                    f"idle {idle_seconds(once) / seconds:.3%}   "
                    f"profiler {middle:+.1%} ({low:+.1%} to {high:+.1%})"
                )
    return lines


def main(turns=31):
    import diagnostics  # The ranks find `measure` by this name, and not as `__main__`.
    from ranks import Ranks

    with Ranks(2, [REPOSITORY / "src/python"]) as ranks:
        print(*ranks.run(diagnostics.measure, turns, seconds=1800)[0], sep="\n")


if __name__ == "__main__":
    main()
