"""What a checkpoint holds, and which one a run resumes from."""

import errno
import os
import shutil
import time

import jobs
import pytest
import torch
import torch.distributed as dist
from hub_models import arguments, biased_model, examples, load, with_sgd, write_model
from runs import launched, refused, sequences
from safetensors.torch import load_file, save_file

import epweave


def _resumed_step(job, folder, steps=1):
    found = []
    with launched():
        job(folder, True, steps, found.append)
    return found[0]


def _started(job, folder, steps):
    with launched():
        job(folder, False, steps, lambda _: None)


@pytest.mark.parametrize("name", ["accelerate", "trainer", "lightning"])
def test_checkpoints_of_version_1_resume(two, repository, tmp_path, name):
    shutil.copytree(repository / "fixtures/formats/trainers-v1" / name, tmp_path / name)
    for step in (2, 3):
        assert two.run(_resumed_step, jobs.JOBS[name], tmp_path / name) == [step] * 2


@pytest.mark.parametrize("sign", ["no state", "half a state", "unfinished preemption"])
def test_the_last_whole_checkpoint_is_picked(two, repository, tmp_path, sign):
    """Earlier releases and the stock Trainer leave such folders."""
    for step in (2, 10):
        stored = repository / "fixtures/formats/trainers-v1/trainer/checkpoint-2"
        torn = shutil.copytree(stored, tmp_path / f"checkpoint-{step}")
    shutil.rmtree(torn / "optimizer_state")
    if sign == "no state":
        (torn / "trainer_state.json").unlink()
    elif sign == "half a state":
        os.truncate(torn / "trainer_state.json", 100)
    else:
        (torn / "checkpoint-is-incomplete.txt").touch()
    assert two.run(_resumed_step, jobs.with_trainer, tmp_path) == [2, 2]


def _cut_short(folder, allowed):
    """Trains step 1 again over `checkpoint-1`, and stops at one of the renames."""
    replace, left = os.replace, iter(range(allowed))

    def failing(source, target):
        is_in_place = "checkpoint-1" in str(target) and ".epweave-draft" not in str(target)
        if is_in_place and next(left, None) is None:
            raise OSError(errno.EIO, "cut short")
        replace(source, target)

    _started(jobs.with_trainer, folder, 1)
    (folder / "checkpoint-1/notes.txt").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", failing)
        with pytest.raises((OSError, epweave.ExpertParallelError), match="cut short"):
            _started(jobs.with_trainer, folder, 1)
    assert _resumed_step(jobs.with_trainer, folder, steps=0) == 1
    assert (folder / "checkpoint-1/notes.txt").exists()
    assert len(list(folder.glob("checkpoint-1/*.safetensors"))) == 2
    assert list(folder.rglob(".epweave-*")) == []


@pytest.mark.parametrize("allowed", [0, 1, 4])
def test_a_checkpoint_that_is_written_again(two, tmp_path, allowed):
    two.run(_cut_short, tmp_path, allowed)


def _named_by_the_clock(name, folder):
    own = folder / f"run-12h00m0{dist.get_rank()}s"
    _started(jobs.JOBS[name], own, 2)
    assert not list((folder / "run-12h00m01s").rglob("*.distcp"))
    return _resumed_step(jobs.JOBS[name], folder / "run-12h00m00s")


@pytest.mark.parametrize("name", ["accelerate", "accelerate, rotating", "trainer", "lightning"])
def test_ranks_that_name_different_folders_use_the_first_ones(two, tmp_path, name):
    assert two.run(_named_by_the_clock, name, tmp_path) == [2, 2]


def _on_disks_of_their_own(folder):
    steps = []
    (own := folder / str(dist.get_rank())).mkdir()
    with pytest.MonkeyPatch.context() as patch, launched(), refused("rank 1 does not see"):
        patch.chdir(own)
        jobs.with_trainer("run", False, 1, steps.append)
    assert steps == []


def test_a_folder_that_is_not_shared_is_refused_at_the_start(two, tmp_path):
    two.run(_on_disks_of_their_own, tmp_path)


def _failed_in_the_background(folder):
    from lightning.pytorch.plugins.io import TorchCheckpointIO

    def full(*_, **__):
        time.sleep(0.3)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job = jobs.JOBS["lightning, in the background"]
    _started(job, folder, 3)
    assert len(list(folder.glob("optimizer_state/last.ckpt/*"))) == 1
    with pytest.MonkeyPatch.context() as patch, launched():
        patch.setattr(TorchCheckpointIO, "save_checkpoint", full)
        try:
            job(folder, True, 1, lambda _: None)
        except OSError:
            assert dist.get_rank() == 0
    return _resumed_step(job, folder)


def test_a_failed_write_in_the_background_leaves_the_old_checkpoint(two, tmp_path):
    assert two.run(_failed_in_the_background, tmp_path) == [3, 3]


def _trainer(model, folder, ours=True, callbacks=None, **settings):
    import transformers

    from epweave.integrations.transformers import Trainer

    cls = Trainer if ours else transformers.Trainer
    given = arguments(folder, **settings)
    return with_sgd(cls(model, given, train_dataset=examples(40), callbacks=callbacks))


