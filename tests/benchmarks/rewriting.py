"""`epweave rewrite --diff` on transformers' models, beside ast-grep, ruff, LibCST and grep.

The commands take turns, and each figure is the median CPU time (user and system) of its turns. No
tool uses a cache of its own; the files are in the page cache for all.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from long_methods import chained_calls, many_loops

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("EPWEAVE_BINARY", str(REPOSITORY / "build/release/src/cli/epweave"))
PEERS = ["ast-grep-cli", "libcst"]

# The nearest that ast-grep comes: it renames the method and adds a wrapper, and proves nothing.
SPLIT_RULE = """\
id: split-forward
language: python
rule:
  kind: function_definition
  all:
    - has: {field: name, regex: ^forward$}
    - has: {field: parameters, pattern: $PARAMETERS}
    - has: {field: body, pattern: $BODY, has: {pattern: self.experts, stopBy: end}}
fix: |-
  def forward$PARAMETERS:
      if self.ep_enable:
          $BODY
      return self._forward_impl(*args, **kwargs)

  def _forward_impl$PARAMETERS:
      $BODY
"""
ROUND_TRIP = "import libcst, sys; libcst.parse_module(open(sys.argv[1]).read()).code"


class Cost(NamedTuple):
    cpu: float
    elapsed: float
    megabytes: float


def measure(command, folder):
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in (0, 1), command
    return Cost(
        usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024
    )


def medians(commands, folder, turns):
    rounds = [
        {name: measure(command, folder) for name, command in commands.items()} for _ in range(turns)
    ]
    return {
        name: Cost(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True)))
        for name in commands
    }


def compare(title, commands, folder, turns):
    costs = medians(commands, folder, turns)
    print(f"\n{title}")
    for name, cost in costs.items():
        ratio = cost.cpu / costs["epweave"].cpu
        print(f"  {name:<10}{cost.cpu * 1e3:>9.1f} ms{ratio:>8.2f} times ours")


def growth(title, small, large, folder, turns):
    costs = medians({"one": small, "ten": large}, folder, turns)
    one, ten = costs["one"], costs["ten"]
    print(
        f"\n{title}\n  {ten.cpu / one.cpu:.1f} times the CPU time of one, {ten.megabytes:.0f} MB "
        f"at most against {one.megabytes:.0f}, {ten.cpu / ten.elapsed:.1f} cores busy"
    )


def install_peers():
    """Only this benchmark needs them, so they stay out of the tests' environment."""
    folder = REPOSITORY / "build/peers"
    if not (folder / "bin/ast-grep").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
        subprocess.run([*install, "--target", folder, *PEERS], check=True)
    os.environ["PYTHONPATH"] = str(folder)
    return folder / "bin/ast-grep"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns = parser.parse_args().turns
    installed = Path(importlib.util.find_spec("transformers").origin).parent / "models"
    ours = [BINARY, "rewrite", "--diff"]
    ast_grep = [install_peers(), "scan", "--inline-rules", SPLIT_RULE, "--json=stream"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree(installed, folder / "models", ignore=shutil.ignore_patterns("__pycache__"))
        files = sorted(folder.glob("models/**/*.py"))
        size = sum(path.stat().st_size for path in files) / 1e6
        one = "models/qwen3_moe/modeling_qwen3_moe.py"
        assert subprocess.run([*ast_grep, one], cwd=folder, capture_output=True, check=True).stdout

        tree = {
            "epweave": [*ours, "models"],
            "ast-grep": [*ast_grep, "models"],
            "ruff": [
                shutil.which("ruff"),
                "check",
                "--isolated",
                "--no-cache",
                "--select",
                "F401",
                "models",
            ],
            "grep": ["grep", "-rc", "self.experts", "models"],
        }
        compare(f"All models: {len(files)} files, {size:.0f} MB", tree, folder, turns)
        moe = [path for path in files if b"self.experts" in path.read_bytes()]
        chosen = {"epweave": [*ours, *moe], "ast-grep": [*ast_grep, *moe]}
        compare(f"The {len(moe)} files that mention self.experts", chosen, folder, 2 * turns)
        single = {
            "epweave": [*ours, one],
            "ast-grep": [*ast_grep, one],
            "LibCST": [sys.executable, "-c", ROUND_TRIP, one],
        }
        compare(Path(one).name, single, folder, 5 * turns)

        for copy in range(10):
            shutil.copytree(folder / "models", folder / f"copies/{copy}")
        growth("Ten copies of the tree", [*ours, "models"], [*ours, "copies"], folder, turns)
        largest = max(moe, key=lambda path: path.stat().st_size)
        (folder / "long.py").write_bytes(largest.read_bytes() * 10)
        growth(
            f"Ten times {largest.name} in one file",
            [*ours, largest],
            [*ours, "long.py"],
            folder,
            turns,
        )
        for title, make, count in (
            ("chained calls of unknown functions in a loop", chained_calls, 90),
            ("loops in a method", many_loops, 30),
        ):
            (folder / "one.py").write_text(make(count))
            (folder / "ten.py").write_text(make(10 * count))
            growth(
                f"Ten times {count} {title}", [*ours, "one.py"], [*ours, "ten.py"], folder, turns
            )


if __name__ == "__main__":
    main()
