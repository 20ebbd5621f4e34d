"""Our Trainer, against the stock one on a model that is not parallel. No source is rewritten."""

import copy
import json
import os
import shutil
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hub_models import arguments, biased_model, examples, load, logged, with_sgd, write_model
from ranks import Ranks
from runs import assert_same, assert_same_model, launched, refused, sequences, was_rebalanced
from safetensors.torch import load_file

import epweave


def _trainer(model, folder, ours=True, options=None, **settings):
    import transformers

    from epweave.integrations.transformers import Trainer

    cls = Trainer if ours else transformers.Trainer
    data = {"train_dataset": examples(40), "eval_dataset": examples(5)}
    return with_sgd(cls(model, arguments(folder, **settings), **data, **options or {}))


def _assert_same_run(trainer, stock, folder, start):
    for name in ("loss", "grad_norm", "eval_loss"):
        assert logged(trainer, name) == pytest.approx(logged(stock, name), rel=2e-4), name
    trainer.save_model(folder)
    assert_same(load(folder).state_dict(), stock.model.state_dict(), load(start).state_dict())


_EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


@launched()
def _first_half(folder, sharded=False):
    model = load(write_model(folder / "start"))
    if sharded:
        epweave.fully_shard(epweave.parallelize(model, ep_size=2))
    _trainer(model, folder / "first", options={"rebalance_every": 1}, **_EVALUATING).train()
    assert was_rebalanced(model)


@launched()
def _second_half(folder, sharded=False):
    import transformers

    start = str(folder / "start")
    stock = _trainer(load(start), folder / "stock", ours=False, **_EVALUATING)
    stock.train()
    assert min(logged(stock, "grad_norm")) > stock.args.max_grad_norm
    model = epweave.from_pretrained(
        transformers.AutoModelForCausalLM, start, progress=False, fully_shard=sharded
    )
    trainer = _trainer(model, folder / "second", **_EVALUATING)
    trainer.train(str(folder / "first/checkpoint-2"))
    _assert_same_run(trainer, stock, folder / "end", start)
    halves = (load(folder / run / "checkpoint-2").state_dict() for run in ("first", "stock"))
    assert_same(*halves, load(start).state_dict())


@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "fully_shard"])
def test_resuming_from_four_ranks_on_two(two, four, tmp_path, sharded):
    four.run(_first_half, tmp_path, sharded)
    two.run(_second_half, tmp_path, sharded)


def _alone(folder):
    """Leaves the group, and goes on as a script that was started without torchrun."""
    from accelerate.state import AcceleratorState

    own = folder / f"alone-{dist.get_rank()}"
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    AcceleratorState._reset_state(reset_partial_state=True)
    # Release 4 keeps the checkpoint's batch size.
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer = _trainer(load(folder / "start"), own, save_strategy="no", **sizes)
    trainer.train(str(folder / "first/checkpoint-2"))
    assert_same_model(trainer.model, *(load(folder / x).state_dict() for x in ("end", "start")))


@pytest.mark.parametrize("release", ["transformers_4", "transformers_newest"])
def test_other_releases(request, tmp_path, release):
    preload = ["pytest", "parity", "without_datasets", "epweave.integrations.transformers"]
    with Ranks(2, [request.getfixturevalue(release), Path(__file__).parent], preload) as ranks:
        ranks.run(_first_half, tmp_path)
        ranks.run(_second_half, tmp_path)
        ranks.run(_alone, tmp_path)


@launched()
def _best_model(folder):
    start = write_model(folder / "start")
    # The worst counts as the best, so that it is not the last.
    settings = {"load_best_model_at_end": True, "metric_for_best_model": "loss", **_EVALUATING}
    settings |= {"greater_is_better": True, "save_only_model": True, "max_grad_norm": 0}
    settings |= {"gradient_checkpointing": True}
    runs = []
    for ours in (False, True):
        options = {"model_init": lambda: load(start)}
        runs.append(_trainer(None, folder / str(ours), ours, options, **settings))
        runs[-1].eval_dataset = examples(40)
        runs[-1].train()
    stock, trainer = runs
    assert logged(trainer, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=2e-4)
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    expected = load(stock.state.best_model_checkpoint).state_dict()
    assert_same_model(trainer.model, expected, load(start).state_dict())


def test_loading_the_best_model(two, tmp_path):
    two.run(_best_model, tmp_path)


