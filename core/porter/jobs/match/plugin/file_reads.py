"""Remove file reads from a factory's code: settings become literals, and the loading of weights is deleted.

The code is run once with every expression watched, so no library's way of loading has to be known.
"""

import __future__

import ast
import copy
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from porter.jobs.match.plugin.bundle import Definition, bound, is_installed
from porter.support.arrays import Array
from porter.support.modules import EXECUTED

_WATCHED = f"{EXECUTED}watched"
#: Larger data is not treated as a setting, since it could be weights.
_MOST_LISTED_FLOATS, _LONGEST_TEXT = 64, 200
_Watchable = ast.Call | ast.Name | ast.Attribute | ast.Subscript | ast.BinOp | ast.JoinedStr | ast.Constant


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is str:
        return len(value) <= _LONGEST_TEXT
    return value is None or type(value) in (int, bool) or (type(value) is float and math.isfinite(value))


def _listed_floats(value: Any, in_list: bool = False) -> Iterator[float]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _listed_floats(item, in_list=not isinstance(value, dict))
    elif in_list and isinstance(value, float):
        yield value


def _stand_in(value: Any) -> str | None:
    """If the value is an array, return code that makes ones of its shape and dtype in the same library."""
    library = type(value).__module__
    if "." in library or not hasattr(value, "shape") or not hasattr(sys.modules.get(library), "ones"):
        return None
    return f"{library}.ones({tuple(value.shape)}, dtype={library}.{str(value.dtype).rpartition('.')[2]})"


def _file(value: object) -> Path | None:
    """Return the author's file, checkpoint or saved folder that a value names, if any."""
    if not isinstance(value, str | Path) or not str(value):
        return None
    text = str(value)
    # Unlike Path, os.path accepts any text. A bare word is more likely a layer's name than a file's.
    is_file = os.path.isfile(text) and not text.isidentifier()  # noqa: PTH113
    parts = (".index", "/config.json", "/saved_model.pb")
    is_saved = any(os.path.isfile(text + part) for part in parts)  # noqa: PTH113
    return Path(text) if (is_file or (is_saved and text != ".")) and not is_installed(Path(text)) else None


def _number(node: ast.AST) -> int:
    return int(node.__dict__.get("number", -1))


class _Watching(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.pattern):
            return node
        if isinstance(node, ast.JoinedStr):
            watched: ast.AST = node
        elif "file" in node.__dict__:
            watched = ast.Constant(node.__dict__["file"])
        else:
            watched = self.generic_visit(node)
        if isinstance(watched, _Watchable) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return ast.Call(ast.Name("_porter_see", ast.Load()), [ast.Constant(_number(node)), watched], [])
        return watched


class Reads:
    """Records the value of each expression in some code as it runs, to find those that read files."""

    def __init__(self, statements: list[ast.stmt], weights: Iterable[Array]) -> None:
        small = (values for values in weights if values.size <= _MOST_LISTED_FLOATS)
        self._weights = {float(number) for values in small for number in values.flat} - {0, 1}
        self._tree = ast.Module(copy.deepcopy(statements), [])
        for number, node in enumerate(ast.walk(self._tree)):
            if isinstance(node, ast.expr):
                node.__dict__["number"] = number
        #: Each expression's value as code. None if it was not plain data, or not always the same.
        self.literals: dict[int, str | None] = {}
        self.stand_ins: dict[int, str | None] = {}
        self.identities: dict[int, int] = {}
        self._paths: dict[int, Path] = {}
        self._own_code: set[int] = set()

    def _is_setting(self, value: object) -> bool:
        if not _is_plain(value):
            return False
        floats = list(_listed_floats(value))
        return len(floats) <= _MOST_LISTED_FLOATS and self._weights.isdisjoint(np.array(floats, np.float32).tolist())

    def _see(self, number: int, value: object) -> object:
        literal = repr(value) if self._is_setting(value) else None
        if self.literals.setdefault(number, literal) != literal:
            self.literals[number] = None
        stand_in = _stand_in(value)
        if self.stand_ins.setdefault(number, stand_in) != stand_in:
            self.stand_ins[number] = None
        self.identities[number] = id(value)
        if path := _file(value):
            self._paths[number] = path
        if callable(value) and getattr(value, "__module__", None) == _WATCHED:
            self._own_code.add(number)
        return value

    def watch(self, factory: str, use: Callable[[object], object]) -> None:
        """Run the code, call the factory, and `use` its model."""
        module = sys.modules[_WATCHED] = ModuleType(_WATCHED)
        vars(module)["_porter_see"] = self._see
        tree: Any = ast.fix_missing_locations(_Watching().visit(copy.deepcopy(self._tree)))
        text = ast.unparse(tree)
        with redirect_stdout(sys.stderr):
            exec(compile(text, "<factory>", "exec", __future__.annotations.compiler_flag), vars(module))
            use(eval(factory, vars(module))())

    def file_read_by(self, node: ast.AST) -> Path | None:
        """Return the file that a call reads: one whose path it passes to a library without getting a path back."""
        if not isinstance(node, ast.Call) or _number(node) in self._paths or _number(node.func) in self._own_code:
            return None
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        if isinstance(node.func, ast.Attribute):
            given.append(node.func.value)
        return next((self._paths[_number(part)] for part in given if _number(part) in self._paths), None)

    def files(self) -> list[Path]:
        return list(dict.fromkeys(filter(None, map(self.file_read_by, ast.walk(self._tree)))))

    def removed(self, *, stand_ins: bool = False) -> list[ast.stmt]:
        """Return the code without its file reads. Names that depend on them are left undefined.

        With `stand_ins`, arrays of ones take the place of those that were read, for a model that is built around them.
        """
        lost: set[str] = set()
        while True:
            removal = _Removal(self, set(lost), self.stand_ins if stand_ins else {})
            statements = removal.block(copy.deepcopy(self._tree.body))
            if removal.lost <= lost:
                return [*(ast.Import([ast.alias(name)]) for name in sorted(removal.libraries)), *statements]
            lost |= removal.lost


