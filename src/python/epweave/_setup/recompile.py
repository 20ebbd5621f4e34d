"""Makes the functions of a rewritten source text fit those that are already imported.

No statement of the text is run. Each new function gets the globals, closure, defaults and
decorators of the live one, and the line numbers of the statements that it was copied from.
"""

from __future__ import annotations
import __future__

import ast
import copy
import difflib
import inspect
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from .._probes.effects import DEFINITIONS

Scope = ast.Module | ast.ClassDef
Substitution = tuple[FunctionType, FunctionType]  # A live function, and what takes its place.


class NotAsWritten(Exception):
    """The live function of this name is not the one in the text, or cannot be reached."""


class Recompiled:
    """One file, before and after its rewrite."""

    def __init__(self, filename: str, before: str, after: str) -> None:
        self._old, self._new = ast.parse(before), ast.parse(after)
        old_lines, new_lines = (text.encode().split(b"\n") for text in (before, after))
        self._old_codes = _compiled(self._old, filename)
        # Generated functions go into the old tree, so that all line numbers are the file's own.
        merged = copy.deepcopy(self._old)
        self._scopes: list[tuple[str, Scope, Scope, list[ast.FunctionDef]]] = []
        olds = list(_scopes(self._old))
        news = [scope for scope in _scopes(self._new) if scope[0] in dict(olds)]
        for (name, old), (_, new), (_, into) in zip(olds, news, list(_scopes(merged)), strict=True):
            if not _described(new):
                continue
            known = _functions(old)
            dumps = {ast.dump(node) for node in known.values()}
            generated = [node for node in _functions(new).values() if ast.dump(node) not in dumps]
            for node in generated:
                original = known.get(node.name) or _with_body_of(node, known) or old
                _move_onto(node, new_lines, original, old_lines)
            into.body += [_bare(node) for node in generated]
            self._scopes.append((name, old, new, generated))
        self._new_codes = _compiled(merged, filename)

    def attributes_of(self, cls: type, name: str) -> dict[str, Any]:
        """What the rewritten class `name` has that `cls` lacks, or has otherwise."""
        failure = None
        for scope, old, new, generated in self._scopes:  # An `if` may define it more than once.
            if scope == name and (constants := _described(new).get("")):
                live = {key: vars(cls).get(_mangled(cls, key)) for key in _functions(old)}
                try:
                    made = self._made(old, generated, live, {"__class__": CellType(cls)})
                except NotAsWritten as error:
                    failure = error
                else:
                    return constants | {_mangled(cls, key): value for key, value in made.items()}
        if failure is not None:
            raise failure
        return {}

    def in_place_of(self, function: FunctionType) -> Any:
        """The wrapper for a module-level function that is bound as a `forward`, if it gets one."""
        name = function.__name__
        for _, old, new, generated in (scope for scope in self._scopes if not scope[0]):
            if constants := _described(new).get(name):
                known = _functions(old)
                own = [n for n in generated if name == (_with_body_of(n, known) or n).name]
                made = self._made(old, own, {name: function}, {})
                wrapper = made.pop(name)
                vars(wrapper).update(constants)
                for key, original in made.items():  # The wrapper calls it with the toggle off.
                    original.__globals__.setdefault(key, original)
                return wrapper
        return None

    def _made(
        self,
        old: Scope,
        generated: list[ast.FunctionDef],
        live: Mapping[str, Any],
        cells: dict[str, CellType],
    ) -> dict[str, Any]:
        known = _functions(old)
        found = {}
        for name in (node.name for node in generated if node.name in known):
            written = [_essence(code) for code in self._old_codes[_key(known[name])]]
            inner = (f for f in functions_in(live[name]) if _essence(f.__code__) in written)
            if (function := next(inner, None)) is None:
                raise NotAsWritten(name)
            found[name] = function
            cells |= zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)

        made: dict[str, Any] = {}
        for node in generated:
            # The last is the generated one, since it was put after the original.
            code = self._new_codes[_key(node)][-1]
            DEFINITIONS[code] = node
            closure = tuple(cells[name] for name in code.co_freevars)
            if node.name in found:
                original = found[node.name]
                made[node.name] = _replaced(
                    live[node.name], (original, _like(original, code, closure))
                )
            elif (kept := _with_body_of(node, known)) is not None and kept.name in found:
                made[node.name] = found[kept.name]
            else:
                namespace = next(iter(found.values())).__globals__
                made[node.name] = FunctionType(code, namespace, closure=closure)
        return made


def functions_in(value: Any, seen: set[int] | None = None) -> Iterator[FunctionType]:
    """A function, and those that it wraps: decorators keep them in their closures."""
    seen = set() if seen is None else seen
    if isinstance(value, FunctionType) and id(value) not in seen:
        seen.add(id(value))
        yield value
        for cell in value.__closure__ or ():
            yield from functions_in(_contents(cell), seen)


