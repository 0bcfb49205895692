"""Turn a file's names and numbers into safe identifiers and literals. Nothing else from a file gets into code."""

import builtins
import keyword
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import numpy as np

from porter.support import tidying

_LONGEST = 48
# A number with no more digits than this was typed as it is.
_FEWEST_ODD_DIGITS = 5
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


Number = TypeVar("Number")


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


def meant(value: Any) -> str:
    """Write a number as its author will have typed it, such as `1 / 255`, if that gives the same float32."""
    text = literal(value)
    if not isinstance(value, np.float32) or not math.isfinite(value) or len(text.strip("-0.")) <= _FEWEST_ODD_DIGITS:
        return text
    size, sign = abs(float(value)), "-" * bool(value < 0)
    if size == np.finfo(np.float32).max:
        return f"torch.finfo(torch.float32).{'min' if sign else 'max'}"
    guesses = {"torch.pi": math.pi, "2 * torch.pi": math.tau, "torch.pi / 2": math.pi / 2}
    if 1e-6 < size < 1e3:
        inverse, square, inverse_square = round(1 / size, 1), round(size**2), round(size**-2)
        guesses |= {f"1 / {inverse:g}": 1 / inverse} if 1 < inverse < 1e4 or inverse in (32767, 32768, 65535) else {}
        guesses |= {f"{square} ** 0.5": square**0.5} if 1 < square < 1e4 else {}
        guesses |= {f"{inverse_square} ** -0.5": inverse_square**-0.5} if 1 < inverse_square < 1e4 else {}
    return next((sign + guess for guess, number in guesses.items() if np.float32(number) == np.float32(size)), text)


def call(function: str, *positional: object, **named: object) -> Expression:
    """Write a function call. Keyword arguments that are None are left out."""
    keywords = (f"{name}={literal(value)}" for name, value in named.items() if value is not None)
    return Expression(f"{function}({', '.join([*map(literal, positional), *keywords])})")


def unless(value: object, default: object) -> object:
    """Return None if the value is the default, so that `call` leaves the argument out."""
    return None if value == default else value


def same_on_each_axis(sizes: Iterable[Number]) -> Number | tuple[Number, ...]:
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

    def reserve(self, name: str) -> None:
        self._taken.add(name)

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 0) + 1
            name = f"{wanted}{self._separator}{self._next[wanted]}"
        self._taken.add(name)
        return name
