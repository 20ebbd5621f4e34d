"""Reads from a function's source what it reads, and what it changes that outlives its call.

A variable is spelt `x`, and an attribute of any object `.x`. What is stored directly on a method's
own object is spelt `self.x`. Whatever might be a change counts as one.
"""

from __future__ import annotations

import ast
import functools
import linecache
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

# The source of functions that were compiled from a tree, and that no file holds.
DEFINITIONS: weakref.WeakKeyDictionary[CodeType, ast.FunctionDef] = weakref.WeakKeyDictionary()
ANY_ATTRIBUTE = ".*"  # What `setattr` changes when the name is computed.

# Besides state, a variable may hold these, or the result of a function, which is spelt `f()`.
_ARGUMENT, _RESULT, _CONTEXT = "<argument>", "<an expert's result>", "<autograd's context>"
_CHANGING_METHODS = frozenset(
    """append appendleft extend insert add update clear pop popleft popitem remove discard put
    setdefault register_buffer register_parameter add_module send write""".split()  # noqa: SIM905
)
_CHANGING_FUNCTIONS = frozenset(("next", "batch_norm", "instance_norm", "heappush", "heappop"))
# These may give their subject, a view of it, or one of its items.
_VIEWS = frozenset(
    """data T mT view view_as reshape flatten unflatten squeeze unsqueeze transpose permute t narrow
    select expand detach contiguous to float type_as unbind split chunk get values items buffers
    parameters modules children""".split()  # noqa: SIM905
)
_WRAPPERS = frozenset(("enumerate", "zip", "iter", "reversed", "list", "vars", "type", "cast"))
_CALLED = ("forward", "__call__", "<lambda>")  # Run under any name.
_BATCH = frozenset(("add", "skip", "map", "exchange"))  # What a generated loop calls.

Sources = frozenset[str]
_FRESH: Sources = frozenset()


@dataclass
class Effects:
    mentioned: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)  # `n += 1` and `log.append(n)` read neither.
    stored: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)  # Inside the function, as dotted names.
    # By functions' names. Each pair is a change of state where its two sets meet.
    changes_argument: set[str] = field(default_factory=set)
    given_state: set[str] = field(default_factory=set)
    returns_state: set[str] = field(default_factory=set)
    result_changed: set[str] = field(default_factory=set)
    returns_argument: bool = False
    changes_experts_result: bool = False
    sends_view: bool = False  # Whether an expert may be given memory that something else has too.

    def include(self, other: Effects) -> None:
        for name, value in vars(other).items():
            vars(self)[name] |= value

    def changes(self) -> set[str]:
        """All that is stored, also through another function."""
        is_module = not self.changes_argument.isdisjoint(_CALLED)
        given = self.given_state if is_module else self.given_state & self.changes_argument
        through = given | (self.returns_state & self.result_changed)
        return self.stored | {f"{name}(...)" for name in through}


@functools.lru_cache(maxsize=4096)
def effects_of(code: CodeType, _file: str, *, has_context: bool = False) -> Effects | None:
    """None without source. Equal code in two files is not the same, hence `_file`.

    `has_context` is for a method of an autograd function, whose first argument lasts one call.
    """
    if not (definitions := _definitions_of(code)):
        return None
    reader = _Reader(code.co_name)
    for definition in definitions:
        reader.function(definition, has_context)
    return reader.effects


@functools.lru_cache(maxsize=256)
def effects_of_loops(code: CodeType, _file: str) -> Effects:
    """Those of a wrapper's batched loops alone."""
    reader = _Reader(code.co_name)
    for definition in _definitions_of(code):
        reader.function(definition)
    return reader.in_loops


def _definitions_of(code: CodeType) -> list[Any]:
    """A line can have several lambdas."""
    if code in DEFINITIONS:
        return [DEFINITIONS[code]]
    source = "".join(linecache.getlines(code.co_filename))
    return _functions_in(source).get((code.co_name, code.co_firstlineno), [])


