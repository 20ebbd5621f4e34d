"""Works out who held the others up. It compares lengths, so ranks' clocks need not agree."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .traces import Launch, Traces


class Delay(NamedTuple):
    time: float  # Microseconds for which a typical other rank waited, over all exchanges.
    rank: int
    layer: str
    cause: str


def find_delays(traces: Traces) -> list[Delay]:
    """Longest first."""
    exchanges = defaultdict(list)
    by_place = defaultdict(list)
    for launch in traces.launches:
        by_place[launch.rank, launch.layer].append(launch)
        if launch.exchange is not None:
            exchanges[launch.exchange].append(launch)

    computing: dict[tuple[int, str], float] = defaultdict(float)
    late: dict[tuple[int, str], float] = defaultdict(float)
    for launches in exchanges.values():
        if len(launches) < 2:
            continue
        *others, slowest = sorted(launches, key=lambda launch: launch.stages["compute"])
        usual = statistics.median(launch.stages["compute"] for launch in others)
        computing[slowest.rank, slowest.layer] += slowest.stages["compute"] - usual
        # The last to arrive waits least.
        last, *others = sorted(launches, key=lambda launch: launch.first_wait or 0)
        usual = statistics.median(launch.first_wait or 0 for launch in others)
        late[last.rank, last.layer] += usual - (last.first_wait or 0)

    paces = _paces(traces.launches)
    delays = [
        Delay(time, rank, layer, _blame(traces, by_place[rank, layer], paces[layer]))
        for (rank, layer), time in computing.items()
    ]
    cause = "it arrived late, from work outside the experts"
    delays += [Delay(time, rank, layer, cause) for (rank, layer), time in late.items()]
    return sorted((delay for delay in delays if delay.time > 0), reverse=True)


def _totals(launches: Sequence[Launch]) -> tuple[Counter[int], Counter[int]]:
    times: Counter[int] = Counter()
    rows: Counter[int] = Counter()
    for launch in launches:
        times.update(launch.expert_times)
        rows.update(launch.expert_rows)
    return times, rows


def _paces(launches: Sequence[Launch]) -> dict[str, float]:
    """For each layer, the median expert's time for a row."""
    by_layer = defaultdict(list)
    for launch in launches:
        by_layer[launch.layer].append(launch)
    paces: dict[str, float] = defaultdict(float)
    for layer, its in by_layer.items():
        times, rows = _totals(its)
        if each := [times[expert] / count for expert, count in rows.items() if count]:
            paces[layer] = statistics.median_low(each)
    return paces


def _blame(traces: Traces, launches: Sequence[Launch], usual_pace: float) -> str:
    layer = traces.layers[launches[0].layer]
    mean_load = sum(layer.loads) / max(len(layer.loads), 1)
    compute = sum(launch.stages["compute"] for launch in launches)
    times, rows = _totals(launches)
    if not mean_load:
        return "it computed for longer"
    if 2 * times.total() <= compute:
        mine = launches[0].held
        if not mine:
            return "it computed for longer"
        expert = max(mine, key=layer.loads.__getitem__)
        return (
            f"its experts run as one call; the busiest is {layer.labels[expert]}, with "
            f"{layer.loads[expert] / mean_load:.1f}x the mean rows"
        )
    ((expert, time),) = times.most_common(1)
    cause = (
        f"{layer.labels[expert]} took {time / compute:.0%} of its compute, with "
        f"{layer.loads[expert] / mean_load:.1f}x the mean rows"
    )
    if usual_pace and rows[expert]:
        cause += f" and {time / rows[expert] / usual_pace:.1f}x the usual time for a row"
    return cause
