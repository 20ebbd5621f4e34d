"""Real Python of every kind, put in a block. CPython must read its copy as it reads the source."""

import ast
import os
import random
import sysconfig
import warnings
from pathlib import Path

# More folders, separated as in PATH, are searched in full.
MORE_CODE = os.environ.get("EPWEAVE_COPIED_CODE")


def source_files():
    if MORE_CODE:
        return [p for top in MORE_CODE.split(os.pathsep) for p in sorted(Path(top).rglob("*.py"))]
    return random.Random(0).sample(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), 60)


def blocks_made_of(path):
    """One for the body of each top-level class and function. Narrow indents leave it as it is."""
    try:
        text = path.read_text()
        definitions = ast.parse(text).body
    except (SyntaxError, ValueError):
        return
    lines = text.split("\n")
    for node in definitions:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.body[0].col_offset == 4:
            first = min(
                n.lineno for n in [node.body[0], *getattr(node.body[0], "decorator_list", [])]
            )
            body = "\n".join(lines[first - 1 : node.end_lineno])
            yield (
                f"class Block:\n def forward(me_, x_):\n  if x_:\n{body}\n"
                "  return me_.experts(x_, x_, x_)\n"
            )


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


def test_the_ep_branch_holds_the_same_statements(project):
    with warnings.catch_warnings(action="ignore"):
        blocks = [block for path in source_files() for block in blocks_made_of(path)]
        for number, block in enumerate(blocks):
            (project.folder / f"block_{number}.py").write_text(block)
        messages = project.run("rewrite", "--quiet").stderr.decode()
        copied = 0
        for number, block in enumerate(blocks):
            rewritten = (project.folder / f"block_{number}.py").read_text()
            if rewritten == block:
                assert f"block_{number}.py:" in messages
                continue
            *_, wrapper, original = ast.parse(rewritten).body[0].body
            branch = wrapper.body[0].body
            assert guarded_code(branch) == guarded_code(original.body), f"block_{number}.py"
            copied += 1
    assert copied > 0.9 * len(blocks), messages
