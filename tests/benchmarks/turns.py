"""Times contenders on ranks. They take turns, and each ratio is the median over those turns."""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / "runtime")]

RANKS = 2
CLOCKS = {"elapsed": time.perf_counter, "CPU": time.process_time}


def parsed(description, cases, turns):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--turns", type=int, default=turns)
    parser.add_argument("--quick", action="store_true", help="tiny models: only shows that it runs")
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    return parser.parse_args()


def take_turns(steps, turns, warm_ups=3):
    """On each rank. `steps[name](turn)` is timed. Gives the seconds by clock, name and turn."""
    import torch.distributed as dist

    seconds = {clock: {name: [] for name in steps} for clock in CLOCKS}
    for turn in range(-warm_ups, turns):
        for name, step in steps.items():
            dist.barrier()
            starts = {clock: read() for clock, read in CLOCKS.items()}
            step(turn)
            for clock, read in CLOCKS.items() if turn >= 0 else ():
                seconds[clock][name].append(read() - starts[clock])
    return seconds


def report(title, by_rank, notes=None):
    """Compares the first contender with each other. A step lasts as long as its slowest rank."""
    print(title)
    ours = next(iter(by_rank[0]["CPU"]))
    for name in by_rank[0]["CPU"]:
        line = f"  {name:<24}"
        for clock in CLOCKS:
            own, first = ([*map(max, *(r[clock][each] for r in by_rank))] for each in (name, ours))
            ratio = statistics.median(a / b for a, b in zip(first, own, strict=True))
            line += f"{1000 * statistics.median(own):9.1f} ms {clock}"
            line += " " * 7 if name == ours else f" ({ratio:.2f})"
        print(line + (notes or {}).get(name, ""), flush=True)
