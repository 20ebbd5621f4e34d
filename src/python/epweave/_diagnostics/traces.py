"""Reads the ranks' traces back, as launches. Needs no torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import refusal
from .stored import read_versioned

FORMAT = 1
KIND = "epweave-trace"


def trace_path(folder: Path, rank: int | str) -> Path:
    return folder / f"rank-{rank}.trace.json"


class Layer(NamedTuple):
    owners: list[int]  # In the first expert group that has the layer.
    labels: list[str]
    group_size: int
    loads: list[int]  # Summed over ranks and launches.

    def busiest_rank(self) -> tuple[int, int, float]:
        """The rank, its experts' rows, and their ratio to the mean rank's."""
        rows: Counter[int] = Counter()
        for owner, load in zip(self.owners, self.loads, strict=True):
            rows[owner] += load
        rank, most = max(rows.items(), key=lambda item: item[1], default=(0, 0))
        return rank, most, most * self.group_size / max(rows.total(), 1)


@dataclass
class Launch:
    """One rank's part in one exchange. Times are in microseconds."""

    rank: int
    layer: str
    direction: str
    step: int
    exchange: tuple[Any, ...] | None  # Equal on the ranks that took part.
    held: list[int]  # The rank's experts.
    first_wait: int | None = None  # For the other ranks to arrive.
    stages: Counter[str] = field(default_factory=Counter)
    expert_times: Counter[int] = field(default_factory=Counter)
    expert_rows: Counter[int] = field(default_factory=Counter)
    rows: int = 0  # That it computed.
    sent: int = 0  # Bytes.


@dataclass
class Traces:
    world_size: int
    ranks: list[int] = field(default_factory=list)
    layers: dict[str, Layer] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)
    events: list[Any] = field(default_factory=list)
    ignored: list[Path] = field(default_factory=list)  # Left by a run of another size.


def read_traces(folder: Path) -> Traces:
    paths = folder.glob(trace_path(folder, "*").name)
    paths_by_rank = sorted(paths, key=lambda path: (len(path.name), path.name))
    traces = None
    for path in paths_by_rank:
        document = read_versioned(path, KIND, FORMAT, "epweave")
        try:
            traces = traces or Traces(document["epweave"]["world_size"])
            if document["epweave"]["world_size"] == traces.world_size:
                _add(traces, document)
            else:
                traces.ignored.append(path)
        except (KeyError, TypeError, IndexError) as error:
            raise refusal(str(path), f"it is malformed ({error!r})", "Capture it again") from None
    if traces is None:
        raise refusal(str(folder), "there is no trace here", "Write some with epweave.profile")
    if not traces.launches:
        raise refusal(
            str(folder),
            "the traces have no launches",
            "Run a parallel model inside epweave.profile, and call step() if it has a schedule",
        )
    return traces


def _add(traces: Traces, document: Any) -> None:
    rank, layers = document["epweave"]["rank"], document["epweave"]["layers"]
    traces.ranks.append(rank)
    traces.events += document["traceEvents"]
    held = {}
    for name, layer in layers.items():
        held[name] = [expert for expert, owner in enumerate(layer["owners"]) if owner == rank]
        loads = [0] * len(layer["owners"])
        traces.layers.setdefault(
            name, Layer(layer["owners"], layer["labels"], len(layer["ranks"]), loads)
        )

    launches: dict[int, Launch] = {}
    for event in document["traceEvents"]:
        if event["ph"] != "X":
            continue
        args = event["args"]
        if event["cat"] != "launch":
            _add_span(launches[args["launch"]], event["cat"], event["dur"], args)
            continue
        name, direction = args["layer"], args["direction"]
        exchange = None
        if "serial" in args:
            exchange = *layers[name]["ranks"][:1], name, direction, args["serial"]
        launches[args["launch"]] = Launch(rank, name, direction, args["step"], exchange, held[name])
        loads = traces.layers[name].loads
        if not args.get("recomputed") and len(args.get("loads", ())) == len(loads):
            loads[:] = map(sum, zip(loads, args.get("loads", ()), strict=True))
    traces.launches += launches.values()


def _add_span(launch: Launch, stage: str, time: int, args: Any) -> None:
    launch.stages[stage] += time
    launch.sent += args["bytes"]
    if stage == "wait" and launch.first_wait is None:
        launch.first_wait = time
    if stage == "compute":
        expert = args["expert"]
        if expert is None:
            launch.rows = max(launch.rows, args["rows"])
        else:
            launch.expert_times[expert] += time
            launch.expert_rows[expert] = args["rows"]
            launch.rows = max(launch.rows, launch.expert_rows.total())
