"""Collect what every check of a proof finds, in bounded memory, and reach the verdict. No other code decides one."""

import collections
import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from porter.support.arrays import Array
from porter.support.errors import some
from porter.verdict.loss import Loss
from porter.verdict.measure import relative_error
from porter.verdict.pair import Failure, Judgement, Pair
from porter.verdict.report import INCONCLUSIVE, Cause, ProbeResult, Report
from porter.verdict.standard import Standard

# An error that grows tenfold at one layer, and past this, gets a note. It does not change the verdict.
_ROUNDING, _SUDDEN = 1e-6, 10
_WORST_SAMPLES = 5
_IGNORES_INPUT = (
    "the outputs do not depend on the input, so their agreement proves nothing. "
    "Are the weights untrained, or the inputs all alike?"
)


@dataclass(frozen=True)
class Objection:
    """A reason not to pass."""

    cause: Cause
    #: The target's name for the place, if there is one.
    at: str | None = None


class Tally:
    def __init__(self, standard: Standard) -> None:
        self.standard = standard
        #: Remarks that go into the report, whatever the verdict.
        self.notes: list[str] = []
        self.loss: Loss | None = None
        self._results: dict[tuple[str, str, str], ProbeResult] = {}
        self._order: dict[str, int] = {}
        self._failures: dict[str, Pair] = {}
        self._objections: list[Objection] = []
        self._doubts: list[str] = []
        self._doubt_about_failures: str | None = None
        self._hidden_errors: dict[str, list[str]] = {}
        self._differing_layers: dict[str, None] = {}
        self._dependence = _Dependence(standard)
        self._samples = _Samples()

    def add(self, case: str, pairs: Sequence[Pair], samples: Sequence[str] = ()) -> bool:
        """Judge one batch, with its pairs in the order of execution. Give False if it shows that the models differ."""
        agreed = self.standard.agree(pairs)
        failures = []
        for pair in pairs:
            judgement = self.standard.judge(pair)
            if agreed and pair.advisory and not judgement.passed:
                self._differing_layers.setdefault(pair.target)
                continue
            self._record(case, pair, judgement)
            if judgement.failure is Failure.INCONCLUSIVE:
                self.doubt(judgement.note)
            elif not judgement.passed:
                failures.append(pair)
        if failures:
            self._failures.setdefault(failures[0].name, failures[0])
        outputs = [pair for pair in pairs if pair.output]
        self.observe(outputs)
        if agreed:
            for pair in outputs:
                if not self._hidden_errors.get(pair.name):
                    self._hidden_errors[pair.name] = self.standard.hidden_errors(pair)
        self._samples.add([pair for pair in outputs if not pair.advisory], samples)
        return agreed

    def _record(self, case: str, pair: Pair, judgement: Judgement) -> None:
        result = ProbeResult(
            name=pair.name,
            source=pair.source,
            target=pair.target,
            case=case,
            error=pair.error if math.isfinite(pair.error) else None,
            passed=judgement.passed,
            note=judgement.note,
            noise_ratio=judgement.ratio,
            limit=self.standard.limit_at(pair),
        )
        self._order.setdefault(pair.name, len(self._order))
        earlier = self._results.get((case, *pair.key))
        if not earlier or (not result.passed, result.badness) > (not earlier.passed, earlier.badness):
            self._results[case, *pair.key] = result

    def observe(self, outputs: Sequence[Pair], *, afresh: bool = False) -> None:
        """Look for signs that the target's outputs depend on its input. With `afresh`, within each pair alone."""
        for pair in outputs:
            self._dependence.observe(pair, afresh=afresh)

    def measure_samples_again(self, batches: Iterable[tuple[Sequence[Pair], Sequence[str]]]) -> None:
        """Replace how the user's samples fared by these outputs and their samples' names, from the target as it is."""
        self._samples = _Samples()
        for outputs, samples in batches:
            self._samples.add(outputs, samples)

    def refute(self, cause: Cause, at: str | None = None) -> None:
        """Record a difference that a check found in something other than the probes, such as in the weights."""
        self._objections.append(Objection(cause, at))

    def doubt(self, reason: str) -> None:
        """Record why agreement would prove nothing."""
        self._doubts.append(reason)

    def doubt_failures(self, reason: str) -> None:
        """Record why the probes that differ need not mean a fault. The verdict is then inconclusive, and no pass."""
        self._doubt_about_failures = reason

    def include(self, other: "Tally") -> None:
        """Add the result of a further proof of the same target, against another oracle."""
        self._results |= other._results
        if objection := other._objection():
            self._objections.append(objection)

    @property
    def results(self) -> list[ProbeResult]:
        return list(self._results.values())

    @property
    def first_failure(self) -> Pair | None:
        """The earliest probe that differs, in the order of execution."""
        return min(self._failures.values(), key=lambda pair: self._order[pair.name], default=None)

    @property
    def is_refuted(self) -> bool:
        return bool(self._failures or self._objections)

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._doubts)

    @property
    def outputs_depend_on_input(self) -> bool:
        return any(self._dependence.varies.values())

    @property
    def is_passing(self) -> bool:
        return self._objection() is None

    def _objection(self) -> Objection | None:
        """The weightiest reason not to pass, or None for a pass."""
        failure = self.first_failure
        if failure and self._doubt_about_failures:
            return Objection(Cause(INCONCLUSIVE, self._doubt_about_failures))
        if failure:
            return Objection(_cause_without_experiments(failure, self.standard.judge(failure)), failure.target)
        if self._objections:
            return self._objections[0]
        if self._doubts and (self._dependence.varies or not self._results):
            return Objection(Cause(INCONCLUSIVE, self._doubts[0]))
        if not self._dependence.varies:
            return Objection(Cause("output-structure", "there was no output to compare"))
        if not self.outputs_depend_on_input:
            return Objection(Cause(INCONCLUSIVE, _IGNORES_INPUT))
        return None

    def report(self) -> Report:
        objection, failure = self._objection(), self.first_failure
        report = Report(
            passed=objection is None,
            probes=self.results,
            first_divergence=objection.at if objection else None,
            cause=objection.cause if objection else None,
            notes=[*([] if objection else self._notes_on_a_pass()), *self.notes],
            samples=self._samples.summary(),
            loss=self.loss,
            standard=self.standard,
        )
        if failure and failure.expected is not None and failure.actual is not None:
            return replace(report, _evidence=(failure.expected, failure.actual))
        return report

    def _notes_on_a_pass(self) -> list[str]:
        notes = [note for notes in self._hidden_errors.values() for note in notes] + self._sudden_rise()
        if self._differing_layers:
            notes.append(f"These layers differ, but the outputs do not: {some(list(self._differing_layers), 3)}.")
        if constant := self._dependence.constant_outputs():
            notes.append(
                "Some outputs did not change with the input, so the proof rests on the other outputs, or on the logits "
                f"before a last softmax or sigmoid: {some(constant)}."
            )
        return notes

    def _sudden_rise(self) -> list[str]:
        highest: dict[str, float] = {}
        for result in self._results.values():
            before = highest.get(result.case)
            if before is not None and result.badness > _SUDDEN * max(before, _ROUNDING):
                return [f"The error rises suddenly at {result.target}, from {before:.1e} to {result.badness:.1e}."]
            highest[result.case] = max(before or 0, result.badness)
        return []


