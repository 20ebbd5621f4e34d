"""However a file is laid out, it gets the same rewrite and loses nothing."""

import ast
import os
import random
import re
import subprocess
import sys
import textwrap

import pytest
from layouts import vary

SEEDS = int(os.environ.get("EPWEAVE_LAYOUT_SEEDS", "12"))


def definitions_of(source):
    kinds = (ast.ClassDef, ast.FunctionDef)
    found = [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
    return re.sub(r"chosen_\w+", "chosen", "\n".join(map(ast.unparse, found)))


def test_every_layout_gives_the_result_of_a_clean_file(project, blocks):
    sources = {name: text.encode() for name, text in blocks.items()}
    for seed in range(SEEDS):
        for name, text in blocks.items():
            sources[f"{seed}-{name}"] = vary(text, random.Random(f"{seed}{name}"))
    rewritten = project.check_invariants(sources)
    for name, source in rewritten.items():
        compile(source, name, "exec")
        assert definitions_of(source) == definitions_of(rewritten[name.rpartition("-")[2]]), name


def test_a_rewrite_only_adds_lines(project, blocks):
    for name, text in blocks.items():
        (project.folder / name).write_text(text)
    lines = project.run("rewrite", "--diff").stdout.decode().splitlines()
    assert sum(line.startswith("+++") for line in lines) == len(blocks)
    assert [line for line in lines if line.startswith("-") and not line.startswith("---")] == []


def test_new_lines_follow_their_neighbours(project, blocks):
    head, tail = blocks["guarded_loop.py"].split("    def forward")
    tail = ("    def forward" + tail).replace("\n", "\r\n")
    head, tail = project.rewrite(head + tail).split("    def forward")
    assert "\r" not in head
    assert tail.count("\r\n") == tail.count("\n")


def block(body, signature="self, x, index, weights", above="", after=""):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8, lambda line: line[0] != "|")
    body = re.sub(r"(?m)^\|", "", body)
    return f"class Block:\n{above}    def forward({signature}):\n{body}\n{after}"


CALL = "return self.experts(x, index, weights)"


def test_multi_line_strings_keep_their_content(project):
    body = f'text = """one\n|  two\n|        three"""\njoined = "a\\\n|        b"\n{CALL}'
    strings = [
        node.value
        for node in ast.walk(ast.parse(project.rewrite(block(body))))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert strings.count("one\n  two\n        three") == strings.count("a        b") == 2


def test_comments_stay_with_what_they_describe(project):
    source = (
        "class Block:\n"
        "    # about the decorator\n"
        "    @decorate\n"
        "# at column 0\n"
        "    def forward(\n"
        "        self, x,  # about x\n"
        "    ):  # after the colon\n"
        "        # first\n"
        "        return self.experts(x, x, x)  # beside\n"
        "        # last\n"
    )
    (text,) = project.check_invariants({"model.py": source.encode()}).values()
    text = text.decode()
    assert "    # about the decorator\n    @decorate\n# at column 0\n    def forward(" in text
    assert text.endswith(source[source.index("(\n") :])
    assert "self._ep_boundary.call(self.experts, x, x, x)  # beside\n" in text


NEWER_SYNTAX = [
    "pair = 1, *[index]",
    "first, *rest = 1, *self.sizes(x)",
    "total = (1 +\n|2)",
    "match x:\n    case [first, *_] if first: pass\n    case {'a': 1, **rest}: pass",
    "try: pass\nexcept* ValueError: pass",
    "with (open(x) as a, open(x) as b): pass",
    "print >> x, index",
    "type = match = case = 1",
    "label = f'{x!r:>{index}} {x=} {{}} \\N{BULLET}' rf'\\{x}'",
    "value = 1if x else 0x_FFor 1_0.e-3j",
    "shape = x[..., None, 1:, ::2], lambda *, k=1: k, lambda *a, **k: a",
    "if (n := len(x)) > 1: del n",
]
PYTHON_3_12 = [
    'label = f"{x["key"]} {f"{index}"} {\'\\n\'.join(x)}"',
    'label = f"{\n|x  # why\n|}"',
    "type Pair = tuple[int, int]",
    "def pick[T: (int, str), *Ts](value: T, *rest: *Ts) -> T: return value",
]
PYTHON_3_14 = [
    "def pick[T = int](value: T): pass",
    "label = t'{x!r} ' t'{index}'",
    "try: pass\nexcept A, B: pass",
]


@pytest.mark.filterwarnings("ignore:invalid .* literal")
def test_valid_python_inside_and_outside_the_block(project):
    statements = NEWER_SYNTAX + PYTHON_3_12 + PYTHON_3_14
    sources = {}
    for number, statement in enumerate(statements):
        sources[f"inside{number}.py"] = block(f"{statement}\n{CALL}").encode()
        sources[f"outside{number}.py"] = block(
            CALL, after=re.sub(r"(?m)^\|", "", statement)
        ).encode()
    sources["generic.py"] = block(CALL).replace("Block:", "Block[T = int](Base[T]):").encode()
    rewritten = project.check_invariants(sources)
    for number, _ in enumerate(NEWER_SYNTAX + (PYTHON_3_12 if sys.version_info >= (3, 12) else [])):
        compile(rewritten[f"inside{number}.py"], "inside", "exec")


def test_a_starred_expert_call_is_found(project):
    assert "1, *self._ep_boundary.call(" in project.rewrite(block(CALL.replace("self", "1, *self")))


def test_a_lone_carriage_return_ends_a_comment(project):
    project.write(block(f"# note\rpeek = self.experts.weight\n{CALL}"))
    project.fails("EP201", "rewrite", "--strict")


def test_generated_code_passes_ruff(project, blocks):
    project.check_invariants({name: text.encode() for name, text in blocks.items()})
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache"]
    for rules in (
        [],
        ["--select", "E4,E7,E9,F,W,B,N,UP,SIM,RUF,C4,RET", "--ignore", "B905,RUF005"],
    ):
        after = subprocess.run(
            [*ruff, *rules], cwd=project.folder, capture_output=True, text=True, check=False
        )
        assert after.returncode == 0, after.stdout
