"""Loading, FSDP2, offloading, rebalancing and resuming on the simulated accelerator."""

from pathlib import Path

import checks
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parity import loss_of
from ranks import Ranks
from test_checkpoints import quietly, write
from test_training import ids, load
from torch.distributed.fsdp import CPUOffloadPolicy

import epweave

SHARDING = {
    "plain": False,
    "fully_shard": True,
    "offloaded": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
}


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, [Path(__file__).parent], preload=["pytest", "checks"]) as ranks:
        yield ranks


def _model(kind):
    torch.manual_seed(0)
    return load(checks.SOURCE).Model(kind, 5, 1)


def _loaded(kind, folder, ep_size, sharding):
    import simulated

    options = {"device": simulated.DEVICE, "fully_shard": SHARDING[sharding]}
    model = quietly(lambda: _model(kind), folder, ep_size, **options)
    return model, _sgd(model)


def _sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, 0.9, foreach=False)


def _loss(model, seed, device):
    return loss_of([part.cpu() for part in model(ids(seed).to(device))])


def _step(model, optimizer, step, device=None):
    """Without a device, it stands for all ranks."""
    seeds = range(2) if device is None else [dist.get_rank()]
    losses = [_loss(model, 2 * step + seed, device) for seed in seeds]
    (sum(losses) / len(losses)).backward()
    optimizer.step()
    optimizer.zero_grad()


def _assert_same(model, reference):
    state = epweave.full_state_dict(model)
    if dist.get_rank() == 0:
        torch.testing.assert_close(state, dict(reference.state_dict()), rtol=1e-4, atol=1e-5)


def _resumed(kind, folder, ep_size, sharding):
    """With `ep_size=1`, five experts do not divide among the two replicas."""
    import simulated

    reference = _model(kind)
    start, optimizer = write(reference.state_dict(), folder / "start"), _sgd(reference)
    for step in range(3):
        _step(reference, optimizer, step)
    first, second = (_loaded(kind, start, ep_size, sharding) for _ in range(2))
    _step(*first, 0, simulated.DEVICE)
    epweave.rebalance(*first)
    _step(*first, 1, simulated.DEVICE)
    place = {"checkpoint_id": folder / "state", "process_group": dist.new_group(backend="gloo")}
    simulated.on_host.add(place["process_group"])
    dcp.save({"run": epweave.TrainingState(*first)}, **place)
    dcp.load({"run": epweave.TrainingState(*second)}, **place)
    _step(*second, 2, simulated.DEVICE)
    _assert_same(second[0], reference)


@pytest.mark.parametrize("kind", ["stacked", "listed"])
@pytest.mark.parametrize(
    ("ep_size", "sharding"), [(2, "plain"), (2, "fully_shard"), (2, "offloaded"), (1, "offloaded")]
)
def test_a_run_loads_rebalances_and_resumes(ranks, tmp_path, kind, ep_size, sharding):
    ranks.run(_resumed, kind, tmp_path, ep_size, sharding)


def _initialized(folder):
    def draw(module):
        for parameter in module.parameters(recurse=False):
            parameter.normal_()

    start = write(_model("stacked").state_dict(), folder)
    models = [_loaded("stacked", start, 2, sharding)[0] for sharding in ("plain", "offloaded")]
    for model in models:
        epweave.initialize(model, draw)
    torch.testing.assert_close(*map(epweave.full_state_dict, models), rtol=0, atol=0)


def test_initializing_an_offloaded_model(ranks, tmp_path):
    ranks.run(_initialized, tmp_path)


def _not_the_last_backward(folder):
    """FSDP2 is then still reducing when `backward` returns."""
    import simulated

    model, _ = _loaded("stacked", write(_model("stacked").state_dict(), folder), 1, "fully_shard")
    model.set_is_last_backward(False)
    loss = _loss(model, dist.get_rank(), simulated.DEVICE)
    simulated.host_waits.clear()
    loss.backward()
    return {Path(file).name for file in simulated.host_waits if "/_training/" in file}


def test_no_gradient_is_read_before_the_last_backward_pass(ranks, tmp_path):
    assert ranks.run(_not_the_last_backward, tmp_path) == [set()] * 2


def _with_accelerate(folder):
    import simulated

    from epweave.integrations.accelerate import Accelerator

    def start():
        model = simulated.moved(_model("stacked"))
        model.register_buffer("rank", torch.full((2,), dist.get_rank(), device=simulated.DEVICE))
        accelerator = Accelerator(cpu=True, device_placement=False)
        return accelerator, *accelerator.prepare(model, _sgd(model))

    def train(accelerator, model, optimizer, step):
        accelerator.backward(_loss(model, 2 * step + dist.get_rank(), simulated.DEVICE))
        optimizer.step()
        optimizer.zero_grad()

    reference = _model("stacked")
    reference.register_buffer("rank", torch.zeros(2, dtype=torch.long))
    optimizer = _sgd(reference)
    for step in range(2):
        _step(reference, optimizer, step)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RANK", "LOCAL_RANK"):
            patch.setenv(name, str(dist.get_rank()))
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            patch.setenv(name, "2")
        train(*(first := start()), 0)
        first[0].save_state(folder)
        (second := start())[0].load_state(folder)
        train(*second, 1)
    assert second[1].rank.tolist() == [0, 0]
    _assert_same(second[1], reference)


def test_a_trainer(ranks, tmp_path):
    ranks.run(_with_accelerate, tmp_path)


class _Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts = 6
        self.weight = torch.nn.Parameter(torch.randn(6, 8, 8))

    def forward(self, x, modality, index, weights):
        x = x * torch.arange(1, 3, device=x.device)[modality, None]
        return torch.einsum("th,tkhg,tk->tg", x, self.weight[index], weights)


class _Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = torch.nn.Linear(8, 6), _Experts()

    def forward(self, x, modality):
        weights, index = self.gate(x).softmax(-1).topk(2)
        return self.experts(x, modality, index, weights)


def _two_integer_arguments():
    import simulated

    torch.manual_seed(0)
    block, given = _Block(), (torch.randn(5, 8), torch.arange(5) % 2)
    expected = block(*given)
    epweave.parallelize(simulated.moved(block))
    torch.testing.assert_close(
        block(*(each.to(simulated.DEVICE) for each in given)).cpu(), expected
    )
    return simulated.fatal


def test_a_wrong_reading_of_a_call_is_not_tried_on_the_device(ranks):
    assert ranks.run(_two_integer_arguments) == [[], []]