class _Dependence:
    """Which of the target's outputs differ from sample to sample."""

    def __init__(self, standard: Standard) -> None:
        self._least_change = standard.same_values
        self.varies: dict[str, bool] = {}
        self._first_rows: dict[tuple[str, tuple[int, ...]], Array] = {}
        self._rows_seen = collections.Counter[str]()

    def observe(self, output: Pair, *, afresh: bool) -> None:
        self.varies.setdefault(output.name, False)
        if output.actual is None or self.varies[output.name]:
            return
        if afresh:
            self._first_rows.clear()
        for row in np.atleast_1d(output.actual):
            self._rows_seen[output.name] += 1
            first = self._first_rows.setdefault((output.name, row.shape), row)
            # Constants, such as the -1e9 of a banned token, would drown the rest.
            moved = np.asarray(first != row)
            if moved.any() and relative_error(np.asarray(first)[moved], np.asarray(row)[moved]) > self._least_change:
                self.varies[output.name] = True

    def constant_outputs(self) -> list[str]:
        return [name for name, count in self._rows_seen.items() if count > 1 and not self.varies[name]]


class _Samples:
    """How the user's own samples fared: their number, the worst of them, and how many keep their top class."""

    def __init__(self) -> None:
        self._worst: list[tuple[float, str]] = []
        self._count = self._classified = self._same_class = 0

    def add(self, outputs: Sequence[Pair], names: Sequence[str]) -> None:
        both = [
            (pair.expected, pair.actual)
            for pair in outputs
            if pair.expected is not None and pair.actual is not None
            if pair.expected.shape == pair.actual.shape and pair.expected.shape[:1] == (len(names),)
        ]
        if not both:
            return
        self._count += len(names)
        for row, name in enumerate(names):
            error = max(relative_error(expected[row : row + 1], actual[row : row + 1]) for expected, actual in both)
            heapq.heappush(self._worst, (error, name))
            if len(self._worst) > _WORST_SAMPLES:
                heapq.heappop(self._worst)
        scores = [(expected, actual) for expected, actual in both if expected.ndim == 2 and expected.shape[1] > 1]
        if scores:
            expected, actual = scores[0]
            self._classified += len(names)
            self._same_class += int((expected.argmax(1) == actual.argmax(1)).sum())

    def summary(self) -> dict[str, Any] | None:
        if not self._count:
            return None
        worst = sorted(self._worst, reverse=True)
        return {
            "count": self._count,
            "top1_agreement": self._same_class / self._classified if self._classified else None,
            "worst": [{"name": name, "error": error if math.isfinite(error) else None} for error, name in worst],
        }


def refuted(standard: Standard, cause: Cause, at: str | None = None) -> Report:
    """The verdict on a target that is wrong in a way that needs no comparison, such as one that does not run."""
    tally = Tally(standard)
    tally.refute(cause, at)
    return tally.report()


def _cause_without_experiments(pair: Pair, judgement: Judgement) -> Cause:
    if judgement.failure is Failure.NON_FINITE:
        return Cause("non-finite", f"{judgement.note}, first at {pair.target}")
    if judgement.failure is Failure.MISSING:
        return Cause("output-structure", f"{pair.name} is missing: {judgement.note}")
    how = judgement.note or f"its relative error is {pair.error:.1e}"
    return Cause("unknown", f"{pair.target} is the first to differ: {how}")
