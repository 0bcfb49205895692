"""The helper functions that generated code may use. They are read as text, so translating needs no torch."""

import ast
import re
from functools import cache
from importlib import resources


@cache
def _helpers() -> tuple[str, dict[str, str]]:
    text = resources.files("porter.frameworks.torch").joinpath("helpers.py").read_text(encoding="utf-8")
    lines, nodes = text.split("\n"), ast.parse(text).body
    imports = "\n".join(ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    defined = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return imports, {node.name: "\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in defined}


def imports() -> str:
    return _helpers()[0]


def names() -> frozenset[str]:
    return frozenset([*_helpers()[1], "Any", "Callable", "Sequence"])


def used_by(code: str) -> list[str]:
    found: list[str] = []
    # Each helper is defined after those that it needs.
    for name, text in reversed(_helpers()[1].items()):
        if re.search(rf'(?<![\w."]){name}\b', "\n".join([code, *found])):
            found.insert(0, text)
    return found
