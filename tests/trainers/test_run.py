"""`epweave run` on unchanged scripts, against the same scripts without it."""

import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hub_models import arguments, examples, load, write_model
from runs import assert_same, launched, sequences

import epweave
from epweave.__main__ import main

LINE = "epweave: spread 12 experts, of 2 layers, over 2 of the 2 ranks."
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "dtype": "float32",
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.1,
    "max_steps": 3,
    "save_steps": 2,
    "per_device_train_batch_size": 2,
    "report_to": "none",
    "disable_tqdm": True,
}
GRPO = {"beta": 0.1, "num_generations": 2, "max_completion_length": 4}
LORA = {"use_peft": True, "lora_r": 2, "lora_dropout": 0.0, "lora_target_modules": ["q_proj"]}
LORA["lora_target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def _python(*words, ours):
    """Runs it in this process, and gives the lines that epweave printed."""
    words = [str(word) for word in words]
    if calls := sys.modules.get("epweave._run.calls"):
        calls.said.clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(launched())
        stack.enter_context(
            mock.patch.multiple(sys, argv=words[words[0] == "-m" :], path=[*sys.path])
        )
        stack.enter_context(mock.patch.dict(os.environ))
        printed = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if ours:
            assert main(["run", *words]) == 0, printed.getvalue()
        elif words[0] == "-m":
            runpy.run_module(words[1], run_name="__main__")
        else:
            runpy.run_path(words[0], run_name="__main__")
    return [line for line in printed.getvalue().splitlines() if line.startswith("epweave")]


def _configured(folder, method, settings):
    """A model, data and the YAML for one of TRL's scripts."""
    start = write_model(folder / "start")
    if dist.get_rank() == 0:
        column = "text" if method == "sft" else "prompt"
        rows = [{column: " ".join(map(str, ids.tolist()))} for ids in sequences(16)]
        (folder / "data").mkdir()
        (folder / "data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        places = {"model_name_or_path": start, "dataset_name": str(folder / "data")}
        (folder / "run.yaml").write_text(json.dumps(SETTINGS | places | settings))
    dist.barrier()
    return ["-m", f"trl.scripts.{method}", "--config", folder / "run.yaml", "--output_dir"]


def _weights(folder):
    from safetensors.torch import load_file

    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def _assert_alike(folder, *names):
    expected, start = _weights(folder / "stock"), _weights(folder / "start")
    start = {key: start.get(key, torch.zeros(())) for key in expected}
    for name in names:
        assert_same(_weights(folder / name), expected, start)


def _script_of_trl(folder, method, settings):
    import datasets

    from epweave._checkpoints import by_name

    with mock.patch.object(datasets.config, "HF_DATASETS_CACHE", folder / "cache"):
        words = _configured(folder, method, settings)
        _python(*words, folder / "stock", ours=False)
        with mock.patch.object(by_name, "from_pretrained", wraps=by_name.from_pretrained) as spy:
            said = _python(*words, folder / "ours", ours=True)
        assert spy.call_count == (2 if "beta" in settings else 1)
        assert said == [LINE][dist.get_rank() :]
        _assert_alike(folder, "ours")
        if method == "sft":
            resume = "--resume_from_checkpoint", folder / "ours/checkpoint-2"
            _python(*words, folder / "resumed", *resume, ours=True)
            _assert_alike(folder, "resumed")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        pytest.param("sft", {}, id="sft"),
        pytest.param("sft", LORA, id="sft-lora"),
        pytest.param("sft", {"fsdp": "full_shard", "fsdp_config": {"version": 2}}, id="sft-fsdp"),
        pytest.param("grpo", GRPO | {"reward_funcs": ["test_run.reward"]}, id="grpo"),
    ],
)
def test_a_script_of_trl(two, tmp_path, method, settings):
    two.run(_script_of_trl, tmp_path, method, settings)


def _in_four_bits(folder):
    """transformers would not quantise these experts, so the run is compared with its resumption."""
    import datasets

    from epweave._sharding.store import Memory

    def keeps(memory):
        assert isinstance(memory.stored, torch.Tensor), "a quantised weight is written to"

    with (
        mock.patch.object(datasets.config, "HF_DATASETS_CACHE", folder / "cache"),
        mock.patch.object(Memory, "unpack", keeps),
    ):
        words = _configured(folder, "sft", LORA | {"load_in_4bit": True})
        _python(*words, folder / "stock", ours=True)
        resume = "--resume_from_checkpoint", folder / "stock/checkpoint-2"
        _python(*words, folder / "resumed", *resume, ours=True)
    _assert_alike(folder, "resumed")


def test_qlora_resumes_and_stays_quantised(two, tmp_path):
    two.run(_in_four_bits, tmp_path)


