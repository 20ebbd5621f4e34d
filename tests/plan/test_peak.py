"""`prediction.peak`, against the most that live tensors hold on two ranks."""

import json

import pytest
import torch
import torch.distributed as dist
from live_tensors import peak_of
from ranks import Ranks

import epweave

LENGTH = 128
_SIZES = {"hidden_size": 128, "num_hidden_layers": 3, "vocab_size": 512, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "dtype": "float32"}
_SHARDED = "--shard-dense --shard-experts --recompute full"
FAMILIES = {
    "mixtral": {"intermediate_size": 256, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"moe_intermediate_size": 48, "num_experts": 16, "num_experts_per_tok": 4}
    | {"head_dim": 64},
    "gpt_oss": {"intermediate_size": 128, "num_local_experts": 8, "num_experts_per_tok": 4}
    | {"head_dim": 32},
    "deepseek_v3": {"moe_intermediate_size": 48, "n_routed_experts": 16, "num_experts_per_tok": 4}
    | {"intermediate_size": 320, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
    | {"q_lora_rank": 48, "kv_lora_rank": 32, "num_key_value_heads": 4}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 32},
}


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, preload=["pytest", "transformers.modeling_utils"]) as ranks:
        yield ranks


def _measure(folder, plan):
    import transformers

    workload = plan["prediction"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if workload["quantize_experts"]:
        model = _with_four_bit_experts(model, folder / "saved", plan)
    else:
        epweave.parallelize(model.float() if workload["mixed_precision"] else model, plan=plan)
    reference = None
    if workload["reference_model"]:
        reference = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        epweave.parallelize(reference.eval(), plan=plan)
    if workload["lora_rank"]:
        model = _with_adapters(model, workload["lora_rank"])
    torch.manual_seed(dist.get_rank())
    ids = torch.randint(1, config.vocab_size, (workload["tokens"] // LENGTH, LENGTH))
    if workload["inference"]:
        step, state = torch.no_grad()(lambda ids: model.eval()(ids, use_cache=True)), {}
    else:
        step, state = _training(model, reference, workload)
    step(ids[:1, :8])  # The first step makes the optimizer's state, and probes the experts.
    moments = [tensor for own in state.values() for tensor in own.values()]
    both = torch.nn.ModuleList([model, reference])
    return peak_of(lambda: step(ids), [*both.parameters(), *both.buffers(), *moments])


def _with_four_bit_experts(model, folder, plan):
    import transformers

    model.save_pretrained(folder)
    dist.barrier()
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=[".*self_attn.*", "lm_head"]
    )
    return epweave.from_pretrained(type(model), folder, plan=plan, quantization_config=settings)


def _with_adapters(model, rank):
    import peft

    stacked = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=rank, target_modules="all-linear", target_parameters=stacked)
    return peft.get_peft_model(model, config).train()


def _training(model, reference, workload):
    autocast = workload["mixed_precision"] and not workload["shard_dense"]
    if workload["recompute"] == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if workload["shard_dense"]:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        dtypes = (torch.bfloat16, torch.float32) if workload["mixed_precision"] else ()
        epweave.fully_shard(model, mp_policy=MixedPrecisionPolicy(*dtypes))
    if workload["optimizer"] == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)
    elif workload["optimizer"] == "adamw-8bit":
        import bitsandbytes

        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), 1e-6)
    else:
        # On a GPU, `foreach` is the default.
        kind = {"adamw": "foreach", "adamw-fused": "fused"}[workload["optimizer"]]
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6, **{kind: True})

    def step(ids):
        for _ in range(1 + workload["accumulate"]):
            if reference is not None:
                reference(ids, use_cache=False)
            with torch.autocast("cpu", enabled=autocast):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer.state


@pytest.fixture
def check(ranks, plan, tmp_path):
    def run(family, flags, **changes):
        config = _SIZES | FAMILIES[family] | changes | {"model_type": family}
        (tmp_path / "config.json").write_text(json.dumps(config))
        flags = ["--world-size", 2, "--ep", 2, "--sequence-length", LENGTH, *flags.split()]
        planned = plan(tmp_path, *flags)
        measured = max(ranks.run(_measure, tmp_path, planned))
        ratio = planned["prediction"]["peak"] / measured
        print(
            f"{family} {flags[6:]} {changes}: {ratio:.2f} of {measured:,}",
            planned["prediction"]["at_peak"],
        )
        assert 0.9 <= ratio <= 1.25

    return run


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("tokens", [256, 2048])
@pytest.mark.parametrize("family", FAMILIES)
def test_training(check, family, tokens, recompute):
    check(family, f"--tokens {tokens} --recompute {recompute}")


@pytest.mark.parametrize("family", FAMILIES)
def test_inference(check, family):
    check(family, "--tokens 1024 --inference")


@pytest.mark.parametrize(
    ("family", "flags", "changes"),
    [
        ("mixtral", "--tokens 128 --optimizer adamw-fused", {"intermediate_size": 512}),
        ("mixtral", "--tokens 128 --optimizer sgd --recompute full", {}),
        ("mixtral", "--tokens 256 --accumulate", {}),
        ("qwen3_moe", "--tokens 512 --recompute full", {"vocab_size": 8192}),
        ("qwen3_moe", "--tokens 512 --precision bf16", {"dtype": "bfloat16"}),
        ("deepseek_v3", "--tokens 512 --precision mixed", {}),
        ("qwen3_moe", f"--tokens 128 {_SHARDED} --optimizer adamw-fused --ep 1", {}),
        ("mixtral", f"--tokens 256 {_SHARDED} --precision mixed", {"vocab_size": 4096}),
        ("mixtral", "--tokens 256 --reference-model --recompute full", {}),
        (
            "qwen3_moe",
            "--tokens 512 --optimizer adamw-8bit --recompute full",
            {"dtype": "bfloat16"},
        ),
        ("mixtral", "--tokens 128 --lora-rank 8", {}),
        ("qwen3_moe", "--tokens 512 --lora-rank 16", {"dtype": "bfloat16"}),
        ("deepseek_v3", "--tokens 512 --lora-rank 8 --recompute full", {"dtype": "bfloat16"}),
        ("gpt_oss", f"--tokens 256 --lora-rank 8 {_SHARDED}", {}),
        ("mixtral", "--tokens 128 --lora-rank 8 --quantize-experts", {"intermediate_size": 512}),
        ("qwen3_moe", "--tokens 512 --lora-rank 8 --quantize-experts --recompute full", {}),
        ("qwen3_moe", "--tokens 512 --lora-rank 8 --quantize-experts", {"dtype": "bfloat16"}),
        ("mixtral", "--tokens 128 --inference --quantize-experts", {"intermediate_size": 512}),
    ],
    ids=str,
)
def test_other_workloads(check, family, flags, changes):
    check(family, flags, **changes)
