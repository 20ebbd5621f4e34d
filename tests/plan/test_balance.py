"""`epweave balance`, against every placement that there is."""

import collections
import itertools
import json
import random

import pytest


def request(ranks, blocks):
    document = {"format": 1, "kind": "epweave-balance", "ranks": ranks, "blocks": blocks}
    return json.dumps(document).encode()


@pytest.fixture
def balance(run_epweave):
    def run(ranks, blocks):
        done = run_epweave("balance", input=request(ranks, dict(enumerate(blocks))))
        assert done.returncode == 0, done.stderr.decode()
        return list(json.loads(done.stdout)["blocks"].values())

    return run


def imbalance(owners, loads, ranks):
    totals = collections.Counter()
    for owner, load in zip(owners, loads, strict=True):
        totals[owner] += load
    return max(totals.values()) * ranks / sum(loads)


def random_block(rng, experts, ranks):
    owners = [e * ranks // experts for e in range(experts)]
    rng.shuffle(owners)
    return {"loads": [int(rng.paretovariate(2) * 100) for _ in owners], "owners": owners}


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_it_is_near_the_best_and_moves_few(balance, ranks):
    rng = random.Random(ranks)
    blocks = [random_block(rng, 8, ranks) for _ in range(25)]
    moved = fewest = 0
    for block, result in zip(blocks, balance(ranks, blocks), strict=True):
        loads, start = block["loads"], block["owners"]

        def moves(owners, start=start):
            return sum(old != new for old, new in zip(start, owners, strict=True))

        every = {o: imbalance(o, loads, ranks) for o in set(itertools.permutations(start))}
        after = every[tuple(result["owners"])]
        assert result["before"] == pytest.approx(every[tuple(start)], abs=1e-4)
        assert result["after"] == pytest.approx(after, abs=1e-4)
        assert result["moved"] == moves(result["owners"])
        assert after <= min(1.04 * min(every.values()), every[tuple(start)])
        moved += result["moved"]
        fewest += min(moves(owners) for owners, ratio in every.items() if ratio <= after)
    assert moved <= 1.25 * fewest


def test_a_balanced_block_stays_as_it_is(balance):
    rng = random.Random(0)
    blocks = [random_block(rng, 256, 16) for _ in range(5)]
    again = [b | {"owners": r["owners"]} for b, r in zip(blocks, balance(16, blocks), strict=True)]
    idle = {"loads": [0] * 4, "owners": [3, 0, 0, 1]}
    assert [result["moved"] for result in balance(16, [*again, idle])] == [0] * 6


def test_each_rank_keeps_its_count_of_each_run(balance):
    rng = random.Random(0)
    blocks = [random_block(rng, 14, 4) | {"runs": [9, 5]} for _ in range(50)]
    for block, result in zip(blocks, balance(4, blocks), strict=True):
        for run in (slice(9), slice(9, None)):
            assert sorted(result["owners"][run]) == sorted(block["owners"][run])
        assert result["after"] <= result["before"]


@pytest.mark.parametrize("ranks", [2, 64, 4096])
def test_very_many_experts(balance, ranks):
    experts = 32768
    block = {
        "loads": list(range(experts)),
        "owners": [e * ranks // experts for e in range(experts)],
    }
    (result,) = balance(ranks, [block])
    assert result["before"] > 1.49
    assert result["after"] < 1.011


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"loads": [1, 2], "owners": [0, 2]}, "`blocks.a.owners[1]` must be at most 1"),
        ({"loads": [1, 2], "owners": [0]}, "must have one entry for each of 2 loads"),
        ({"loads": [1, 2], "owners": [0, 1], "runs": [1]}, "`blocks.a.runs` must add up to 2"),
        ({"loads": [1, float("nan")], "owners": [0, 1]}, "`blocks.a.loads[1]` must be a number"),
    ],
)
def test_a_wrong_request(run_epweave, block, message):
    done = run_epweave("balance", input=request(2, {"a": block}))
    assert (done.returncode, done.stdout) == (2, b"")
    assert "EP504" in done.stderr.decode()
    assert message in done.stderr.decode()
