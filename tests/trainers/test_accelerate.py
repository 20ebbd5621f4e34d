"""Our Accelerator, against the stock one on a model that is not parallel."""

import pytest
import torch
import torch.distributed as dist
from runs import (
    CASES,
    assert_same,
    assert_same_model,
    launched,
    loss,
    refused,
    sequences,
    sgd,
    small_model,
    was_rebalanced,
)
from torch import nn
from torch.utils.data import DataLoader

import epweave


def _ours(**settings):
    from epweave.integrations.accelerate import Accelerator

    return Accelerator(cpu=True, **settings)


def _stock(**settings):
    import accelerate

    unused = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
    return accelerate.Accelerator(cpu=True, kwargs_handlers=[unused], **settings)


def _prepared(accelerator, model, optimizer=sgd):
    loader = DataLoader(sequences(16), batch_size=2)
    return accelerator.prepare(model, optimizer(model.parameters()), loader)


def _epoch(accelerator, model, optimizer, loader):
    norms = []
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss(model, ids))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
            optimizer.zero_grad()
    return norms


@launched()
def _resumed(folder, kind, sharded):
    from safetensors.torch import load_file

    stock = _stock(gradient_accumulation_steps=2)
    parts = _prepared(stock, small_model(kind))
    expected_norms = _epoch(stock, *parts) + _epoch(stock, *parts)
    expected = stock.get_state_dict(parts[0])
    assert min(expected_norms) > 1

    first = _ours(gradient_accumulation_steps=2, rebalance_every=1)
    model, optimizer, loader = _prepared(first, small_model(kind))
    assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))
    norms = _epoch(first, model, optimizer, loader)
    assert was_rebalanced(model)
    first.save_state(folder / "state")

    second = _ours(gradient_accumulation_steps=2, ep_size=1 if kind == "listed" else 2)
    model = small_model(kind, seed=1)
    parts = _prepared(
        second, epweave.fully_shard(epweave.parallelize(model, 1)) if sharded else model
    )
    second.load_state(folder / "state")
    norms += _epoch(second, *parts)
    assert norms == pytest.approx(expected_norms, rel=1e-4)
    second.save_model(parts[0], folder / "model")
    saved = {
        k: v for file in folder.glob("model/*.safetensors") for k, v in load_file(file).items()
    }
    assert_same(saved, expected, small_model(kind).state_dict())


@pytest.mark.parametrize(("kind", "sharded"), CASES)
def test_saving_resuming_and_finishing(two, tmp_path, kind, sharded):
    two.run(_resumed, tmp_path, kind, sharded)


def _half_precision(precision):
    def train(make):
        with launched():
            accelerator = make(mixed_precision=precision)
            if precision == "fp16":  # accelerate turns it off on CPUs, where torch has it all.
                accelerator.native_amp = True
                accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-23)
            model, *rest = _prepared(accelerator, small_model("stacked"))
            norms = torch.tensor(_epoch(accelerator, model, *rest))
            return accelerator.unwrap_model(model), norms

    (reference, expected), (model, norms) = train(_stock), train(_ours)
    assert norms.isfinite().tolist() == [precision == "bf16", True, True, True]
    torch.testing.assert_close(norms[1:], expected[1:], rtol=0.05, atol=0)
    assert_same_model(model, reference.state_dict(), small_model("stacked").state_dict(), 0.15)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(two, precision):
    two.run(_half_precision, precision)


class _WithHead(nn.Module):
    def __init__(self, body, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head = body, nn.Linear(32, 3)

    def forward(self, ids):
        return self.head(self.body(ids)[0])


@launched()
def _several_models():
    def train(accelerator, model):
        torch.manual_seed(5)
        dense = nn.Sequential(nn.Linear(3, 3))
        optimizer = torch.optim.Adagrad([*model.parameters(), *dense.parameters()], 0.1, 0, 0, 1.0)
        dense, optimizer, model = accelerator.prepare(dense, optimizer, model)
        both = nn.Sequential(model, dense)
        _epoch(accelerator, both, optimizer, accelerator.prepare(DataLoader(sequences(8), 2)))
        return accelerator.unwrap_model(model)

    start = _WithHead(small_model("stacked")).state_dict()
    expected = train(_stock(), _WithHead(small_model("stacked"))).state_dict()
    assert_same_model(train(_ours(), _WithHead(small_model("stacked"))), expected, start)
    partly = _WithHead(epweave.parallelize(small_model("stacked")), seed=dist.get_rank())
    assert_same_model(train(_ours(), partly), expected, start)


def test_a_dense_model_a_new_head_and_an_optimizer_that_starts_with_state(two):
    two.run(_several_models)


@launched()
def _uneven_evaluation():
    accelerator, reference = _ours(), small_model("listed")
    model, loader = accelerator.prepare(small_model("listed"), DataLoader(sequences(3)))
    with torch.no_grad(), accelerator.join_uneven_inputs([model], even_batches=False):
        batches = list(loader)
        for ids in batches:
            torch.testing.assert_close(model(ids), reference(ids))
    return len(batches)


def test_evaluation_on_uneven_shards(two):
    assert two.run(_uneven_evaluation) == [2, 1]


@launched()
def _stock_accelerator(folder, kind):
    from safetensors.torch import load_file

    stock = _stock(gradient_accumulation_steps=2)
    parts = _prepared(stock, small_model(kind))
    norms = _epoch(stock, *parts), _epoch(stock, *parts)
    expected = stock.get_state_dict(parts[0])

    first = _stock(gradient_accumulation_steps=2)
    parts = _prepared(first, epweave.parallelize(small_model(kind)))
    assert _epoch(first, *parts) == pytest.approx(norms[0], rel=1e-4)
    first.save_state(folder / "state")
    dist.barrier()
    for make, sharded in ((_stock, False), (_ours, False), (_ours, True)):
        second, model = make(gradient_accumulation_steps=2), small_model(kind, seed=1)
        epweave.parallelize(model)
        parts = _prepared(second, epweave.fully_shard(model) if sharded else model)
        second.load_state(folder / "state")
        assert _epoch(second, *parts) == pytest.approx(norms[1], rel=1e-4)
        second.save_model(parts[0], place := folder / f"{make.__name__}-{sharded}")
        dist.barrier()
        saved = {k: v for file in place.glob("*.safetensors") for k, v in load_file(file).items()}
        assert_same(saved, expected, small_model(kind).state_dict())


@pytest.mark.parametrize("kind", ["stacked", "listed"])
def test_the_stock_accelerator_saves_what_either_resumes(two, tmp_path, kind):
    two.run(_stock_accelerator, tmp_path, kind)


@launched()
def _refusals():
    with refused("given ep_size=1.*already parallel with ep_size=2"):
        _ours(ep_size=1).prepare(epweave.parallelize(small_model("listed")))
    ours = _ours()
    model = ours.prepare(small_model("listed"))
    with refused("LOMO steps during the backward pass"):
        ours.lomo_backward(loss(model, sequences(1)[0][None]), 0.1)
    ours = _ours()
    dense = ours.prepare(nn.Linear(2, 2))
    with refused("no block"):
        ours.backward(dense(torch.ones(2)).sum())


def test_what_is_refused(two):
    two.run(_refusals)
