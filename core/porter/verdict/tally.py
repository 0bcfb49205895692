"""Judge batch after batch in bounded memory, and reach a verdict."""

import collections
import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from porter.declare.tolerance import TOLERANCE, is_stated
from porter.support.arrays import Array
from porter.support.errors import PorterError, some
from porter.verdict.measure import relative_error
from porter.verdict.report import INCONCLUSIVE, Cause, ProbeResult, Report
from porter.verdict.standard import Judgement, Pair, judge

_ROUNDING = 1e-6
_SUDDEN = 10
_NOTICEABLE = 1e-3
_WORST_SAMPLES = 5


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
        self._unheeded: dict[str, None] = {}
        #: Why agreement so far proves nothing.
        self.doubt = ""
        self._samples = self._ranked = self._agreeing = 0

    def add(self, case: str, pairs: Sequence[Pair], samples: Sequence[str] = ()) -> bool:
        """Judge one batch, with its pairs in the order of execution. False if it shows that the models differ."""
        judged = [(pair, judge(pair, self.tolerance)) for pair in pairs]
        agreed = not any(_refutes(pair, judgement) for pair, judgement in judged)
        failures = []
        for pair, judgement in judged:
            if agreed and pair.advisory and not judgement.passed:
                self._unheeded.setdefault(pair.target)
                continue
            self._record(case, pair, judgement)
            if judgement.is_inconclusive:
                self.doubt = self.doubt or judgement.note
            elif not judgement.passed:
                failures.append(pair)
        if failures:
            self._failures.setdefault(failures[0].name, failures[0])
        outputs = [pair for pair in pairs if pair.output]
        self.observe(outputs)
        for pair in outputs if agreed and is_stated(self.tolerance) else ():
            if pair.name not in self._hidden and (note := _hidden_column(pair, self.tolerance)):
                self._hidden[pair.name] = note
        self._count_samples([pair for pair in outputs if not pair.advisory], samples)
        return agreed

    def _record(self, case: str, pair: Pair, judgement: Judgement) -> None:
        error = pair.error if math.isfinite(pair.error) else None
        names = (pair.name, pair.source, pair.target)
        result = ProbeResult(*names, case, error, judgement.passed, judgement.note, judgement.ratio)
        self._order.setdefault(pair.name, len(self._order))
        earlier = self._results.get((case, *pair.key))
        if not earlier or (not result.passed, result.badness) > (not earlier.passed, earlier.badness):
            self._results[case, *pair.key] = result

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
                # Constants, such as the -1e9 of a banned token, would drown the rest.
                moved = np.asarray(first != row)
                if moved.any() and relative_error(np.asarray(first)[moved], np.asarray(row)[moved]) > TOLERANCE:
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
        elif self.doubt:
            report.cause = Cause(INCONCLUSIVE, self.doubt)
        elif not self.responsive:
            report.cause = Cause(
                INCONCLUSIVE,
                "the outputs do not depend on the input, so their agreement proves nothing. "
                "Are the weights untrained, or the inputs all alike?",
            )
        else:
            report.passed = True
            report.notes += [*self._hidden.values(), *self._sudden_rise()]
            if self._unheeded:
                differing = some(list(self._unheeded), 3)
                report.notes.append(f"These layers differ, but the outputs do not: {differing}.")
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


def _refutes(pair: Pair, judgement: Judgement) -> bool:
    return not (judgement.passed or judgement.is_inconclusive or pair.advisory)


def agree(pairs: Sequence[Pair], tolerance: float) -> bool:
    """Whether none of them shows that the models differ."""
    return not any(_refutes(pair, judge(pair, tolerance)) for pair in pairs)


def _hidden_column(pair: Pair, tolerance: float) -> str | None:
    """A score beside boxes in pixels can be far off, and yet leave the whole within a stated tolerance."""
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