LOOP = """
import os, sys
assert "torch" not in sys.modules and sys.argv[2:] == ["-m", "--ep-size", "--help"]
import torch, torch.distributed as dist, transformers
from beside import RATE

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map=None)
assert model.model.layers[0].mlp.ep_enable
dist.init_process_group("gloo")
ddp = torch.nn.parallel.DistributedDataParallel(model)
ids = torch.arange(8)[None] + dist.get_rank()
ddp(ids, labels=ids).loss.backward()
torch.optim.SGD(model.parameters(), RATE).step()
if dist.get_rank() == 0:
    print("loss", torch.nn.functional.cross_entropy(model.lm_head.weight[:8], ids[0]).item())
dist.barrier()
dist.destroy_process_group()
assert not hasattr(type(model).from_pretrained(sys.argv[1]).model.layers[0].mlp, "ep_enable")
"""


def test_under_torchrun_a_script_loads_before_it_starts_its_ranks(two, tmp_path):
    start = two.run(write_model, tmp_path / "start")[0]
    (tmp_path / "train.py").write_text(LOOP)
    (tmp_path / "beside.py").write_text("RATE = 0.5")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    ours = ["--local-addr=127.0.0.1", "-m", "epweave", "run", "--ep-size", "2"]
    script = [tmp_path / "train.py", start, "-m", "--ep-size", "--help"]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, *torchrun, *ours, *script],
        env=settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stderr.splitlines() if line.startswith("epweave")] == [LINE]
    assert "after the process group was destroyed" in done.stderr

    model, ids = load(start), torch.arange(8) + torch.arange(2)[:, None]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    expected = torch.nn.functional.cross_entropy(model.lm_head.weight[:8], ids[0]).item()
    assert float(done.stdout.split()[-1]) == pytest.approx(expected, rel=1e-5)


def _ddp(_folder):
    import models

    torch.manual_seed(0)
    return torch.nn.parallel.DistributedDataParallel(models.Model("stacked", 6))


def _accelerate(folder):
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare(load(folder / "start"))


def _model_init(folder):
    import transformers

    class Own(transformers.Trainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)
            self.has_saved = True

    config = transformers.AutoConfig.from_pretrained(folder / "start")
    trainer = Own(
        model_init=lambda: transformers.AutoModelForCausalLM.from_config(config),
        args=arguments(folder / "out", max_steps=1),
        train_dataset=examples(8),
    )
    trainer.train()
    assert trainer.has_saved
    return trainer.model


def _adapter(folder):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load(folder / "start"), config)
    epweave.save_pretrained(adapted, folder / "adapter")
    model, ids = load(folder / "adapter"), sequences(1)[0][None]
    torch.testing.assert_close(model(ids).logits, adapted(ids).logits)
    return model


def _dense(folder):
    import transformers

    if dist.get_rank() == 0:
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=32)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / "dense")
        load(folder / "dense")  # Alone.
    dist.barrier()
    trainer = transformers.Trainer(load(folder / "dense"), arguments(folder / "out"))
    assert type(trainer) is transformers.Trainer
    return torch.nn.parallel.DistributedDataParallel(trainer.model)


def _main_process_first(folder):
    from epweave._ranks import start

    with mock.patch.object(start, "PATIENCE", timedelta(seconds=0.2)):
        for turn in range(2):
            if turn == dist.get_rank():
                with pytest.warns(epweave.ExpertParallelWarning, match="other ranks did not"):
                    model = load(folder / "start")
            dist.barrier()
    return model


def _in_a_script(folder, make, is_sharded):
    write_model(folder / "start")
    script = folder / f"script{dist.get_rank()}.py"
    script.write_text(
        "import pathlib, test_run\n"
        "from epweave._parallel_model import is_parallel\n"
        f"model = test_run.{make.__name__}(pathlib.Path({str(folder)!r}))\n"
        f"assert is_parallel(model) == {is_sharded}\n"
    )
    said = _python(script, ours=True)
    assert len(said) == (dist.get_rank() == 0)
    assert all(("spread" in line) == is_sharded for line in said)


@pytest.mark.parametrize("make", [_ddp, _accelerate, _model_init, _adapter])
def test_what_becomes_parallel(two, tmp_path, make):
    two.run(_in_a_script, tmp_path, make, True)


@pytest.mark.parametrize("make", [_dense, _main_process_first])
def test_what_is_left_alone(two, tmp_path, make):
    two.run(_in_a_script, tmp_path, make, False)


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ([], 2, "there is nothing to run"),
        (["absent.py"], 2, "absent.py: there is no such script"),
        (["--ep-size", "2", "fails.py"], 2, "does not divide the number of ranks, which is 1"),
        (["fails.py"], 1, 'fails.py", line 1'),
        (["-m", "exits", "7"], 7, ""),
    ],
)
def test_errors(tmp_path, words, status, text):
    (tmp_path / "fails.py").write_text("open('absent')")
    (tmp_path / "exits.py").write_text("import sys; sys.exit(int(sys.argv[1]))")
    command = [sys.executable, "-m", "epweave", "run", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, text in done.stderr) == (status, True), done.stderr
