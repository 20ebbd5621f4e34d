"""`python -m epweave report`: where the time went, who held the others up, and the loads."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from .delays import find_delays
from .heat_map import page
from .traces import Launch, Traces, read_traces

_DELAYS_SHOWN = 5
_USUAL_STAGES = ("wait", "dispatch", "compute", "combine")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="what epweave.profile wrote")


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    traces = read_traces(folder)
    for path in traces.ignored:
        print(
            f"warning: ignored {_printable(str(path))}, which is from a run of another size",
            file=sys.stderr,
        )
    if missing := sorted(set(range(traces.world_size)) - set(traces.ranks)):
        print(
            f"warning: ranks {missing} have no trace, so their rows are left out", file=sys.stderr
        )

    summary = summarise(traces)
    loads = {name: layer.loads for name, layer in traces.layers.items() if layer.loads}
    files = {
        "report.html": page(traces.layers, summary),
        "loads.json": json.dumps({"format": 1, "kind": "epweave-loads", "loads": loads}) + "\n",
        "merged.json": json.dumps({"traceEvents": traces.events}) + "\n",
    }
    print(summary)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    print(f"Wrote {', '.join(files)} in {folder}")
    return 0


def summarise(traces: Traces) -> str:
    steps = len({launch.step for launch in traces.launches})
    stages = list(dict.fromkeys([*_USUAL_STAGES, *(s for x in traces.launches for s in x.stages)]))
    by_rank, by_layer = defaultdict(list), defaultdict(list)
    for launch in traces.launches:
        by_rank[launch.rank].append(launch)
        by_layer[launch.layer].append(launch)

    def times(launches: Sequence[Launch]) -> list[str]:
        """In milliseconds, for the mean rank."""
        totals: Counter[str] = Counter()
        for launch in launches:
            totals.update(launch.stages)
        ranks = len({launch.rank for launch in launches})
        return [f"{totals[stage] / ranks / 1000:.1f}" for stage in stages]

    rank_rows = [
        [
            str(rank),
            *times(launches),
            f"{sum(x.rows for x in launches if x.direction == 'forward'):,}",
            f"{sum(x.sent for x in launches) / 1e6:.1f}",
        ]
        for rank, launches in by_rank.items()
    ]
    layer_rows = []
    for name, launches in by_layer.items():
        rank, rows, ratio = traces.layers[name].busiest_rank()
        layer_rows.append([name, *times(launches), str(rank), f"{rows:,}", f"{ratio:.2f}x"])

    lines = [f"Milliseconds in {steps} step{'s' * (steps != 1)}, forward and backward", ""]
    lines += [*_table(["Rank", *stages, "rows", "MB sent"], rank_rows), ""]
    lines += [*_table(["Layer", *stages, "busiest rank", "its rows", "of mean"], layer_rows), ""]
    lines += [
        f"Rank {delay.rank} held the others up for {delay.time / 1000:.1f} ms in "
        f"{delay.layer or 'the model'}: {delay.cause}."
        for delay in find_delays(traces)[:_DELAYS_SHOWN]
    ] or ["No rank held another up."]
    return "\n".join(map(_printable, lines)) + "\n"


def _printable(text: str) -> str:
    """One line that steers neither a terminal nor, with `::` or `##[`, GitHub Actions."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return re.sub(r"^( *):(?=:)", r"\1\\x3a", text).replace("##[", r"\x23#[")


def _table(heads: list[str], rows: list[list[str]]) -> list[str]:
    heads, *rows = ([_printable(cell) for cell in row] for row in (heads, *rows))
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    return [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in (heads, *rows)
    ]