@launched()
def _planned(folder, binary):
    """With adapters that transformers adds itself, and which the plan knows nothing of."""
    import peft

    start = write_model(folder / "start")
    command = [binary, "plan", "--json", start, "--world-size", "2", "--ep", "2"]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for boundary in plan["boundaries"]:
        boundary["experts_by_rank"] = [[1, 4], [0, 2, 3, 5]]
    runs = []
    for ours in (False, True):
        torch.manual_seed(0)
        model = load(start)
        model.add_adapter(peft.LoraConfig(target_modules=[], target_parameters=["down_proj"]))
        before = {key: value.clone() for key, value in model.state_dict().items()}
        options = {"plan": plan} if ours else {}
        runs.append(_trainer(model, folder / str(ours), ours, options, max_steps=2))
        runs[-1].train()
    assert len(epweave.local_experts(model.model.layers[0].mlp)) == 2 + 2 * dist.get_rank()
    assert_same_model(model, runs[0].model.state_dict(), before)
    dist.barrier()
    files = (folder / f"{ours}/checkpoint-2/adapter_model.safetensors" for ours in (True, False))
    torch.testing.assert_close(*map(load_file, files))


def test_a_plan(two, tmp_path, binary):
    two.run(_planned, tmp_path, binary)


@launched()
def _bf16(folder):
    start = write_model(folder / "start")
    runs = []
    for ours in (False, True):
        runs.append(_trainer(load(start), folder, ours, bf16=True, save_strategy="no", max_steps=2))
        runs[-1].train()
    assert_same_model(runs[1].model, runs[0].model.state_dict(), load(start).state_dict(), 0.15)


def test_bf16(two, tmp_path):
    two.run(_bf16, tmp_path)


@launched()
def _handed_over(folder, optim):
    """The stock Trainer runs a parallel model, and each trainer resumes from its checkpoint."""
    start, settings = write_model(folder / "start"), {"optim": optim, "learning_rate": 0.01}

    def trained(name, model, ours=False, resume=None):
        trainer = _trainer(model, folder / name, ours, **settings, **_EVALUATING)
        if optim != "sgd":
            trainer.optimizer_cls_and_kwargs = None
        with pytest.MonkeyPatch.context() as patch:
            if not ours:  # It asks for the device "cpu:0", which torch does not know.
                patch.setattr(torch, "load", lambda path, load=torch.load, **_: load(path))
            trainer.train(resume and str(folder / resume / "checkpoint-2"))
        dist.barrier()
        return trainer

    stock = trained("whole", load(start))
    model = trained("parallel", epweave.parallelize(load(start))).model
    assert "gather" not in str(epweave.describe(model))  # Saving changes rank 0's `config.dtype`.
    trained("ours", load(start), True)
    for name in ("checkpoint-2", "checkpoint-4"):
        files = [sorted(os.listdir(folder / run / name)) for run in ("whole", "parallel")]
        assert files[0] == files[1]
    # transformers 5 resumes no experts whose keys differ on disk, so they are loaded first.
    half = epweave.parallelize(load(folder / "parallel/checkpoint-2"))
    for trainer in (
        trained("stock again", half, resume="parallel"),
        trained("ours again", load(start), True, "ours"),
        trained("ours instead", load(start), True, "parallel"),
    ):
        for name in ("loss", "grad_norm", "eval_loss"):
            assert logged(trainer, name) == pytest.approx(logged(stock, name), rel=2e-3), name
        end = load(Path(trainer.args.output_dir, "checkpoint-4")).state_dict()
        assert_same(end, stock.model.state_dict(), load(start).state_dict(), 0.02)


@pytest.mark.parametrize("optim", ["sgd", "adafactor", "paged_adamw_8bit"])
def test_the_stock_trainer_and_ours(two, tmp_path, optim):
    two.run(_handed_over, tmp_path, optim)


@launched()
def _saved_by_the_first_rank(folder, with_adapters):
    import peft

    from epweave.integrations import _shared

    model = load(write_model(folder / "start"))
    if with_adapters:
        config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["down_proj"])
        model = peft.get_peft_model(model, config)
    trainer = _trainer(model, folder, max_steps=1, save_strategy="no")
    trainer.train()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_shared, "PATIENCE", timedelta(seconds=0.1))
        if trainer.is_world_process_zero():
            trainer.save_model(folder / "alone")
        trainer.accelerator.wait_for_everyone()
    trainer.save_model(folder / "together")
    alone, together = (
        {k: v for file in folder.glob(f"{name}/*.safetensors") for k, v in load_file(file).items()}
        for name in ("alone", "together")
    )
    assert any("experts" in key for key in alone)
    torch.testing.assert_close(alone, together, rtol=0, atol=0)
    assert {path.name for path in folder.glob("alone/*.json")} == {
        path.name for path in folder.glob("together/*.json")
    }


