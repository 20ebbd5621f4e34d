"""Each rank's peak memory while four CPU ranks load and save a Qwen3-MoE checkpoint of 2 GB.

Memory is the peak resident size above that after the imports, mapped files included, as a multiple
of the rank's own parameters. It is read from /proc, so this runs on Linux only.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "runtime"), str(TESTS / "census")]

RANKS = 4
EXPERTS = 32
LIMIT = 1.3


def generate(folder, layers):
    """Writes one model in both of the layouts that stock transformers has for it."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.Qwen3MoeConfig(
        vocab_size=8192,
        hidden_size=1024,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        moe_intermediate_size=768,
        num_experts=EXPERTS,
        num_experts_per_tok=4,
    )
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.02, 0.02)
    model.save_pretrained(f"{folder}/listed")
    model.save_pretrained(f"{folder}/fused", save_original_format=False)
    return sum(parameter.nbytes for parameter in model.parameters())


def _memory(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", status)[1])


def measure(folder):
    """On each rank: its parameters' bytes, and the peak bytes and seconds of each step."""
    from transformers import Qwen3MoeForCausalLM

    from epweave import from_pretrained, save_pretrained

    imports = _memory("VmRSS")

    def measured(step, *arguments, **options):
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        start = time.perf_counter()
        result = step(*arguments, **options)
        return result, (_memory("VmHWM") - imports, time.perf_counter() - start)

    # Release 4 does not know the name under which release 5 stores the number of experts.
    options = {"num_experts": EXPERTS, "progress": False}
    model, loading = measured(from_pretrained, Qwen3MoeForCausalLM, folder, **options)
    _, saving = measured(save_pretrained, model, Path(folder).with_name("saved"))
    return sum(parameter.nbytes for parameter in model.parameters()), loading, saving


def report(title, by_rank):
    """Returns the worst ratio while loading."""
    print(f"{title}: a rank's own parameters take {by_rank[0][0] / 1e6:.0f} MB")
    for at, step in ((1, "loading"), (2, "saving")):
        ratios = " ".join(f"{rank[at][0] / rank[0]:.2f}" for rank in by_rank)
        seconds = max(rank[at][1] for rank in by_rank)
        print(f"  {step:<8} peak by rank {ratios}   {seconds:5.1f} s", flush=True)
    return max(loading[0] / own for own, loading, _ in by_rank)


def main(layers=6):
    import loading  # The ranks find functions by this name, and not as `__main__`.
    from copies import installed_transformers, rewritten_copy
    from ranks import Ranks

    default = TESTS.parent / "build/release/src/cli/epweave"
    binary = os.environ.setdefault("EPWEAVE_BINARY", str(default))
    source = TESTS.parent / "src/python"
    with tempfile.TemporaryDirectory() as folder:
        with Ranks(1) as writer:
            (size,) = writer.run(loading.generate, folder, layers, seconds=900)
        print(f"A checkpoint of {size / 1e9:.2f} GB on {RANKS} ranks")
        path = [rewritten_copy(installed_transformers(), folder, binary, "qwen3_moe").parent]
        cases = [
            ("Stacked experts from a key for each expert", "listed", path),
            ("Stacked experts from fused keys", "fused", path),
        ]
        if older := os.environ.get("EPWEAVE_TRANSFORMERS_4"):
            copy = rewritten_copy(Path(older) / "transformers", f"{folder}/4", binary, "qwen3_moe")
            cases.append(("ModuleList experts", "listed", [copy.parent, older]))
        worst = 0.0
        for title, layout, libraries in cases:
            preload = ["transformers.models.qwen3_moe.modeling_qwen3_moe"]
            with Ranks(RANKS, [*libraries, source], preload) as ranks:
                by_rank = ranks.run(loading.measure, f"{folder}/{layout}", seconds=900)
            worst = max(worst, report(title, by_rank))
    verdict = "within" if worst <= LIMIT else "OVER"
    print(f"The worst peak while loading is {worst:.2f}, {verdict} the limit of {LIMIT}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="each takes 0.3 GB")
    main(parser.parse_args().layers)
