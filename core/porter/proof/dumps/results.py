"""Find a model's outputs in a dump, by their names, and read them in the model's layout."""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from porter.formats.dumps import RESULT, Dump
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Shape
from porter.support.errors import PorterError, some
from porter.verdict.measure import relative_error
from porter.verdict.pair import Pair

_MUCH_NEARER = 0.2


class DumpedOutput(NamedTuple):
    output: Call
    #: The dump's name for it, and its values in the model's layout. Both are None if the dump lacks it.
    name: str | None = None
    values: Array | None = None
    #: How the dump lays it out, in words, if not as the model does.
    layout: str = ""
    #: Another layout in which its values would agree, and whether its shape could mean that one too.
    nearer_layout: str = ""
    is_ambiguous: bool = False


class _InLayout(NamedTuple):
    error: float
    fits_shape: bool
    layout: str
    values: Array


def _orders(rank: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    axes = tuple(range(rank))
    yield "", axes
    yield "its axes reversed", axes[::-1]
    if rank > 2:
        yield "its channels last", (0, *axes[2:], 1)
        yield "its channels first", (0, rank - 1, *axes[1:-1])
        yield "the axes of each sample reversed", (0, *axes[:0:-1])


def _is_merged_from(shape: Shape, finer: Shape) -> bool:
    """Whether the shape is the finer one, with axes of size 1 added or left out, and neighbours merged."""
    return set(itertools.accumulate(shape, operator.mul)) <= {1, *itertools.accumulate(finer, operator.mul)}


def _read_as(output: Call, name: str, dumped: Array) -> DumpedOutput:
    """Only its shape can show that an array has another layout. Its values would also excuse a missing transpose."""
    expected = output.outputs[0]
    if dumped.size != expected.size:
        return DumpedOutput(output, name, dumped)
    readings = []
    for layout, order in _orders(expected.ndim):
        shape = expected.transpose(order).shape
        values = dumped.reshape(shape).transpose(np.argsort(order))
        error = relative_error(np.nan_to_num(expected), np.nan_to_num(values))
        readings.append(_InLayout(error, _is_merged_from(dumped.shape, shape), layout, values))
    allowed = readings[:1] if readings[0].fits_shape else [reading for reading in readings if reading.fits_shape]
    best = min(readings, key=lambda reading: reading.error)
    if not allowed:
        return DumpedOutput(output, name, dumped)
    chosen = min(allowed, key=lambda reading: reading.error)
    found = DumpedOutput(output, name, chosen.values, chosen.layout)
    if best.error < _MUCH_NEARER * chosen.error:
        return found._replace(nearer_layout=best.layout or "its values in their sequence", is_ambiguous=best.fits_shape)
    return found


def as_given(output: Call, pair: Pair) -> DumpedOutput:
    """For a target that gives its outputs as outputs. `pair` has both in the target's layout."""
    if pair.actual is None or pair.expected is None:
        return DumpedOutput(output)
    own = output.outputs[0]
    for _, order in _orders(own.ndim):
        if pair.actual.shape == pair.expected.shape and np.array_equal(
            own.transpose(order), pair.expected, equal_nan=True
        ):
            return DumpedOutput(output, pair.target, pair.actual.transpose(np.argsort(order)))
    return DumpedOutput(output, pair.target, pair.actual)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def of_dump(model: Trace, dump: Dump, chosen: Sequence[str]) -> list[DumpedOutput]:
    """One for each output of the model that is compared. `chosen` are names of either side, or empty for all."""
    names = {_plain(name): name for name in dump.places} | {name: name for name in dump.places}
    found = {}
    for output in model.outputs.values():
        if name := names.get(output.name) or names.get(_plain(output.name)):
            found[output] = _read_as(output, name, dump[name])
    rest = [output for output in model.outputs.values() if output not in found]
    if rest and RESULT in names and names[RESULT] not in {result.name for result in found.values()}:
        dumped = dump[names[RESULT]]
        readings = [_read_as(output, names[RESULT], dumped) for output in rest]
        best = min(readings, key=lambda read: relative_error(read.output.outputs[0], np.asarray(read.values)))
        found[best.output] = best
    if not found:
        raise PorterError(without_result(dump, list(model.outputs)))
    every = [found.get(output, DumpedOutput(output)) for output in model.outputs.values()]
    for name in chosen:
        if not any(_is_called(result, name) for result in every):
            raise PorterError(f"there is no output {name!r}. The model gives {some(list(model.outputs), 12)}.")
    return [result for result in every if any(_is_called(result, name) for name in chosen)] or every


def _is_called(result: DumpedOutput, name: str) -> bool:
    return name == result.name or f"{result.output.name}/".startswith((f"{name}/", f"output {name}/"))


def without_result(dump: Dump, outputs: Sequence[str]) -> str:
    wanted = " or ".join(dict.fromkeys([RESULT, *outputs[:3]]))
    return (
        f"{dump.label} has no array called {wanted}, but {some(list(dump.places), 3)}. "
        "A dump that lacks the model's result proves nothing, so save that too.\n"
        "If the file holds only weights, porter cannot run it.\n"
        "Then name a function that builds the model and loads them, as MODULE:FACTORY."
    )
