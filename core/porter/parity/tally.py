"""Judge batch after batch in bounded memory, and reach a verdict."""

import collections
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.parity.measure import TOLERANCE, relative_error, why_unmeasurable
from porter.parity.report import Cause, ProbeResult, Report
from porter.support.arrays import Array
from porter.support.errors import PorterError, some

_ROUNDING = 1e-6
_SUDDEN = 10
_NOTICEABLE = 1e-3
_WORST_SAMPLES = 5


@dataclass(frozen=True)
class Pair:
    """One probe's values on both sides, in one layout. None is a value that a side did not give."""

    name: str
    source: str
    target: str
    expected: Array | None
    actual: Array | None
    output: bool = False


def checked_tolerance(tolerance: float | None, default: float = TOLERANCE) -> float:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise PorterError(f"the tolerance must be a number of at least 0, such as 1e-4, not {tolerance}.")
    return default if tolerance is None else tolerance


class Tally:
    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self._results: dict[tuple[str, str, str], ProbeResult] = {}
        self._order: dict[str, int] = {}
        self._failures: dict[str, Pair] = {}
        self._first_rows: dict[tuple[str, tuple[int, ...]], Array] = {}
        self._responsive: dict[str, bool] = {}
        self._rows_seen = collections.Counter[str]()
        self._hidden: dict[str, str] = {}
        self._worst: list[tuple[float, str]] = []
        self._samples = self._ranked = self._agreeing = 0

    def add(self, case: str, pairs: Sequence[Pair], samples: Sequence[str] = ()) -> bool:
        """Judge one batch, with its pairs in the order of execution. True if all of them agree."""
        agreed = True
        for pair in pairs:
            result = self._judge(case, pair)
            self._order.setdefault(pair.name, len(self._order))
            key = (case, pair.name, pair.source)
            if key not in self._results or result.badness > self._results[key].badness:
                self._results[key] = result
            if not result.passed and agreed:
                self._failures.setdefault(pair.name, pair)
                agreed = False
        outputs = [pair for pair in pairs if pair.output]
        self.observe(outputs)
        for pair in outputs if agreed else ():
            if pair.name not in self._hidden and (note := _hidden_column(pair, self.tolerance)):
                self._hidden[pair.name] = note
        self._count_samples(outputs, samples)
        return agreed

    def _judge(self, case: str, pair: Pair) -> ProbeResult:
        if pair.expected is None or pair.actual is None:
            error, note = math.inf, f"the {'source' if pair.expected is None else 'target'} has no such value"
        else:
            error = relative_error(pair.expected, pair.actual)
            note = "" if math.isfinite(error) else why_unmeasurable(pair.expected, pair.actual)
            if error and not note and self._must_be_equal(pair.expected, pair.actual):
                note = f"{int((pair.expected != pair.actual).sum()):,} of its {pair.actual.size:,} integers differ"
        shown = error if math.isfinite(error) else None
        return ProbeResult(pair.name, pair.source, pair.target, case, shown, error <= self.tolerance and not note, note)

    def _must_be_equal(self, *sides: Array) -> bool:
        """The class 46,195 is not nearly the class 46,194. Only a tolerance that the user raised says otherwise."""
        return self.tolerance <= TOLERANCE and all(values.dtype.kind in "biu" for values in sides)

    def observe(self, outputs: Sequence[Pair], *, afresh: bool = False) -> None:
        """Note which of the target's outputs differ from sample to sample by more than could be missed."""
        for pair in outputs:
            self._responsive.setdefault(pair.name, False)
            if pair.actual is None or self._responsive[pair.name]:
                continue
            if afresh:
                self._first_rows.clear()
            for row in pair.actual if pair.actual.ndim else [pair.actual]:
                self._rows_seen[pair.name] += 1
                first = self._first_rows.setdefault((pair.name, row.shape), row)
                if row.size and relative_error(first, row) > TOLERANCE:
                    self._responsive[pair.name] = True

    @property
    def responsive(self) -> bool:
        return any(self._responsive.values())

    def _count_samples(self, outputs: Sequence[Pair], names: Sequence[str]) -> None:
        both = [
            (pair.expected, pair.actual)
            for pair in outputs
            if pair.expected is not None and pair.actual is not None
            if pair.expected.shape == pair.actual.shape and pair.expected.shape[:1] == (len(names),)
        ]
        if not both:
            return
        self._samples += len(names)
        for row, name in enumerate(names):
            error = max(relative_error(expected[row : row + 1], actual[row : row + 1]) for expected, actual in both)
            heapq.heappush(self._worst, (error, name))
            if len(self._worst) > _WORST_SAMPLES:
                heapq.heappop(self._worst)
        for expected, actual in [pair for pair in both if pair[0].ndim == 2 and pair[0].shape[1] > 1][:1]:
            self._ranked += len(names)
            self._agreeing += int((expected.argmax(1) == actual.argmax(1)).sum())

    def _sample_summary(self) -> dict[str, Any] | None:
        if not self._samples:
            return None
        worst = sorted(self._worst, reverse=True)
        return {
            "count": self._samples,
            "top1_agreement": self._agreeing / self._ranked if self._ranked else None,
            "worst": [{"name": name, "error": error if math.isfinite(error) else None} for error, name in worst],
        }

    @property
    def first_failure(self) -> Pair | None:
        return min(self._failures.values(), key=lambda pair: self._order[pair.name], default=None)

    def report(self) -> Report:
        report = Report(False, list(self._results.values()), tolerance=self.tolerance, samples=self._sample_summary())
        if pair := self.first_failure:
            result = next(probe for probe in report.probes if probe.name == pair.name and not probe.passed)
            report.first_divergence = pair.target
            report.cause = _plain_cause(pair, result)
            if pair.expected is not None and pair.actual is not None:
                report._evidence = (pair.expected, pair.actual)
        elif not self._responsive:
            report.cause = Cause("output-structure", "there was no output to compare")
        elif not self.responsive:
            report.cause = Cause(
                "unknown",
                "the outputs do not depend on the input, so their agreement proves nothing. "
                "Are the weights untrained, or the inputs all alike?",
            )
        else:
            report.passed = True
            report.notes += [*self._hidden.values(), *self._sudden_rise()]
            if constant := [
                name for name, count in self._rows_seen.items() if count > 1 and not self._responsive[name]
            ]:
                report.notes.append(f"These outputs did not depend on the input: {some(constant)}.")
        return report

    def _sudden_rise(self) -> list[str]:
        highest: dict[str, float] = {}
        for result in self._results.values():
            before = highest.get(result.case)
            if before is not None and result.badness > _SUDDEN * max(before, _ROUNDING):
                return [f"The error rises suddenly at {result.target}, from {before:.1e} to {result.badness:.1e}."]
            highest[result.case] = max(before or 0, result.badness)
        return []


