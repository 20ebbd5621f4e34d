"""Unpack the pinned parser packages for the build, downloading them with pip where needed."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

Package = dict[str, Any]
PINS = Path(__file__).with_name("packages.json")


def find_archive(package: Package, folder: Path) -> Path | None:
    for archive in folder.glob(f"*-{package['version']}.tar.gz"):
        if hashlib.sha256(archive.read_bytes()).hexdigest() == package["sha256"]:
            return archive
    return None


def download(package: Package, cache: Path) -> Path:
    """Hash-checking mode makes pip verify the archive before it runs any of its code."""
    wanted = f"{package['name']}=={package['version']}"
    cache.mkdir(parents=True, exist_ok=True)
    # A wheel build hides the environment's pip from its children with these two variables.
    environment = {
        key: value
        for key, value in os.environ.items()
        if key not in ("PYTHONPATH", "PYTHONNOUSERSITE")
    }
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        requirements = Path(scratch, "requirements.txt")
        requirements.write_text(f"{wanted} --hash=sha256:{package['sha256']}\n")
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--no-binary", package["name"], "--dest", scratch, "-r", str(requirements)]
        subprocess.run(command, env=environment, check=False)
        archive = find_archive(package, Path(scratch))
        if archive is None:
            sys.exit(
                f"pip could not download the source package {wanted}. To build offline, put the "
                f"archives named in {PINS} in a folder and pass -Dparser_archives=FOLDER to Meson."
            )
        return archive.replace(cache / archive.name)


def unpack(package: Package, archive: Path, output: Path) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            inner = member.name.partition("/")[2]
            for prefix, destination in package["take"].items():
                content = tar.extractfile(member) if inner.startswith(prefix) else None
                if content is not None:
                    target = output / (destination + inner[len(prefix) :])
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(content.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--archives", default="", help="use this folder and download nothing")
    arguments = parser.parse_args()

    stamp = arguments.output / "packages.json"
    if stamp.exists() and stamp.read_bytes() == PINS.read_bytes():
        return
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epweave"
    for package in json.loads(PINS.read_text()):
        archive = find_archive(package, Path(arguments.archives or cache))
        if archive is None and arguments.archives:
            sys.exit(
                f"{arguments.archives} has no source archive of {package['name']} "
                f"{package['version']} with SHA-256 {package['sha256']}."
            )
        unpack(package, archive or download(package, cache), arguments.output)
    stamp.write_bytes(PINS.read_bytes())


if __name__ == "__main__":
    main()
