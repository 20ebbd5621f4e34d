"""`epweave schedule`: counts, order, the image, the replay and the errors."""

import json
import random
import struct
import zlib

import pytest

from epweave import ExpertParallelError
from epweave._dispatch.scheduled.image import decode

GRAPHS = ["fused-forward", "fused-backward", "expert-forward", "expert-backward"]
SMALL = ["--ep", "2", "--experts", "8", "--seq", "1024"]
THRESHOLDS = 92  # Where the first one lies in an image.


@pytest.fixture
def config(run_epweave):
    def build(*arguments):
        done = run_epweave("schedule", "--json", *map(str, arguments))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return build


@pytest.fixture
def failure(run_epweave):
    def run(*arguments):
        done = run_epweave("schedule", *map(str, arguments))
        assert (done.returncode, done.stdout) == (2, b"")
        return done.stderr.decode()

    return run


def tasks_of(config, operator):
    queued = (config["tasks"][at] for at in config["matrix_queue"] + config["vector_queue"])
    return [task for task in queued if task["operator"] == operator]


def resealed(image):
    return image[:12] + struct.pack("<I", zlib.crc32(image[24:])) + image[16:]


@pytest.mark.parametrize(
    ("tp", "ep", "experts", "seq", "forward", "backward", "slots"),
    [
        (1, 2, 8, 1024, 384, 576, 1024),
        (4, 4, 32, 8192, 1920, 2304, 1024),
        (1, 64, 256, 8192, 49344, 49536, 1024),
        (1, 64, 1024, 128, 3840, 4608, 1104),
    ],
)
def test_the_fused_graphs_counts(config, tp, ep, experts, seq, forward, backward, slots):
    sizes = ["--tp", tp, "--ep", ep, "--experts", experts, "--seq", seq, "--rank", ep - 1]
    for graph, count in (("fused-forward", forward), ("fused-backward", backward)):
        built = config("--graph", graph, *sizes, "--top-k", 2)
        assert (built["task_count"], built["event_capacity"]) == (count, slots)
        assert len(built["tasks"]) == count + 1
        assert (built["vector_workers"], built["event_increment"]) == (48, 1)


def test_the_fused_thresholds(config):
    forward = config("--graph", "fused-forward", *SMALL, "--workers", 5)
    waits = {task["operator"]: task["threshold"] for task in forward["tasks"]}
    assert waits == {
        "dispatch": None,
        "up_projection": 2 * 8,
        "swiglu": 5,
        "down_projection": 2 * 8,
        "combine": 5,
        None: 8 * 8,
    }
    backward = config("--graph", "fused-backward", *SMALL, "--workers", 5)
    assert backward["tasks"][-1]["threshold"] == 8 * 8 + 2 * 5 * 4  # With both weight gradients.


def test_top_k_sizes_the_buffers_and_not_the_tasks(config):
    one, three = (config("--graph", "fused-forward", *SMALL, "--top-k", k) for k in (1, 3))
    assert one["tasks"] == three["tasks"]
    assert (three["send_rows"], three["receive_rows"]) == (3 * 1024, 3 * 2 * 1024)
    huge = config("--graph", "expert-forward", *SMALL, "--seq", 1 << 30, "--top-k", 8)
    assert huge["send_rows"] == 1 << 33


def test_transfers_go_by_expert_then_tile_then_peer_from_this_rank(config):
    built = config("--graph", "fused-forward", "--ep", 3, "--experts", 6, "--seq", 256, "--rank", 1)
    for operator in ("dispatch", "combine"):
        order = [(t["local_expert"], t["first_row"], t["peer"]) for t in tasks_of(built, operator)]
        assert order == [(e, row, peer) for e in (0, 1) for row in (0, 128) for peer in (1, 2, 0)]


