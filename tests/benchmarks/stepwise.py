"""What a loop over experts costs stepwise, against the same loop batched, on two CPU ranks.

One block is written twice. The second has its call under a `with` that does nothing, which is
enough to keep it from being batched. The two take turns, and each ratio is the median over those.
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
STEPS = {"Training": 1024, "Decode": 1}  # Tokens a rank.
CALL = "out.index_add_(0, rows, self.experts[i](x[rows]) * weights[rows, slot, None])"
HEAD = f"""\
import contextlib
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
            {{}}{CALL}
        return out
"""


def measure(turns):
    import torch
    import torch.distributed as dist

    import epweave

    blocks, seconds = importlib.import_module("two_ways"), {}
    models = {}
    for name in ("Batched", "Stepwise"):
        torch.manual_seed(0)
        models[name] = epweave.parallelize(getattr(blocks, name)())
    torch.manual_seed(dist.get_rank())
    for step, tokens in STEPS.items():
        x = torch.randn(tokens, WIDTH, requires_grad=True)
        for _ in range(turns + 3):
            for name, model in models.items():
                model.zero_grad()
                dist.barrier()
                start = time.perf_counter()
                with torch.set_grad_enabled(step == "Training"):
                    y = model(x)
                if step == "Training":
                    y.square().mean().backward()
                seconds.setdefault((step, name), []).append(time.perf_counter() - start)
    return {key: values[3:] for key, values in seconds.items()}


def main():
    from ranks import Ranks

    from epweave._binary import binary_path

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as folder:
        stepwise = BLOCK.format("Stepwise", "with contextlib.nullcontext(): ")
        Path(folder, "two_ways.py").write_text(HEAD + BLOCK.format("Batched", "") + stepwise)
        subprocess.run([binary_path(), "rewrite", folder], check=True, capture_output=True)
        with Ranks(2, [folder]) as ranks:
            seconds = ranks.run(importlib.import_module("stepwise").measure, turns, seconds=900)[0]
    for step in STEPS:
        batched, slow = seconds[step, "Batched"], seconds[step, "Stepwise"]
        ratio = statistics.median(s / b for s, b in zip(slow, batched, strict=True))
        print(
            f"{step}: batched {statistics.median(batched) * 1e3:.1f} ms, "
            f"stepwise {statistics.median(slow) * 1e3:.1f} ms, {ratio:.2f} times as long"
        )


if __name__ == "__main__":
    main()
