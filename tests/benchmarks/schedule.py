"""The time to build and write one rank's image, against `import torch`, and by number of tasks.

Each is a whole process. They take turns, and each figure is a median.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BINARY = Path(__file__).resolve().parents[2] / "build/release/src/cli/epweave"
SEQUENCES = {960: 128, 49_344: 8192, 196_800: 32768, 786_624: 131072}  # By number of tasks.


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start


def main(turns=7):
    with tempfile.TemporaryDirectory() as folder:
        build = [os.environ.get("EPWEAVE_BINARY", BINARY), "schedule", "--graph=fused-forward"]
        build += ["--ep=64", "--experts=256", "--top-k=8", f"--output={folder}/image"]
        commands = {tasks: [*build, f"--seq={seq}"] for tasks, seq in SEQUENCES.items()}
        commands["torch"] = [sys.executable, "-W", "ignore", "-c", "import torch"]
        times = {name: [] for name in commands}
        for _ in range(turns):
            for name, command in commands.items():
                Path(folder, "image").unlink(missing_ok=True)
                times[name].append(seconds(command))
    median = {name: statistics.median(each) for name, each in times.items()}
    print(f"import torch    {1000 * median['torch']:7.1f} ms")
    smallest, *larger = SEQUENCES
    print(f"{smallest:>7,} tasks   {1000 * median[smallest]:7.1f} ms")
    for tasks in larger:
        each = 1e9 * (median[tasks] - median[smallest]) / (tasks - smallest)
        print(
            f"{tasks:>7,} tasks   {1000 * median[tasks]:7.1f} ms   "
            f"1/{median['torch'] / median[tasks]:.0f} of the import, {each:.0f} ns a further task"
        )


if __name__ == "__main__":
    main()
