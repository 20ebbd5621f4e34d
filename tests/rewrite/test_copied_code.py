"""Real Python of every kind, put in a block. CPython must read its copy as it reads the source."""

import ast
import random
import sysconfig
import warnings
from pathlib import Path

import pytest


def source_files():
    return random.Random(0).sample(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), 60)


def block_around(body):
    return f"class Block:\n def forward(me_, x_):\n  if x_:\n{body}\n  return me_.experts(x_, x_)\n"


def blocks_made_of(path):
    """One for the body of each top-level class and function. Narrow indents leave it as it is."""
    text = path.read_text(encoding="utf-8")
    lines = text.split("\n")
    for node in ast.parse(text).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.body[0].col_offset == 4:
            first = min(
                n.lineno for n in [node.body[0], *getattr(node.body[0], "decorator_list", [])]
            )
            body = "\n".join(lines[first - 1 : node.end_lineno])
            yield block_around(body)


def guarded_code(statements):
    """As text, less the call of `finish` that an early exit gains in the EP branch."""
    (guarded,) = (statement for statement in statements if isinstance(statement, ast.If))
    for node in ast.walk(guarded):
        match node:
            case ast.Return(ast.Call(ast.Attribute(ast.Name(name), "finish"), [value])):
                node.value = value if "calls" in name else node.value
            case ast.Return(None):
                node.value = ast.Constant(None)
    return ast.unparse(guarded)


def assert_copied(rewritten):
    *_, wrapper, original = ast.parse(rewritten).body[0].body
    assert guarded_code(wrapper.body[0].body) == guarded_code(original.body)


@pytest.mark.parametrize("first", ["a = b", "*a, b = c", "* a, b = c", "type(a).b = c"])
@pytest.mark.parametrize("indent", [" " * 4, " " * 300], ids=["narrow", "wide"])
def test_a_statement_stays_in_its_block(project, first, indent):
    assert_copied(project.rewrite(block_around(f"{indent}{first}\n{indent}d = e")))


def test_the_ep_branch_holds_the_same_statements(project):
    with warnings.catch_warnings(action="ignore"):
        blocks = [block for path in source_files() for block in blocks_made_of(path)]
        for number, block in enumerate(blocks):
            (project.folder / f"block_{number}.py").write_text(block)
        messages = project.run("rewrite", "--quiet").stderr.decode()
        copied = 0
        for number, block in enumerate(blocks):
            rewritten = (project.folder / f"block_{number}.py").read_text()
            if "._ep_boundary.gathered(" in rewritten:
                continue
            if rewritten == block:
                assert f"block_{number}.py:" in messages
                continue
            assert_copied(rewritten)
            copied += 1
    assert copied > 0.9 * len(blocks), messages
