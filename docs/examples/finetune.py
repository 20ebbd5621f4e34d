"""Fine-tunes a transformers MoE model on a text file, and saves an ordinary checkpoint.

    torchrun --nproc-per-node 2 finetune.py ibm-granite/granite-3.1-1b-a400m-instruct text.txt out

That model's weights, gradients and optimizer state take about 12 GB on each of the two ranks.

Run it again with more --steps to resume, on any number of ranks. Afterwards stock transformers
loads the result, with no epweave: AutoModelForCausalLM.from_pretrained("out/model").
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM, AutoTokenizer

import epweave


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=512, help="tokens for each rank and step")
    parser.add_argument("--lr", type=float, default=1e-5)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text(), return_tensors="pt").input_ids[0]
    sequences = ids.unfold(0, args.length, args.length).to(device)

    # Each rank reads the dense weights and only its own experts.
    model = epweave.from_pretrained(
        AutoModelForCausalLM, args.model, dtype=torch.float32, device=device
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    state = {"training": epweave.TrainingState(model, optimizer), "step": 0}
    if saved := sorted(args.out.glob("step-*/.metadata")):  # That file is written last.
        dcp.load(state, checkpoint_id=saved[-1].parent)

    for step in range(state["step"], args.steps):
        batch = sequences[(step * world + rank) % len(sequences)][None]
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}, gradient norm {norm.item():.3f}")

    if args.steps > state["step"]:
        state["step"] = args.steps
        dcp.save(state, checkpoint_id=args.out / f"step-{args.steps:08}")
    epweave.save_pretrained(model, args.out / "model")
    if rank == 0:
        tokenizer.save_pretrained(args.out / "model")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
