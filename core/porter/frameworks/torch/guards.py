"""Find what torch's exporter assumed about the sizes of the inputs, and at which line of the model."""

import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from porter.running.exporting import AxisSizes, Guard
from porter.running.own_code import is_model_code

#: A file and a line's number.
CodePlace = tuple[str, int]
#: Gives the sizes of all the file's axes, once for each way in which a sample of the given sizes is run.
Runs = Callable[[AxisSizes], Sequence[AxisSizes]]

_IN_A_TRACE = re.compile(r'File "(.+?)", line (\d+)')
_OF_THE_EXPORTER = re.compile(r"^<(eval_with_key|dynamo)|typing_extensions|[/\\]sympy[/\\]")
_STOCK_LAYER = re.compile(r"torch[/\\]nn[/\\]modules[/\\](?!module|container)")
#: The code that turns a symbolic size into a Python value.
_SYMBOLIC = re.compile(r"torch[/\\](__init__\.py|fx[/\\]experimental)")


def line_among(places: Iterable[CodePlace]) -> str:
    """Describe the innermost place in the model's own code, or failing that, in a layer of torch."""
    known = [(file, number) for file, number in places if not _OF_THE_EXPORTER.search(file)]
    own = [place for place in known if is_model_code(place[0])]
    for file, number in own or [place for place in known if _STOCK_LAYER.search(place[0])]:
        text = linecache.getline(file, number).strip()
        return f"{Path(file).name}:{number}" + (f": {text}" if text else "")
    return ""


def line_in(stack_trace: str) -> str:
    """The same, for a printed traceback."""
    return line_among((file, int(number)) for file, number in reversed(_IN_A_TRACE.findall(stack_trace)))


class _Seen(NamedTuple):
    line: str
    is_branch: bool


class GuardLog:
    """torch keeps its guards, but not the model's line for those that arise inside an operation."""

    def __init__(self, entry: CodeType) -> None:
        """`entry` is the code through which the exporter calls the model."""
        self._entry = entry
        self._seen: dict[Any, _Seen] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        log_guard = ShapeEnv._log_guard

        def logged(environment: Any, prefix: str, condition: Any, *positional: object, **named: object) -> None:
            if condition not in self._seen:
                self._seen[condition] = self._current_place()
            log_guard(environment, prefix, condition, *positional, **named)

        with mock.patch.object(ShapeEnv, "_log_guard", logged):
            yield

    def _current_place(self) -> _Seen:
        places: list[CodePlace] = []
        for frame, number in walk_stack(inspect.currentframe()):
            if frame.f_code is self._entry:
                asking = next((file for file, _ in places if not _SYMBOLIC.search(file)), "")
                return _Seen(line_among(places), is_branch=bool(asking) and is_model_code(asking))
            if frame.f_code.co_filename != __file__:
                places.append((frame.f_code.co_filename, number))
        # The model has returned, and the exporter is taking one of its operations apart.
        return _Seen(line_in(torch.fx.traceback.get_current_meta().get("stack_trace") or ""), is_branch=False)

    def guards(self, symbols: Mapping[Any, str], runs: Runs, follows: Mapping[str, str]) -> Iterator[Guard]:
        """`symbols` gives the axis of each of torch's symbols. `follows` gives that which decides a further axis."""
        for condition, seen in self._seen.items():
            if condition.free_symbols and condition.free_symbols <= symbols.keys():
                own = {symbol: symbols[symbol] for symbol in condition.free_symbols}
                yield Guard(
                    line=seen.line,
                    is_structural=seen.is_branch or bool(condition.is_Equality),
                    axes=frozenset(follows.get(axis, axis) for axis in own.values()),
                    numbers=frozenset(
                        abs(int(atom)) for atom in condition.atoms() if atom.is_Number and atom.is_finite
                    ),
                    holds=partial(_holds, condition, own, runs),
                )


def _holds(condition: Any, symbols: Mapping[Any, str], runs: Runs, sizes: AxisSizes) -> bool:
    import sympy

    try:
        values = ({symbol: sympy.Integer(run[axis]) for symbol, axis in symbols.items()} for run in runs(sizes))
        return all(condition.xreplace(numbers) for numbers in values)
    except (ArithmeticError, AssertionError):  # torch's functions refuse such things as a remainder of zero
        return False