@pytest.mark.parametrize(
    ("seq", "tp", "tiles"), [(1, 1, [1]), (300, 1, [128, 128, 44]), (257, 2, [128, 1])]
)
def test_a_last_tile_that_is_not_full_rounds_up(config, seq, tp, tiles):
    built = config("--graph", "fused-forward", "--ep", 1, "--experts", 1, "--seq", seq, "--tp", tp)
    assert [task["rows"] for task in tasks_of(built, "dispatch")] == tiles


@pytest.mark.parametrize("graph", GRAPHS)
def test_random_topologies_verify(run_epweave, graph):
    draw = random.Random(graph).randint
    for _ in range(15):
        experts = draw(1, 40)
        sizes = {"tp": draw(1, 4), "ep": draw(1, 9), "experts": experts, "top-k": draw(1, experts)}
        sizes |= {"seq": draw(1, 2000), "workers": draw(1, 30)}
        options = [f"--{name}={value}" for name, value in sizes.items()]
        done = run_epweave("schedule", "--graph", graph, "--verify", *options)
        assert (done.returncode, done.stderr) == (0, b""), options
        assert f"on {sizes['ep']} ranks".encode() in done.stdout


@pytest.fixture
def images(run_epweave, tmp_path):
    for rank in "01":
        run_epweave("schedule", "--graph", "fused-forward", *SMALL, "--rank", rank, "-o", rank)
    return tmp_path / "0", tmp_path / "1"


def test_a_broken_threshold_fails_the_replay(run_epweave, failure, config, images):
    assert run_epweave("schedule", "--verify", *images).returncode == 0
    waiter = tasks_of(config(images[1]), "swiglu")[0]
    event, image = waiter["wait_event"], bytearray(images[1].read_bytes())
    for threshold, complaint in (
        (25, f"(swiglu, expert 4, peer 0) on rank 1 is stuck on counter {event}, which is at 24"),
        (23, f"counter {event} on rank 1 ends at 24, but its threshold is 23"),
    ):
        struct.pack_into("<I", image, THRESHOLDS + 4 * event, threshold)
        images[1].write_bytes(resealed(image))
        assert complaint in failure("--verify", *images)
    assert "one image for each of the 2 ranks" in failure("--verify", images[0])


def test_a_damaged_image_is_rejected_by_both_readers(failure, images):
    image = images[0].read_bytes()
    for damaged, complaint in (
        (b"", "truncated"),
        (image[:-1], "truncated"),
        (image + b"\0", "corrupt"),
        (image[:500] + bytes([image[500] ^ 1]) + image[501:], "checksum"),
        (image[:8] + b"\2" + image[9:], "version 2 needs a newer epweave"),
        (b"x" + image[1:], "no schedule image"),
    ):
        images[0].write_bytes(damaged)
        assert complaint in failure(images[0])
        with pytest.raises(ExpertParallelError):
            decode(damaged)
    images[0].write_bytes(resealed(image[:88] + b"\xff" * 4 + image[92:]))
    assert "runs past its end" in failure(images[0])


def test_files_of_version_1_still_open(config, repository):
    stored = repository / "fixtures/formats/schedule-v1"
    built = config("--graph", stored / "graph.toml", "--ep", 2, "--experts", 3, "--rank", 1)
    assert config(stored / "rank-1.bin") == built
    assert [op["name"] for op in built["operators"]] == ["send", "left", "right", "add", "back"]
    assert tasks_of(built, "add")[0]["threshold"] == 24 + 1  # Both branches signal one counter.

    decoded = decode((stored / "rank-1.bin").read_bytes())
    assert (decoded.graph, decoded.rank) == ("two-branches", 1)
    events = [built["tasks"][at]["signal_event"] for at in built["matrix_queue"]]
    assert [task.signal_event for task in decoded.matrix_queue] == events


