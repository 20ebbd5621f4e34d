"""Sample files and small helpers for the command line's tests."""

import json
import os
import subprocess

BLOCK = b"""\
import torch
from torch import nn


class Experts(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.num_experts = count
        self.weight = nn.Parameter(torch.randn(count, width, width))

    def forward(self, x, index, weights):
        out = torch.zeros_like(x)
        for expert in range(self.num_experts):
            rows, slot = torch.where(index == expert)
            out = out.index_add(0, rows, x[rows] @ self.weight[expert] * weights[rows, slot, None])
        return out


class SparseBlock(nn.Module):
    def __init__(self, count=4, width=8):
        super().__init__()
        self.gate = nn.Linear(width, count)
        self.experts = Experts(count, width)

    def forward(self, x):
        weights, index = self.gate(x).softmax(-1).topk(2)
        return self.experts(x, index, weights)
"""

# Each expert feeds the next, so the loop cannot be split.
REFUSED = b"""\
from torch import nn


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weights = self.gate(x).softmax(-1)
        for i, expert in enumerate(self.experts):
            x = x + expert(x) * weights[:, i, None]
            yield x
"""

BROKEN = BLOCK.replace(b"topk(2)", b"topk(2")


def write_files(folder, files):
    """Creates `files`: a mapping from paths to contents, or paths that are to hold BLOCK."""
    for name in files:
        content = files[name] if isinstance(files, dict) else BLOCK
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def read_files(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and ".git" not in path.parts
    }


def git(folder, *arguments, **options):
    """Runs git, unaffected by the user's settings or by a repository that is running a hook."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    settings = ["user.name=test", "user.email=test@localhost", f"core.excludesFile={os.devnull}"]
    command = ["git", *(word for setting in settings for word in ("-c", setting)), *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, **options
    ).stdout


def pending(result):
    """The files that a `--check` run listed, in its order."""
    assert result.returncode in (0, 1), result.stderr
    return [line.split(maxsplit=2)[2] for line in result.stdout.decode().splitlines()]


def reported_files(result):
    report = json.loads(result.stdout)
    assert report["format"] == 1
    return {file["path"]: file for file in report["files"]}
