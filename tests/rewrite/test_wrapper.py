"""The wrapper calls through faithfully, and stays current as people and formatters edit it."""

import inspect
import shutil
import subprocess
import sys

import pytest

SOURCE = '''\
from typing import Optional


class Block:
    """A block."""

    @counted
    def forward(self, x, /, m: Optional[int] = None, *a, k=2, **kw):
        """Routes."""
        scale = 2
        return self.experts(x * scale, m, a, k, kw)
'''


class Boundary:
    def call(self, experts, *arguments):
        return "parallel", experts(*arguments)


def load(text):
    calls = []

    def counted(function):
        def counting(*arguments, **keywords):
            calls.append(arguments)
            return function(*arguments, **keywords)

        counting.__wrapped__ = function
        return counting

    namespace = {"counted": counted}
    exec(text, namespace)
    block = namespace["Block"]()
    block.experts = lambda *arguments: arguments
    block._ep_boundary = Boundary()
    return block, calls


def test_signature_arguments_and_decorator(project):
    original, _ = load(SOURCE)
    block, calls = load(project.rewrite(SOURCE))
    assert inspect.signature(block.forward) == inspect.signature(original.forward)
    assert inspect.unwrap(block.forward).__doc__ == "Routes."
    expected = (2, 3, (4, 5), 6, {"x": 7})
    assert block.forward(1, 3, 4, 5, k=6, x=7) == expected
    block.ep_enable = True
    assert block.forward(1, 3, 4, 5, k=6, x=7) == ("parallel", expected)
    assert len(calls) == 2


def test_the_branch_never_falls_through(project):
    block, _ = load(
        project.rewrite(SOURCE.replace("return self.experts", "self.last = self.experts"))
    )
    block.ep_enable = True
    assert block.forward(1) is None
    assert block.last[0] == "parallel"


def test_generated_names_capture_nothing(project, blocks):
    source = blocks["guarded_loop.py"].replace("weights", "calls").replace("slot", "expert_output")
    text = project.rewrite(source)
    assert "for ep_expert_output, (rows, expert_output) in ep_calls.exchange():" in text


def test_a_taken_name_is_left_to_its_owner(project):
    source = SOURCE + "\n    def _forward_impl(self):\n        return 'mine'\n"
    block, _ = load(project.rewrite(source))
    assert (block._forward_impl(), block.forward(1)[0]) == ("mine", 2)
    project.ok("revert")
    assert project.read() == source


@pytest.mark.parametrize(
    ("old", "new"), [("scale = 2", "scale = 3"), ("k=2", "k=2, j=0"), ("Routes.", "Mixes.")]
)
def test_an_edit_of_the_original_regenerates_the_wrapper(project, old, new):
    expected = project.rewrite(SOURCE.replace(old, new))
    project.rewrite(SOURCE)
    project.replace(old, new, last=True)
    assert project.states() == ["stale"]
    project.ok("rewrite")
    assert project.read() == expected


def test_revert_keeps_later_edits(project):
    project.rewrite(SOURCE)
    project.replace("scale = 2", "scale = 3  # tuned", last=True)
    project.replace("@counted", "@counted\n    @counted")
    project.ok("revert")
    assert project.read() == SOURCE.replace("scale = 2", "scale = 3  # tuned").replace(
        "@counted", "@counted\n    @counted"
    )


def test_revert_reunites_a_method_with_its_decorators(project):
    project.rewrite(SOURCE)
    other = "    def other(self):\n        pass\n\n"
    project.replace("    def _forward_impl", other + "    def _forward_impl")
    project.ok("revert")
    assert project.read() == SOURCE.replace("    @counted", other + "    @counted")


@pytest.mark.parametrize(
    ("old", "new"), [("self.experts(", "self.dense("), ("scale = 2", "scale = 2  # epweave: skip")]
)
def test_the_wrapper_goes_when_the_block_stops_being_moe(project, old, new):
    project.rewrite(SOURCE)
    project.replace(old, new, last=True)
    project.ok("rewrite")
    assert project.read() == SOURCE.replace(old, new)


def test_a_block_is_gathered_for_as_long_as_it_must_be(project):
    batched = project.rewrite(SOURCE)
    project.replace("scale = 2", "scale = self.experts.weight.sum()", last=True)
    project.ok("rewrite")
    assert "_ep_format = 3" in project.read()
    project.replace("scale = self.experts.weight.sum()", "scale = 2")
    project.ok("rewrite")
    assert project.read() == batched


def test_a_block_that_stops_being_safe_is_an_error(project):
    project.rewrite(SOURCE)
    project.replace("scale = 2", "scale = yield", last=True)
    project.fails("EP209", "rewrite")
    project.ok("revert")


