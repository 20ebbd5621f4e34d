"""Our Trainer, against the stock one on a model that is not parallel. No source is rewritten."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hub_models import arguments, examples, load, logged, with_sgd, write_model
from ranks import Ranks
from runs import assert_same, assert_same_model, launched, refused, was_rebalanced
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
def _stock_trainer(folder):
    import peft

    start = write_model(folder / "start")
    with refused("would clip.*epweave.integrations.transformers.Trainer"):
        _trainer(epweave.parallelize(load(start)), folder, ours=False).train()
    frozen = epweave.parallelize(load(start))
    for parameter in epweave.expert_parameters(frozen):
        parameter.requires_grad_(False)
    with refused("would save.*epweave.integrations.transformers.Trainer"):
        _trainer(frozen, folder, ours=False).train()

    norms = []
    for name, prepare in (("whole", lambda model: model), ("parallel", epweave.parallelize)):
        torch.manual_seed(0)
        model = peft.get_peft_model(load(start), peft.LoraConfig(target_modules=["q_proj"]))
        trainer = _trainer(prepare(model), folder / name, ours=False)
        trainer.train()
        norms.append(logged(trainer, "grad_norm"))
    assert norms[0] == pytest.approx(norms[1], rel=2e-4)


def test_the_stock_trainer_is_right_or_names_ours(two, tmp_path):
    two.run(_stock_trainer, tmp_path)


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
    _trainer(load(start), folder, ours=False, max_steps=2).train()
    dist.barrier()
    with refused("optimizer's state is not there"):
        _trainer(load(start), folder).train(True)
    with refused("2 processes were started.*use_cpu=True"):
        _trainer(load(start), folder, use_cpu=False)


def test_what_is_refused(two, tmp_path):
    two.run(_refusals, tmp_path)
