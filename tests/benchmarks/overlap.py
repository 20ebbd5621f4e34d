"""The scheduled executor against the collective one, on one MoE block and two CPU ranks.

First on loopback. Then, given root and iproute2, in two network namespaces joined by veth, with
`tc tbf` set so that the collective executor's transfers take as long as its forward compute. The
executors take turns; a ratio is the median over turns, with its quartiles.
"""

import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(REPOSITORY / "tests/runtime"), str(REPOSITORY / "src/python")]
os.environ.setdefault("EPWEAVE_BINARY", str(REPOSITORY / "build/release/src/cli/epweave"))

KINDS = ("listed", "stacked")
EXECUTORS = ("collective", "scheduled")
EXPERTS, WIDTH, INNER, TOKENS = 16, 512, 1024, 2048  # Top-2, and tokens for each rank.


def build_block(kind):
    """The tests' block, at a size where compute matters."""
    import torch
    from parity import FIXTURES
    from test_training import load
    from torch import nn

    torch.manual_seed(0)
    models = load(FIXTURES / "format_1/models.py")
    models.WIDTH = WIDTH
    block = models.Model(kind, EXPERTS, layers=1).layers[0].moe
    if kind == "listed":
        for expert in block.experts:
            expert[0], expert[2] = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)
    else:
        for name, shape in (("up", (WIDTH, INNER)), ("bias", (INNER,)), ("down", (INNER, WIDTH))):
            setattr(block.experts, name, nn.Parameter(torch.randn(EXPERTS, *shape) / 32))
    return block


def step(block, x, backward):
    import torch

    with torch.set_grad_enabled(backward):
        y, _ = block(x)
    if backward:
        y.backward(y.detach())
        x.grad = None
        block.zero_grad()


def time_in_turns(contenders, turns, clock=time.perf_counter):
    """For each function, the slowest rank's seconds in each turn. Collective."""
    import torch
    import torch.distributed as dist

    times = torch.zeros(len(contenders), turns, dtype=torch.float64)
    for turn in range(-2, turns):  # Two to warm up.
        order = list(enumerate(contenders))
        for at, run in order if turn % 2 else reversed(order):
            dist.barrier()
            start = clock()
            run()
            times[at, max(turn, 0)] = clock() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()


def measure(folder, rank, kind, turns):
    import torch
    import torch.distributed as dist

    import epweave
    from epweave._diagnostics.traces import read_traces

    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=int(rank))
    blocks = [epweave.parallelize(build_block(kind), executor=name) for name in EXECUTORS]
    torch.manual_seed(1 + int(rank))
    x = torch.randn(TOKENS, WIDTH, requires_grad=True)
    results = {}
    for title, rows, backward in (
        ("forward", x, False),
        ("forward and backward", x, True),
        ("one token", x[:1], False),
    ):
        runs = [lambda b=block, a=(rows, backward): step(b, *a) for block in blocks]
        results[title] = time_in_turns(runs, int(turns) * (1 if rows is x else 10))

    with epweave.profile(Path(folder, rank)):
        for _ in range(5):
            dist.barrier()
            step(blocks[0], x, backward=False)
    launches = read_traces(Path(folder, rank)).launches
    compute = statistics.median(launch.stages["compute"] for launch in launches) / 1e6
    about = {"times": results, "compute": compute, "sent": launches[0].sent}
    Path(folder, f"{rank}.json").write_text(json.dumps(about))
    dist.destroy_process_group()


def run_ranks(prefixes, interface, kind, turns):
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks = []
        for rank, prefix in enumerate(prefixes):
            command = [*prefix, sys.executable, __file__, folder, str(rank), kind, str(turns)]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=settings)))
            stack.callback(ranks[-1].kill)
        if any(rank.wait() for rank in ranks):
            raise SystemExit("A rank failed.")
        return json.loads(Path(folder, "0.json").read_text())


@contextlib.contextmanager
def slow_link(bits_a_second):
    """Gives the command prefix for each end. Deleting a namespace deletes all that is in it."""

    def run(command):
        subprocess.run(command.split(), check=True)

    names = [f"epweave-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for rank, name in enumerate(names):
            run(f"ip -n {name} address add 10.0.0.{rank + 1}/30 dev wire")
            run(f"ip -n {name} link set wire up")
            run(f"ip -n {name} link set lo up")
            shape = f"tbf rate {bits_a_second:.0f}bit burst 128kb latency 100ms"
            run(f"tc -n {name} qdisc add dev wire root {shape}")
        yield [["ip", "netns", "exec", name] for name in names]


def report(title, measured):
    print(f"{title}; compute {1000 * measured['compute']:.0f} ms forward")
    for name, (collective, scheduled) in measured["times"].items():
        ratios = [a / b for a, b in zip(collective, scheduled, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        print(
            f"  {name:<21} collective {1000 * statistics.median(collective):6.1f} ms, "
            f"scheduled {1000 * statistics.median(scheduled):6.1f} ms: "
            f"{middle:.2f} times as fast ({low:.2f} to {high:.2f})",
            flush=True,
        )


def main(turns=15):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the namespaces are removed.
    can_shape = os.geteuid() == 0 and shutil.which("ip") and shutil.which("tc")
    if not can_shape:
        print("Run as root, with iproute2, to measure a slow link too.")
    for kind in KINDS:
        fast = run_ranks([[], []], "lo", kind, turns)
        report(f"{kind} experts, loopback", fast)
        if can_shape:
            rate = 8 * fast["sent"] / fast["compute"]
            with slow_link(rate) as prefixes:
                slow = run_ranks(prefixes, "wire", kind, turns)
            report(f"{kind} experts, {rate / 1e6:.0f} Mbit/s", slow)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
