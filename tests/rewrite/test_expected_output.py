"""Each block fixture has its rewritten text beside it, so a change to generated code is a diff.

Run with EPWEAVE_UPDATE_EXPECTED=1 to write them again, and read the diff before committing it.
"""

import os
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures"
BLOCKS = sorted(FIXTURES.glob("blocks/*.py"))
FORMAT_1 = sorted(FIXTURES.glob("formats/source-v1/blocks/*.py"))
LATER = sorted(FIXTURES.glob("formats/source-v[23]/*.py"))


@pytest.mark.parametrize("fixture", BLOCKS, ids=lambda path: path.stem)
def test_the_output_is_as_expected(project, fixture):
    rewritten = project.rewrite(fixture.read_bytes())
    expected = fixture.with_suffix(".py.expected")
    if os.environ.get("EPWEAVE_UPDATE_EXPECTED"):
        expected.write_text(rewritten)
    assert rewritten == expected.read_text()


def test_no_expected_output_has_lost_its_fixture():
    assert {path.with_suffix("") for path in FIXTURES.glob("blocks/*.expected")} == set(BLOCKS)


@pytest.mark.parametrize("fixture", FORMAT_1, ids=lambda path: path.stem)
def test_what_the_first_release_wrote_stays_current_and_reverts(project, fixture):
    project.write(fixture.read_bytes())
    project.ok("rewrite", "--strict", "--check")
    project.ok("revert")
    assert project.read() == (FIXTURES / "blocks" / fixture.name).read_text()


@pytest.mark.parametrize("fixture", LATER, ids=lambda path: path.stem)
def test_later_formats_stay_current_and_revert(project, fixture):
    project.write(fixture.read_bytes())
    project.ok("rewrite", "--check")
    project.ok("revert")
    assert "_ep_" not in project.read()
    project.ok("rewrite")
    assert set(project.states()) == {"current"}


@pytest.mark.parametrize(
    "method",
    [
        "def reset(self):\n        for e in self.experts:\n            e.reset_parameters()",
        "def first(self, x):\n        return self.experts[0][0](x).to(self.experts[0].dtype)",
    ],
)
def test_a_method_that_no_forward_pass_reaches_needs_no_newer_format(project, blocks, method):
    rewritten = project.rewrite(f"{blocks['guarded_loop.py']}\n    {method}\n")
    assert (rewritten.count("_ep_format = 1"), rewritten.count("if self.ep_enable")) == (1, 1)