def agree(pairs: Sequence[Pair], tolerance: float) -> bool:
    return Tally(tolerance).add("", pairs)


def _hidden_column(pair: Pair, tolerance: float) -> str | None:
    """A score beside boxes in pixels can be far off, and yet leave the whole within the tolerance."""
    expected, actual = pair.expected, pair.actual
    if expected is None or actual is None or actual.dtype.kind != "f":
        return None
    for axis in sorted({1, expected.ndim - 1}) if expected.ndim > 1 else ():
        others = tuple(other for other in range(expected.ndim) if other != axis)
        gaps, sizes = np.abs(expected - actual).max(others), np.abs(expected).max(others)
        if (off := np.flatnonzero(gaps > np.maximum(100 * tolerance * sizes, _NOTICEABLE))).size:
            return (
                f"Check {pair.target}: at index {off[0]} of axis {axis} it is off by up to {gaps[off[0]]:.2g}, "
                "which its larger values hide from the tolerance."
            )
    return None


def _plain_cause(pair: Pair, result: ProbeResult) -> Cause:
    """What can be said with no experiment."""
    if result.note.startswith("NaN"):
        return Cause("non-finite", f"{result.note}, first at {pair.target}")
    if pair.expected is None or pair.actual is None:
        return Cause("output-structure", f"{pair.name} is missing: {result.note}")
    return Cause("unknown", f"{pair.target} is the first to differ: {result.note or f'error {result.error:.1e}'}")