HAND_EDITS = [
    ("scale = 2", "scale = 5"),
    ("scale = 2", "scale = 2  # mine"),
    ("# epweave: generated", "# generated"),
]


@pytest.mark.parametrize(("old", "new"), HAND_EDITS)
def test_a_hand_edit_is_kept_unless_forced(project, old, new):
    clean = project.rewrite(SOURCE)
    for command, expected in (("rewrite", clean), ("revert", SOURCE)):
        project.replace(old, new)
        assert "--force" in project.fails("EP301", command)
        project.ok(command, "--force")
        assert project.read() == expected


def test_a_toggle_switched_on_by_hand_is_kept(project):
    project.rewrite(SOURCE)
    project.replace("ep_enable = False", "ep_enable = True")
    project.fails("EP301", "rewrite")
    project.fails("EP301", "revert")


@pytest.mark.parametrize(
    ("old", "new", "code", "command"),
    [
        ("def _forward_impl", "def _renamed", "EP302", "revert"),
        ("    def _forward_impl", "    @counted\n    def _forward_impl", "EP302", "rewrite"),
        ("_ep_format = 1", "_ep_format = 4", "EP303", "revert"),
        (" v1 ", " v2 ", "EP303", "rewrite"),
        (
            "    @counted",
            "    def again(self):\n        self._forward_impl(1)\n    @counted",
            "EP304",
            "revert",
        ),
    ],
)
def test_what_force_cannot_mend(project, old, new, code, command):
    project.rewrite(SOURCE)
    project.replace(old, new)
    project.fails(code, command, "--force")


@pytest.mark.parametrize(
    "place",
    [
        "# epweave: skip\nclass Block:",
        "class Block:  # epweave: skip",
        "class Block:\n    #epweave:skip",
    ],
)
def test_a_skipped_class_is_left_alone(project, place):
    project.write(SOURCE.replace("class Block:", place) + "\n\n" + SOURCE.replace("Block", "Other"))
    assert project.states() == ["skipped", "new"]


def tool(project, *command):
    subprocess.run([sys.executable, "-m", *command, "-q", "."], cwd=project.folder, check=True)


AWKWARD = """\
class Awkward:
    def forward(self, x, index, weights, label=u'it\\'s', *rest):
        \'\'\'  Doc.
              More.   \'\'\'
        message = "first part of a message, " 'second part, ' f"third {x+1!r} {{part}}"
        (a, b), c = (0XFF, 1E+5), .5; d = x[a+1 :, (b)], '\\XAB' if 0 else '\\xAB'
        for (i, j) in [(1, 2,),]: del (i)
        if (a and (b or c)): assert (d), (message)  #why
        return (self.experts(x, index, weights), *rest,)
""".replace("'\\XAB' if 0 else ", "")


@pytest.mark.parametrize(
    "formatter",
    [
        ["black", "--line-length", "40"],
        ["black", "--line-length", "200", "--skip-magic-trailing-comma"],
        ["ruff", "format", "--no-cache", "--line-length", "30"],
        ["ruff", "format", "--no-cache", "--line-length", "102"],
        [
            "ruff",
            "format",
            "--no-cache",
            "--config",
            "format.quote-style='single'",
            "--config",
            "format.indent-style='tab'",
        ],
    ],
    ids=" ".join,
)
def test_a_reformatted_wrapper_is_current(project, blocks, formatter):
    sources = {**blocks, "awkward.py": AWKWARD}
    project.check_invariants({name: text.encode() for name, text in sources.items()})
    tool(project, *formatter)
    project.ok("rewrite", "--check")
    project.ok("revert")


def test_a_fixer_that_changes_both_copies_does_no_harm(project):
    project.rewrite(SOURCE)
    fix = [
        "ruff",
        "check",
        "--no-cache",
        "--fix",
        "--unsafe-fixes",
        "--select",
        "UP",
        "--target-version",
        "py312",
    ]
    tool(project, *fix)
    tool(project, "ruff", "format", "--no-cache")
    assert project.read().count("int | None") == 2
    project.replace("scale = 2", "scale = 3", last=True)
    project.ok("rewrite")
    assert project.read().count("scale = 3") == 2


def test_format_1_stays_current_and_reverts(project, repository):
    stored = repository / "fixtures/formats/source-v1"
    shutil.copy(stored / "rewritten.py", project.path)
    assert set(project.states()) == {"current"}
    # Only the stored fingerprints can show that these wrappers were not edited by hand.
    project.write(project.read().replace("class ", "# epweave: skip\nclass "))
    project.ok("rewrite")
    assert project.read().replace("# epweave: skip\n", "") == (stored / "original.py").read_text()