class _Removal(ast.NodeTransformer):
    def __init__(self, reads: Reads, lost: set[str], stand_ins: dict[int, str | None]) -> None:
        self._stand_ins = stand_ins
        #: The libraries that the stand-ins need imported.
        self.libraries: set[str] = set()
        self.reads = reads
        #: The names in scope whose values came from a file.
        self.lost = lost
        self._lost_return = False

    def _needs_file(self, node: ast.AST) -> bool:
        return any(
            self.reads.file_read_by(inner)
            or (isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Load) and inner.id in self.lost)
            for inner in ast.walk(node)
        )

    def visit(self, node: ast.AST) -> ast.AST:
        """Replace the outermost expressions that depend on a file with their values, where those are plain data."""
        if not self._needs_file(node):
            return node
        literal = self.reads.literals.get(_number(node))
        if literal and (literal != "None" or not isinstance(node, ast.Call)):
            return ast.parse(literal, mode="eval").body
        if stand_in := self._stand_ins.get(_number(node)):
            self.libraries.add(stand_in.partition(".")[0])
            return ast.parse(stand_in, mode="eval").body
        self.generic_visit(node)
        if isinstance(node, ast.Call) and self._needs_file(node):
            # Replace a call that returns its argument, such as fill(model, weights), with that argument.
            for part in [*node.args, getattr(node.func, "value", node)]:
                same = self.reads.identities.get(_number(part), 0) == self.reads.identities.get(_number(node))
                if same and literal is None and not self._needs_file(part):
                    return part
        return node

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [kept for statement in statements for kept in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if not self._needs_file(node):
            if isinstance(node, ast.Assign):
                self.lost -= set(bound([node]))
            return [node]
        if isinstance(node, Definition):
            return self._definition(node)
        if isinstance(node, ast.Assert):
            return []
        if isinstance(node, ast.With):
            return self._with(node)
        if isinstance(node, ast.If | ast.For | ast.While | ast.Try):
            return self._compound(node)
        self.generic_visit(node)
        if self._needs_file(node):
            self._lose(node)
            return []
        self.lost -= set(bound([node]))
        if isinstance(node, ast.Expr) and not isinstance(node.value, ast.Call):
            return []
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(node.value):
            return []
        return [node]

    def _lose(self, node: ast.AST) -> None:
        self.lost |= set(bound([node]))
        self._lost_return |= any(isinstance(inner, ast.Return) for inner in ast.walk(node))

    @contextmanager
    def _inside(self, node: Definition) -> Iterator[None]:
        outside = self.lost, self._lost_return
        self.lost, self._lost_return = self.lost - set(bound(ast.iter_child_nodes(node))), False
        yield
        self.lost, self._lost_return = outside

    def _definition(self, node: Definition) -> list[ast.stmt]:
        with self._inside(node):
            node.body = self.block(node.body)
            is_lost = self._lost_return or not node.body
        if is_lost:
            self.lost.add(node.name)
            return []
        return [node]

    def _with(self, node: ast.With) -> list[ast.stmt]:
        opened = [item for item in node.items if self._needs_file(item)]
        self.lost |= set(bound(opened))
        node.items = [item for item in node.items if item not in opened]
        node.body = self.block(node.body)
        return [node] if node.items and node.body else node.body

    def _compound(self, node: ast.If | ast.For | ast.While | ast.Try) -> list[ast.stmt]:
        if isinstance(node, ast.Try):
            node.body = self.block(node.body)
            return [*node.body, *self.block(node.orelse), *self.block(node.finalbody)]
        field = "iter" if isinstance(node, ast.For) else "test"
        head = self.visit(getattr(node, field))
        setattr(node, field, head)
        if self._needs_file(head):
            self._lose(node)
            return []
        if isinstance(node, ast.If):
            negated = isinstance(head, ast.UnaryOp) and isinstance(head.op, ast.Not)
            if isinstance(known := getattr(head, "operand", None) if negated else head, ast.Constant):
                return self.block(node.body if bool(known.value) != negated else node.orelse)
        node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        if not node.body and not node.orelse:
            return []
        node.body = node.body or [ast.Pass()]
        return [node]
