"""Checks record and replay on a tiny model that another test has built and made parallel."""

import pytest
import torch
import torch.distributed as dist
from parity import floats, loss_of

import epweave


def assert_replays(model, run):
    """Choices that were recorded while the routers had other weights are made again."""
    rank = dist.get_rank()
    if type(model).__name__.startswith(("VitPose", "Doge")):
        refused = pytest.raises(epweave.ExpertParallelError, match="cannot be recorded")
        with refused, epweave.record_routing(model):
            run(model, rank)  # One has no router, and the other has product keys.
        return

    with torch.no_grad():
        with epweave.record_routing(model) as own:
            expected = floats(run(model, rank))
        with epweave.replay_routing(model, own):
            torch.testing.assert_close(floats(run(model, rank)), expected, rtol=0, atol=0)
        experts = epweave.expert_parameters(model)
        dense = [p for p in model.parameters() if p not in experts and p.dim() > 1]
        for weight in dense:
            weight.copy_(weight.flip(0))
        with epweave.record_routing(model) as other:
            run(model, rank)
        for weight in dense:
            weight.copy_(weight.flip(0))
    assert own.keys() == other.keys()
    assert any(not torch.equal(own[name], other[name]) for name in own)

    epweave.expert_loads(model)
    model.zero_grad()
    with epweave.replay_routing(model, other), epweave.record_routing(model) as made:
        output = run(model, rank)
    loss_of(output).backward()
    torch.testing.assert_close(made, other)
    assert not torch.allclose(floats(output)[0], expected[0])
    if "Nllb" in type(model).__name__:  # Release 5 takes its one-hot mask for the index.
        return
    # What the experts were really sent, where each gets only the tokens that chose it. The last
    # may also stand for experts without weights.
    for name, rows in epweave.expert_loads(model, all_rows=True).items():
        if name in other and len(rows.unique()) > 1:
            chosen = other[name].flatten().bincount(minlength=len(rows))[: len(rows) - 1]
            dist.all_reduce(chosen)
            assert rows[:-1].tolist() == chosen.tolist(), name
