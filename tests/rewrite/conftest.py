import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Project:
    """A folder with one model file, `model.py`, and the binary to run on it."""

    binary: Path
    folder: Path

    @property
    def path(self):
        return self.folder / "model.py"

    def write(self, source):
        self.path.write_bytes(source.encode() if isinstance(source, str) else source)

    def read(self):
        return self.path.read_bytes().decode()

    def replace(self, old, new, last=False):
        """Edits the first occurrence, which is the wrapper's, or the last, the original's."""
        before, found, after = self.read().rpartition(old) if last else self.read().partition(old)
        assert found, old
        self.write(before + new + after)

    def run(self, *arguments):
        command = [self.binary, *arguments]
        return subprocess.run(
            command, cwd=self.folder, capture_output=True, timeout=60, check=False
        )

    def ok(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return result

    def rewrite(self, source):
        self.write(source)
        self.ok("rewrite", "--strict")
        assert b"ep_enable" in self.path.read_bytes()
        return self.path.read_bytes().decode(errors="replace")

    def explain(self, *options):
        result = self.run("explain", "--output-format", "json", *options)
        (report,) = json.loads(result.stdout)["files"]
        return report

    def states(self):
        return [block["state"] for block in self.explain()["blocks"]]

    def fails(self, code, *arguments):
        """Runs a command that must exit 2 with this code and change nothing."""
        before = self.path.read_bytes()
        result = self.run(*arguments)
        message = result.stderr.decode(errors="replace")
        assert (result.returncode, code in message) == (2, True), message
        assert self.path.read_bytes() == before
        return message

    def check_invariants(self, sources):
        """Rewrites {name: bytes}. Each must compile, patch, converge and revert exactly."""

        def contents():
            return {name: (self.folder / name).read_bytes() for name in sources}

        for name, source in sources.items():
            (self.folder / name).write_bytes(source)
        preview = self.run("rewrite", "--diff", "--strict")
        assert preview.returncode == 1, preview.stderr.decode(errors="replace")
        self.ok("rewrite", "--strict")
        rewritten = contents()
        self.ok("rewrite", "--check")
        self.ok("revert")
        assert contents() == sources
        apply = ["git", "-c", "core.autocrlf=false", "apply", "--whitespace=nowarn"]
        subprocess.run(apply, input=preview.stdout, cwd=self.folder, check=True)
        assert contents() == rewritten
        assert all(b"_ep_format" in text for text in rewritten.values())
        return rewritten


@pytest.fixture
def project(binary, tmp_path):
    return Project(binary, tmp_path)


@pytest.fixture(scope="session")
def blocks(repository):
    return {path.name: path.read_text() for path in sorted(repository.glob("fixtures/blocks/*.py"))}
