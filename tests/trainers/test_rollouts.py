"""What an inference engine gets of a parallel model: `full_tensors`, and TRL's own sync."""

import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hub_models import arguments, load, write_model
from runs import launched

import epweave
from epweave._parallel_model import is_parallel

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "plain": None,
    "lora": {"target_modules": ["q_proj", "embed_tokens"], "target_parameters": EXPERTS},
    "dora": {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["lm_head"]},
}


def _adapted(start, adapter):
    import peft

    if ADAPTERS[adapter] is None:
        return load(start)
    torch.manual_seed(0)
    model = peft.get_peft_model(load(start), peft.LoraConfig(r=2, **ADAPTERS[adapter]))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return model


@launched()
def _as_in_the_checkpoint(folder, adapter, shard):
    from safetensors.torch import load_file

    start = write_model(folder / "start")
    stock = _adapted(start, adapter)
    if dist.get_rank() == 0:
        (stock.merge_and_unload() if ADAPTERS[adapter] else stock).save_pretrained(folder / "whole")
    model = epweave.parallelize(_adapted(start, adapter), 2)
    if shard:
        epweave.fully_shard(model)
    expected = load_file(folder / "whole/model.safetensors")
    for _ in range(2):
        got = list(epweave.full_tensors(model))
        assert sorted(name for name, _ in got) == sorted(expected)
        for name, tensor in got:
            assert type(tensor) is torch.Tensor and tensor.is_contiguous()
            torch.testing.assert_close(tensor, expected[name])
            tensor.zero_()


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_full_tensors(two, tmp_path, adapter):
    two.run(_as_in_the_checkpoint, tmp_path, adapter, False)


def test_full_tensors_with_replicas_under_fully_shard(four, tmp_path):
    four.run(_as_in_the_checkpoint, tmp_path, "lora", True)


class _Engine:
    """Stands in for vLLM's client and for vLLM itself, which read a tensor at its address."""

    def __init__(self, **_):
        self.received = {}

    def load_weights(self, weights):
        for name, tensor in weights:
            assert type(tensor) is torch.Tensor, name
            self.received[name] = tensor.detach().clone()

    def update_named_params(self, metadata, weights):
        self.load_weights(weights)
        assert [shape for *_, shape in metadata] == [[*t.shape] for t in self.received.values()]

    def get_server_info(self):
        return {"model_config": {"max_model_len": 64, "logprobs_mode": "processed_logprobs"}}

    def __getattr__(self, name):
        return self  # For `llm_engine.model_executor...model`, and for calls that do not matter.

    def __call__(self, *_, **__):
        pass


def _grpo(model, folder, ours, **settings):
    import datasets
    import trl

    from epweave.integrations.transformers import TrainerMixin

    cls = type("Parallel", (TrainerMixin, trl.GRPOTrainer), {}) if ours else trl.GRPOTrainer
    return cls(
        model,
        lambda completions, **_: [0.0] * len(completions),
        arguments(folder, trl.GRPOConfig, num_generations=2, **settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["4 5 6", "7 8 9"]}),
    )


@launched()
def _synced(folder, mode, adapter, shard=False):
    import trl.generation.vllm_generation as bridge

    start, sent = write_model(folder / "start"), []
    stand_ins = types.SimpleNamespace(VLLMClient=_Engine, LLM=_Engine)
    stand_ins.is_vllm_available = lambda *_, **__: True
    stand_ins.ensure_master_addr_port = lambda: None
    for ours in (False, True):
        with mock.patch.multiple(bridge, create=True, **vars(stand_ins)):
            trainer = _grpo(_adapted(start, adapter), folder, ours, use_vllm=True, vllm_mode=mode)
        if ours and shard:
            epweave.fully_shard(trainer.model)
        generation = trainer.vllm_generation
        generation.sync_weights()
        if mode == "colocate" or dist.get_rank() == 0:
            sent.append((generation.llm if mode == "colocate" else generation.vllm_client).received)
    if sent:
        assert any("experts" in name for name in sent[0])
        torch.testing.assert_close(sent[1], sent[0])


@pytest.mark.parametrize("adapter", ["plain", "lora"])
@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_vllm_gets_every_expert(two, tmp_path, mode, adapter):
    two.run(_synced, tmp_path, mode, adapter)


def test_vllm_gets_plain_tensors_under_fully_shard(two, tmp_path):
    two.run(_synced, tmp_path, "colocate", "lora", shard=True)


@launched()
def _by_name(folder):
    import transformers

    from epweave._checkpoints import by_name

    start, stock = write_model(folder / "start"), transformers.PreTrainedModel.from_pretrained
    with mock.patch.object(by_name, "from_pretrained", wraps=by_name.from_pretrained) as spy:
        trainer = _grpo(start, folder, ours=True, beta=0.1)
    assert spy.call_count == 2 and is_parallel(trainer.model) and is_parallel(trainer.ref_model)
    assert transformers.PreTrainedModel.from_pretrained == stock


def test_the_mixin_loads_a_model_and_its_reference_sharded(two, tmp_path):
    two.run(_by_name, tmp_path)
