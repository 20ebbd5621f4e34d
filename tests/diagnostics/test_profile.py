"""`epweave.profile` and `report` on a real model, and that no tool changes a result."""

import contextlib
import functools
import html.parser
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict

import pytest
import torch
import torch.distributed as dist
from parity import Unnoticed, loss_of
from test_training import build, ids
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import epweave
from epweave._diagnostics.traces import read_traces

each_kind = pytest.mark.parametrize("kind", ["stacked", "listed"])
each_executor = pytest.mark.parametrize("executor", ["collective", "scheduled"])


def train(model, step=0):
    model.zero_grad()
    output = model(ids(3 * (2 * step + dist.get_rank()), rows=8))  # 40 tokens.
    loss_of(output).backward()
    return [*output, *(p.grad for p in model.parameters() if p.grad is not None)]


def checkpointed(model):
    saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    for layer in model.layers:
        layer.forward = functools.partial(
            checkpoint, layer.forward, use_reentrant=False, context_fn=contexts
        )
    return model


def _same_bits(source, kind, executor, folder):
    for number, wrap in enumerate((lambda model: model, checkpointed)):
        model = wrap(epweave.parallelize(build(source, kind), executor=executor))
        expected = train(model)
        for tool in (epweave.profile, epweave.dump):
            # The second time on one rank only, which the other cannot notice.
            alone = number and dist.get_rank()
            with contextlib.nullcontext() if alone else tool(folder / str(number)):
                for actual, wanted in zip(train(model), expected, strict=True):
                    assert torch.equal(actual, wanted)


@each_kind
@each_executor
def test_results_are_bit_identical_with_a_tool_on(pair, source, kind, executor, tmp_path):
    pair.run(_same_bits, source, kind, executor, tmp_path)


def _profiled(source, kind, executor, folder):
    model = checkpointed(epweave.parallelize(build(source, kind), executor=executor))
    chosen = {}
    for name, layer in model.layers.named_children():
        keep = functools.partial(chosen.setdefault, f"layers.{name}.moe")
        layer.moe.router.register_forward_hook(lambda _, __, y, keep=keep: [keep(y), None][1])
    with epweave.profile(folder):
        train(model)
    return {name: Counter(y.topk(2)[1].flatten().tolist()) for name, y in chosen.items()}


@each_kind
@each_executor
def test_spans_rows_bytes_and_loads(pair, command, source, kind, executor, tmp_path):
    chosen = pair.run(_profiled, source, kind, executor, tmp_path)
    assert command("report", tmp_path)[0] == 0
    loads = {name: [sum(c[name][e] for c in chosen) for e in range(6)] for name in chosen[0]}
    assert json.loads((tmp_path / "loads.json").read_text())["loads"] == loads

    events = json.loads((tmp_path / "rank-1.trace.json").read_text())["traceEvents"][1:]
    launches = [event for event in events if event["cat"] == "launch"]
    assert len(launches) == 2 * 3  # Each layer goes forward, is recomputed, and goes backward.
    for launch in launches:
        layer, number = launch["args"]["layer"], launch["args"]["launch"]
        spans = [e for e in events if e["args"]["launch"] == number and e is not launch]
        assert {span["cat"] for span in spans} == {"wait", "dispatch", "compute", "combine"}
        edges = [edge for span in spans for edge in (span["ts"], span["ts"] + span["dur"])]
        edges = [launch["ts"], *edges, launch["ts"] + launch["dur"]]
        assert edges == sorted(edges)

        computed = {s["args"]["expert"]: s["args"]["rows"] for s in spans if s["cat"] == "compute"}
        if (kind, executor) == ("stacked", "collective"):
            assert computed == {None: sum(loads[layer][3:])}
        else:
            assert [computed.get(e, 0) for e in range(6)] == [0, 0, 0, *loads[layer][3:]]
        sent = [span["args"] for span in spans if span["cat"] == "dispatch"]
        rows = sum(chosen[1][layer][e] for e in (0, 1, 2))
        assert sum(args["rows"] for args in sent) == rows
        if kind == "listed":
            assert sum(args["bytes"] for args in sent) == rows * 16 * 4


def _under_torchs_profiler(source, folder):
    model = epweave.parallelize(build(source, "listed"))
    with torch.profiler.profile() as theirs, epweave.profile(folder):
        train(model)
    return {event.name for event in theirs.events()}


def test_spans_show_in_torchs_profiler(pair, source, tmp_path):
    assert pair.run(_under_torchs_profiler, source, tmp_path)[1] >= {
        "epweave: compute, Expert 4 (layers.0.moe forward)",
        "epweave: compute, Expert 4 (layers.0.moe backward)",
        "epweave: dispatch (layers.1.moe backward)",
    }


def _slowed(source, kind, executor, where, folder):
    model = epweave.parallelize(build(source, kind), executor=executor)
    experts = model.layers[1].moe.experts

    def pause(_, args):
        if kind == "listed" or where != "expert" or (args[1] == 1).any():  # Local 1 is expert 4.
            time.sleep(0.4)

    if dist.get_rank() == 1 and where == "backward":
        experts[4].register_full_backward_pre_hook(Unnoticed(pause))
    elif dist.get_rank() == 1:
        module = model.layers[1].mix if where == "dense" else experts
        (
            experts[4] if module is experts and kind == "listed" else module
        ).register_forward_pre_hook(Unnoticed(pause))
    with epweave.profile(folder, warmup=1) as profiler:
        with torch.no_grad():
            model(ids(0, rows=0))
        profiler.step()
        train(model)


