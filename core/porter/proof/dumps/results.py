"""Find a model's outputs in a dump, by their names, and read them in the model's layout."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from porter.formats.dumps import RESULT, Dump
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.support.errors import PorterError, some
from porter.verdict.measure import relative_error
from porter.verdict.pair import Pair


class DumpedOutput(NamedTuple):
    output: Call
    #: The dump's name for it, and its values in the model's layout. Both are None if the dump lacks it.
    name: str | None = None
    values: Array | None = None
    #: How the dump lays it out, in words, if not as the model does.
    layout: str = ""


def _orders(rank: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    axes = tuple(range(rank))
    yield "", axes
    yield "its axes reversed", axes[::-1]
    if rank > 2:
        yield "its channels last", (0, *axes[2:], 1)
        yield "its channels first", (0, rank - 1, *axes[1:-1])
        yield "the axes of each sample reversed", (0, *axes[:0:-1])


def _read_as(output: Call, name: str, dumped: Array) -> DumpedOutput:
    """Axes of size 1 may be missing. Others may be merged, but a layout that explains the shape comes first."""
    expected = output.outputs[0]
    if dumped.size != expected.size:
        return DumpedOutput(output, name, dumped)
    options = []
    for layout, order in _orders(expected.ndim):
        shape = expected.transpose(order).shape
        values = dumped.reshape(shape).transpose(np.argsort(order))
        has_its_shape = [size for size in shape if size != 1] == [size for size in dumped.shape if size != 1]
        error = relative_error(np.nan_to_num(expected), np.nan_to_num(values))
        options.append((error if has_its_shape else 2 * error, DumpedOutput(output, name, values, layout)))
    return min(options, key=lambda option: option[0])[1]


def as_given(output: Call, pair: Pair) -> DumpedOutput:
    """For a target that gives its outputs as outputs. `pair` has both in the target's layout."""
    return DumpedOutput(output) if pair.actual is None else _read_as(output, pair.target, pair.actual)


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
