"""A training step and a decode step of Qwen3-MoE on two CPU ranks, one thread each.

Compares epweave with each rank running the whole model on its own batch and communicating nothing,
with the newest transformers' own expert parallelism, and with DeepSpeed's where it is installed. A
training step is forward and backward, with gradients reduced. The optimizer is left out: it would
only favour the sharded models. The contenders take turns, and each ratio is the median over those
turns. It needs two idle cores.
"""

import copy
import importlib.util
import os
import statistics
import tempfile
import time

from turns import RANKS, parsed

TOKENS = (8, 128)  # A rank's batch.
VOCABULARY = 1024
QUICK = 8  # What `--quick` divides widths and batches by.
# Experts, their width, and top-k.
SHAPES = {"wide": (16, 512, 4), "narrow": (64, 128, 8), "lora": (64, 256, 8)}
OURS, SHARDED, ALONE = "epweave", "epweave, FSDP2", "no communication"
PEER, JOINED, DEEPSPEED = "transformers", "transformers, TP", "DeepSpeed AutoEP"


def whole_model(shape, quick=False):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    experts, width, top_k = SHAPES[shape]
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=512 // QUICK if quick else 512,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=8,
        moe_intermediate_size=width // QUICK if quick else width,
        num_experts=experts,
        num_experts_per_tok=top_k,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def own_batch(quick):
    import torch
    import torch.distributed as dist

    return torch.randint(VOCABULARY, (RANKS, *batch_size(quick)))[dist.get_rank()]


def batch_size(quick):
    return (TOKENS[0] // QUICK, TOKENS[1]) if quick else TOKENS


def under_fsdp(model):
    from torch.distributed.fsdp import fully_shard

    import epweave

    for module in (*epweave.parallelize(model).model.layers, model):
        fully_shard(module, ignored_params=epweave.expert_parameters(model))
    return model


def under_deepspeed(model):
    import deepspeed
    import torch.distributed as dist

    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_SIZE=str(RANKS))
    settings = {
        "train_micro_batch_size_per_gpu": TOKENS[0],
        "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
        "expert_parallel": {"enabled": True, "autoep_size": RANKS, "preset_model": "qwen3_moe"},
    }
    return deepspeed.initialize(model=model, config=settings)[0]


def contenders(shape, folder, names, quick):
    import torch.distributed as dist

    import epweave

    whole = whole_model(shape, quick)
    if PEER in names:
        whole.save_pretrained(folder)  # Only rank 0 writes.
        dist.barrier()

    def loaded(**layout):
        from transformers.distributed import DistributedConfig

        settings = DistributedConfig(ep_size=RANKS, **layout)
        return type(whole).from_pretrained(folder, use_kernels=False, distributed_config=settings)

    makers = {
        OURS: lambda: epweave.parallelize(copy.deepcopy(whole)),
        SHARDED: lambda: under_fsdp(copy.deepcopy(whole)),
        ALONE: lambda: whole,
        PEER: lambda: loaded(fsdp_size=RANKS),
        JOINED: lambda: loaded(tp_size=RANKS, tp_plan={}),
        DEEPSPEED: lambda: under_deepspeed(copy.deepcopy(whole)),
    }
    return {name: makers[name]() for name in names}


def train(name, model, ids):
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    model.backward(loss) if name == DEEPSPEED else loss.backward()


def decode(_, model, ids):
    import torch

    with torch.no_grad():
        model(input_ids=ids)


def measure(shape, folder, names, turns, quick):
    """On each rank: by kind of step and contender, the seconds of every turn."""
    import torch
    import torch.distributed as dist

    models, seconds = contenders(shape, folder, names, quick), {}
    # A turn of decoding is a run of tokens, as in generation.
    steps = (train, batch_size(quick), 1, JOINED), (decode, (1, 1), 10, SHARDED)
    for step, size, run, left_out in steps:
        seconds[step.__name__] = times = {name: [] for name in models if name != left_out}
        for model in models.values():
            model.train(step is train)
        for turn in range(-4, turns if step is train else 2 * turns):  # Four to warm up.
            batches = torch.randint(VOCABULARY, (run, RANKS, *size))
            for name, taken in times.items():
                dist.barrier()
                start = time.perf_counter()
                for batch in batches:
                    ids = batch.flatten(0, 1) if name == JOINED else batch[dist.get_rank()]
                    step(name, models[name], ids)
                if turn >= 0:
                    taken.append((time.perf_counter() - start) / run)
    return seconds


def report(title, by_rank):
    for step, names in by_rank[0].items():
        # A step lasts as long as its slowest rank.
        times = {name: [*map(max, *(rank[step][name] for rank in by_rank))] for name in names}
        print(f"{title}, {step} step")
        for name, turns in times.items():
            line = f"  {name:<18}{1000 * statistics.median(turns):8.1f} ms"
            ratio = statistics.median(a / b for a, b in zip(times[OURS], turns, strict=True))
            if name == ALONE:
                line += f"   epweave takes {ratio:.2f} times as long"
            elif name != OURS:
                line += f"   epweave is {1 / ratio:.2f} times as fast"
            print(line, flush=True)


def main(turns, cases, quick):
    import training_step  # The ranks find `measure` by this name, and not as `__main__`.
    from ranks import Ranks

    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    peers = [SHARDED, PEER, JOINED]
    if importlib.util.find_spec("deepspeed"):
        peers.append(DEEPSPEED)
    else:
        print("Install deepspeed to measure its AutoEP too.")
    for case in cases:
        is_listed = case == "listed"  # Release 4 keeps its experts in a ModuleList.
        shape, names = ("wide", []) if is_listed else (case, peers)
        library = os.environ[
            "EPWEAVE_TRANSFORMERS_4" if is_listed else "EPWEAVE_TRANSFORMERS_NEWEST"
        ]
        title = "{} {} experts of width {}, top-{}".format(
            SHAPES[shape][0], "listed" if is_listed else "stacked", *SHAPES[shape][1:]
        )
        with tempfile.TemporaryDirectory() as folder, Ranks(RANKS, [library]) as ranks:
            arguments = shape, folder, [OURS, ALONE, *names], turns, quick
            report(title, ranks.run(training_step.measure, *arguments, seconds=1800))


if __name__ == "__main__":
    main(**vars(parsed(__doc__, ["wide", "narrow", "listed"], turns=15)))
