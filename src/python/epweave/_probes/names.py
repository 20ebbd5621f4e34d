"""Reads from a function's source which variables and attributes it uses, and how."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import tokenize
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_METADATA = frozenset(("dtype", "device", "is_cuda", "ndim", "requires_grad"))
_MUTATORS = frozenset(("append", "appendleft", "extend", "insert", "add", "update", "clear"))
_REPORTS = frozenset(("print", "debug", "info", "warning", "warning_once", "warn", "error"))

# The source of functions that were compiled from a tree, and that no file holds.
DEFINITIONS: weakref.WeakKeyDictionary[CodeType, ast.FunctionDef] = weakref.WeakKeyDictionary()


@dataclass
class Names:
    """A variable is spelt `x`, and an attribute of any object `.x`."""

    mentioned: set[str] = field(default_factory=set)
    # Those whose value, as the code found it, can matter. `n += 1` and `log.append(n)` are not
    # reads. A pair is one item of a container: `state["n"]`.
    read: set[str | tuple[str, Any]] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # Assigned, or changed in place.
    tallied: set[str] = field(default_factory=set)  # Computed from their own last value.
    optional: set[str] = field(default_factory=set)  # Asked for with `getattr` or `hasattr`.

    def include_attributes(self, other: Names) -> None:
        """Variables are left out, since they mean something only in their own function."""
        self.mentioned.update(name for name in other.mentioned if name[0] == ".")
        self.read.update(name for name in other.read if name[0][0] == ".")
        self.stored.update(name for name in other.stored if name[0] == ".")
        self.tallied.update(other.tallied)
        self.optional.update(other.optional)


def names_in(nodes: Iterable[ast.AST]) -> Names:
    reader = _Reader()
    reader.block(list(nodes))
    return reader.names


@functools.lru_cache(maxsize=4096)
def names_of(code: CodeType, _file: str) -> Names:
    """Equal code in two files is not the same. Without source, every name counts as read."""
    if (definition := definition_of(code)) is not None:
        return names_in(definition.body)
    every = {spelt for name in (*code.co_names, *code.co_freevars) for spelt in (name, f".{name}")}
    return Names(every, set(every))


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """With the line numbers of its file."""
    if code in DEFINITIONS:
        return DEFINITIONS[code]
    first = code.co_firstlineno
    try:
        lines = inspect.getblock(linecache.getlines(code.co_filename)[first - 1 :])
        # Under an `if`, an indented definition parses without its strings being changed.
        indented = lines[0][:1].isspace()
        found: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    except (SyntaxError, ValueError, IndexError, tokenize.TokenError):
        return None
    found = found.body[0] if indented else found
    if not isinstance(found, ast.FunctionDef) or found.name != code.co_name:
        return None
    return ast.increment_lineno(found, first - 1 - indented)


def _spelling(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    return f".{node.attr}" if isinstance(node, ast.Attribute) else None


def _changed_by(call: ast.AST) -> ast.expr | None:
    """`a` for `a.append(b)` or `a.mul_(b).add_(c)`."""
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return None
    name = call.func.attr
    if name not in _MUTATORS and (not name.endswith("_") or name.endswith("__")):
        return None
    return _changed_by(call.func.value) or call.func.value


class _Reader(ast.NodeVisitor):
    def __init__(self) -> None:
        self.names = Names()
        # What the code has just assigned, or is now computing the next value of.
        self.own: set[str] = set()
        self.matters = True

    def block(self, nodes: Sequence[ast.AST]) -> None:
        outer = set(self.own)
        for node in nodes:
            self.visit(node)
        self.own = outer

    def generic_visit(self, node: ast.AST) -> None:
        for name, value in ast.iter_fields(node):
            if name in ("annotation", "returns"):
                continue
            if isinstance(value, list):
                self.block([item for item in value if isinstance(item, ast.AST)])
            elif isinstance(value, ast.AST):
                self.visit(value)

    def use(self, node: ast.expr, key: tuple[Any, ...] = ()) -> None:
        name = _spelling(node)
        assert name is not None
        self.names.mentioned.add(name)
        if not isinstance(getattr(node, "ctx", None), ast.Load):
            self.names.stored.add(name)
        elif self.own and ast.unparse(node) in self.own:
            self.names.tallied.update({name} - self.names.stored)
        elif self.matters:
            self.names.read.add((name, key[0]) if key else name)
        if isinstance(node, ast.Attribute):
            self.visit_unless(node.attr in _METADATA, node.value)

    visit_Name = visit_Attribute = use

    def visit_unless(self, is_idle: bool, node: ast.AST) -> None:
        outer, self.matters = self.matters, self.matters and not is_idle
        self.visit(node)
        self.matters = outer

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self.update([node], [])
        elif self.own and ast.unparse(node) in self.own:
            self.visit_unless(True, node.value)
            self.visit(node.slice)
        elif isinstance(node.slice, ast.Constant) and _spelling(node.value):
            self.use(node.value, (node.slice.value,))
        else:
            self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.update(node.targets, [node.value])
        self.own.update(ast.unparse(t) for t in node.targets if not isinstance(t, ast.Name))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.names.tallied.add(_spelling(node.target) or "")
        self.update([node.target], [node.value])

    def visit_Expr(self, node: ast.Expr) -> None:
        call = node.value
        if (target := _changed_by(call)) is not None:
            self.update([target], [call])
        else:
            called = _spelling(call.func) if isinstance(call, ast.Call) else None
            self.visit_unless((called or "").lstrip(".") in _REPORTS, call)

    def visit_Call(self, node: ast.Call) -> None:
        called, key = _spelling(node.func), node.args[1] if len(node.args) > 1 else None
        if called in ("getattr", "hasattr", "setattr") and isinstance(key, ast.Constant):
            name = f".{key.value!s}"
            self.names.mentioned.add(name)
            self.names.optional.add(name)
            (self.names.stored if called == "setattr" else self.names.read).add(name)
        self.generic_visit(node)

    def update(self, targets: Sequence[ast.expr], values: Sequence[ast.expr]) -> None:
        outer = set(self.own)
        self.own.update(map(ast.unparse, targets))
        for value in values:
            self.visit(value)
        self.own = outer
        for target in targets:
            self.store(target)

    def store(self, target: ast.expr) -> None:
        if isinstance(target, ast.Attribute) and target.attr == "data":
            self.store(target.value)
        elif isinstance(target, ast.Subscript):
            self.store(target.value)
            self.visit(target.slice)
        elif (name := _spelling(target)) is None:
            self.generic_visit(target)
        else:
            self.names.mentioned.add(name)
            holder = target.value if isinstance(target, ast.Attribute) else None
            # What an autograd function saves lasts no longer than its call.
            if holder is None or _spelling(holder) != "ctx":
                self.names.stored.add(name)
            if holder is not None:
                self.visit(holder)
