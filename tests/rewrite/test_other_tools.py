"""Generated code costs nothing under mypy and coverage, and tools' comments are welcome in it."""

import json
import os
import re
import subprocess
import sys

import pytest

# Typed as torch is, which mypy would take a minute to read.
NN = """\
from typing import Any, Callable, Iterator


class Tensor:
    def __add__(self, other: "Tensor") -> "Tensor":
        return self


class Module:
    __call__: Callable[..., Any] = lambda self, *arguments: arguments[0]
    forward: Callable[..., Any]

    def __getattr__(self, name: str) -> "Tensor | Module":
        raise AttributeError(name)

    def __setattr__(self, name: str, value: "Tensor | Module") -> None:
        vars(self)[name] = value


class ModuleList(Module):
    def __iter__(self) -> Iterator[Module]:
        return iter([Module()])
"""

TYPED = """\
from types import MethodType

import nn


class Stacked(nn.Module):
    def __init__(self) -> None:
        self.experts = nn.Module()

    def forward(self, x: nn.Tensor, index: nn.Tensor, weights: nn.Tensor) -> nn.Tensor:
        out: nn.Tensor = self.experts(x, index, weights)
        return out


class Twice(Stacked):
    def __init__(self) -> None:
        self.experts = nn.Module()
        self.vision_experts = nn.Module()

    def forward(self, x: nn.Tensor, index: nn.Tensor, weights: nn.Tensor) -> nn.Tensor:
        x = self.vision_experts(x, index, weights)
        out: nn.Tensor = self.experts(x, index, weights)
        return out


class Listed(nn.Module):
    def __init__(self) -> None:
        self.experts = nn.ModuleList()

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        out = nn.Tensor()
        for expert in self.experts:
            out = out + expert(x)
        return out


class Holder(nn.Module):
    experts = nn.ModuleList()


def bound(self: Holder, x: nn.Tensor) -> nn.Tensor:
    out = nn.Tensor()
    for expert in self.experts:
        out = out + expert(x)
    return out


holder = Holder()
holder.forward = MethodType(bound, holder)
one = nn.Tensor()
results = [block.forward(one, one, one) for block in (Stacked(), Twice())]
results += [Listed().forward(one), holder.forward(one)]
"""

SOURCE = """\
class Block:
    def forward(self, x, index, weights):
        scale = 2
        y = normalise(x, eps=1)
        return self.experts(
            y * scale,
            index,
            weights,
        )
"""


def python(project, *arguments):
    command = [sys.executable, "-m", *arguments]
    environment = {key: value for key, value in os.environ.items() if "COVERAGE" not in key}
    return subprocess.run(
        command, cwd=project.folder, env=environment, capture_output=True, text=True, check=False
    )


@pytest.fixture
def typed(project):
    (project.folder / "nn.py").write_text(NN)
    assert project.rewrite(TYPED).count("# epweave: generated") == 4
    return project


@pytest.mark.parametrize("flags", [["--strict"], ["--warn-unused-ignores"]], ids=str)
def test_mypy_finds_nothing_in_generated_code(typed, flags):
    result = python(typed, "mypy", "--no-site-packages", *flags, "model.py")
    assert result.returncode == 0, result.stdout + typed.read()
    assert re.findall(r"(?m)^\s*(?:import|from) .*", typed.read()) == re.findall(
        r"(?m)^\s*(?:import|from) .*", TYPED
    )


def test_coverage_stays_whole_with_the_toggle_off(typed):
    assert python(typed, "coverage", "run", "--branch", "model.py").returncode == 0
    report = json.loads(python(typed, "coverage", "json", "-q", "-o", "-").stdout)
    assert report["files"]["model.py"]["summary"]["percent_covered"] == 100


def test_typed_code_survives_formatters_and_reverts(typed):
    for formatter in (["black"], ["ruff", "format", "--no-cache"]):
        assert python(typed, *formatter, "--line-length=100", "model.py").returncode == 0
        typed.ok("rewrite", "--check")
    typed.ok("revert")
    assert typed.read() == TYPED


def test_torchscript_takes_no_comment_for_a_signature(project):
    from torch.jit.annotations import get_type_line

    listed = TYPED[TYPED.index("class Listed") : TYPED.index("class Holder")]
    for source in (listed, listed + "torch.jit.script(Listed())\n"):
        assert "no-any-return" in project.rewrite(source)
        assert get_type_line(project.read()) is None
    assert (
        get_type_line(project.rewrite(listed.replace("return out", "return out  # Sum."))) is None
    )


