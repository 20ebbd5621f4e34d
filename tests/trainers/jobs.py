"""A job for each way of saving, whose state tells which step it is from. These run on the ranks.

A step adds 1 to every weight, and makes its momentum the negative of that. Each job resumes from
its folder if `resume` is set, calls `resumed` with its step, and trains and saves `steps` times.
"""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import epweave


class Counting(nn.Module):
    def __init__(self):
        import models

        super().__init__()
        self.stacked, self.listed = models.StackedMoE(2), models.ListedMoE(2)
        for number, parameter in enumerate(self.parameters()):
            values = (torch.arange(parameter.numel()) % 7 + number) / 64
            parameter.data = values.view_as(parameter)

    def forward(self, x):
        return {"loss": (self.stacked(x)[0] + self.listed(x)[0]).mean()}


def _optimizer(model):
    @torch.no_grad()
    def count(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            optimizer.state[parameter]["momentum_buffer"] = -parameter.add_(1)

    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    optimizer.register_step_post_hook(count)
    return optimizer


def _rows():
    import models

    return [{"x": torch.ones(2, models.WIDTH)}] * 400


def step_of(model, optimizer=None):
    """Asserts that all of it is from one step."""
    start, whole = Counting().state_dict(), epweave.full_state_dict(model)
    found = {step for k, v in whole.items() for step in (v - start[k]).unique().tolist()}
    found = [found]
    dist.broadcast_object_list(found)
    assert len(found[0]) == 1, f"the weights are from the steps {found[0]}"
    for parameter in optimizer.param_groups[0]["params"] if optimizer else ():
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], -parameter.detach())
    return int(found[0].pop())


def with_accelerate(folder, resume, steps, resumed, rotating=False):
    from accelerate.utils import ProjectConfiguration

    from epweave.integrations.accelerate import Accelerator

    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=rotating, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=project)
    model = accelerator.prepare(Counting())
    optimizer = accelerator.prepare(_optimizer(model))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    accelerator.register_for_checkpointing(schedule)
    place = None if rotating else folder / "state"
    if resume:
        accelerator.load_state(place)
        assert step_of(model, optimizer) == schedule.last_epoch
    resumed(schedule.last_epoch)
    project.iteration = schedule.last_epoch
    for row in _rows()[:steps]:
        accelerator.backward(model(row["x"][None])["loss"])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        accelerator.save_state(place)


def with_trainer(folder, resume, steps, resumed):
    import transformers

    from epweave.integrations.transformers import Trainer

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, lr_scheduler, **_):
            self.last = state.global_step + steps
            if resume:
                assert step_of(model, optimizer) == state.global_step == lr_scheduler.last_epoch
            resumed(state.global_step)

        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step <= self.last
            control.should_training_stop = state.global_step >= self.last

    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    settings = {"use_cpu": True, "per_device_train_batch_size": 1, "save_total_limit": 1}
    arguments = transformers.TrainingArguments(str(folder), max_steps=100, **settings, **quiet)
    model = epweave.parallelize(Counting())
    optimizers = _optimizer(model), None
    trainer = Trainer(
        model, arguments, train_dataset=_rows(), optimizers=optimizers, callbacks=[Watch()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume)


def with_lightning(folder, resume, steps, resumed, in_background=False):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    from epweave.integrations.lightning import ExpertParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Counting()

        def on_train_start(self):
            if resume:
                assert step_of(self.model, trainer.optimizers[0]) == self.global_step
            resumed(self.global_step)
            trainer.fit_loop.epoch_loop.max_steps = self.global_step + steps

        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return _optimizer(self)

    last = ModelCheckpoint(
        folder, save_last=True, save_top_k=0, every_n_train_steps=1, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=ExpertParallelStrategy(cluster_environment=LightningEnvironment()),
        plugins=[AsyncCheckpointIO()] if in_background else [],
        callbacks=[last],
        max_steps=100,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), DataLoader(_rows()), ckpt_path=folder / "last.ckpt" if resume else None)


def with_save_pretrained(folder, resume, steps, resumed):
    if resume:
        model = epweave.from_pretrained(Counting, folder, progress=False)
    else:
        model = epweave.parallelize(Counting())
    resumed(step_of(model))
    for _ in range(steps):
        _optimizer(model).step()
        epweave.save_pretrained(model, folder, max_shard_bytes=4000)


def with_adapters(folder, resume, steps, resumed):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=1, target_modules=["router"], target_parameters=["up"])
    model = peft.get_peft_model(Counting(), config)
    if resume:
        model = peft.PeftModel.from_pretrained(Counting(), folder, is_trainable=True)
    factors = [value for key, value in model.named_parameters() if "lora_B" in key]
    (step,) = {number for factor in factors for number in factor.unique().tolist()}
    resumed(int(step))
    epweave.parallelize(model)
    for _ in range(steps):
        for key, value in model.named_parameters():
            value.detach().add_("lora_B" in key)
        epweave.save_pretrained(model, folder)


JOBS = {
    "accelerate": with_accelerate,
    "accelerate, rotating": functools.partial(with_accelerate, rotating=True),
    "trainer": with_trainer,
    "lightning": with_lightning,
    "lightning, in the background": functools.partial(with_lightning, in_background=True),
    "save_pretrained": with_save_pretrained,
    "adapters": with_adapters,
}
