"""Copies of an installed transformers, which are free to be rewritten."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path


def installed_transformers():
    return Path(importlib.util.find_spec("transformers").origin).parent


def rewritten_copy(package, folder, binary, only=""):
    """Copies `package` into `folder`, to go on an import path, and rewrites its models."""
    copy = shutil.copytree(package, Path(folder) / "transformers")
    done = subprocess.run(
        [binary, "rewrite", f"models/{only}"], cwd=copy, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return copy


def explained(binary, path):
    """The blocks that `epweave explain` lists under a path."""
    done = subprocess.run(
        [binary, "explain", "--output-format", "json", path], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return [
        block | {"path": Path(file["path"]), "findings": file["findings"]}
        for file in json.loads(done.stdout)["files"]
        for block in file["blocks"]
    ]
