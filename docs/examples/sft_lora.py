"""Fine-tunes the experts of a Hub model with TRL and LoRA, and generates from the result.

    torchrun --nproc-per-node 2 sft_lora.py

The adapter in the output folder is an ordinary one, which PEFT loads without epweave.
"""

import argparse

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import epweave
from epweave.integrations.transformers import TrainerMixin

CAPITALS = {
    "Egypt": "Cairo",
    "France": "Paris",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Spain": "Madrid",
}


class ParallelSFTTrainer(TrainerMixin, SFTTrainer):
    pass


def question(country):
    return [
        {"role": "system", "content": "Be helpful."},
        {"role": "user", "content": f"What is the capital of {country}?"},
    ]


def answer(model, tokenizer, country):
    prompt = tokenizer.apply_chat_template(
        question(country), add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).to(model.device)
    output = model.generate(**prompt, max_new_tokens=16, do_sample=False, use_cache=True)
    return tokenizer.decode(output[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--out", default="pirate")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()

    # These come first, because they start torch.distributed.
    on_gpu = torch.cuda.is_available()
    args = SFTConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=2e-3,
        logging_steps=1,
        use_cpu=not on_gpu,
        bf16=on_gpu,
    )
    dtype = torch.bfloat16 if on_gpu else torch.float32
    # Each rank reads the dense weights and only its own experts.
    model = epweave.from_pretrained(
        AutoModelForCausalLM, options.model, dtype=dtype, device=args.device
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    before = answer(model, tokenizer, "Portugal")

    data = [
        {
            "prompt": question(country),
            "completion": [{"role": "assistant", "content": f"Arr, that be {city}, matey!"}],
        }
        for country, city in CAPITALS.items()
    ]
    trainer = ParallelSFTTrainer(
        model,
        args=args,
        train_dataset=Dataset.from_list(data),
        processing_class=tokenizer,
        peft_config=LoraConfig(
            r=4,
            target_modules=[],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
            task_type="CAUSAL_LM",
        ),
    )
    trainer.train()
    trainer.save_model()
    after = answer(trainer.model.merge_and_unload().eval(), tokenizer, "Portugal")
    if dist.get_rank() == 0:
        print(f"Before: {before}\nAfter: {after}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
