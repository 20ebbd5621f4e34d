"""Planning DeepSeek-V3 for 2,048 ranks, against the time that Python takes to import torch.

The two take turns, and each ratio is the median over those turns. Set EPWEAVE_TRANSFORMERS_4 to
add release 4, whose source builds a module for each of 14,848 experts.
"""

import argparse
import importlib.util
import json
import os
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


def seconds(command):
    """Elapsed and CPU time."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    before = clocks()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [end - start for start, end in zip(before, clocks(), strict=True)]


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


if __name__ == "__main__":
    main()
