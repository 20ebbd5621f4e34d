"""A tiny model of the installed transformers, and Trainer runs on it. These run on the ranks."""

import os

import torch
import torch.distributed as dist
from runs import sequences


def write_model(folder, width=16, expert_width=12):
    """Qwen3-MoE has listed experts in release 4. In 5 they are stacked, but not on disk."""
    import tokenizers
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if dist.get_rank() == 0:
        config = transformers.Qwen3MoeConfig(
            vocab_size=32,
            hidden_size=width,
            moe_intermediate_size=expert_width,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=2,
            head_dim=8,
            num_experts=6,
            num_experts_per_tok=2,
            initializer_range=0.2,
            router_aux_loss_coef=0.0,
        )
        torch.manual_seed(0)
        transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
        words = tokenizers.models.WordLevel({str(n): n for n in range(32)}, unk_token="0")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="1")
        fast.save_pretrained(folder)
    dist.barrier()
    return str(folder)


def biased_model():
    import transformers

    sizes = {"hidden_size": 16, "moe_intermediate_size": 12, "head_dim": 8, "vocab_size": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"n_routed_experts": 6, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    torch.manual_seed(0)
    config = transformers.Glm4MoeConfig(**sizes, **counts, **experts, initializer_range=0.2)
    return transformers.Glm4MoeForCausalLM(config)


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def examples(count):
    return [{"input_ids": ids, "labels": ids} for ids in sequences(count)]


def arguments(folder, cls=None, **settings):
    """Eight examples a step, on any number of ranks."""
    import transformers

    usual = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 4,
        "per_device_train_batch_size": 4 // int(os.environ.get("WORLD_SIZE", "1")),
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": False,
        "max_grad_norm": 0.5,
        "learning_rate": 0.1,
        "weight_decay": 0.01,
        "logging_steps": 1,
        "save_steps": 2,
        "report_to": [],
        "disable_tqdm": True,
    }
    return (cls or transformers.TrainingArguments)(str(folder), **usual | settings)


def with_sgd(trainer):
    """AdamW would hide a wrong scale."""
    import transformers

    trainer.optimizer_cls_and_kwargs = torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