@pytest.fixture
def edited_graph(repository, tmp_path):
    def write(old, new):
        text = (repository / "rules/graphs/fused-forward.toml").read_text()
        assert old in text
        (tmp_path / "graph.toml").write_text(text.replace(old, new, 1))
        return "graph.toml"

    return write


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"rows", "up_weight"', '"rows", "activation"', "up_projection -> swiglu -> up_projection"),
        ('name = "swiglu"', 'name = "dispatch"', "duplicate operator name `dispatch`"),
        ('outputs = ["output"]', 'outputs = ["rows"]', "duplicate tensor name `rows`"),
        ('inputs = ["tokens"]', 'inputs = ["token"]', "`dispatch` reads `token`"),
        ("format = 1", "format = 2", "needs a newer epweave"),
        ('queue = "vector"', 'queu = "vector"', "graph.toml:9:1: error EP601: unknown key `queu`"),
        ('"tile", "peer"', '"tile"', "must include peer"),
        ('"tile", "peer"', '"tiles", "peer"', "`tiles`"),
        ("[[operator]]", "[[operator]", "graph.toml:7:"),
    ],
)
def test_a_bad_graph(failure, edited_graph, old, new, complaint):
    assert complaint in failure("--graph", edited_graph(old, new), *SMALL)


def test_an_operator_that_loses_its_split_is_named(run_epweave, edited_graph):
    graph = edited_graph("{ activation = 0 }", "{ activation = 1 }")
    done = run_epweave("schedule", "--graph", graph, *SMALL, "--json", "--verify")
    assert done.returncode == 0
    assert b"warning EP606: `down_projection` gets one task: it needs `activation`" in done.stderr
    assert [op["task_count"] for op in json.loads(done.stdout)["operators"]] == [64, 96, 64, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--rank", 2], "rank 2 is out of range"),
        (["--rank", -1], "rank -1 is out of range"),
        (["--seq", 0], "must be at least 1"),
        (["--top-k", 9], "of only 8 experts"),
        (["--seq", 1 << 62], "overflows"),
        (["--seq", 1 << 30, "--experts", 1 << 16], "overflows"),
        (["--ep", 1 << 14, "--experts", 1 << 14, "--verify"], "overflows"),
        (["--owners", "0,1"], "2 owners are given for 8 experts"),
        (["--owners", "0,0,0,0,1,1,1,2"], "expert 7, rank 2, is out of range"),
        (["--graph", "fused-froward"], "did you mean `fused-forward`"),
        (["--plan", "plan.json"], "--plan already gives"),
        (["-o", "missing/image"], "cannot write the image"),
    ],
)
def test_a_bad_request(failure, arguments, complaint):
    assert complaint in failure("--graph", "fused-forward", *SMALL, *arguments)


def test_a_plan_gives_the_sizes_and_each_blocks_placement(config, failure, tmp_path):
    sizes = {"dp_size": 1, "tp_size": 2, "cp_size": 1, "pp_size": 1, "ep_size": 2}
    block = {"class": "Block", "form": "routed", "experts": ["experts"]}
    plan = {
        "format": 1,
        "kind": "epweave-plan",
        "model": {"experts": 4, "top_k": 2},
        "parallel_dims": sizes | {"sequence_parallel": True, "loss_parallel": False},
        "boundaries": [
            block | {"fqn": "a", "experts_by_rank": [[0, 1], [2, 3]]},
            block | {"fqn": "b", "experts_by_rank": [[1], [0, 2, 3]]},
        ],
        "parameters": {"expert": 1, "total": 2},
    }
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    common = ["--graph", "fused-forward", "--rank", 1, "--seq", 512, "--verify"]
    stated = [*common, "--tp", 2, "--ep", 2, "--experts", 4, "--top-k", 2]
    assert config(*common, "--plan", "plan.json") == config(*stated)
    uneven = config(*common, "--plan", "plan.json", "--block", "b")
    assert uneven == config(*stated, "--owners", "1,0,1,1")
    assert "no block `c`" in failure(*common, "--plan", "plan.json", "--block", "c")
