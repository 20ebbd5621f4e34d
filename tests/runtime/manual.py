"""Reads the examples of the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def example(page, language, word):
    """The one block that has `word`."""
    (found,) = (block for block in blocks(page, language) if word in block)
    return found