@pytest.mark.parametrize("with_adapters", [False, True])
def test_save_model_on_the_first_rank_alone(two, tmp_path, with_adapters):
    two.run(_saved_by_the_first_rank, tmp_path, with_adapters)


@launched()
def _drifting_bias(folder, broadcasts):
    def steer(gate, _, result):
        if gate.training:
            loads = result[-1].flatten().bincount(minlength=6).float()
            gate.e_score_correction_bias.add_(0.01 * (loads.mean() - loads).sign())

    models = biased_model(), biased_model()
    for ours, model in enumerate(models):
        model.model.layers[0].mlp.gate.register_forward_hook(steer)
        settings = {"save_strategy": "no", "ddp_broadcast_buffers": broadcasts}
        _trainer(model, folder, ours, **settings).train()
    biases = [model.model.layers[0].mlp.gate.e_score_correction_bias for model in models]
    torch.testing.assert_close(*biases)
    assert_same_model(models[1], models[0].state_dict(), biased_model().state_dict())
    return biases[1].tolist()


def test_buffers_are_broadcast_as_ddp_does(two, tmp_path):
    assert two.run(_drifting_bias, tmp_path, None) != two.run(_drifting_bias, tmp_path, False)


@launched()
def _distilled(folder):
    """A dense student, and a teacher that is parallel."""
    import transformers

    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                wanted = teacher(inputs["input_ids"]).logits
            return (model(inputs["input_ids"]).logits - wanted).square().mean()

    start, students = write_model(folder / "start"), []
    for teacher in (load(start), epweave.parallelize(load(start))):
        config = copy.deepcopy(teacher.config)
        config.mlp_only_layers, config.intermediate_size = [0, 1], 8
        torch.manual_seed(0)
        students.append(transformers.Qwen3MoeForCausalLM(config))
        with_sgd(Distilling(students[-1], arguments(folder), train_dataset=examples(40))).train()
    torch.testing.assert_close(*(student.state_dict() for student in students))


def test_a_dense_student_with_a_parallel_teacher(two, tmp_path):
    two.run(_distilled, tmp_path)


@launched()
def _with_adapter_files(folder):
    import peft
    import transformers

    start, ids = write_model(folder / "start"), torch.stack(sequences(4))
    if dist.get_rank() == 0:
        experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        lora = peft.LoraConfig(
            r=3, target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False
        )
        adapted = peft.get_peft_model(load(start), lora)
        for place in (folder / "own", shutil.copytree(start, folder / "beside")):
            adapted.save_pretrained(place)
    dist.barrier()
    auto = transformers.AutoModelForCausalLM
    later, *others = (
        epweave.from_pretrained(auto, folder / name, progress=False)
        for name in ("start", "own", "beside")
    )
    later.load_adapter(str(folder / "own"))
    with torch.no_grad():
        expected = load(folder / "own")(ids).logits
        assert not torch.allclose(expected, load(start)(ids).logits, atol=0.01)
        for model in (later, *others):
            torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)


def test_adapters_load_as_in_transformers(two, tmp_path):
    two.run(_with_adapter_files, tmp_path)


@launched()
def _refusals(folder):
    import transformers

    from epweave.integrations.transformers import TrainerMixin

    start = write_model(folder / "start")
    with refused("Put TrainerMixin first"):
        type("Late", (transformers.Trainer, TrainerMixin), {})
    with refused("rebalance_every is 0"):
        _trainer(load(start), folder, options={"rebalance_every": 0})
    with refused("bias_update_rate is -1"):
        _trainer(load(start), folder, options={"bias_update_rate": -1})
    with refused("no router has a bias"):
        _trainer(load(start), folder, options={"bias_update_rate": 1e-3}).train()
    with refused("folder that all ranks share"):
        _trainer(load(start), folder, save_on_each_node=True)
    _trainer(load(start), folder, max_steps=2).train()
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "checkpoint-2/optimizer_state")
    dist.barrier()
    with refused("optimizer's state is not there"):
        _trainer(load(start), folder).train(True)
    with refused("2 processes were started.*use_cpu=True"):
        _trainer(load(start), folder, use_cpu=False)


def test_what_is_refused(two, tmp_path):
    two.run(_refusals, tmp_path)
