"""A training step of DeepSeek-V3 on two CPU ranks, of which one gets 80% of the tokens.

Lending is off. One copy of the model keeps its placement and one is rebalanced. They take turns,
and each ratio is the median over those turns. A step is forward and backward, and lasts as long as
its slower rank. Elapsed time needs two idle cores. CPU time holds up on a busy machine.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "runtime")]

RANKS = 2
EXPERTS = 16
TOKENS = (8, 128)  # A rank's batch.
VOCABULARY = 1024
SHARE = 0.8
CLOCKS = {"elapsed": time.perf_counter, "CPU": time.process_time}


def skewed_model():
    """Its routers' biases favour the first rank's experts."""
    import torch
    import transformers

    torch.manual_seed(0)
    attention = {"num_attention_heads": 8, "num_key_value_heads": 8, "v_head_dim": 64}
    attention |= {"q_lora_rank": 128, "kv_lora_rank": 64}
    attention |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
    config = transformers.DeepseekV3Config(
        vocab_size=VOCABULARY,
        hidden_size=512,
        num_hidden_layers=2,
        first_k_dense_replace=0,
        moe_intermediate_size=512,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=4,
        n_group=1,
        topk_group=1,
        **attention,
    )
    model = transformers.DeepseekV3ForCausalLM(config)

    def skew(gate, inputs):
        scores = (inputs[0].flatten(0, -2) @ gate.weight.T).sigmoid()
        bias = gate.e_score_correction_bias
        while ((scores + bias).topk(4).indices < EXPERTS // RANKS).float().mean() < SHARE:
            bias[: EXPERTS // RANKS] += 0.001

    hooks = [layer.mlp.gate.register_forward_pre_hook(skew) for layer in model.model.layers]
    with torch.no_grad():
        model(torch.randint(VOCABULARY, TOKENS))
    for hook in hooks:
        hook.remove()
    return model


def measure(turns):
    """On each rank: the first rank's share, what `rebalance` did and took, and the times."""
    import torch
    import torch.distributed as dist

    import epweave

    whole = skewed_model()
    skewed, balanced = epweave.parallelize(copy.deepcopy(whole)), epweave.parallelize(whole)

    def step(model, ids):
        model.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    def batch():
        return torch.randint(VOCABULARY, (RANKS, *TOKENS))[dist.get_rank()]

    optimizer = torch.optim.AdamW(balanced.parameters(), lr=0)
    for model in (skewed, balanced):
        step(model, batch())
    optimizer.step()
    optimizer.zero_grad()
    loads = sum(epweave.expert_loads(balanced).values())
    start = time.perf_counter()
    changes = epweave.rebalance(balanced, optimizer)
    moving = time.perf_counter() - start

    seconds = {(clock, at): [] for clock in CLOCKS for at in (0, 1)}
    for _ in range(turns):
        ids = batch()
        for at, model in enumerate((skewed, balanced)):
            dist.barrier()
            starts = {clock: read() for clock, read in CLOCKS.items()}
            step(model, ids)
            for clock, read in CLOCKS.items():
                seconds[clock, at].append(read() - starts[clock])
    share = (loads[: EXPERTS // RANKS].sum() / loads.sum()).item()
    return share, sum(change.moved for change in changes.values()), moving, seconds


def report(title, by_rank):
    share, moved, moving, _ = by_rank[0]
    print(f"{title}: the first rank had {share:.0%} of the tokens")
    print(
        f"  moving {moved} of {2 * EXPERTS} experts with AdamW's state took {1000 * moving:.0f} ms"
    )
    for clock in CLOCKS:
        before, after = ([*map(max, *(rank[3][clock, at] for rank in by_rank))] for at in (0, 1))
        ratio = statistics.median(a / b for a, b in zip(before, after, strict=True))
        times = " to ".join(f"{1000 * statistics.median(each):.0f} ms" for each in (before, after))
        print(f"  {clock} time of a step: {times}, {ratio:.2f} times as fast", flush=True)


def main(turns=9):
    import balancing  # The ranks find `measure` by this name, and not as `__main__`.
    from ranks import Ranks

    os.environ.setdefault("EPWEAVE_BINARY", str(TESTS.parent / "build/release/src/cli/epweave"))
    os.environ["EPWEAVE_LENDING"] = "off"
    cases = [("Stacked experts", [])]
    if older := os.environ.get("EPWEAVE_TRANSFORMERS_4"):
        cases.append(("ModuleList experts", [older]))
    for title, libraries in cases:
        path = [*libraries, TESTS.parent / "src/python"]
        with Ranks(RANKS, path, ["transformers.models.deepseek_v3.modeling_deepseek_v3"]) as ranks:
            report(title, ranks.run(balancing.measure, turns, seconds=1800))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    main(parser.parse_args().turns)
