"""ExpertParallelStrategy, against DDPStrategy on a model that is not parallel."""

import pytest
import torch
import torch.distributed as dist
from runs import (
    CASES,
    assert_same,
    launched,
    loss,
    sequences,
    sgd,
    small_model,
    was_rebalanced,
)
from torch.utils.data import DataLoader

import epweave


def _module(model):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
            self.gain = torch.nn.Parameter(torch.ones(()))

        def training_step(self, ids, _):
            return loss(self.model, ids) * self.gain**2

        def validation_step(self, ids, _):
            self.log("loss", loss(self.model, ids), sync_dist=True, batch_size=len(ids))

        def predict_step(self, ids, _):
            return self.model(ids)[0]

        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    return Module()


def _trainer(folder, strategy="ours", epochs=2, rebalance_every=None, **settings):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    from epweave.integrations.lightning import ExpertParallelStrategy

    environment = {"cluster_environment": LightningEnvironment()}
    if strategy == "ours":
        strategy = ExpertParallelStrategy(rebalance_every=rebalance_every, **environment)
    else:
        strategy = DDPStrategy(find_unused_parameters=True, **environment)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, **quiet, **settings}
    return lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        max_epochs=epochs,
        default_root_dir=folder,
        use_distributed_sampler=False,
        **settings,
    )


def _loader(count):
    return DataLoader(sequences(count)[dist.get_rank() :: dist.get_world_size()], batch_size=2)


def _saved(path):
    return torch.load(path, weights_only=True)["state_dict"]


@launched()
def _resumed(folder, kind, sharded):
    from lightning.pytorch.callbacks import ModelCheckpoint

    reference, stock = _module(small_model(kind)), _trainer(folder / "stock", "stock", epochs=3)
    stock.fit(reference, _loader(16), _loader(4))
    start = _module(small_model(kind)).state_dict()

    keep = ModelCheckpoint(folder / "ours", save_last=True)
    module = _module(small_model(kind))
    _trainer(folder, rebalance_every=1, callbacks=[keep]).fit(module, _loader(16), _loader(5))
    assert was_rebalanced(module)
    files = {path.name for path in folder.glob("ours/*.ckpt")}
    assert len(files) == 2
    assert sorted(p.parent.name for p in folder.glob("ours/optimizer_state/*/*")) == sorted(files)

    # Here the user has parallelized a part, and the gain lies outside it.
    model = epweave.parallelize(small_model(kind, seed=1), 1 if kind == "listed" else 2)
    module = _module(epweave.fully_shard(model) if sharded else model)
    uneven = 4 if sharded else 5
    trainer = _trainer(folder, epochs=3)
    trainer.fit(module, _loader(16), _loader(uneven), ckpt_path=keep.last_model_path)
    best = trainer.checkpoint_callback.best_model_path
    assert_same(_saved(best), reference.state_dict(), start)

    (expected,) = stock.validate(reference, _loader(4), verbose=False)
    (actual,) = trainer.validate(module, _loader(4), ckpt_path="best", verbose=False)
    assert actual == pytest.approx(expected, rel=1e-4)
    outputs = trainer.predict(module, _loader(uneven))
    assert len(outputs) == (1 if sharded else 2 - dist.get_rank())
    for ids, output in zip(_loader(uneven), outputs, strict=True):
        torch.testing.assert_close(output, reference.model(ids)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "sharded"), CASES)
def test_saving_resuming_and_finishing(two, tmp_path, kind, sharded):
    two.run(_resumed, tmp_path, kind, sharded)


@launched()
def _half_precision(folder, precision):
    from lightning.pytorch.plugins import MixedPrecision

    saved = []
    for strategy in ("stock", "ours"):
        scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-23)
        plugin = MixedPrecision(precision, "cpu", scaler if precision == "16-mixed" else None)
        trainer = _trainer(folder / strategy, strategy, plugins=[plugin])
        trainer.fit(_module(small_model("listed")), _loader(16))
        assert precision != "16-mixed" or scaler.get_scale() == 2.0**7  # One step overflowed.
        saved.append(_saved(trainer.checkpoint_callback.best_model_path))
    assert_same(*saved, _module(small_model("listed")).state_dict(), 0.15)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_half_precision(two, tmp_path, precision):
    two.run(_half_precision, tmp_path, precision)


