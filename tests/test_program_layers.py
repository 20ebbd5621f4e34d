"""The program's folders are layers. tests/runtime/test_layers.py holds the runtime's."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
FILES = sorted([*SOURCE.rglob("*.cpp"), *SOURCE.rglob("*.h")])

# A folder includes only itself and the folders of earlier rows.
LAYERS = [
    ["text"],
    ["contract"],
    ["syntax", "plan", "schedule", "session"],
    ["match/rules", "rewrite", "trace", "cli/io"],
    ["match/flow"],
    ["match/proof"],
    ["match/search"],
    ["engine"],
    ["cli/settings"],
    ["cli/build"],
    ["cli/output", "cli/planning"],
    ["cli/commands"],
]
LEVELS = {folder: level for level, row in enumerate(LAYERS) for folder in row}


def folder_of(path):
    return path.parent.relative_to(SOURCE).as_posix()


def included_folders(path):
    names = re.findall(r'^#include "([^"]+)"', path.read_text(), re.MULTILINE)
    return {folder_of(SOURCE / name) for name in names if (SOURCE / name).exists()}


def test_every_folder_has_a_layer_and_a_row_in_the_docs():
    assert {folder_of(path) for path in FILES} == set(LEVELS)
    architecture = (ROOT / "docs/architecture.md").read_text()
    assert [folder for folder in LEVELS if f"`src/{folder}`" not in architecture] == []


@pytest.mark.parametrize("folder", LEVELS)
def test_a_folder_includes_only_lower_layers(folder):
    upward = [
        (path.name, other)
        for path in FILES
        if folder_of(path) == folder
        for other in included_folders(path) - {folder}
        if LEVELS[other] >= LEVELS[folder]
    ]
    assert upward == []


def test_only_the_command_line_does_io():
    io_header = re.compile(r"#include <(cstdio|fstream|iostream|filesystem|unistd\.h|fcntl\.h)>")
    library = [path for path in FILES if not folder_of(path).startswith("cli/")]
    assert [path for path in library if io_header.search(path.read_text())] == []
    assert [
        path for path in library if any(name.startswith("cli") for name in included_folders(path))
    ] == []


def test_no_folder_has_more_than_twenty_units():
    units = Counter(folder_of(path) for path in FILES if path.suffix == ".cpp")
    assert {folder: count for folder, count in units.items() if count > 20} == {}
