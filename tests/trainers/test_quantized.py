"""Experts that stay quantised under LoRA, against one process with the dequantised values."""

import copy
import gc
import json
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hub_models import load, write_model
from parity import assert_same_gradients, loss_of
from runs import launched, refused, sequences, small_model

import epweave
from epweave._sharding.packed import Packed

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def _stored_bytes(value):
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if isinstance(value, tuple):
        return sum(map(_stored_bytes, value))
    return value.absmax.nbytes if hasattr(value, "absmax") else 0


def _share(model):
    """What this rank stores of the experts' matrices, against its part of them in bfloat16."""
    weights = [p for p in epweave.expert_parameters(model) if not p.requires_grad]
    weights = [p for p in weights if isinstance(p.memory.stored, Packed)]
    return sum(_stored_bytes(p.memory.stored) for p in weights) / sum(p.numel() for p in weights)


def _adapted(model, **targets):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def _assert_trains_alike(model, reference, loss, tolerance=1e-4):
    copies, decoded = [], Packed.decoded

    def watched(packed):
        part = decoded(packed)
        copies.append(weakref.ref(part.untyped_storage()))
        return part

    batches = [ids[None] for ids in sequences(2)]
    for each, own in ((reference, batches), (model, [batches[dist.get_rank()]])):
        optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            with mock.patch.object(Packed, "decoded", watched):
                value = sum(loss(each.train(), ids) for ids in own) / len(own)
            gc.collect(0)
            assert not any(copy() is not None for copy in copies), "kept for the backward pass"
            value.backward()
            optimizer.step()
    assert_same_gradients(model, reference, tolerance)


def _language_loss(model, ids):
    return model(ids, labels=ids).loss


@launched()
def _from_a_config(folder, nested):
    import bitsandbytes.functional as bnb
    import transformers

    cls, start = transformers.AutoModelForCausalLM, write_model(folder / "start", 64, 64)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    # transformers quantises only the linear layers.
    reference = cls.from_pretrained(start, quantization_config=settings)
    for expert in (e for p in reference.parameters() if p.dim() == 3 for e in p.data):
        stored = bnb.quantize_4bit(expert, compress_statistics=nested, quant_type="nf4")
        expert.copy_(bnb.dequantize_4bit(*stored))
    model = epweave.from_pretrained(cls, start, quantization_config=settings)
    assert model.is_loaded_in_4bit
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)

    epweave.save_pretrained(model, folder / "saved")
    torch.testing.assert_close(load(folder / "saved").state_dict(), reference.state_dict())

    targets = {"target_modules": ["q_proj"], "target_parameters": EXPERTS}
    model, reference = _adapted(model, **targets), _adapted(reference, **targets)
    if nested:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    _assert_trains_alike(model, reference, _language_loss)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*are quantised")
        assert not epweave.rebalance(model)
    assert 0.25 < _share(model) == _share(copy.deepcopy(model).to("cpu", torch.float64)) < 0.3

    sent = dict(epweave.full_tensors(model))
    merged, expected = model.merge_and_unload(), reference.merge_and_unload()
    torch.testing.assert_close(*(m.model.layers[0].mlp.state_dict() for m in (merged, expected)))
    layer = expected.model.layers[0]
    assert sent["model.layers.0.self_attn.q_proj.weight"].shape == (16, 64)
    stack = layer.mlp.experts.down_proj
    torch.testing.assert_close(sent["model.layers.0.mlp.experts.5.down_proj.weight"], stack[5])


@pytest.mark.parametrize("nested", [False, True])
def test_four_bits_from_a_config(two, tmp_path, nested):
    two.run(_from_a_config, tmp_path, nested)


def _in_four_bits(kind, blocksize=64):
    """The model, and one with its dequantised values."""
    import bitsandbytes as bnb
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    model, plain = small_model(kind, 6), small_model(kind, 6)
    for name, module in list(model.named_modules()):
        if name.endswith("experts") and kind == "stacked":
            for key in ("up", "down"):
                replace_parameter_4bit(module, key, compress_statistics=True, blocksize=blocksize)
                plain.get_parameter(f"{name}.{key}").data = getattr(module, key)
        elif "experts" in name and isinstance(module, torch.nn.Linear):
            layer = bnb.nn.Linear4bit(module.in_features, module.out_features, quant_type="nf4")
            layer.load_state_dict(module.state_dict())
            model.set_submodule(name, layer.to("cpu"))
    return model, plain if kind == "stacked" else copy.deepcopy(model)