def _adapted(model, **targets):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


@launched()
def _preempted(folder, events):
    """Each rank's timer fires at an event of its own, in the third step."""
    import transformers

    def adapted():
        return _adapted(load(start), target_modules=[], target_parameters=["experts.down_proj"])

    def fire(_, args, state, control, **__):
        manager.is_checkpoint_requested |= state.global_step == 2

    start, own = write_model(folder / "start"), events[dist.get_rank()]
    _trainer(adapted(), folder / "stock", ours=False, save_steps=1).train()
    timer = type("Timer", (transformers.TrainerCallback,), {own: fire} if own else {})
    settings = {"enable_jit_checkpoint": True, "save_strategy": "no"}
    trainer = _trainer(adapted(), folder / "ours", callbacks=[timer], **settings)
    callbacks = trainer.callback_handler.callbacks
    manager = next(each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))
    trainer.train()
    assert trainer.state.global_step == 3
    saved = sorted(path.name for path in folder.glob("ours/*"))
    for name in saved:
        files = (folder / run / name / "adapter_model.safetensors" for run in ("ours", "stock"))
        torch.testing.assert_close(*map(load_file, files))
    return saved


@pytest.mark.parametrize(
    ("events", "steps"),
    [(("on_substep_end", "on_optimizer_step"), [2, 3]), ((None, "on_optimizer_step"), [3])],
)
def test_ranks_that_are_preempted_a_moment_apart_agree(two, tmp_path, events, steps):
    assert two.run(_preempted, tmp_path, events) == [[f"checkpoint-{n}" for n in steps]] * 2


def _stored(folder):
    return {k: v for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


@launched()
def _with_a_head_for_speculation(folder):
    import transformers

    def from_pretrained(cls=transformers.AutoModelForCausalLM, **options):
        return epweave.from_pretrained(cls, start, progress=False, **options)

    def extra(name):
        return {key: value for key, value in _stored(folder / name).items() if key not in own}

    start = write_model(folder / "checkpoint-0")
    own = _stored(folder / "checkpoint-0")
    head = {k.replace("model.layers.1", "mtp.0"): v + 1 for k, v in own.items() if "layers.1" in k}
    dist.barrier()
    if dist.get_rank() == 0:
        save_file(own | head, folder / "checkpoint-0/model.safetensors", {"format": "pt"})
    dist.barrier()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(load(start)), "_keys_to_ignore_on_load_unexpected", ["^mtp"])
        epweave.save_pretrained(from_pretrained(), folder / "ours")
    torch.testing.assert_close(extra("ours"), head, rtol=0, atol=0)

    built = transformers.AutoModelForCausalLM.from_config(load(start).config)
    cut = transformers.AutoModelForCausalLM.from_pretrained(start, num_hidden_layers=1)
    other = transformers.AutoModel.from_pretrained(start)
    for model in (built, cut, other):
        epweave.save_pretrained(epweave.parallelize(model), folder / "other")
        assert len(_stored(folder / "other")) < len(own) or model is built
        assert not any("mtp" in key for key in _stored(folder / "other"))
        dist.barrier()

    # Here transformers loads, and the trainer deletes the checkpoint that the model came from.
    trainer = _trainer(load(start), folder, save_steps=1, max_steps=2, save_total_limit=1)
    trainer.train()
    trainer.save_model(folder / "end")
    assert not os.path.exists(start)
    torch.testing.assert_close(extra("end"), head, rtol=0, atol=0)


def test_tensors_that_the_model_does_not_use_are_carried_through(two, tmp_path):
    two.run(_with_a_head_for_speculation, tmp_path)


@launched()
def _steered(folder):
    import peft
    import transformers

    class Balance(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            for name, counts in epweave.expert_loads(model).items():
                bias = model.get_submodule(name).gate.e_score_correction_bias
                bias += 0.02 * (counts.float().mean() - counts).sign()

    def trained(name, callbacks, resume=None):
        model = _adapted(biased_model(), target_modules=["q_proj"])
        trainer = _trainer(model, folder / name, callbacks=callbacks)
        trainer.train(resume)
        trainer.save_model()
        return model.eval(), load_file(folder / name / "adapter_model.safetensors")

    assert all("lora" in key for key in trained("unsteered", [])[1])
    model, saved = trained("steered", [Balance()])
    resumed = trained("resumed", [Balance()], folder / "steered/checkpoint-2")[1]
    torch.testing.assert_close(resumed, saved)
    by_transformers = biased_model()
    by_transformers.load_adapter(str(folder / "steered"))
    ids = torch.stack(sequences(8))
    with torch.no_grad():
        expected = model(ids).logits
        for again in (
            peft.PeftModel.from_pretrained(biased_model(), folder / "steered"),
            by_transformers,
        ):
            torch.testing.assert_close(again(ids).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_steered_bias_is_saved_with_the_adapter(two, tmp_path):
    two.run(_steered, tmp_path)
