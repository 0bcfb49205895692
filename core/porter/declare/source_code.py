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
