"""Run a 16-bit target as it is. Widening it removes its rounding, and with it any overflow."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from porter.proof.comparison import Comparison, Look
from porter.proof.judge import Answered, Judge, if_it_runs
from porter.running.calling import CANNOT_RUN
from porter.running.survey import Operation
from porter.verdict.measure import relative_error
from porter.verdict.pair import Pair
from porter.verdict.report import Cause
from porter.verdict.standard import Standard
from porter.verdict.tally import Tally


class WideRun(NamedTuple):
    """A batch on which the widened models agreed, and what each gave."""

    answered: Answered
    actual: Any


class _Errors(NamedTuple):
    whole: float
    #: That of the median row. A choice of experts that rounding has tipped moves only a few.
    typical: float


@dataclass
class NarrowCheck:
    comparison: Comparison[Any, Any]
    judge: Judge
    standard: Standard
    is_source_narrow: bool

    def report_to(self, tally: Tally, runs: Sequence[WideRun]) -> None:
        for run in runs:
            batch = run.answered.batch
            actual = if_it_runs(self.comparison.target, batch, Look.OUTPUTS)
            if actual is None:
                if run is runs[0]:
                    tally.notes.append("The target does not run in 16 bits here, so an overflow would not show.")
                    return
                continue
            ours = self._errors(run.answered, actual)
            narrow = if_it_runs(self.comparison.oracle, batch, Look.OUTPUTS) if self.is_source_narrow else None
            theirs = None if narrow is None else self._errors(Answered(batch, narrow), run.actual)
            # A target that is meant to be lossy may be coarser than its source.
            is_guide = theirs is not None and np.isfinite(theirs.whole) and not self.comparison.precision
            limit = self.standard.limit_in_16_bits(theirs.whole if theirs and is_guide else None)
            # Two models that break in the same way are the same.
            are_alike = ours.whole > limit and narrow is not None and self._are_alike(Answered(batch, narrow), actual)
            if ours.whole > limit and not are_alike and self._refute(tally, run, ours, limit):
                return
            if run is runs[0] and not self.comparison.precision:
                of_source = f", and the source's by {theirs.whole:.1e}" if theirs else ""
                tally.notes.append(f"In 16 bits, the target's outputs move by {ours.whole:.1e}{of_source}.")

    def _outputs(self, answered: Answered, actual: Any) -> list[Pair]:
        judged, _ = self.judge.amended(
            answered, self.comparison.target, actual, Look.OUTPUTS, is_derived=True, only_padding=True
        )
        return [
            pair for pair in judged.pairs if pair.output and pair.actual is not None and pair.actual.dtype.kind == "f"
        ]

    def _errors(self, answered: Answered, actual: Any) -> _Errors:
        errors = [_errors_of(pair) for pair in self._outputs(answered, actual)]
        return max(errors, default=_Errors(0, 0))

    def _are_alike(self, answered: Answered, actual: Any) -> bool:
        def finite(pair: Pair) -> Pair:
            assert pair.expected is not None and pair.actual is not None
            expected, actual = (np.where(np.isfinite(side), side, 0) for side in (pair.expected, pair.actual))
            return replace(pair, expected=expected, actual=actual)

        errors = [_errors_of(finite(pair)) for pair in self._outputs(answered, actual) if pair.expected is not None]
        return all(error.whole <= self.standard.rounding_16_bits for error in errors)

    def _refute(self, tally: Tally, run: WideRun, errors: _Errors, limit: float) -> bool:
        """Refute the target, unless only a few rows moved and nothing overflowed."""
        batch = run.answered.batch
        effect = f"off by {errors.whole:.2g}" if np.isfinite(errors.whole) else "not finite"
        agree = f"Widened to float32 the models agree, but in 16 bits the target's outputs are {effect}"
        agree += "." if batch.samples else f" on {batch.case}."
        if overflow := self._overflow(run):
            message = f"the target overflows in {overflow}. Compute that step in float32.\n{agree}"
            tally.refute(Cause("non-finite", message), overflow.scope or None)
        elif errors.typical > limit or not np.isfinite(errors.whole):
            at = self._first_layer_past(run, limit)
            where = f"{at} is the first layer to lose" if at else "the target loses"
            tally.refute(Cause("precision", f"{where} more than rounding to 16 bits explains.\n{agree}"), at)
        return not tally.is_passing

    def _overflow(self, run: WideRun) -> Operation | None:
        with suppress(*CANNOT_RUN):
            return next(iter(self.comparison.target.survey(run.answered.batch, in_depth=True).overflows), None)
        return None

    def _first_layer_past(self, run: WideRun, limit: float) -> str | None:
        batch = run.answered.batch
        actual = if_it_runs(self.comparison.target, batch, Look.INSIDE)
        with self.comparison.oracle.widened(32):
            expected = if_it_runs(self.comparison.oracle, batch, Look.INSIDE)
        if expected is None or actual is None:
            return None
        pairs = self.comparison.pairs(expected, actual, Look.INSIDE)
        return next((pair.target for pair in pairs if _has_one_shape(pair) and not pair.error <= limit), None)


def _has_one_shape(pair: Pair) -> bool:
    return pair.expected is not None and pair.actual is not None and pair.expected.shape == pair.actual.shape


def _errors_of(pair: Pair) -> _Errors:
    """Outputs whose shapes depend on their values, as boxes do, may differ in number by rounding alone."""
    if not _has_one_shape(pair) or pair.expected is None or pair.actual is None or not pair.actual.size:
        return _Errors(0, 0)
    expected, actual = (
        np.atleast_2d(side).reshape(-1, (side.shape or (1,))[-1]) for side in (pair.expected, pair.actual)
    )
    with np.errstate(all="ignore"):
        rows = np.linalg.norm(expected - actual, axis=1) / np.linalg.norm(expected, axis=1)
    rows = rows[np.isfinite(rows)]
    return _Errors(relative_error(expected, actual), float(np.median(rows)) if rows.size else 0)
