"""Turn a file's names and numbers into safe identifiers and literals. Nothing else from a file gets into code."""

import builtins
import keyword
import math
import re
import unicodedata
from collections.abc import Collection, Iterable

import numpy as np

from porter.support import tidying

_LONGEST = 48
#: The attributes that an `nn.Module` already has.
MODULE_ATTRIBUTES = frozenset((
    "T_destination", "add_module", "apply", "bfloat16", "buffers", "call_super_init", "children", "compile", "cpu",
    "cuda", "double", "dump_patches", "eval", "extra_repr", "float", "forward", "get_buffer", "get_extra_state",
    "get_parameter", "get_submodule", "half", "ipu", "load_state_dict", "modules", "mtia", "named_buffers",
    "named_children", "named_modules", "named_parameters", "parameters", "requires_grad_", "set_extra_state",
    "set_submodule", "share_memory", "state_dict", "to", "to_empty", "train", "training", "type", "xpu", "zero_grad",
    "register_buffer", "register_module", "register_parameter", "register_backward_hook", "register_forward_hook",
    "register_forward_pre_hook", "register_full_backward_hook", "register_full_backward_pre_hook",
    "register_load_state_dict_post_hook", "register_load_state_dict_pre_hook", "register_state_dict_post_hook",
    "register_state_dict_pre_hook",
))  # fmt: skip
#: Names that a variable or a class must not shadow. ruff refuses l, I and O.
GLOBALS = frozenset((*dir(builtins), "torch", "nn", "F", "Tensor", "Path", "WEIGHTS", "load", "self", "l", "I", "O"))


class Expression(str):
    """A string that is code, so `literal` does not quote it."""


def literal(value: object) -> str:
    if isinstance(value, Expression):
        return str(value)
    if isinstance(value, str):
        return tidying.text(value)
    if value is None or isinstance(value, bool | np.bool_):
        return repr(None if value is None else bool(value))
    if isinstance(value, int | np.integer):
        return str(int(value))
    if isinstance(value, float | np.floating):
        # str gives the fewest digits that a float32 needs.
        return repr(float(str(value))) if math.isfinite(value) else f'float("{float(value)}")'
    if isinstance(value, tuple | list | np.ndarray):
        items = [literal(item) for item in value]
        return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
    raise TypeError(f"{type(value).__name__} is not a number, a string or a tuple")


def call(function: str, *positional: object, **named: object) -> Expression:
    """Write a function call. Keyword arguments that are None are left out."""
    keywords = (f"{name}={literal(value)}" for name, value in named.items() if value is not None)
    return Expression(f"{function}({', '.join([*map(literal, positional), *keywords])})")


def unless(value: object, default: object) -> object:
    """Return None if the value is the default, so that `call` leaves the argument out."""
    return None if value == default else value


def same_on_each_axis(sizes: Iterable[int]) -> int | tuple[int, ...]:
    every = tuple(sizes)
    return every[0] if len(set(every)) == 1 else every


def identifier(name: str, otherwise: str) -> str:
    letters = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in unicodedata.normalize("NFKC", name))
    word = unicodedata.normalize("NFKC", re.sub("_+", "_", letters)[-_LONGEST:].strip("_"))
    return word if word.isidentifier() else f"{otherwise}_{word}".rstrip("_")


def class_identifier(name: str) -> str:
    word = "".join(part[:1].upper() + part[1:] for part in identifier(name, "model").split("_"))
    return identifier(word, "Model")


class Names:
    """Hands out unique names."""

    def __init__(self, reserved: Collection[str], separator: str = "_") -> None:
        self._taken = {*reserved, *keyword.kwlist}
        self._separator = separator
        self._next: dict[str, int] = {}

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 0) + 1
            name = f"{wanted}{self._separator}{self._next[wanted]}"
        self._taken.add(name)
        return name
