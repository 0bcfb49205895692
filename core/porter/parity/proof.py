"""The one driver: run a target beside an oracle, batch after batch, and judge every probe."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.parity.report import Report
from porter.parity.sides import Look, Oracle, Probes, Side
from porter.parity.tally import Pair, Tally, agree
from porter.running.runner import CANNOT_RUN
from porter.support import progress
from porter.support.arrays import Array, listed, sample_count
from porter.support.errors import PorterError

Expected = TypeVar("Expected")
Actual = TypeVar("Actual")

# Enough for an odd and an even size, without holding a data set's activations.
_KEPT_BATCHES = 2


@dataclass(frozen=True)
class Answered(Generic[Expected]):
    batch: Batch
    expected: Expected


class Proof(Generic[Expected, Actual]):
    def __init__(
        self, oracle: Oracle[Expected], target: Side[Actual], probes: Probes[Expected, Actual], tolerance: float
    ) -> None:
        self._oracle = oracle
        self._target = target
        self._probes = probes
        self.tolerance = tolerance
        self.tally = Tally(tolerance)
        #: For experiments: the batch with the earliest failure, or else the first few.
        self.kept: list[Answered[Expected]] = []

    def run(self) -> Report:
        for number, batch in enumerate(self._oracle.batches, 1):
            progress.say(f"Running both sides: {batch.case}", f"batch {number}" if batch.samples else "")
            inside = number == 1 or self._probes.always_inside
            answered, pairs = self._run_both(batch, Look.INSIDE if inside else Look.OUTPUTS)
            if not inside and not self.tally.first_failure and not agree(pairs, self.tolerance):
                answered, pairs = self._run_both(batch, Look.INSIDE)
                inside = True
            self._judge(answered, pairs, inside)
        if not self.kept:
            raise PorterError("there are no inputs to compare the models on. Give at least one sample.")
        if not self.tally.responsive and not self.tally.first_failure:
            self._try_another_input()
        report = self._probes.conclude(self.tally)
        report.notes += self._oracle.notes
        return report

    def _run_both(self, batch: Batch, look: Look) -> tuple[Answered[Expected], list[Pair]]:
        oracle_run, target_run = self._oracle.start(batch, look), self._target.start(batch, look)
        expected = oracle_run()
        return Answered(batch, expected), self._probes.pairs(expected, target_run(), look)

    def _judge(self, answered: Answered[Expected], pairs: list[Pair], inside: bool) -> None:
        failure_before = self.tally.first_failure
        self.tally.add(answered.batch.case, pairs, answered.batch.samples)
        if inside and self.tally.first_failure is not failure_before:
            self.kept = [answered]
        elif not failure_before and len(self.kept) < _KEPT_BATCHES:
            self.kept.append(answered)

    def _try_another_input(self) -> None:
        """One sample cannot show that the outputs depend on it. Several of one shape must show it themselves."""
        first = self.kept[0]
        shapes = [[values.shape for values in listed(answered.batch.inputs)] for answered in self.kept]
        if shapes[0] in shapes[1:] or sample_count(first.batch.inputs) != 1:
            return
        with suppress(*CANNOT_RUN):
            actual = self._target.start(first.batch.changed(_another), Look.OUTPUTS)()
            pairs = self._probes.pairs(first.expected, actual, Look.OUTPUTS)
            self.tally.observe([pair for pair in pairs if pair.output])

    def retry(self, target: Side[Actual]) -> Report:
        """Judge a variant of the target on the batches that were kept, up to its first failure."""
        tally = Tally(self.tolerance)
        for answered in self.kept:
            actual = target.start(answered.batch, Look.INSIDE)()
            if not tally.add(answered.batch.case, self._probes.pairs(answered.expected, actual, Look.INSIDE)):
                break
        return tally.report()


def _another(values: Array) -> Array:
    return values * 0.5 + 0.25 if values.dtype.kind == "f" else np.roll(values, 1)
