"""Shows epweave on a real model: the diff, then training on two CPU ranks beside one process.

Takes no arguments. It works on a temporary copy, and never changes the installed transformers.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent
SOURCE = TESTS.parent / "src/python"
sys.path[:0] = [str(TESTS / "runtime"), str(TESTS / "census")]

FILE = "models/qwen3_moe/modeling_qwen3_moe.py"
STEPS = 5
RANKS = 2


def train(parallel):
    """Returns each step's mean loss, and the bytes of the weights and of all training state."""
    import torch
    import torch.distributed as dist
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    import epweave

    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        moe_intermediate_size=256,
        num_experts=16,
        num_experts_per_tok=2,
    )
    model = Qwen3MoeForCausalLM(config)
    batches = torch.randint(256, (RANKS, 2, 32))
    if parallel:
        model = epweave.parallelize(model)
    ids = batches[dist.get_rank()] if parallel else batches.flatten(0, 1)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    weights = [*model.parameters()]
    state = [p.grad for p in weights] + [t for s in optimizer.state.values() for t in s.values()]
    return losses, held(weights), held(weights + state)


def held(tensors):
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)


def report(alone, ranks):
    print(f"\n{'step':<6}{'one process':>14}{f'{RANKS} ranks':>14}")
    means = [sum(losses) / RANKS for losses in zip(*(losses for losses, *_ in ranks), strict=True)]
    for step, (expected, mean) in enumerate(zip(alone[0], means, strict=True), 1):
        print(f"{step:<6}{expected:>14.6f}{mean:>14.6f}")
    print(f"\n{'memory':<14}{'weights':>10}{'with gradients and AdamW':>28}")
    names = ["one process", *(f"rank {rank}" for rank in range(RANKS))]
    for name, (_, weights, everything) in zip(names, [alone, *ranks], strict=True):
        print(f"{name:<14}{weights / 1e6:>7.1f} MB{everything / 1e6:>25.1f} MB")
    return max(abs(expected - mean) for expected, mean in zip(alone[0], means, strict=True))


def main():
    import demo  # The ranks find `train` by this name, and not as `__main__`.
    from copies import installed_transformers, rewritten_copy
    from ranks import Ranks

    default = TESTS.parent / "build/release/src/cli/epweave"
    binary = os.environ.setdefault("EPWEAVE_BINARY", str(default))
    package = installed_transformers()
    print(f"$ epweave rewrite --diff {FILE}", flush=True)
    if (
        subprocess.run([binary, "rewrite", "--diff", FILE], cwd=package, check=False).returncode
        != 1
    ):
        sys.exit("epweave found nothing to rewrite.")

    print(f"\nTraining a rewritten copy on {RANKS} CPU ranks, and the original in one process.")
    with tempfile.TemporaryDirectory() as folder:
        rewritten_copy(package, folder, binary, only="qwen3_moe")
        with Ranks(RANKS, [folder, SOURCE], preload=["transformers.modeling_utils"]) as ranks:
            ranks.start()
            sys.path.append(str(SOURCE))
            alone = train(parallel=False)
            difference = report(alone, ranks.run(demo.train, parallel=True))
    if difference > 1e-4:
        sys.exit(f"The losses differ by {difference:.1e}.")


if __name__ == "__main__":
    main()