@pytest.mark.parametrize(
    ("kind", "executor", "where", "cause"),
    [
        ("listed", "collective", "expert", "Expert 4 took"),
        ("listed", "collective", "backward", "Expert 4 took"),
        ("listed", "scheduled", "expert", "Expert 4 took"),
        ("stacked", "scheduled", "expert", "Expert 4 took"),
        ("stacked", "collective", "expert", "its experts run as one call"),
        ("stacked", "collective", "dense", "it arrived late"),
    ],
)
def test_report_finds_what_was_slowed(
    pair, command, source, kind, executor, where, cause, tmp_path
):
    pair.run(_slowed, source, kind, executor, where, tmp_path)
    code, text = command("report", tmp_path)
    first = next(line for line in text.splitlines() if "held" in line)
    assert code == 0
    assert re.match(rf"Rank 1 held the others up for .* ms in layers\.1\.moe: {cause}", first), text


def _skewed(source, plan, folder):
    model = build(source, "listed")
    for layer, favoured in zip(model.layers, ([0, 1], [3, 5]), strict=True):
        layer.moe.router.bias.data[favoured] += 1.5
    epweave.parallelize(model, plan=plan)
    with epweave.profile(folder):
        return train(model)[0].detach()


def test_a_plan_from_the_loads_relieves_the_busiest_rank(
    pair, command, run_epweave, source, tmp_path
):
    def computed(folder):
        """For each layer, the rows that the busier rank's experts ran, over the mean."""
        rows = defaultdict(list)
        for launch in read_traces(tmp_path / folder).launches:
            if launch.direction == "forward":
                rows[launch.layer].append(launch.rows)
        return statistics.mean(max(each) / statistics.mean(each) for each in rows.values())

    outputs = pair.run(_skewed, source, None, tmp_path / "before")
    assert command("report", tmp_path / "before")[0] == 0
    shutil.copy(source, tmp_path)
    (tmp_path / "config.json").write_text('{"kind": "listed", "experts": 6, "layers": 2}')
    done = run_epweave("plan", ".", "--ep=2", "--loads=before/loads.json", "-o", "plan.json")
    assert done.returncode == 0, done.stderr
    again = pair.run(_skewed, source, tmp_path / "plan.json", tmp_path / "after")
    torch.testing.assert_close(again, outputs)

    measured = {"before": computed("before"), "after": computed("after")}
    predicted = json.loads((tmp_path / "plan.json").read_text())["imbalance"]
    assert measured == pytest.approx(predicted, abs=1e-3)
    assert measured["after"] < 1.2 < 1.5 < measured["before"]


def _named(source, name, folder):
    block = build(source, "stacked").layers[0].moe
    model = epweave.parallelize(nn.ModuleDict({name: block}))
    with epweave.profile(folder):
        model[name](torch.randn(4, 16))


def test_module_names_are_escaped_in_the_page(pair, command, source, tmp_path):
    name = '"><script>alert(1)</script>&amp;'
    pair.run(_named, source, name, tmp_path)
    assert command("report", tmp_path)[0] == 0
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert name in texts
    assert all(tag != "script" and not {"src", "href"} & set(its) for tag, its in tags)
    assert [its["title"].startswith(name) for tag, its in tags if tag == "td"] == [True] * 6


@pytest.fixture
def stored(repository, tmp_path):
    return shutil.copytree(repository / "fixtures/formats/trace-v1", tmp_path / "trace")


def test_traces_of_format_1_are_read_without_torch(stored):
    code = (
        "import runpy, sys; sys.modules['torch'] = None; "
        "runpy.run_module('epweave', run_name='__main__')"
    )
    text = subprocess.check_output([sys.executable, "-c", code, "report", stored], text=True)
    assert re.search(r"Rank 1 held .* layers\.1\.moe: Expert 4 took", text)
    assert (
        len({e["pid"] for e in json.loads((stored / "merged.json").read_text())["traceEvents"]})
        == 2
    )


@pytest.mark.parametrize("name", ["a\nb\x1b[2J\u2028", "::error::x", "##[error]", "\udcff"])
def test_a_layers_name_stays_on_its_line(command, stored, name):
    before = command("report", stored)[1].splitlines()
    for path in stored.glob("rank-*.json"):
        path.write_text(path.read_text().replace('"layers.1.moe"', json.dumps(name)))
    code, printed = command("report", stored)
    assert (code, len(printed.splitlines())) == (0, len(before))
    assert all(line.isprintable() for line in printed.splitlines())
    assert not re.search(r"(?m)^\s*::|##\[", printed)
    assert name in json.loads((stored / "loads.json").read_text())["loads"]


def test_report_explains_traces_that_it_cannot_use(command, stored):
    path = stored / "rank-1.trace.json"
    text = path.read_text()
    for content, complaint in (
        (text[:-40], "not a whole epweave-trace"),
        (text.replace('"format": 1', '"format": 2'), "Upgrade epweave"),
        (text.replace('"dur"', '"length"'), "malformed"),
    ):
        path.write_text(content)
        code, printed = command("report", stored)
        assert (code, complaint in printed) == (2, True), printed
    path.unlink()
    code, printed = command("report", stored)
    assert (code, "ranks [1] have no trace" in printed) == (0, True)
    assert "there is no trace here" in command("report", stored.parent)[1]
