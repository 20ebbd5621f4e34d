"""Runs the benchmarks, each in a process of its own. Every figure is a ratio within one run."""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve()


def main():
    scripts = {
        path.stem: path
        for path in sorted(HERE.parent.glob("*.py"))
        if "def main(" in path.read_text() and path != HERE
    }
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("name", nargs="?", choices=list(scripts), help="default: all of them")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed to that benchmark")
    arguments = parser.parse_args()
    failed = []
    for name in [arguments.name] if arguments.name else scripts:
        print(f"\n== {name}", flush=True)
        if subprocess.run(
            [sys.executable, scripts[name], *arguments.options], check=False
        ).returncode:
            failed.append(name)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
