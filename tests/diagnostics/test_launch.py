"""The launch boundary and the tools' schedules, with a kernel that is not epweave's."""

import json
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import pytest
import torch

import epweave
from epweave import _launch

GRAPH = epweave.LaunchGraph("block", ("compute",), owners=(0, 0), ranks=(0,))


class Spy(_launch.Observer):
    name = "a spy"
    capturing = True

    def __init__(self):
        self.log = []

    def open_call(self, boundary, direction, arguments):
        self.log.append((boundary.metadata.owner_labels, direction, arguments))
        return _launch.LaunchCall("the tool's config", "the tool's counters", self)

    def complete(self):
        self.log.append("complete")

    def cancel(self):
        self.log.append("cancel")


@pytest.fixture
def spy():
    tool = Spy()
    _launch.attach(tool)
    yield tool
    _launch.detach(tool)


@pytest.fixture
def boundary():
    return epweave.LaunchBoundary("config", [3], argument_count=1, graph=GRAPH)


def test_without_a_tool_nothing_is_checked_described_or_allocated():
    counters = []
    boundary = epweave.LaunchBoundary(
        "config", counters, argument_count=1, graph=pytest.fail, owner_label=pytest.fail
    )
    assert not boundary.is_active
    with boundary.launch("sideways") as call:
        assert (call.runtime_config, call.observer) == ("config", None)
        assert call.counters is counters
    calls = [None] * 100
    tracemalloc.start()
    for at in range(100):
        calls[at] = boundary.launch("forward")
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, _launch.__file__)])
    tracemalloc.stop()
    assert len(held.traces) == 0


def test_the_boundary_imports_no_tool():
    code = "import sys, epweave._launch; print([m for m in sys.modules if 'epweave.' in m])"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"['epweave._launch']\n"


def test_metadata_is_made_once_on_the_first_capture(spy):
    made = []
    boundary = epweave.LaunchBoundary(
        "config", argument_count=1, graph=lambda: made.append(1) or GRAPH, owner_label=hex
    )
    assert (made, boundary.is_active) == ([], True)
    for _ in range(2):
        with boundary.launch("backward", 7) as call:
            assert (call.runtime_config, call.counters) == (
                "the tool's config",
                "the tool's counters",
            )
    assert made == [1]
    assert spy.log == [(("0x0", "0x1"), "backward", (7,)), "complete"] * 2
    assert (boundary.runtime_config, boundary.metadata.stage_names) == ("config", ("compute",))


def test_a_captured_launch_is_checked(spy, boundary):
    with pytest.raises(ValueError, match="sideways"):
        boundary.launch("sideways", 1)
    with pytest.raises(TypeError, match="1 arguments, not 2"):
        boundary.launch("forward", 1, 2)
    assert spy.log == []


def test_a_call_ends_once(spy, boundary):
    with pytest.raises(KeyError), boundary.launch("forward", 1) as call:
        raise KeyError
    call.cancel()
    call.complete()
    with boundary.launch("forward", 1) as call:
        call.complete()
    call.cancel()
    assert spy.log[1::2] == ["cancel", "complete"]
    assert len(spy.log) == 4
    assert boundary.counters == [3]


def test_a_failure_while_completing_cancels_and_propagates(spy, boundary):
    spy.complete = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError), boundary.launch("forward", 1):
        pass
    assert spy.log[1:] == ["cancel"]


def test_one_tool_at_a_time(tmp_path, boundary):
    with epweave.profile(tmp_path):
        with pytest.raises(RuntimeError, match=r"epweave\.dump .* epweave\.profile"):
            epweave.dump(tmp_path).__enter__()
        assert boundary.is_active
    assert not boundary.is_active


