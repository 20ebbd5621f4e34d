"""What the launch boundary and the profiler add to one MoE block, on two CPU ranks.

Times are CPU time, and include writing the trace. The block is alone, so a whole model's share is
smaller. Both costs are small beside a step's jitter, so the boundary's calls in a step are counted
and then timed by themselves. That leaves out adding up rows and bytes, and cold caches. The last
figure leaves out nothing: it is the median of whole steps with the profiler over those without,
with quartiles, and needs an idle machine.
"""

import functools
import statistics
import tempfile
import time
import timeit
from unittest import mock

from overlap import EXECUTORS, EXPERTS, KINDS, REPOSITORY, WIDTH, build_block, step, time_in_turns

STEPS = {"training, 512 tokens": (512, True, 1), "one token": (1, False, 40)}  # With repeats.


def boundary_seconds(run):
    """For the calls that `run` makes: with no tool, and with the profiler."""
    import epweave
    from epweave._diagnostics.profile import _Timer
    from epweave._dispatch.timeline import Timeline

    def counted(name):
        return mock.patch.object(_Timer, name, autospec=True, side_effect=getattr(_Timer, name))

    graph = epweave.LaunchGraph("model.layers.0.mlp", (), (0,) * EXPERTS)
    boundary = epweave.LaunchBoundary(None, argument_count=1, graph=graph)

    def same_calls():
        for _ in range(100 * launches.call_count):
            with boundary.launch("forward", None) as call:
                timeline = Timeline(boundary, call)
                if call.observer is not None:
                    call.observer.note(1, [100] * EXPERTS)
                for rows in range(-(-stages.call_count // launches.call_count)):
                    timeline.enter("compute", 1, rows)

    def profiled(work=same_calls):
        with tempfile.TemporaryDirectory() as folder, epweave.profile(folder):
            work()

    with counted("complete") as launches, counted("enter") as stages:
        profiled(run)
    return [
        min(timeit.repeat(work, timer=time.process_time, number=1, repeat=5)) / 100
        for work in (same_calls, profiled)
    ]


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
                idle, active = (cost / seconds for cost in boundary_seconds(once))
                lines.append(
                    f"{kind:<8}{executor:<11}{title:<21}{1000 * seconds:6.1f} ms   "
                    f"idle {idle:.3%}   profiler {active:.2%}   "
                    f"whole steps {middle:+.1%} ({low:+.1%} to {high:+.1%})"
                )
    return lines


def main(turns=31):
    import diagnostics  # The ranks find `measure` by this name, and not as `__main__`.
    from ranks import Ranks

    with Ranks(2, [REPOSITORY / "src/python"]) as ranks:
        print(*ranks.run(diagnostics.measure, turns, seconds=1800)[0], sep="\n")


if __name__ == "__main__":
    main()