def _replaced(value: Any, replacement: Substitution, outer: tuple[Any, ...] = ()) -> Any:
    """`value` as its decorators would have made it from the new function."""
    old, new = replacement
    if value is old:
        return new
    if any(value is other for other in outer) or old not in functions_in(value):
        return value
    closure = []
    for cell in value.__closure__:
        inner = _replaced(_contents(cell), replacement, (*outer, value))
        closure.append(cell if inner is _contents(cell) else CellType(inner))
    made = _like(value, value.__code__, tuple(closure))
    vars(made).update(
        {key: _replaced(item, replacement, (*outer, value)) for key, item in vars(value).items()}
    )
    return made


def _like(function: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    names = "__name__ __qualname__ __module__ __doc__ __annotations__ __kwdefaults__"
    for name in names.split():
        setattr(made, name, getattr(function, name))
    vars(made).update(vars(function))
    return made


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is empty.
        return None


def _essence(code: Any) -> Any:
    """What code does, wherever in its file it stands."""
    if not inspect.iscode(code):
        return code
    return code.co_code, code.co_names, code.co_varnames, tuple(map(_essence, code.co_consts))


def _compiled(tree: ast.Module, filename: str) -> dict[tuple[str, int], list[CodeType]]:
    """By name and line. A notebook compiles each statement alone, which gives other bytecode."""
    whole = compile(tree, filename, "exec", dont_inherit=True)
    flags = whole.co_flags & __future__.annotations.compiler_flag
    apart = (ast.Module([node], []) for node in tree.body if hasattr(node, "body"))
    codes: dict[tuple[str, int], list[CodeType]] = {}

    def collect(code: CodeType) -> None:
        codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
        for inner in filter(inspect.iscode, code.co_consts):
            collect(inner)

    for part in apart:
        collect(compile(part, filename, "exec", flags, dont_inherit=True))
    collect(whole)
    return codes


def _key(node: ast.FunctionDef) -> tuple[str, int]:
    return node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])


def _bare(node: ast.FunctionDef) -> ast.FunctionDef:
    node.decorator_list = []
    return node


def _scopes(node: ast.AST, name: str = "") -> Iterator[tuple[str, Scope]]:
    """The module and its classes, under the names that the binary gives them."""
    if isinstance(node, Scope):
        yield name, node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            if isinstance(child, ast.ClassDef) or not isinstance(node, ast.ClassDef):
                yield from _scopes(child, f"{name}.{child.name}".removeprefix("."))
        elif not isinstance(child, ast.expr):
            yield from _scopes(child, name)


def _functions(scope: Scope) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in scope.body if isinstance(node, ast.FunctionDef)}


def _with_body_of(
    node: ast.FunctionDef, known: Mapping[str, ast.FunctionDef]
) -> ast.FunctionDef | None:
    """The original, if `node` is one that was only renamed."""

    def text(function: ast.FunctionDef) -> list[str]:
        return [ast.dump(part) for part in (function.args, *function.body)]

    return next((other for other in known.values() if text(other) == text(node)), None)


def _described(scope: Scope) -> dict[str, dict[str, Any]]:
    """The toggle and the description: under "" for the scope, and under its name for a function."""
    found: dict[str, dict[str, Any]] = {}
    for node in scope.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            owner, _, name = ast.unparse(target).rpartition(".")
            if name == "ep_enable" or (name.startswith("_ep_") and name != "_ep_boundary"):
                found.setdefault(owner, {})[name] = node.value
    return {
        owner: {name: ast.literal_eval(value) for name, value in values.items()}
        for owner, values in found.items()
        if "_ep_regions" in values
    }


def _mangled(cls: type, name: str) -> str:
    is_private = name.startswith("__") and not name.endswith("__")
    return f"_{cls.__name__.lstrip('_')}{name}" if is_private else name


def _move_onto(node: Any, lines: list[bytes], original: Any, old_lines: list[bytes]) -> None:
    """Gives each part of `node` the place of its like in `original`, for tracebacks."""
    first, old_first = node.lineno, getattr(original, "lineno", 1)
    ours = [line.strip() for line in lines[first - 1 : node.end_lineno]]
    theirs = old_lines[old_first - 1 : getattr(original, "end_lineno", None)]
    theirs = [line.strip() for line in theirs]
    places = {}
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
    for _, begin, end, old_begin, old_end in matcher.get_opcodes():
        for at in range(begin, end):
            nearest = min(old_begin + at - begin, max(old_end - 1, 0))
            places[first + at] = old_first + nearest

    def shift(number: int) -> int | None:
        line, old = lines[number - 1].rstrip(), old_lines[places[number] - 1].rstrip()
        return len(old) - len(line) if line.lstrip() == old.lstrip() else None

    for part in ast.walk(_bare(node)):
        if getattr(part, "lineno", None) is None:
            continue
        begin, end = part.lineno, part.end_lineno  # type: ignore[attr-defined]
        line = old_lines[places[begin] - 1]
        place = places[begin], len(line) - len(line.lstrip()), places[begin], len(line)
        left, right = shift(begin), shift(end)
        if left is not None and right is not None and places[end] - places[begin] == end - begin:
            columns = vars(part)["col_offset"] + left, vars(part)["end_col_offset"] + right
            place = places[begin], columns[0], places[end], columns[1]
        names = ("lineno", "col_offset", "end_lineno", "end_col_offset")
        vars(part).update(zip(names, place, strict=True))