@launched()
def _already_quantized(kind, shard):
    model, reference = _in_four_bits(kind)
    epweave.parallelize(model)
    whole = epweave.full_state_dict(model)
    if dist.get_rank() == 0:
        torch.testing.assert_close(whole, reference.state_dict(), rtol=0, atol=0)
    targets = {"target_modules": ["mix"], "target_parameters": ["up"]}
    targets = targets if kind == "stacked" else {"target_modules": r".*experts\.\d\.[02]"}
    model, reference = _adapted(model, **targets), _adapted(reference, **targets)
    if shard:
        epweave.fully_shard(model)
    _assert_trains_alike(model, reference, lambda model, ids: loss_of(model(ids)))
    if kind == "stacked":
        assert 0.25 < _share(model) < 0.3
    else:
        scales = [p.quant_state.absmax for p in model.parameters() if hasattr(p, "quant_state")]
        assert 2 * sum(s.to_local().numel() for s in scales) == sum(s.numel() for s in scales) > 0


@pytest.mark.parametrize(
    ("kind", "shard"), [("stacked", False), ("stacked", True), ("listed", False)]
)
def test_four_bits_already_in_the_model(two, kind, shard):
    two.run(_already_quantized, kind, shard)


def _refusals():
    with refused("blocks of 256, which straddle its experts"):
        epweave.parallelize(_in_four_bits("stacked", 256)[0])
    model, plain = _in_four_bits("stacked")
    with refused("there is no executor"):
        epweave.parallelize(model, executor="none")
    ids = sequences(1)[0][None]
    torch.testing.assert_close(model(ids), plain(ids))
    assert model.layers[0].moe.experts.parametrizations.up.original.dtype == torch.uint8


def test_a_refusal_leaves_the_model_quantised(two):
    two.run(_refusals)


def _write_fp8(folder):
    from safetensors.torch import load_file, save_file

    start = Path(write_model(folder, 64, 64))
    if dist.get_rank() == 0:
        state = {k: v.clone() for k, v in load_file(start / "model.safetensors").items()}
        for key in [key for key in state if "experts" in key]:
            state[f"{key}_scale_inv"] = 0.5 + torch.rand(2, 2)
            state[key] = state[key].to(torch.float8_e4m3fn)
        save_file(state, start / "model.safetensors")
        config = json.loads((start / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
        (start / "config.json").write_text(json.dumps(config))
    dist.barrier()
    return start


@launched()
def _from_a_checkpoint(folder, optimizer):
    import transformers

    cls, start = transformers.AutoModelForCausalLM, _write_fp8(folder)
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    reference = cls.from_pretrained(start, quantization_config=asked)
    model = epweave.from_pretrained(cls, start)
    if optimizer is None:
        targets = {"target_modules": [], "target_parameters": EXPERTS}
        model, reference = _adapted(model, **targets), _adapted(reference, **targets)
        _assert_trains_alike(model, reference, _language_loss)
        assert 0.5 < _share(model) < 0.51
        with refused("`fully_shard` would divide experts that are to stay quantised"):
            epweave.from_pretrained(cls, start, fully_shard=True)
        return
    ids = sequences(1)[0][None]
    for each in (model, reference):
        _language_loss(each, ids).backward()
        if optimizer == "foreach":
            weights = list(each.parameters())
            torch._foreach_sub_([p.data for p in weights], [p.grad for p in weights])
        else:
            torch.optim.SGD(each.parameters(), 1.0).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def test_fp8_stays_under_lora(two, tmp_path):
    two.run(_from_a_checkpoint, tmp_path, None)


@pytest.mark.parametrize("optimizer", ["sgd", "foreach"])
def test_experts_that_are_trained_become_plain(two, tmp_path, optimizer):
    two.run(_from_a_checkpoint, tmp_path, optimizer)
