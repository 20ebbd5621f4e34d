"""What each way of reaching the experts costs, against dispatching, on two CPU ranks.

One block is written twice. The second has its call under a `try`, which keeps it from being
batched, and `gather=False` keeps it stepwise. A hook on an expert makes a copy of the first gather.
The three take turns, and each ratio is the median over those.
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "runtime"))

WIDTH, EXPERTS, TOP = 512, 16, 4
STEPS = [(True, 1024), (True, 16), (False, 1024), (False, 128), (False, 16), (False, 1)]
CALL = "out.index_add_(0, rows, self.experts[i](x[rows]) * weights[rows, slot, None])"
HEAD = f"""\
import torch
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear({WIDTH}, {EXPERTS})
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear({WIDTH}, {WIDTH}), nn.SiLU(), nn.Linear({WIDTH}, {WIDTH}))
            for _ in range({EXPERTS})
        )
"""
BLOCK = f"""
class {{}}(Base):
    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk({TOP})
        out = torch.zeros_like(x)
        for i in chosen.unique().tolist():
            rows, slot = torch.where(chosen == i)
            {{}}{CALL}{{}}
        return out
"""


def measure(turns):
    import torch
    import torch.distributed as dist

    import epweave

    blocks, seconds = importlib.import_module("two_ways"), {}
    classes = {"dispatch": blocks.Batched, "stepwise": blocks.Stepwise, "gather": blocks.Batched}
    models = {}
    for way, cls in classes.items():
        torch.manual_seed(0)
        models[way] = epweave.parallelize(cls(), gather=way == "gather")
    models["gather"].experts[0].register_forward_hook(lambda *_: None)
    torch.manual_seed(dist.get_rank())
    for trains, tokens in STEPS:
        x = torch.randn(tokens, WIDTH, requires_grad=True)
        for _ in range(turns + 3):
            for way, model in models.items():
                model.zero_grad()
                dist.barrier()
                start = time.perf_counter()
                with torch.set_grad_enabled(trains):
                    y = model(x)
                if trains:
                    y.square().mean().backward()
                seconds.setdefault((trains, tokens, way), []).append(time.perf_counter() - start)
    assert all(epweave.describe(model)[""].way == way for way, model in models.items())
    return {key: values[3:] for key, values in seconds.items()}


def main():
    from ranks import Ranks

    from epweave._binary import binary_path

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as folder:
        stepwise = BLOCK.format("Stepwise", "try: ", "\n            except KeyError: break")
        Path(folder, "two_ways.py").write_text(HEAD + BLOCK.format("Batched", "", "") + stepwise)
        subprocess.run([binary_path(), "rewrite", folder], check=True, capture_output=True)
        with Ranks(2, [folder]) as ranks:
            seconds = ranks.run(importlib.import_module("ways").measure, turns, seconds=900)[0]
    for trains, tokens in STEPS:
        base, ratios = seconds[trains, tokens, "dispatch"], []
        for way in ("stepwise", "gather"):
            pairs = zip(seconds[trains, tokens, way], base, strict=True)
            ratios.append(f"{way} {statistics.median(a / b for a, b in pairs):.2f} times as long")
        print(
            f"{'Training' if trains else 'No gradients'}, {tokens} tokens a rank: "
            f"dispatch {statistics.median(base) * 1e3:.1f} ms, {', '.join(ratios)}"
        )


if __name__ == "__main__":
    main()
