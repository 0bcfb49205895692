"""Bundle a factory's file and the author's modules that it imports into one module, without unused code."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from porter.support.modules import split_factory

#: Names that a plugin's model module already defines, or the loaders that it is copied into.
_RESERVED = ("build", "load", "preprocess", "SETTINGS", "from_config", "_fill", "_read", "settings", "model")
_LOADERS_IMPORTS = {"np": "import numpy", "Path": "from pathlib import Path", "Any": "from typing import Any"}
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Scope = Definition | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def is_installed(path: Path) -> bool:
    """Whether a file is part of Python, of a library or of porter, which a plugin's user has too."""
    path = path.resolve()
    homes = [Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]]
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, homes))


def _author_path(module: str) -> Path | None:
    """Return the file of an imported module, or its folder if it has none. Return None unless it is the author's."""
    attributes = getattr(sys.modules.get(module), "__dict__", {})
    file = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    if not file or is_installed(Path(file)):
        return None
    top = module.partition(".")[0]
    is_source = Path(file).suffix == ".py" or Path(file).is_dir()
    return Path(file) if is_source and (top == module or _author_path(top)) else None


def bound(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names that these nodes bind in their own scope."""
    for node in nodes:
        if isinstance(node, Definition):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif not isinstance(node, _Scope):
            yield from bound(ast.iter_child_nodes(node))


def _origin(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    if isinstance(node, ast.ImportFrom):
        return f"from {node.module} import {alias.name}"
    return f"import {alias.name if alias.asname else alias.name.partition('.')[0]}"


class Bundle:
    """A factory's code and the author's modules. Run the factory first, so that those are imported."""

    def __init__(self, factory: str) -> None:
        self.statements: list[ast.stmt] = []
        self.files: list[Path] = []
        self._modules: dict[str, _Module] = {}
        #: For each name in the bundle, the import or the module that it comes from.
        self._owners = dict.fromkeys(_RESERVED, "") | _LOADERS_IMPORTS
        where, name = split_factory(factory)
        first, dot, rest = name.partition(".")
        if where.endswith(".py"):
            module = _Module(self, "", Path(where).absolute())
            module.add()
        elif _author_path(where):
            module = self.module(where)
        else:
            self.statements += ast.parse(f"import {where}").body
            self.factory = f"{where}.{name}"
            return
        found = module.names.get(first, first)
        #: An expression for the factory.
        self.factory = f"{found if isinstance(found, str) else first}{dot}{rest}"

    def module(self, name: str) -> "_Module":
        if name not in self._modules:
            self._modules[name] = _Module(self, name, _author_path(name) or Path())
            if parent := name.rpartition(".")[0]:
                self.module(parent)
            self._modules[name].add()
        return self._modules[name]

    def claim(self, name: str, owner: str) -> str:
        """Reserve a name for `owner`, renaming it if it already means something else in the bundle."""
        chosen, number = name, 1
        while self._owners.setdefault(chosen, owner) != owner:
            chosen = f"own_{name}" if number == 1 else f"own_{name}_{number}"
            number += 1
        return chosen


class _Module(ast.NodeTransformer):
    """Rewrites one module's code to use the bundle's names."""

    def __init__(self, bundle: Bundle, name: str, path: Path) -> None:
        self.bundle, self.name, self.path = bundle, name, path
        #: What each of its global names has become: a name in the bundle, or another of the author's modules.
        self.names: dict[str, str | _Module] = {}
        self._hidden: set[str] = set()
        self._in_class: set[str] = set()
        self._depth = 0

    def add(self) -> None:
        if self.path.is_dir():
            return
        self.bundle.files.append(self.path)
        tree = ast.parse(self.path.read_bytes())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if __name__ == '__main__':")]
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        origins = {next(bound([alias])): _origin(node, alias) for node in imports for alias in node.names}
        own = {name: target for node in imports for name, target in self._own_imports(node)}
        for node in imports:
            node.names = [alias for alias in node.names if not self._is_own(node, alias)]
        self.names |= own
        for name in bound(tree.body):
            self.names[name] = self.bundle.claim(name, origins.get(name, str(self.path)))
        self.visit(tree)
        self.bundle.statements += tree.body

    def _imported(self, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
        if isinstance(node, ast.Import):
            return alias.name
        package = self.name if self.path.name == "__init__.py" else self.name.rpartition(".")[0]
        name = "." * node.level + (node.module or "")
        return importlib.util.resolve_name(name, package) if package else name

    def _is_own(self, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> bool:
        return _author_path(self._imported(node, alias)) is not None

    def _own_imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, "str | _Module"]]:
        for alias in node.names:
            if not self._is_own(node, alias):
                continue
            module = self.bundle.module(self._imported(node, alias))
            (name,) = bound([alias])
            if isinstance(node, ast.Import):
                yield name, module if alias.asname else self.bundle.module(name)
            elif name == "*":
                yield from module.names.items()
            else:
                yield name, module.member(alias.name)

    def member(self, name: str) -> "str | _Module":
        if name not in self.names and _author_path(f"{self.name}.{name}"):
            return self.bundle.module(f"{self.name}.{name}")
        return self.names.get(name, name)

    def _meaning(self, node: ast.AST) -> "str | _Module | None":
        if isinstance(node, ast.Name) and node.id not in self._hidden and node.id not in self._in_class:
            return self.names.get(node.id)
        if isinstance(node, ast.Attribute) and isinstance(module := self._meaning(node.value), _Module):
            return module.member(node.attr)
        return None

    def visit(self, node: ast.AST) -> ast.AST | None:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(name := self._meaning(node), str):
            return ast.Name(name, node.ctx)
        if isinstance(node, ast.Name) and node.id == "__file__":
            node.__dict__["file"] = str(self.path)
        if isinstance(node, ast.Import | ast.ImportFrom):
            return self._import(node)
        if isinstance(node, ast.Global):
            node.names = [str(self.names.get(name, name)) for name in node.names]
        if isinstance(node, _Scope):
            return self._scope(node)
        return self._visit_children(node)

    def _visit_children(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if getattr(node, "body", None) == []:
            node.__dict__["body"] = [ast.Pass()]
        return node

    def _import(self, node: ast.Import | ast.ImportFrom) -> ast.AST | None:
        if not node.names or getattr(node, "module", "") == "__future__":
            return None
        for alias in node.names:
            (name,) = bound([alias])
            if not self._depth and name != "*" and self.names[name] != name:
                alias.asname = str(self.names[name])
        return node

    def _scope(self, node: _Scope) -> ast.AST:
        if isinstance(node, Definition) and not self._depth:
            node.name = str(self.names[node.name])
        outside = self._hidden, self._in_class
        shared = {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}
        local = set(bound(ast.iter_child_nodes(node))) - shared
        # Methods do not see the names of their class.
        is_class = isinstance(node, ast.ClassDef)
        self._hidden, self._in_class = (self._hidden, local) if is_class else (self._hidden | local, set())
        self._depth += 1
        self._visit_children(node)
        self._depth -= 1
        self._hidden, self._in_class = outside
        return node


def _root(node: ast.AST) -> Iterator[str]:
    """Yield the name at the root of an expression: the `a` of `a.b[c](d)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    if isinstance(node, ast.Name):
        yield node.id


def _changed(statement: ast.stmt) -> Iterator[str]:
    """Yield the names whose objects a statement may change."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr):
            yield from _root(node.value)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from _root(node)


def _affected(statement: ast.stmt, functions: dict[str, ast.FunctionDef], variables: set[str]) -> set[str]:
    if isinstance(statement, Definition):
        names = {statement.name}
        called = {name for decorator in statement.decorator_list for name in _root(decorator)}
    else:
        called = set(_changed(statement))
        names = {*bound([statement]), *(called - functions.keys())}
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call) and called & functions.keys():
            names |= {name for argument in statement.value.args for name in _root(argument)} & variables
    # A called function may change a variable, as when a decorator adds a class to a registry.
    indirect = {name for function in called & functions.keys() for name in _changed(functions[function])}
    return names | ((indirect | called) & variables)


def used_by(statements: list[ast.stmt], wanted: Iterable[str]) -> list[ast.stmt]:
    """Keep the statements that these names depend on. Unused imports are left for ruff to remove."""
    functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
    variables = set(bound(node for node in statements if isinstance(node, ast.Assign | ast.AnnAssign)))
    waiting = {node: _affected(node, functions, variables) for node in statements}
    needed = {*wanted, "*"}
    while found := [node for node, names in waiting.items() if names & needed]:
        for node in found:
            del waiting[node]
            needed |= {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    kept = [node for node in statements if node not in waiting]
    # Imports go first, unless something such as an environment variable is set before them.
    first_effect = next((at for at, node in enumerate(kept) if not isinstance(node, _Inert)), len(kept))
    head = sorted(kept[:first_effect], key=lambda node: not isinstance(node, ast.Import | ast.ImportFrom))
    return head + kept[first_effect:]


_Inert = Definition | ast.Import | ast.ImportFrom