@functools.lru_cache(maxsize=16)
def _functions_in(source: str) -> dict[tuple[str, int], list[Any]]:
    found: dict[tuple[str, int], list[Any]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    return found


def _name_of(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _spelling(node: ast.Attribute) -> str:
    return f"self.{node.attr}" if _name_of(node.value) == "self" else f".{node.attr}"


def as_read(stored: str) -> str:
    return stored.removeprefix("self") if stored.startswith("self.") else stored


def _is_state(origin: str) -> bool:
    return origin[0] != "<" and origin[-1] != ")"


class _Reader(ast.NodeVisitor):
    def __init__(self, name: str) -> None:
        self.effects, self.in_loops = Effects(), Effects()
        self._name = name
        self._variables: dict[str, Sources] = {}
        self._outer: set[str] = set()  # Declared global or nonlocal.
        self._batches: set[str] = set()  # The variables that generated code adds calls to.
        self._unread: set[ast.AST] = set()
        # The variables that surely hold a mask or the places where one is set, and a copy of rows.
        self._selectors: set[str] = set()
        self._copies: set[str] = set()

    def function(self, node: Any, has_context: bool = False) -> None:
        outer = dict(self._variables)
        names = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        self._variables.update(dict.fromkeys(names, frozenset([_ARGUMENT])))
        for rest in filter(None, (node.args.vararg, node.args.kwarg)):
            self._variables[rest.arg] = _FRESH
        if has_context and names:
            self._variables[names[0]] = frozenset([_CONTEXT])
        self._block(node.body if isinstance(node.body, list) else [ast.Return(node.body)])
        self._variables = outer

    visit_Lambda = function

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self._variables[node.name] = _FRESH
        outer, self._name = self._name, node.name
        self.function(node)
        self._name = outer

    def _block(self, nodes: Sequence[ast.AST]) -> None:
        """It may not run, so afterwards a variable holds what it did before, too."""
        before = dict(self._variables)
        for node in nodes:
            self.visit(node)
            is_toggle = isinstance(node, ast.If) and "ep_enable" in ast.unparse(node.test)
            if is_toggle or isinstance(node, ast.Raise):
                break
        for name, origins in before.items():
            self._variables[name] |= origins

    def generic_visit(self, node: ast.AST) -> None:
        for name, value in ast.iter_fields(node):
            if isinstance(value, list):
                self._block([item for item in value if isinstance(item, ast.AST)])
            elif isinstance(value, ast.AST) and name != "annotation":
                self.visit(value)

    def _origins(self, node: ast.AST | None) -> Sources:
        """What the value may be, or be a part of."""
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, frozenset([node.id]))
        if isinstance(node, ast.Attribute):
            inner = self._origins(node.value)
            if node.attr in _VIEWS or not inner - {_CONTEXT}:
                return inner
            return _FRESH if node.attr == "shape" else frozenset([_spelling(node)])
        if isinstance(node, ast.Subscript | ast.Starred | ast.NamedExpr):
            return self._origins(node.value)
        if isinstance(node, ast.IfExp):
            return self._any_of([node.body, node.orelse])
        if isinstance(node, ast.BoolOp | ast.Tuple):
            return self._any_of(getattr(node, "values", None) or getattr(node, "elts", ()))
        if not isinstance(node, ast.Call):
            return _FRESH
        name, subject = _name_of(node.func), getattr(node.func, "value", None)
        if subject and _name_of(subject) in self._batches and name in _BATCH:
            return frozenset([_RESULT])
        if subject and (name in _VIEWS or name.endswith("_") or name == "setdefault"):
            return self._origins(subject)
        if name in ("getattr", "globals"):
            return frozenset([_attribute_named(node)])
        return self._any_of(node.args) if name in _WRAPPERS else frozenset([f"{name}()"])

    def _any_of(self, nodes: Iterable[ast.AST]) -> Sources:
        return _FRESH.union(*map(self._origins, nodes))

    def _change(self, node: ast.AST, *, reads: bool = False) -> None:
        """Notes a change in place to the value."""
        for origin in self._origins(node):
            if _is_state(origin):
                self.effects.stored.add(origin)
            elif origin == _ARGUMENT:
                self.effects.changes_argument.add(self._name)
            elif origin == _RESULT:
                self.effects.changes_experts_result = True
            elif origin != _CONTEXT:
                self.effects.result_changed.add(origin.removesuffix("()"))
        while isinstance(node, ast.Subscript):
            node = node.value
        if not reads:
            self._unread.add(node)

    def _assign(self, target: ast.AST, origins: Sources) -> None:
        if isinstance(target, ast.Name) and target.id not in self._outer:
            self._variables[target.id] = origins
            self._selectors.discard(target.id)
            self._copies.discard(target.id)
        elif isinstance(target, ast.Name):
            self.effects.stored.add(target.id)
        elif isinstance(target, ast.Subscript) or _name_of(target) == "data":
            self._change(target.value)  # type: ignore[attr-defined]
            self.generic_visit(target)
        elif isinstance(target, ast.Attribute):
            if _CONTEXT not in self._origins(target.value):
                self.effects.stored.add(_spelling(target))
            self.visit(target.value)
        else:
            for at, part in enumerate(getattr(target, "elts", None) or [target.value]):  # type: ignore[attr-defined]
                self._assign(part, origins - {_RESULT} if at else origins)

    def visit_Assign(self, node: Any) -> None:
        origins = self._origins(node.value)
        self.visit(node.value or ast.Constant(None))
        is_selector, is_copy = self._is_selector(node.value), self._is_copy(node.value)
        for target in getattr(node, "targets", None) or [node.target]:
            names = {getattr(part, "id", "") for part in getattr(target, "elts", [target])}
            names -= self._variables.keys() - self._selectors - self._copies  # Or another arm's.
            self._assign(target, origins)
            self._selectors |= names if is_selector else set()
            self._copies |= names if is_copy else set()
            if origins and self._is_batch(node.value):
                self._batches.add(_name_of(target))

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def _is_selector(self, node: Any) -> bool:
        if isinstance(node, ast.Call) and _name_of(node.func) in ("any", "squeeze", "flatten"):
            return self._is_selector(getattr(node.func, "value", None))
        if isinstance(node, ast.Call):
            return _name_of(node.func) in ("where", "nonzero", "eq")
        return isinstance(node, ast.Compare) or getattr(node, "id", None) in self._selectors

    def _is_copy(self, node: Any) -> bool:
        if isinstance(node, ast.Subscript):
            return any(map(self._is_selector, getattr(node.slice, "elts", [node.slice])))
        if isinstance(node, ast.Call) and _name_of(node.func) in _VIEWS:
            return self._is_copy(getattr(node.func, "value", None))
        if isinstance(node, ast.Call):
            return _name_of(node.func) in ("clone", "index_select", "gather")
        return getattr(node, "id", None) in self._copies

    def visit_withitem(self, node: ast.withitem) -> None:
        if node.optional_vars is None:
            self.visit(node.context_expr)
        else:
            self.visit_Assign(ast.Assign([node.optional_vars], node.context_expr))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(node.value)
        if isinstance(node.target, ast.Name) and node.target.id not in self._outer:
            self._change(node.target)
        else:
            self._assign(node.target, _FRESH)

    def visit_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self._assign(target, _FRESH)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self._outer.update(name for name in node.names if name not in self._variables)

    visit_Nonlocal = visit_Global

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        home = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
        self.effects.imported.update([home] if home else (each.name for each in node.names))
        self.effects.mentioned.update(f".{each.name}" for each in node.names)

    visit_ImportFrom = visit_Import

    def visit_For(self, node: Any) -> None:
        """Also for comprehensions."""
        outer = self._enter_loop()
        for clause in getattr(node, "generators", [node]):
            self.visit(clause.iter)
            self._assign(clause.target, self._origins(clause.iter))
        parts = (getattr(node, name, []) for name in ("elt", "key", "value", "body", "orelse"))
        body = [n for part in parts for n in (part if isinstance(part, list) else [part])]
        self._block([*(test for c in getattr(node, "generators", ()) for test in c.ifs), *body])
        self._leave_loop(node, outer)

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_For

    def visit_While(self, node: ast.While) -> None:
        outer = self._enter_loop()
        self.generic_visit(node)
        self._leave_loop(node, outer)

    def _enter_loop(self) -> Effects:
        self._copies.clear()  # All passes would share them.
        outer, self.effects = self.effects, Effects()
        return outer

    def _leave_loop(self, node: ast.AST, outer: Effects) -> None:
        methods = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
        if self._batches and any(_name_of(each.value) in self._batches for each in methods):
            self.in_loops.include(self.effects)
        outer.include(self.effects)
        self.effects = outer

    def _is_batch(self, node: ast.AST) -> bool:
        return _name_of(getattr(getattr(node, "func", None), "value", node)) == "_ep_boundary"

    def visit_Return(self, node: ast.Return | ast.Yield) -> None:
        origins = self._origins(node.value)
        self.effects.returns_argument |= _ARGUMENT in origins and self._name in _CALLED
        if any(map(_is_state, origins)):
            self.effects.returns_state.add(self._name)
        self.generic_visit(node)

    visit_Yield = visit_Return

    def visit_Expr(self, node: ast.Expr) -> None:
        self._unread.add(node.value)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        name, subject = _name_of(node.func), getattr(node.func, "value", None)
        is_used, is_in_place = node not in self._unread, name.endswith("_") and name[-2:] != "__"
        changed = [word.value for word in node.keywords if word.arg == "out"]
        if any(
            word.arg == "inplace" and ast.unparse(word.value) != "False" for word in node.keywords
        ):
            changed += node.args[:1]
        if subject is not None and _name_of(subject) in ("torch", "F", "functional", "init"):
            changed += node.args[:1] if is_in_place else ()
        elif subject is not None and (is_in_place or name in _CHANGING_METHODS):
            # A tensor's `add` gives a result, and a set's does not.
            changed += [] if name == "add" and is_used else [subject]
        if subject is not None and _name_of(subject) in self._batches and name in ("add", "map"):
            self.effects.sends_view |= name == "map" or not all(map(self._is_copy, node.args[1:]))
        if name in _CHANGING_FUNCTIONS:
            changed += node.args[:2]
        for value in changed:
            self._change(value, reads=is_used)
        if name in ("setattr", "delattr", "__setattr__"):
            self.effects.stored.add(_attribute_named(node))
        elif name in ("getattr", "hasattr"):
            self._use(_attribute_named(node), node)
        given = self._any_of([*node.args, *(word.value for word in node.keywords)])
        if any(map(_is_state, given)):
            self.effects.given_state.add(name)
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        for origin in filter(_is_state, self._origins(node)):
            self._use(as_read(origin), node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self._use(f".{node.attr}", node)
        self.visit(node.value)

    def _use(self, name: str, node: ast.AST) -> None:
        self.effects.mentioned.add(name)
        if node not in self._unread:
            self.effects.read.add(name)


def _attribute_named(call: ast.Call) -> str:
    key = call.args[1] if len(call.args) > 1 else None
    return f".{key.value!s}" if isinstance(key, ast.Constant) else ANY_ATTRIBUTE
