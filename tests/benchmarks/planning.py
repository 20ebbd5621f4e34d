"""Planning DeepSeek-V3 for 2,048 ranks, against the time that Python takes to import torch.

The two take turns, and each ratio is the median over those turns. Set EPWEAVE_TRANSFORMERS_4 to
add release 4, whose source builds a module for each of 14,848 experts. Then come
balancing at the usual number of experts and at ten times that, and the refusal of large files.
"""

import argparse
import importlib.util
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
# The defaults of the config's class are the published model's sizes.
CONFIG = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
FLAGS = ["--world-size", "2048", "--memory", "80GiB", "--dtype", "bfloat16", "--shard-dense"]
FLAGS += ["--shard-experts", "--recompute", "full"]
BLOCKS = 58


def seconds(command, given=b"", status=0):
    """Elapsed and CPU time."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    before = clocks()
    done = subprocess.run(command, input=given, capture_output=True, check=False)
    assert done.returncode == status, done.stderr
    return [end - start for start, end in zip(before, clocks(), strict=True)]


def least_cpu(turns, *arguments):
    return min(seconds(*arguments)[1] for _ in range(turns))


def balancing(binary, turns):
    """Long-tailed loads, with the busy experts side by side, as is worst."""
    rng = random.Random(0)

    def request(experts, ranks):
        owners = [e * ranks // experts for e in range(experts)]
        blocks = {
            block: {
                "loads": sorted(int(rng.paretovariate(3) * 1e4) for _ in owners),
                "owners": owners,
            }
            for block in range(BLOCKS)
        }
        document = {"format": 1, "kind": "epweave-balance", "ranks": ranks, "blocks": blocks}
        return json.dumps(document).encode()

    for ranks in (2, 8, 64):
        usual, large = (
            least_cpu(turns, [binary, "balance"], request(n, ranks)) for n in (256, 2560)
        )
        print(
            f"balancing {BLOCKS} blocks on {ranks} ranks: {usual * 1000:.0f} ms for 256 experts, "
            f"and {large / usual:.1f} times that for 2,560"
        )


def refusals(binary, turns):
    contents = {"50 MB": "0," * 25_000_000, "16 MB of objects": '{"a":{}},' * 1_800_000}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            Path(folder, "config.json").write_text(f"[{content}0]")
            taken = least_cpu(turns, [binary, "plan", folder, "--ep", "2"], b"", 2)
            print(f"refusing a config of {name}: {taken * 1000:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    turns = parser.parse_args().turns
    binary = os.environ.get("EPWEAVE_BINARY", REPOSITORY / "build/release/src/cli/epweave")
    sources = {"transformers 5": Path(importlib.util.find_spec("transformers").origin).parent}
    if older := os.environ.get("EPWEAVE_TRANSFORMERS_4"):
        sources["transformers 4"] = Path(older) / "transformers"

    times = {name: [] for name in sources}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for _ in range(turns):
            baseline = seconds([sys.executable, "-c", "import torch"])
            for name, source in sources.items():
                command = [binary, "plan", folder, "--source", source, *FLAGS, "--json"]
                times[name].append((seconds(command), baseline))
    for name, pairs in times.items():
        for column, clock in enumerate(["elapsed", "CPU"]):
            own = statistics.median(ours[column] for ours, _ in pairs)
            ratio = statistics.median(theirs[column] / ours[column] for ours, theirs in pairs)
            print(f"{name}, {clock}: {own * 1000:.0f} ms, 1/{ratio:.0f} of importing torch")
    balancing(binary, turns)
    refusals(binary, turns)


if __name__ == "__main__":
    main()
