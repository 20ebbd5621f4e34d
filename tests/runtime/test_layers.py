"""The runtime is layers, and only `_compat` names a private part of another library."""

import ast
import importlib.metadata
import importlib.util
import re
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from epweave._compat.versions import NEEDED

PACKAGE = Path(__file__).resolve().parents[2] / "src/python/epweave"

# Each imports only those before it.
LAYERS = """
    _errors _binary _client _compat _launch _ranks _sharding _routing _probes _dispatch _boundary
    _parallel_model _training _replay _setup _checkpoints _balancing _diagnostics _inspection
    integrations _run __init__ __main__
""".split()  # noqa: SIM905

TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
_PRIVATE = re.compile(r"_(?!_|ep_)[A-Za-z]\w*")
_NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def layer_of(path):
    return path.parts[0].removesuffix(".py")


def imported_layers(path, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names)


def test_each_layer_imports_only_those_below_it():
    upward = [
        f"{path} imports {other}"
        for path, tree in TREES.items()
        for other in imported_layers(path, tree)
        if LAYERS.index(other) > LAYERS.index(layer_of(path))
    ]
    assert upward == []


def private_names(tree):
    """Those that are read from an object or a library, also by a string."""
    parts = {id(p) for n in ast.walk(tree) if isinstance(n, ast.JoinedStr) for p in n.values}
    for node in (node for node in ast.walk(tree) if id(node) not in parts):
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom | ast.Import) and not getattr(node, "level", 0):
            dotted = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            names = ".".join(dotted).split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value.removesuffix(".")]
        else:
            continue
        yield from (name for name in names if _PRIVATE.fullmatch(name))


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if getattr(node.value, "id", "") == "self" else ""


def test_private_names_of_other_libraries_are_all_in_compat():
    others = {path: tree for path, tree in TREES.items() if layer_of(path) != "_compat"}
    ours = {name for tree in others.values() for name in own_names(tree)}
    ours |= {*LAYERS, *_NAMED_TUPLE}
    strays = {f"{p}: {name}" for p, t in others.items() for name in {*private_names(t)} - ours}
    assert strays == set()


def uses():
    for path in sorted(path for path in TREES if layer_of(path) == "_compat"):
        for node in TREES[path].body:
            names = set(private_names(node)) - _NAMED_TUPLE - set(own_names(TREES[path]))
            if names and isinstance(node, ast.FunctionDef):
                yield pytest.param(path.stem, node.name, names, id=f"{path.stem}.{node.name}")


def _torch_paths(function):
    for node in ast.walk(function):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield re.sub(r"^(?=Tensor\.|nn\.)", "torch.", ast.unparse(node))


def test_the_private_paths_into_torch_are_those_that_are_checked_at_the_start():
    """But for the functions that only some releases can run, whose callers check."""
    used = {
        path
        for file, tree in TREES.items()
        for function in tree.body
        if layer_of(file) == "_compat" and isinstance(function, ast.FunctionDef)
        if not any(getattr(decorator, "keywords", ()) for decorator in function.decorator_list)
        for path in _torch_paths(function)
        if re.fullmatch(r"torch[\w.]*\._[A-Za-z][\w.]*", path)
    }
    checked = [f"torch.{name}." for name in NEEDED["torch"]]
    assert {path for path in used if not any(c.startswith(f"{path}.") for c in checked)} == set()


def source_of(root, module):
    path = root.joinpath(*module.split("."))
    files = [Path(f"{path}{end}") for end in (".py", "/__init__.py", "/__init__.pyi", ".pyi")]
    return "".join([module, "\n", *(file.read_text() for file in files if file.is_file())])


@pytest.mark.parametrize(("file", "function", "names"), list(uses()))
def test_each_private_name_is_where_it_was(
    file, function, names, transformers_4, transformers_newest
):
    use = getattr(importlib.import_module(f"epweave._compat.{file}"), function)
    modules, versions = use.defined_in
    library = modules[0].split(".")[0]
    if (installed := importlib.util.find_spec(library)) is None:
        pytest.skip(f"`./run versions` does not install {library}")
    roots = [Path(installed.origin).parents[1]]
    if library == "transformers":
        roots += [transformers_4, transformers_newest]
    for root in roots:
        version = next(
            iter(importlib.metadata.distributions(name=library, path=[str(root)]))
        ).version
        if SpecifierSet(versions).contains(version, prereleases=True):
            words = set(re.findall(r"\w+", "".join(source_of(root, m) for m in modules)))
            assert names - words == set(), f"{library} {version} has these no longer in {modules}"