def test_a_device_is_timed_by_events_that_are_read_at_the_end(tmp_path, boundary, monkeypatch):
    stream, waits = SimpleNamespace(milliseconds=0.0), []

    class Event:
        def __init__(self, device, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.time = stream.milliseconds

        def synchronize(self):
            waits.append(self.time)

        def elapsed_time(self, later):
            return later.time - self.time

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: stream)
    with epweave.profile(tmp_path):
        with boundary.launch("forward", torch.empty(0, device="meta")) as call:
            for expert, milliseconds in enumerate([2.5, 40]):
                call.observer.enter("compute", expert)
                stream.milliseconds += milliseconds
        assert waits == [0]  # Only to relate the two clocks.
    events = json.loads((tmp_path / "rank-0.trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events[1:]] == [42500, 2500, 40000]


def run_steps(session, boundary, steps):
    with session:
        for step in range(steps):
            with boundary.launch("forward", None) as call:
                if call.observer is not None:
                    call.observer.enter("compute", 1, rows=step)
                    call.observer.see("compute", "input", torch.full((10,), step), 1)
            session.step()


def dumped_steps(folder):
    """For each window."""
    manifests = (json.loads(path.read_text()) for path in folder.glob("*/manifest.json"))
    return sorted([entry["step"] for entry in manifest["tensors"]] for manifest in manifests)


@pytest.mark.parametrize(
    "schedule",
    [
        {"wait": 1, "warmup": 1, "active": 2, "repeat": 2},
        {"wait": 0, "warmup": 2, "active": 1},
        {"wait": 0, "warmup": 0, "active": 4},
    ],
)
@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
def test_schedules_keep_the_steps_that_torchs_would(tmp_path, boundary, schedule):
    action = torch.profiler.schedule(**schedule)
    kept = [step for step in range(12) if action(step).name.startswith("RECORD")]
    run_steps(epweave.profile(tmp_path, **schedule), boundary, 12)
    events = json.loads((tmp_path / "rank-0.trace.json").read_text())["traceEvents"]
    assert [e["args"]["rows"] for e in events if e["name"] == "compute, Expert 1"] == kept

    run_steps(epweave.dump(tmp_path, **schedule), boundary, 12)
    size = schedule["active"]
    assert dumped_steps(tmp_path) == [kept[at : at + size] for at in range(0, len(kept), size)]


@pytest.mark.parametrize(
    "options",
    [{"active": 0}, {"wait": -1}, {"level": "all"}, {"stages": ["wait"]}, {"experts": ["1"]}],
)
def test_bad_options_are_refused_at_once(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        epweave.dump(tmp_path, **options)


def test_a_window_appears_only_when_it_is_complete(tmp_path, boundary):
    with pytest.raises(KeyError), epweave.dump(tmp_path, active=1) as dump:
        for step in range(2):
            with boundary.launch("forward", None) as call:
                call.observer.see("compute", "input", torch.ones(3))
            assert not (tmp_path / f"step-{step}.rank-0").exists()
            if step == 1:
                raise KeyError
            dump.step()
    assert [path.name for path in tmp_path.iterdir()] == ["step-0.rank-0"]


def test_a_cancelled_call_leaves_no_record(tmp_path, boundary):
    for tool in (epweave.dump, epweave.profile):
        with tool(tmp_path), pytest.raises(KeyError), boundary.launch("forward", None) as call:
            call.observer.enter("compute")
            call.observer.see("compute", "input", torch.ones(3))
            raise KeyError
    assert dumped_steps(tmp_path) == [[]]
    assert len(json.loads((tmp_path / "rank-0.trace.json").read_text())["traceEvents"]) == 1


def test_a_dump_is_never_overwritten(tmp_path, boundary):
    run_steps(epweave.dump(tmp_path), boundary, 2)
    with pytest.warns(UserWarning, match="never overwritten"):
        run_steps(epweave.dump(tmp_path), boundary, 3)
    assert dumped_steps(tmp_path) == [[0, 1]]


def test_the_size_limit_warns_and_keeps_what_fitted(tmp_path, boundary):
    with pytest.warns(UserWarning, match="max_bytes") as warnings:
        run_steps(epweave.dump(tmp_path, max_bytes=200), boundary, 5)
    assert len(warnings) == 1
    assert dumped_steps(tmp_path) == [[0, 1]]
    assert json.loads((tmp_path / "step-0.rank-0/manifest.json").read_text())["truncated"]


def test_a_write_failure_warns_and_the_run_goes_on(tmp_path, boundary):
    (tmp_path / "file").touch()
    for tool in (epweave.dump, epweave.profile):
        with pytest.warns(UserWarning, match="Not a directory"):
            run_steps(tool(tmp_path / "file/folder"), boundary, 2)

    with pytest.warns(UserWarning, match="saves nothing"), epweave.dump(tmp_path / "lost"):
        next((tmp_path / "lost").iterdir()).rmdir()
        for _ in range(2):
            with boundary.launch("forward", None) as call:
                call.observer.see("compute", "input", torch.ones(3))
    assert not any((tmp_path / "lost").iterdir())
