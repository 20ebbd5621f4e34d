"""Unpack the pinned sources of libraries for the build, downloading them with pip where needed."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Package = dict[str, Any]
PINS = Path(__file__).with_name("packages.json")
NOTICES = "The epweave program contains the following software, under these terms.\n"


def find_archive(package: Package, folder: Path) -> Path | None:
    for archive in folder.glob(f"*-{package['version']}[.-]*"):
        if hashlib.sha256(archive.read_bytes()).hexdigest() == package["sha256"]:
            return archive
    return None


def download(package: Package, cache: Path) -> Path:
    """Hash-checking mode makes pip verify the archive before it runs any of its code."""
    wanted = f"{package['name']}=={package['version']}"
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        requirements = Path(scratch, "requirements.txt")
        requirements.write_text(f"{wanted} --hash=sha256:{package['sha256']}\n")
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--dest", scratch, "-r", str(requirements)]
        if "wheel" in package:
            command += ["--only-binary", ":all:", *package["wheel"]]
        else:
            command += ["--no-binary", package["name"]]
        # The pip that builds epweave passes these on. Downloads that share a tracker would collide.
        inherited = ("PIP_BUILD_TRACKER", "PIP_CONFIG_SETTINGS")
        environment = {key: value for key, value in os.environ.items() if key not in inherited}
        subprocess.run(command, env=environment, check=False)
        archive = find_archive(package, Path(scratch))
        if archive is None:
            sys.exit(
                f"pip could not download {wanted}, which holds {package['library']}. To build "
                f"offline, run `python {__file__} --download FOLDER` on a machine that can, and "
                "pass -Dparser_archives=FOLDER to Meson."
            )
        return archive.replace(cache / archive.name)


def archive_of(package: Package, folder: Path, offline: bool) -> Path:
    archive = find_archive(package, folder)
    if archive is None and offline:
        sys.exit(
            f"{folder} has no archive of {package['name']} {package['version']} with SHA-256 "
            f"{package['sha256']}, which holds {package['library']}."
        )
    return archive or download(package, folder)


def files_in(archive: Path, prefixes: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    """Those that start with one of the prefixes, named without the archive's top folder."""
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            for entry in wheel.infolist():
                name = entry.filename.partition("/")[2]
                if name.startswith(prefixes) and not entry.is_dir():
                    yield name, wheel.read(entry)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            if name.startswith(prefixes) and (content := tar.extractfile(member)):
                yield name, content.read()


def unpack(package: Package, archive: Path, output: Path) -> str:
    """Returns its notices. That of a source file is what comes before its first directive."""
    notices = package.get("notices", {})
    files = dict(files_in(archive, (*package["take"], *notices.values())))
    for prefix, destination in package["take"].items():
        for name in (name for name in files if name.startswith(prefix)):
            target = output / (destination + name.removeprefix(prefix))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(files[name])
    texts = {
        title: re.split(r"\n#(?:include|pragma)", files[name].decode())[0].strip()
        for title, name in notices.items()
    }
    return "".join(f"\n\n{title}\n{'=' * len(title)}\n\n{text}\n" for title, text in texts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("libraries", nargs="*", help="by default, all")
    parser.add_argument("--archives", default="", help="use this folder and download nothing")
    parser.add_argument("--download", action="store_true", help="only put the archives in output")
    arguments = parser.parse_args()
    output, libraries = arguments.output, arguments.libraries

    pins = json.loads(PINS.read_text())
    packages = [package for package in pins if not libraries or package["library"] in libraries]
    stamp = output / "packages.json"
    if stamp.exists() and json.loads(stamp.read_text()) == packages:
        return
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epweave"
    folder = output if arguments.download else Path(arguments.archives or cache)
    with ThreadPoolExecutor() as pool:
        archives = list(
            pool.map(lambda p: archive_of(p, folder, bool(arguments.archives)), packages)
        )
    if arguments.download:
        return

    if stamp.exists():  # Headers that are no longer wanted would hide the system's.
        shutil.rmtree(output)
    notices = [unpack(p, archive, output) for p, archive in zip(packages, archives, strict=True)]
    (output / "notices").mkdir(exist_ok=True)
    (output / "notices/THIRD_PARTY_NOTICES.txt").write_bytes("".join([NOTICES, *notices]).encode())
    stamp.write_text(json.dumps(packages))


if __name__ == "__main__":
    main()
