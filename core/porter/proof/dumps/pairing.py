"""Pair the arrays of a dump with a model's values, by value alone, and tell the right ones from the wrong ones."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.formats.dumps import Dump
from porter.proof import padding, views
from porter.proof.dumps.replay import Dataflow, Point, points_of
from porter.proof.dumps.results import DumpedOutput
from porter.proof.locating import Resemblance, ValueIndex
from porter.proof.pairing import fingerprint
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

# Of the values that are nearest by their samples, this many different ones are compared whole.
_COMPARED = 3
# An array that is so like a value which another array holds is only a multiple of it, or a copy with less precision.
_COPY = 0.999
# An error that grows this much from one array to the next began there, if it is above float32's rounding.
_SUDDEN, _ROUNDING = 10, 6e-6
# An error that shrinks this much was never passed on. A fault only fades.
_SHARP = 30


@dataclass(frozen=True, eq=False)
class Located:
    """An array of the dump, and the model's value that it stands for."""

    name: str
    point: Point
    #: Reads the array, in the layout of the model's value.
    read: Callable[[], Array]
    #: Against the model's own run, so it includes the errors of all earlier steps.
    error: float
    is_output: bool = False


class DumpPairing:
    def __init__(self, model: Trace, dump: Dump, outputs: Sequence[DumpedOutput]) -> None:
        self.model, self.dump, self.outputs = model, dump, outputs
        self.flow = Dataflow(model)
        points = [point for call in model.calls if call.kind != "output" for point in points_of(call)]
        self._index = ValueIndex({point: point.values.size for point in points}, lambda point: point.values)
        inputs = {call.name: call.outputs[0] for call in model.calls if call.kind == "input"}
        self._padded = [steps for _, steps in padding.padded_sequences(Batch("", inputs))] if inputs else []
        self._print_of = cache(_fingerprint)
        results = [self._of_output(output) for output in outputs if _has_its_shape(output)]
        self._inner_names = [name for name in dump.places if name not in {output.name for output in outputs}]
        #: In the order in which the model computes them.
        self.located = sorted([*self._inner(results), *results], key=self.position)

    def position(self, located: Located) -> tuple[int, bool]:
        return self.model.positions[located.point.call], located.is_output

    def strays(self, located: Sequence[Located]) -> list[str]:
        """The names of the other arrays."""
        names = {found.name for found in located}
        return [name for name in self._inner_names if name not in names]

    def _of_output(self, output: DumpedOutput) -> Located:
        values = np.asarray(output.values)
        error = relative_error(output.output.outputs[0], values)
        return Located(str(output.name), self.flow.behind(output.output), lambda: values, error, is_output=True)

    def _candidates(self, name: str, is_free: Callable[[Point], bool]) -> Iterator[tuple[Located, float]]:
        """The values that the array resembles, each with the likeness. Of equal values, the earliest stands for all."""
        values, seen = self.dump[name], set()
        for found in self._index.ranked(values):
            if is_free(found.name) and found.is_likely and self._print_of(found.name) not in seen:
                seen.add(self._print_of(found.name))
                error = relative_error(found.name.values, self._arranged(found, values))
                yield Located(name, found.name, partial(self._read, name, found), error), found.likeness

    def _read(self, name: str, found: Resemblance[Point]) -> Array:
        return self._arranged(found, self.dump[name])

    def _arranged(self, found: Resemblance[Point], values: Array) -> Array:
        return self.with_padding_of(found.name.values, found.as_held(values))

    def with_padding_of(self, own: Array, dumped: Array) -> Array:
        """A runtime may leave anything at padded positions, so the model's own values take their place."""
        for steps in self._padded:
            if (hidden := next(padding.layouts(steps, dumped.shape), None)) is not None:
                dumped = np.where(hidden, own, dumped)
        return dumped

    def _nearest(self, name: str, is_free: Callable[[Point], bool] = lambda _: True) -> tuple[Located, float] | None:
        """The samples may miss where two values differ, so a later candidate wins if it is much nearer as a whole."""
        best = None
        for candidate in itertools.islice(self._candidates(name, is_free), _COMPARED):
            if best is None or candidate[0].error < best[0].error / 2:
                best = candidate
            if best[0].error <= _ROUNDING:
                break
        return best

    def _inner(self, results: Sequence[Located]) -> list[Located]:
        """A value goes to the array that is nearest to it. The others look for a later value that is still free."""
        sized = [name for name in self._inner_names if self._index.of_size(self.dump.size_of(name))]
        claims = {self._print_of(result.point): result for result in results if math.isfinite(result.error)}
        kept, displaced = [], []
        for located, likeness in sorted(filter(None, map(self._nearest, sized)), key=lambda found: found[0].error):
            holder = claims.setdefault(self._print_of(located.point), located)
            if holder is located or located.error <= holder.error * (1 + 1e-6):
                kept.append(located)
            elif likeness < _COPY:
                displaced.append(located)
        for located in displaced:
            start = self.model.positions[located.point.call]

            def is_free(point: Point, start: int = start) -> bool:
                return self.model.positions[point.call] > start and self._print_of(point) not in claims

            if found := self._nearest(located.name, is_free):
                claims[self._print_of(found[0].point)] = found[0]
                kept.append(found[0])
        return kept

    def next_after(self, located: Sequence[Located]) -> dict[Located, list[Located]]:
        """For each of these arrays, those among them that are computed from it with no other between."""
        at: dict[Call, list[Located]] = {}
        for found in located:
            at.setdefault(found.point.call, []).append(found)
        following: dict[Call, dict[Located, None]] = {}
        for call in reversed(self.model.calls):
            for parent in call.parents:
                following.setdefault(parent, {}).update(
                    dict.fromkeys(at[call]) if call in at else following.get(call, {})
                )
        return {found: sorted(following.get(found.point.call, ()), key=self.position) for found in located}

    def in_float32(self, tolerance: float) -> tuple[list[Located], list[Located]]:
        """The right arrays and the wrong ones. One whose error does not reach any later array is neither."""
        right, others, highest = [], [], 0.0
        for located in self.located:
            if located.error <= min(max(_SUDDEN * highest, _ROUNDING), max(tolerance, views.ROUNDING)):
                right.append(located)
                highest = max(highest, located.error)
            else:
                others.append(located)
        least_after = self._least_errors_after(right)
        is_passed_on = [least_after.get(found.point.call, math.inf) * _SHARP > found.error for found in others]
        wrong = [found for found, counts in zip(others, is_passed_on, strict=True) if counts or found.is_output]
        return right, wrong

    def _least_errors_after(self, right: Sequence[Located]) -> dict[Call, float]:
        least: dict[Call, float] = {}
        for located in right:
            # Whole numbers, such as the index of the largest score, agree whatever comes before them.
            if located.point.values.dtype.kind == "f":
                least[located.point.call] = min(located.error, least.get(located.point.call, math.inf))
        for call in reversed(self.model.calls):
            for parent in call.parents if call in least else ():
                least[parent] = min(least[call], least.get(parent, math.inf))
        return least


def _fingerprint(point: Point) -> tuple[float, ...]:
    with np.errstate(all="ignore"):
        values = point.values
        return fingerprint(np.nan_to_num(np.abs(values) if values.dtype.kind == "c" else values))


def _has_its_shape(output: DumpedOutput) -> bool:
    return output.values is not None and output.values.shape == output.output.outputs[0].shape