@launched()
def _stock_strategy(folder, kind):
    def parallel(seed=0):
        return _module(epweave.parallelize(small_model(kind, seed=seed)))

    reference, stock = _module(small_model(kind)), _trainer(folder / "whole", "stock")
    stock.fit(reference, _loader(16), _loader(4))
    (expected,) = stock.validate(reference, _loader(4), verbose=False)
    first = _trainer(folder / "first", "stock", epochs=1)
    first.fit(parallel(), _loader(16), _loader(4))
    for strategy in ("stock", "ours"):
        module, trainer = parallel(seed=1), _trainer(folder / strategy, strategy)
        path = first.checkpoint_callback.best_model_path
        trainer.fit(module, _loader(16), _loader(4), ckpt_path=path)
        trainer.save_checkpoint(path := folder / f"{strategy}.ckpt")
        assert_same(_saved(path), reference.state_dict(), _module(small_model(kind)).state_dict())
        (actual,) = trainer.validate(module, _loader(4), verbose=False)
        assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", ["stacked", "listed"])
def test_the_stock_strategy_saves_what_either_resumes(two, tmp_path, kind):
    two.run(_stock_strategy, tmp_path, kind)


@launched()
def _averaged(folder, kind):
    """With a running statistic, which DDP broadcasts."""
    from lightning.pytorch.callbacks import WeightAveraging

    def count(module, inputs):
        module.seen.lerp_(inputs[0].float().mean(), 0.5)

    ends = []
    for strategy in ("stock", "ours"):
        module = _module(small_model(kind))
        module.model.register_buffer("seen", torch.zeros(()))
        module.model.register_forward_pre_hook(count)
        averaging = WeightAveraging(use_buffers=False)
        trainer = _trainer(folder / strategy, strategy, callbacks=[averaging])
        trainer.fit(module, _loader(16), _loader(4))
        ends.append((_saved(trainer.checkpoint_callback.best_model_path), module.model.seen))
    start = _module(small_model(kind)).state_dict() | {"model.seen": 0}
    assert_same(ends[1][0], ends[0][0], start)
    assert ends[1][1] == ends[0][1]


@pytest.mark.parametrize("kind", ["stacked", "listed"])
def test_weight_averaging(two, tmp_path, kind):
    two.run(_averaged, tmp_path, kind)


@launched()
def _fabric(folder, kind):
    import lightning
    from lightning.fabric.plugins.environments import LightningEnvironment
    from lightning.fabric.strategies import DDPStrategy

    def train(model, resume=None, end="end.ckpt"):
        environment = LightningEnvironment()
        strategy = DDPStrategy(cluster_environment=environment, find_unused_parameters=True)
        fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2)
        fabric.launch()
        model, optimizer = fabric.setup(model, sgd(model.parameters()))
        state = {"model": model, "optimizer": optimizer}
        if resume:
            fabric.load(folder / resume, state)
        for ids in _loader(12):
            fabric.backward(loss(model, ids))
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(folder / end, state)
        dist.barrier()
        return torch.load(folder / end, weights_only=True)["model"]

    ends = []
    for prepare in (lambda model: model, epweave.parallelize):
        train(prepare(small_model(kind)), end="half.ckpt")
        ends.append(train(prepare(small_model(kind, seed=1)), resume="half.ckpt"))
    assert_same(ends[1], ends[0], small_model(kind).state_dict())


@pytest.mark.parametrize("kind", ["stacked", "listed"])
def test_fabric(two, tmp_path, kind):
    two.run(_fabric, tmp_path, kind)