COMMENTS = [
    ("scale = 2", "scale = 2  # type: ignore[assignment]"),
    ("scale = 2", "scale = 2  # noqa: F841  # it is read by a hook"),
    ("eps=1)", "eps=1)  # pyright: ignore[reportCallIssue]"),
    ("weights):", "weights):  # pragma: no cover"),
    ("weights):", "weights):  # NOQA"),
    ("    index,", "    index,  # pylint: disable=no-member"),
    ("            y = ", "            # fmt: off\n            y = "),
    ("ep_enable = False", "ep_enable = False  # noqa: N815"),
    ('"experts"),)', '"experts"),)  # type: ignore'),
    ("_impl(x, index, weights)", "_impl(x, index, weights)  # nosec"),
]


@pytest.mark.parametrize(("old", "new"), COMMENTS)
def test_a_tools_comment_is_no_edit_and_survives_a_refresh(project, old, new):
    edited = SOURCE.replace("weights,\n", "weights.T,\n")
    expected = project.rewrite(edited).replace(old, new, 1)
    project.rewrite(SOURCE)
    project.replace(old, new)
    project.ok("rewrite", "--check")
    project.replace("weights,\n", "weights.T,\n", last=True)
    project.ok("rewrite")
    assert project.read() == expected
    project.ok("rewrite", "--check")
    project.ok("revert")
    assert project.read() == edited


def test_a_comment_follows_its_statement_through_edits(project):
    project.rewrite(SOURCE)
    project.replace("eps=1)", "eps=1)  # noqa: A")
    project.replace("scale = 2", "scale = 2  # noqa: B")
    project.write(re.sub(r"v1 \S+", r"\g<0>  # noqa: E501", project.read()))
    project.replace(
        "scale = 2\n        y = normalise(x, eps=1)",
        "log(x)\n        y = normalise(x, eps=2)\n        scale = self.size()",
        last=True,
    )
    project.ok("rewrite")
    assert re.findall(r"(\S+)  # noqa: [AB]", project.read())[0] == "eps=2)"
    assert "log(x)\n" in project.read()
    assert re.search(r"v1 \S+  # noqa: E501", project.read())


def test_a_comment_in_the_header_survives_a_new_header(project):
    project.rewrite(SOURCE)
    project.replace('"experts"),)', '"experts"),)  # noqa: Q000')
    project.replace("self.experts", "self.routed_experts", last=True)
    project.ok("rewrite")
    assert '"routed_experts"),)  # noqa: Q000\n' in project.read()


def test_the_originals_comments_come_and_go_with_it(project):
    plain = project.rewrite(SOURCE)
    project.replace("eps=1)", "eps=1)  # noqa: A", last=True)
    project.ok("rewrite")
    assert project.read().count("# noqa: A") == 2
    project.replace("# noqa: A", "# noqa: B", last=True)
    project.ok("rewrite")
    assert project.read().count("# noqa: B") == 2
    project.replace("  # noqa: B", "", last=True)
    project.ok("rewrite")
    assert project.read() == plain


def test_a_comment_that_a_fixer_took_from_the_wrapper_is_not_fought_over(project):
    project.rewrite(SOURCE.replace("eps=1)", "eps=1)  # noqa: A"))
    project.replace("  # noqa: A", "")
    project.replace("  # pragma: no cover", "")
    project.ok("rewrite", "--check")
    project.replace("scale = 2", "scale = 3", last=True)
    project.ok("rewrite")


def test_the_same_comment_twice_is_told_apart(project):
    project.rewrite(SOURCE.replace("eps=1)", "eps=1)  # noqa"))
    project.replace("scale = 2", "scale = 2  # noqa")
    project.replace("y * scale", "y / scale", last=True)
    project.ok("rewrite")
    assert project.read().count("# noqa") == 3


def test_a_tools_comment_hides_no_edit(project):
    project.rewrite(SOURCE)
    project.replace("scale = 2", "scale = 3  # noqa")
    project.fails("EP301", "rewrite")


@pytest.mark.parametrize(("old", "new"), [("scale", "gain"), ("weights):", "weights=None):")])
def test_a_change_of_both_copies_renews_the_fingerprint(project, old, new):
    expected = project.rewrite(SOURCE.replace(old, new))
    project.write(project.rewrite(SOURCE).replace(old, new))
    project.ok("rewrite")
    assert project.read() == expected
    project.replace("eps=1", "eps=2", last=True)
    project.replace("(self, x", "(self, x: int", last=True)
    project.ok("rewrite")


def test_a_released_wrapper_takes_comments_and_is_modernised_when_refreshed(project, repository):
    project.write((repository / "fixtures/formats/source-v1/blocks/guarded_loop.py").read_text())
    project.replace("begin(self.experts)", "begin(self.experts)  # type: ignore")
    project.ok("rewrite", "--check")
    project.replace("zeros_like", "ones_like", last=True)
    project.ok("rewrite")
    for line in ("experts)  # type: ignore\n", "= NotImplemented\n", "# pragma: no cover\n"):
        assert line in project.read()
