"""A notebook's cells are rewritten as one module, and all else in the file stays as it is."""

import json
import subprocess
import sys

import pytest
from cli_support import BLOCK, REFUSED, git, pending

IMPORTS, EXPERTS, SPARSE = BLOCK.decode().split("\n\n\n")
SPARSE = SPARSE.replace(
    "def forward(self, x):",
    'def forward(self, x: "é/😀") -> object:\n        """Mixes\n%s\\\\ rows.\t"""',
).rstrip()
CELLS = [
    ("markdown", SPARSE),
    ("code", "!pip install mixture-of-experts \\\n  --quiet ' \n%matplotlib inline\n" + IMPORTS),
    ("code", "%%bash\nclass experts (\n"),
    ("code", "if True:\n    !ls experts '"),
    ("code", ""),
    ("code", "def setup():\n    !pip install experts \\\n -q\n    n = (4\n    % 3)\n    a = !ls '"),
    ("code", "class Timer:\n    def run(self):\n        %timeit self.experts()"),
    ("code", "def unfinished(experts:"),
    ("code", "class Unfinished(nn.Module:"),
    ("code", "files = !ls\ntorch.topk?\n" + EXPERTS + "\n"),
    ("code", "%%time\n" + SPARSE),
]


def notebook(cells=CELLS, split=lambda text: text.splitlines(keepends=True), **options):
    outputs = [{"output_type": "stream", "name": "stdout", "text": [SPARSE], "source": [1.5e3]}]
    document = {
        "cells": [
            {"source": split(text), "cell_type": kind, "metadata": {}, "id": str(number)}
            | ({"execution_count": None, "outputs": outputs} if kind == "code" else {})
            for number, (kind, text) in enumerate(cells)
        ],
        "metadata": {"cells": []},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return json.dumps(document, **({"indent": 1, "ensure_ascii": False} | options)) + "\n"


STYLES = {
    "jupyter": notebook,
    "ascii": lambda cells: notebook(cells, ensure_ascii=True, indent=2),
    "one line": lambda cells: notebook(cells, indent=None, separators=",:"),
    "one string": lambda cells: notebook(cells, split=str),
    "windows": lambda cells: "\ufeff" + notebook(cells).replace("\n", "\r\n"),
    "NaN": lambda cells: notebook(cells).replace("1500.0", 'NaN, -Infinity, {"a": Infinity}'),
    "half an emoji": lambda cells: notebook(cells).replace("stdout", "\\ud83d"),
    "go": lambda cells: notebook(cells).replace(">", "\\u003e").replace("/", "\\/"),
}


@pytest.mark.parametrize("style", STYLES)
def test_only_the_blocks_lines_change(run_epweave, tmp_path, style):
    path, before = tmp_path / "model.ipynb", STYLES[style](CELLS).encode()
    module = run_epweave("rewrite", "-", input=f"{EXPERTS}\n{SPARSE}".encode()).stdout.decode()
    assert "_forward_impl" in module
    block = "%%time\n" + module[module.index("class Sparse") :]
    after = STYLES[style]([*CELLS[:-1], ("code", block)]).encode()

    path.write_bytes(before)
    patch = run_epweave("rewrite", "--diff", path).stdout
    assert run_epweave("rewrite", "--strict", path).returncode == 0
    assert path.read_bytes() == after
    assert run_epweave("rewrite", "--check", path).returncode == 0
    assert run_epweave("revert", path).returncode == 0
    assert path.read_bytes() == before
    git(tmp_path, "apply", "--whitespace=nowarn", input=patch)
    assert path.read_bytes() == after
    assert run_epweave("revert", "--stdin-filename=a.ipynb", input=after).stdout == before


def test_every_fixture_works_with_a_cell_for_each_definition(run_epweave, repository, tmp_path):
    for fixture in repository.glob("fixtures/blocks/*.py"):
        cells = [("code", text) for text in fixture.read_text().rstrip().split("\n\n\n")]
        before = notebook(cells).encode()
        after = run_epweave("rewrite", "--stdin-filename=a.ipynb", input=before).stdout
        joined = "\n\n\n".join("".join(cell["source"]) for cell in json.loads(after)["cells"])
        assert joined + "\n" == fixture.with_suffix(".py.expected").read_text()
        assert run_epweave("revert", "--stdin-filename=a.ipynb", input=after).stdout == before


def test_a_search_keeps_a_rewritten_notebook_current(run_epweave, tmp_path):
    path = tmp_path / "model.ipynb"
    path.write_text(notebook([("code", BLOCK.decode())]))
    assert pending(run_epweave("rewrite", "--check")) == []
    run_epweave("rewrite", path)
    format_with_ruff = [sys.executable, "-m", "ruff", "format", "-qn", "--line-length=40", path]
    subprocess.run(format_with_ruff, check=True)
    assert pending(run_epweave("rewrite", "--check")) == []
    path.write_text("topk(3)".join(path.read_text().rsplit("topk(2)", 1)))
    assert pending(run_epweave("rewrite", "--check")) == ["model.ipynb"]


def test_a_magic_in_a_block_is_never_copied_as_something_else(run_epweave):
    def rewrite(before):
        text = BLOCK.decode().replace(before, f"        %time print(1)\n{before}")
        given = notebook([("code", text)]).encode()
        return given, run_epweave("rewrite", "--stdin-filename=a.ipynb", input=given)

    given, result = rewrite("        self.gate = ")
    assert (b"_forward_impl" in result.stdout, result.stdout.count(b"%time")) == (True, 1)
    given, result = rewrite("        weights, index = ")
    assert (result.stdout, b"EP209" in result.stderr) == (given, True)


def test_a_finding_points_into_the_file(run_epweave, tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook([*CELLS[:2], ("code", REFUSED.decode())]))
    result = run_epweave("rewrite", "--output-format=json", "a.ipynb")
    (finding,) = json.loads(result.stdout)["files"][0]["findings"]
    line = (tmp_path / "a.ipynb").read_text().splitlines()[finding["line"] - 1]
    assert line[finding["column"] - 1 :].startswith("yield x")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("", "EP107"),
        (notebook()[:-9], "EP107"),
        ("[" * 200_000 + "]" * 200_000, "EP107"),
        ('{"worksheets": []}', "EP107"),
        ('{"cells": [{"source": [1]}]}', "EP107"),
        (notebook([("code", BLOCK.decode().replace("topk(2)", "topk(2"))]), "EP105"),
    ],
    ids=range(6),
)
def test_a_broken_notebook_is_an_error(run_epweave, tmp_path, text, code):
    (tmp_path / "a.ipynb").write_text(text)
    result = run_epweave("rewrite", "a.ipynb")
    assert (result.returncode, code in result.stderr.decode()) == (2, True)
    assert (tmp_path / "a.ipynb").read_text() == text
