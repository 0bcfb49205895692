"""Python text for the loaders."""

import ast
import inspect
import pprint
import textwrap
from collections.abc import Callable


def literal(value: object) -> str:
    text = pprint.pformat(value, width=100, sort_dicts=False)
    ast.literal_eval(text)  # settings come from files, and must stay data
    return text


def renamed(definition: Callable[..., object], name: str) -> str:
    """The source of a function or a class, under another name."""
    source = textwrap.dedent(inspect.getsource(definition)).removeprefix("@staticmethod\n")
    return source.replace(definition.__name__, name, 1).strip()


def with_what_it_uses(function: Callable[..., object], name: str, written: set[str] | None = None) -> list[str]:
    """A function's source under this name, after that of the functions, modules and plain constants that it names."""
    written = set() if written is None else written
    text, parts = renamed(function, name), []
    known = getattr(inspect.unwrap(function), "__globals__", {})
    for used in _names_in(text):
        if used in written or used == name or used not in known:
            continue
        written.add(used)
        value = known[used]
        if inspect.isfunction(value):
            parts += with_what_it_uses(value, used, written)
        elif inspect.ismodule(value):
            parts.insert(0, f"import {value.__name__}" + ("" if value.__name__ == used else f" as {used}"))
        elif type(value) in (dict, list, tuple, str, int, float):
            parts.append(f"{used} = {literal(value)}")
    return [*parts, text]


def _names_in(text: str) -> list[str]:
    """But for those that the code itself gives a value."""
    nodes = list(ast.walk(ast.parse(text)))
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name) and node.id not in own))
