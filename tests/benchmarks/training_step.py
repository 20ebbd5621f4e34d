"""A training step and a decode step of Qwen3-MoE on two CPU ranks, one thread each.

Compares epweave with transformers' own expert parallelism on the joined batch, and with each rank
running the whole model on its own batch and communicating nothing. A training step is forward,
backward and `reduce_gradients`. The optimizer is left out: it would only favour the sharded
models. The contenders take turns, and each ratio is the median over those turns. Elapsed time is
what counts, and needs two idle cores. CPU time leaves out waiting, but holds up on a busy machine.
"""

import argparse
import copy
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "runtime"), str(TESTS / "census")]

RANKS = 2
TOKENS = (8, 128)  # A rank's batch.
VOCABULARY = 1024
CLOCKS = {"elapsed": time.perf_counter, "CPU": time.process_time}
OURS, ALONE, PEER = "epweave", "no communication", "transformers EP"


def build_models(folder, with_peer):
    import torch
    import torch.distributed as dist
    import transformers

    import epweave

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=8,
        moe_intermediate_size=512,
        num_experts=16,
        num_experts_per_tok=4,
    )
    whole = transformers.Qwen3MoeForCausalLM(config)
    models = {OURS: epweave.parallelize(copy.deepcopy(whole)), ALONE: whole}
    if with_peer:
        from transformers.distributed import DistributedConfig

        whole.save_pretrained(folder)  # Only rank 0 writes.
        dist.barrier()
        settings = DistributedConfig(tp_size=RANKS, enable_expert_parallel=True)
        models[PEER] = type(whole).from_pretrained(folder, distributed_config=settings)
    return models


def measure(folder, with_peer, turns):
    """On each rank: by kind of step, clock and contender, the seconds of every turn."""
    import torch
    import torch.distributed as dist

    import epweave

    models = build_models(folder, with_peer)

    def train(name, ids):
        models[name].zero_grad()
        models[name](input_ids=ids, labels=ids, use_cache=False).loss.backward()
        if name == OURS:
            epweave.reduce_gradients(models[name])

    @torch.no_grad()
    def decode(name, ids):
        models[name](input_ids=ids)

    seconds = {}
    for step, shape, count in ((train, TOKENS, turns), (decode, (1, 1), 10 * turns)):
        for clock in CLOCKS:
            seconds[step.__name__, clock] = {name: [] for name in models}
        for model in models.values():
            model.train(step is train)
        for turn in range(-2, count):  # Two to warm up.
            batches = torch.randint(VOCABULARY, (RANKS, *shape))
            for name in models:
                ids = batches.flatten(0, 1) if name == PEER else batches[dist.get_rank()]
                dist.barrier()
                starts = {clock: read() for clock, read in CLOCKS.items()}
                step(name, ids)
                if turn >= 0:
                    for clock, read in CLOCKS.items():
                        seconds[step.__name__, clock][name].append(read() - starts[clock])
    return seconds


def report(title, by_rank):
    for step, contenders in by_rank[0].items():
        # A step lasts as long as its slowest rank.
        times = {name: [*map(max, *(rank[step][name] for rank in by_rank))] for name in contenders}
        print(f"{title}, {step[0]} step, {step[1]} time")
        for name, turns in times.items():
            line = f"  {name:<18}{1000 * statistics.median(turns):8.1f} ms"
            ratio = statistics.median(a / b for a, b in zip(times[OURS], turns, strict=True))
            if name == ALONE:
                line += f"   epweave takes {ratio:.2f} times as long"
            elif name == PEER:
                line += f"   epweave is {1 / ratio:.2f} times as fast"
            print(line, flush=True)


def main(turns=15):
    import training_step  # The ranks find `measure` by this name, and not as `__main__`.
    from copies import installed_transformers, rewritten_copy
    from ranks import Ranks

    default = TESTS.parent / "build/release/src/cli/epweave"
    binary = os.environ.setdefault("EPWEAVE_BINARY", str(default))
    cases = [("Stacked experts", installed_transformers(), [])]
    if older := os.environ.get("EPWEAVE_TRANSFORMERS_4"):
        cases.append(("ModuleList experts", Path(older) / "transformers", [older]))
    else:
        print("Set EPWEAVE_TRANSFORMERS_4 to measure a ModuleList model too.")
    has_peer = importlib.util.find_spec("accelerate") is not None
    if not has_peer:
        print("Install accelerate to measure transformers' expert parallelism too.")
    for title, package, libraries in cases:
        with tempfile.TemporaryDirectory() as folder:
            rewritten_copy(package, folder, binary, only="qwen3_moe")
            with Ranks(RANKS, [folder, *libraries, TESTS.parent / "src/python"]) as ranks:
                arguments = f"{folder}/checkpoint", has_peer and not libraries, turns
                report(title, ranks.run(training_step.measure, *arguments, seconds=1800))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    main(parser.parse_args().turns)
