"""The runtime on a simulated accelerator, whose process groups act as NCCL's. See simulated.py."""

import copy
from datetime import timedelta
from pathlib import Path
from unittest import mock

import checks
import pytest
import torch
import torch.distributed as dist
from parity import assert_close
from ranks import Ranks
from test_training import build, ids

import epweave

each_kind = pytest.mark.parametrize("kind", ["stacked", "listed"])


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, [Path(__file__).parent], preload=["pytest", "checks"]) as ranks:
        yield ranks


def _matches(case, options):
    import simulated

    simulated.collectives.clear()
    checks.matches_one_process(case, simulated.moved, **options)
    return [entry for entry in simulated.collectives if entry[0] not in ("send", "recv")]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {}) for case in ("stacked", "listed", *checks.BLOCKS)),
        *((case, {"executor": "scheduled"}) for case in ("stacked", "listed")),
    ],
)
def test_matches_one_process_with_one_order_of_collectives(ranks, case, options):
    first, second = ranks.run(_matches, case, options)
    assert first == second


def _as_replicas(kind):
    import simulated

    checks.matches_one_process(kind, simulated.moved, ep_size=1)


@each_kind
def test_replicas_of_the_experts(ranks, kind):
    ranks.run(_as_replicas, kind)


def _host_waits(kind):
    import simulated

    model = epweave.parallelize(simulated.moved(build(checks.SOURCE, kind, layers=1)))
    batch = ids(dist.get_rank(), rows=8).to(simulated.DEVICE)

    def waits_in(step):
        simulated.host_waits.clear()
        result = step()
        return result, sum("/epweave/" in file for file in simulated.host_waits)

    for _ in range(12):
        model.zero_grad()
        with epweave.no_sync(model):
            output, forward = waits_in(lambda: model(batch))
            _, backward = waits_in(output[0].sum().backward)
    with torch.no_grad():
        token = batch[:1, :1]
        decode = [waits_in(lambda: model(token))[1] for _ in range(3)][-1]
    return forward, backward, decode


@pytest.mark.parametrize(("kind", "expected"), [("stacked", (1, 0, 1)), ("listed", (1, 2, 1))])
def test_a_layer_waits_for_the_device_once(ranks, kind, expected):
    """In backward, listed experts' ranks must also learn which gradients are None."""
    assert ranks.run(_host_waits, kind) == [expected] * 2


def _across_machines():
    import simulated

    from epweave._ranks import sockets

    reference = build(checks.SOURCE, "stacked", layers=3)
    with mock.patch.object(sockets, "connect", lambda group: None):
        # Another timeout gives other groups.
        timeout = timedelta(seconds=61)
        model = epweave.parallelize(simulated.moved(copy.deepcopy(reference)), timeout=timeout)
    on_device = []
    for step in range(4):
        batch = ids(dist.get_rank() + step)
        simulated.collectives.clear()
        output = model(batch.to(simulated.DEVICE))[0]
        on_device.append(sum(not is_on_host for _, is_on_host, _ in simulated.collectives))
        assert_close(output.cpu(), reference(batch)[0], "logits", 1e-4)
        output.sum().backward()
    return on_device


def test_between_machines_the_counts_take_the_devices_links_once_a_pass_is_known(ranks):
    """Three layers dispatch and combine. The first one's counts stay between the hosts."""
    first, second = ranks.run(_across_machines)
    assert first == second
    assert (first[0], first[-1]) == (6, 8)


def _left_on_the_host(kind):
    import simulated  # noqa: F401

    model = epweave.parallelize(build(checks.SOURCE, kind))
    with pytest.raises(epweave.ExpertParallelError, match=r"tokens are on cpu.*set_device"):
        model(ids(0))


@each_kind
def test_a_model_that_was_left_on_the_host_is_told_so(ranks, kind):
    ranks.run(_left_on_the_host, kind)
