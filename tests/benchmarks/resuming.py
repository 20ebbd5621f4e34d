"""`TrainingState` against torch.distributed.checkpoint on the stock state dicts, on two CPU ranks.

The model has 60 layers of 256 small stacked experts, so that the cost of keys shows.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "runtime")]


def measure(folder):
    """The seconds to save and to load, and the bytes, for the stock state and for ours."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from parity import FIXTURES
    from test_training import load

    import epweave

    models = load(FIXTURES / "format_1/models.py")
    models.WIDTH = 1
    model = epweave.parallelize(torch.nn.Sequential(*(models.StackedMoE(256) for _ in range(60))))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    states = {
        "stock": lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        "ours": lambda: {"run": epweave.TrainingState(model, optimizer)},
    }
    found = {}
    for name, state in states.items():
        place, found[name] = Path(folder, name), []
        for step in (dcp.save, dcp.load):
            dist.barrier()
            start = time.process_time()
            step(state(), checkpoint_id=place)
            found[name].append(time.process_time() - start)
        found[name].append(sum(path.stat().st_size for path in place.iterdir()))
    return found


def main():
    import resuming  # The ranks find functions by this name, and not as `__main__`.
    from ranks import Ranks

    os.environ.setdefault("EPWEAVE_BINARY", str(TESTS.parent / "build/release/src/cli/epweave"))
    with tempfile.TemporaryDirectory() as folder, Ranks(2, [TESTS.parent / "src/python"]) as ranks:
        found = ranks.run(resuming.measure, folder)[0]
    for what, ours, stock in zip(
        ("saving", "loading", "size"), found["ours"], found["stock"], strict=True
    ):
        print(f"{what:<8} {ours / stock:.2f} times stock")


if __name__ == "__main__":
    main()
