"""Find the files that a `MODULE:OBJECT` will read, without running it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from porter.support import reads
from porter.support.modules import split_factory

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_LONGEST_PATH = 255


def protect(spelling: str) -> None:
    """Count as read: its module, the user's modules that this imports, and the files that the code it uses names."""
    where, name = split_factory(spelling)
    is_file = where.endswith(".py")
    root = Path(where).absolute().parent if is_file else Path.cwd()
    modules = [Path(where).absolute()] if is_file else list(_module_files(root, where))
    trees = {}
    for module in modules:  # the list grows
        with suppress(OSError, SyntaxError, ValueError):  # importing it will say what is wrong
            trees[module] = ast.parse(module.read_bytes())
            modules += [file for file in _imports(trees[module], module, root) if file not in modules]
    texts = _texts_reached(list(trees.values()), name.partition(".")[0])
    folders = {Path.cwd(), *(module.parent for module in modules)}
    reads.add_for_code(*modules, *(folder / text for folder in folders for text in texts))


def _module_files(root: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        root /= part
        yield from (file for file in (root.with_name(f"{part}.py"), root / "__init__.py") if file.is_file())


def _imports(tree: ast.Module, module: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            start = module.parents[min(node.level, len(module.parents)) - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(start, f"{node.module or ''}.{alias.name}")


def _texts_reached(trees: list[ast.Module], name: str) -> set[str]:
    """The short strings in the code that `name` uses. Libraries written in C open their files where no hook sees it."""
    by_name: dict[str, list[ast.AST]] = {}
    pending: list[ast.AST] = [ast.Name(name)]
    for statement in (statement for tree in trees for statement in tree.body):
        if isinstance(statement, _DEFINITIONS):
            by_name.setdefault(statement.name, []).append(statement)
        elif isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
            for target in statement.targets:
                by_name.setdefault(ast.unparse(target), []).append(statement.value)
        elif not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
            pending.append(statement)
    texts = set()
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Name | ast.Attribute):
                pending += by_name.pop(node.id if isinstance(node, ast.Name) else node.attr, [])
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.add(node.value)
    return {text for text in texts if "." in text.strip(".") and len(text) <= _LONGEST_PATH and text.isprintable()}
