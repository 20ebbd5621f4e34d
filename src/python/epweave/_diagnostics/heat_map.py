"""The report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Sequence

from .traces import Layer

_COLD, _EVEN, _HOT = (49, 110, 175), (247, 247, 244), (190, 50, 35)
_HOTTEST = 3  # Times the layer's mean.
_MOST_NUMBERED = 32  # With more experts, cells are too narrow for their numbers.

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; margin: 24px; color: #1d2125; background: #fff }
h1 { font-size: 20px; margin: 0 0 4px } p { margin: 4px 0 12px; color: #50565c }
.map { overflow-x: auto } pre { font-size: 12px; margin-top: 20px; white-space: pre-wrap }
table { border-collapse: collapse; font-size: 12px; font-variant-numeric: tabular-nums }
th { font-weight: 500; color: #50565c; padding: 2px 8px; white-space: nowrap }
th[scope=row] { text-align: right; color: inherit }
td { border: 1px solid #fff; padding: 4px 6px; min-width: 32px; text-align: center }
.narrow td { padding: 0; min-width: 5px; border-width: 1px 0 }
.narrow th[scope=col] { text-align: left; padding: 2px 0 }
td.first { border-left: 2px solid #1d2125 } .key span { padding: 2px 10px }
"""


def page(layers: dict[str, Layer], summary: str) -> str:
    count = max((len(layer.loads) for layer in layers.values()), default=0)
    stride = 1 if count <= _MOST_NUMBERED else 8
    heads = "".join(
        f'<th scope="col" colspan="{min(stride, count - e)}">{e}</th>'
        for e in range(0, count, stride)
    )
    rows = "\n".join(_row(name, layer, count) for name, layer in layers.items())
    key = "".join(
        f'<span style="{_paint(ratio)}">{ratio:g}&times;</span>'
        for ratio in (0, 0.5, 1, 2, _HOTTEST)
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>epweave: expert load</title>
<style>{_STYLE}</style>
<h1>Rows by layer and expert</h1>
<p class="key">Against the layer's mean: {key} &nbsp; A dark line marks a change of rank.</p>
<div class="map"><table class="{"wide" if stride == 1 else "narrow"}">
<tr><th>Layer / expert</th>{heads}<th>Busiest rank</th></tr>
{rows}
</table></div>
<pre>{html.escape(summary)}</pre>
</html>
"""


def _row(name: str, layer: Layer, columns: int) -> str:
    mean = sum(layer.loads) / max(len(layer.loads), 1)
    cells = []
    for expert, (owner, load) in enumerate(zip(layer.owners, layer.loads, strict=True)):
        ratio = load / mean if mean else 1
        tip = f"{name}, {layer.labels[expert]}, rank {owner}: {load:,} rows, {ratio:.2f}x the mean"
        edge = ' class="first"' if expert and owner != layer.owners[expert - 1] else ""
        text = f"{load:,}" if columns <= _MOST_NUMBERED else ""
        cells.append(f'<td{edge} style="{_paint(ratio)}" title="{html.escape(tip)}">{text}</td>')
    cells += ["<td></td>"] * (columns - len(cells))
    rank, _, ratio = layer.busiest_rank()
    return (
        f'<tr><th scope="row">{html.escape(name)}</th>{"".join(cells)}'
        f"<th>{html.escape(str(rank))}, at {ratio:.2f}&times;</th></tr>"
    )


def _paint(ratio: float) -> str:
    far: Sequence[int] = _COLD if ratio < 1 else _HOT
    share = 1 - ratio if ratio < 1 else min((ratio - 1) / (_HOTTEST - 1), 1)
    colour = "".join(f"{round(a + (b - a) * share):02x}" for a, b in zip(_EVEN, far, strict=True))
    return f"background:#{colour};color:{'#fff' if share > 0.7 else '#1d2125'}"
