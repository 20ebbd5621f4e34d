"""Each rank's peak memory while four CPU ranks load and save a Qwen3-MoE checkpoint of 2 GB.

Its FP8 form, and a gpt-oss in MXFP4 with the same sizes, are dequantised as they load.

Memory is the peak resident size above that after the imports, mapped files included, as a multiple
of the rank's own parameters. It is read from /proc, so this runs on Linux only.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "runtime")]

RANKS = 4
EXPERTS = 32
LIMIT = 1.3


def generate(folder, layers):
    """Writes one model in both of the layouts that stock transformers has for it."""
    import torch
    import transformers
    from safetensors.torch import load_file

    transformers.logging.disable_progress_bar()
    sizes = {"vocab_size": 8192, "hidden_size": 1024, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "num_experts_per_tok": 4}
    qwen = transformers.Qwen3MoeConfig(moe_intermediate_size=768, num_experts=EXPERTS, **sizes)
    gpt = transformers.GptOssConfig(intermediate_size=768, num_local_experts=EXPERTS, **sizes)
    with torch.device("meta"):
        model, other = transformers.Qwen3MoeForCausalLM(qwen), transformers.GptOssForCausalLM(gpt)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.02, 0.02)
    model.save_pretrained(f"{folder}/listed")
    model.save_pretrained(f"{folder}/fused", save_original_format=False)

    state = {}
    for key, value in load_file(f"{folder}/listed/model.safetensors").items():
        state[key] = value.to(torch.float8_e4m3fn if "proj" in key else torch.bfloat16)
        if "proj" in key:
            state[f"{key}_scale_inv"] = torch.ones([length // 128 for length in value.shape])
    _write(f"{folder}/fp8", qwen, state, quant_method="fp8", weight_block_size=[128, 128])
    state = {}
    for key, value in other.state_dict().items():
        if value.dim() == 3:
            blocks = EXPERTS, value.shape[2], value.shape[1] // 32
            state[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            state[f"{key}_scales"] = torch.full(blocks, 120, dtype=torch.uint8)
        else:
            state[key] = torch.ones(value.shape, dtype=torch.bfloat16)
    _write(f"{folder}/mxfp4", gpt, state, quant_method="mxfp4")
    return sum(parameter.nbytes for parameter in model.parameters())


def _write(folder, config, state, **quantisation):
    from safetensors.torch import save_file

    Path(folder).mkdir()
    settings = config.to_dict() | {"dtype": "bfloat16", "quantization_config": quantisation}
    Path(folder, "config.json").write_text(json.dumps(settings))
    save_file(state, f"{folder}/model.safetensors")


def _memory(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", status)[1])


def measure(folder):
    """On each rank: its parameters' bytes, and the peak bytes and seconds of each step."""
    from transformers import GptOssForCausalLM, Qwen3MoeForCausalLM

    from epweave import from_pretrained, save_pretrained

    imports = _memory("VmRSS")

    def measured(step, *arguments, **options):
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        start = time.perf_counter()
        result = step(*arguments, **options)
        return result, (_memory("VmHWM") - imports, time.perf_counter() - start)

    # Release 4 does not know the name under which release 5 stores the number of experts.
    cls, options = Qwen3MoeForCausalLM, {"num_experts": EXPERTS}
    if folder.endswith("mxfp4"):
        cls, options = GptOssForCausalLM, {}
    options |= {"dequantize": True, "progress": False}
    model, loading = measured(from_pretrained, cls, folder, **options)
    _, saving = measured(save_pretrained, model, Path(folder).with_name("saved"))
    own = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    return sum(parameter.nbytes for parameter in own), loading, saving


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
    from ranks import Ranks

    default = TESTS.parent / "build/release/src/cli/epweave"
    os.environ.setdefault("EPWEAVE_BINARY", str(default))
    source = TESTS.parent / "src/python"
    with tempfile.TemporaryDirectory() as folder:
        with Ranks(1) as writer:
            (size,) = writer.run(loading.generate, folder, layers, seconds=900)
        print(f"A checkpoint of {size / 1e9:.2f} GB on {RANKS} ranks")
        cases = [
            ("Stacked experts from a key for each expert", "listed", []),
            ("Stacked experts from fused keys", "fused", []),
            ("Stacked experts from FP8, into bfloat16", "fp8", []),
            ("Stacked experts from MXFP4, into bfloat16", "mxfp4", []),
        ]
        if older := os.environ.get("EPWEAVE_TRANSFORMERS_4"):
            cases.append(("ModuleList experts", "listed", [older]))
        worst = 0.0
        for title, layout, libraries in cases:
            preload = [f"transformers.models.{m}.modeling_{m}" for m in ("qwen3_moe", "gpt_oss")]
            with Ranks(RANKS, [*libraries, source], preload) as ranks:
                by_rank = ranks.run(loading.measure, f"{folder}/{layout}", seconds=900)
            worst = max(worst, report(title, by_rank))
    verdict = "within" if worst <= LIMIT else "OVER"
    print(f"The worst peak while loading is {worst:.2f}, {verdict} the limit of {LIMIT}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="each takes 0.3 GB")
    main(parser.parse_args().layers)
