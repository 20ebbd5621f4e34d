"""The grammar must group an expression as CPython does.

A wrapper stays current exactly when the original keeps its syntax tree. So brackets around each
part that CPython sees must change nothing.
"""

import ast
import random

BINARY = [*"+-*/%@&|^<", "//", "**", "<<", ">>", "==", "in", "not in", "is not", "and", "or"]
FORMS = [
    *(f"{{}} {operator} {{}}" for operator in BINARY),
    *["-{}", "~{}", "not {}", "{} if {} else {}", "{} if {} else {}", "lambda: {}", "lambda q: {}"],
    *["{}.t", "{}[{}]", "{}[{}:{}]", "{}({}, k={})", "{}(*{}, **{})", "(w := {})", "f(w := {})"],
    *["[{} for i in {} if {}]", "[{}, *{}]", "{{{}: {}}}"],
]
STATEMENTS = [
    *["{}", "y = {}", "y += {}", "y = {}, {}", "{}.t = {}", "{}[0]: int = {}", "assert {}, {}"],
    *["if {}: pass", "if w := {}: pass", "while {}: pass", "for i in {}: pass", "del {}.t"],
    *["with {} as z: pass", "with {} as z, {}: pass", "with ({} as z, {} as v): pass"],
    "try: pass\n        except {} as z: pass",
]
NAMES = ["a", "b", "type", "print", "exec", "match", "case"]


def filled(rng, form, depth):
    parts = [
        filled(rng, rng.choice(FORMS), depth - 1) if rng.randrange(depth + 1) else rng.choice(NAMES)
        for _ in range(form.count("{}"))
    ]
    return form.format(*parts)


def block(statement):
    return f"class B:\n    def forward(self, x):\n        {statement}\n        self.experts(x, x)\n"


def fully_bracketed(source):
    lines = source.split("\n")
    marks = [
        mark
        for node in ast.walk(ast.parse(source).body[0].body[0].body[0])
        if isinstance(node, ast.expr)
        and not isinstance(node, ast.Name | ast.Starred | ast.Slice | ast.Tuple)
        and not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        for mark in [(node.lineno, node.col_offset, "("), (node.lineno, node.end_col_offset, ")")]
    ]
    for number, column, bracket in sorted(marks, reverse=True):
        lines[number - 1] = lines[number - 1][:column] + bracket + lines[number - 1][column:]
    return "\n".join(lines)


def valid_blocks(count):
    rng = random.Random(0)
    while count:
        source = block(filled(rng, rng.choice(STATEMENTS), 3))
        try:
            bracketed = fully_bracketed(source)
            assert ast.dump(ast.parse(bracketed)) == ast.dump(ast.parse(source))
        except SyntaxError:
            continue
        if "exec(" not in source:  # That is refused.
            count -= 1
            yield source, bracketed


def test_brackets_that_cpython_implies_change_nothing(project):
    pairs = list(valid_blocks(2000))
    rewritten = project.rewrite("".join(source for source, _ in pairs)).split("class B:\n")[1:]
    edited = []
    for text, (_, bracketed) in zip(rewritten, pairs, strict=True):
        head, signature, _ = text.rpartition("(self, x):\n")
        edited.append(f"class B:\n{head}{signature}{bracketed.partition(signature)[2]}")
    project.write("".join(edited))
    states = zip(project.states(), pairs, strict=True)
    assert [source.split("\n")[2] for state, (source, _) in states if state != "current"] == []
