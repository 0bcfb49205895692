"""The one driver: run a target beside an oracle, batch after batch, and judge every probe."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.declare.inputs.derived import Variants, is_blank
from porter.declare.tolerance import is_stated
from porter.proof.prefetch import Ahead
from porter.proof.sides import Look, Oracle, Probes, Side
from porter.running.runner import CANNOT_RUN
from porter.support import progress
from porter.support.arrays import Array, listed, sample_count
from porter.support.errors import PorterError
from porter.verdict.measure import relative_error
from porter.verdict.noise import TARGET_SEEDS, with_noise
from porter.verdict.report import ONLY_DERIVED, Report
from porter.verdict.standard import Pair, judge
from porter.verdict.tally import Tally, agree

Expected = TypeVar("Expected")
Actual = TypeVar("Actual")

# Enough for an odd and an even size, without holding a data set's activations.
_KEPT_BATCHES = 2
_CHAOS = 1e-2
_BLANK = (
    "the inputs are constant or grey, which hides transposed kernels and exchanged channels. "
    "Give varied inputs, such as colour photographs."
)


@dataclass(frozen=True)
class Answered(Generic[Expected]):
    batch: Batch
    expected: Expected


class Proof(Generic[Expected, Actual]):
    def __init__(
        self,
        oracle: Oracle[Expected],
        target: Side[Actual],
        probes: Probes[Expected, Actual],
        tolerance: float,
        *,
        only_given_inputs: bool = False,
    ) -> None:
        self._oracle = oracle
        self._early = ThreadPoolExecutor(1)
        self._target = Ahead(target, self._early)
        self._batches = oracle.batches
        self._derived_early: dict[Batch, list[Variants]] = {}
        self._probes = probes
        self._may_derive = oracle.is_live and not only_given_inputs
        self.tolerance = tolerance
        self.tally = Tally(tolerance)
        #: For experiments: the batch with the earliest failure, or else the first few.
        self.kept: list[Answered[Expected]] = []
        #: The derived cases that were judged.
        self.derived: list[str] = []
        self._refused_by_target: list[str] = []

    @contextmanager
    def running_ahead(self) -> Iterator[list[Batch]]:
        """While the oracle starts, the target makes the runs that nearly every proof needs. Gives the batches."""
        given = list(itertools.islice(self._batches, _KEPT_BATCHES))
        self._batches = itertools.chain(given, self._batches)
        runs = [(batch, self._look_at(number)) for number, batch in enumerate(given, 1)]
        derived = []
        if given and self._may_derive:
            self._derived_early[given[0]] = list(self._probes.derived(given[0]))
            derived = [variants[0] for variants in self._derived_early[given[0]] if variants]
        runs += [(batch, Look.OUTPUTS) for batch in derived]
        if not is_stated(self.tolerance):
            runs += [(replace(batch, nudge=seed), Look.OUTPUTS) for batch in given + derived for seed in TARGET_SEEDS]
        self._target.plan(runs)
        try:
            yield given
        finally:
            self._early.shutdown(wait=False, cancel_futures=True)

    def _look_at(self, number: int) -> Look:
        return Look.INSIDE if number == 1 or self._probes.always_inside else Look.OUTPUTS

    def run(self) -> Report:
        telling = self._run_given()
        if self._may_derive and not self.tally.first_failure and not self.tally.doubt:
            telling = telling or self._run_derived(self._probes.varied(self.kept[0].batch))
            origin = telling or self.kept[0].batch
            self._run_derived(self._derived_early.get(origin) or self._probes.derived(origin))
        if not telling:
            self.tally.doubt = self.tally.doubt or _BLANK
        if not self.tally.responsive and not self.tally.first_failure:
            self._try_another_input()
        self._early.shutdown(cancel_futures=True)
        report = self._probes.conclude(self.tally)
        report.derived = self.derived
        parting = next((probe.case for probe in report.probes if not probe.passed), None)
        report.probes = [probe for probe in report.probes if probe.case == parting or probe.case not in self.derived]
        if parting in self.derived:
            report.notes.insert(0, f"{ONLY_DERIVED}: {parting}. If no such input can occur, pass --only-given-inputs.")
        if self._refused_by_target:
            report.notes.append(f"Only the source runs on {'; '.join(self._refused_by_target)}.")
        report.notes += self._oracle.notes
        return report

    def _run_given(self) -> Batch | None:
        """Gives the first batch that is not blank."""
        telling = None
        for number, batch in enumerate(self._batches, 1):
            progress.say(f"Running both sides: {batch.case}", f"batch {number}" if batch.samples else "")
            look = self._look_at(number)
            oracle_run, target_run = self._oracle.start(batch, look), self._target.start(batch, look)
            answered = Answered(batch, oracle_run())
            self._judge(answered, self._paired(answered, self._target, target_run(), look), look)
            if telling is None and not is_blank(batch):
                telling = batch
        if not self.kept:
            raise PorterError("there are no inputs to compare the models on. Give at least one sample.")
        return telling

    def _run_derived(self, groups: Iterable[Variants]) -> Batch | None:
        """Up to the first failure. Gives the first batch that was judged."""
        first = None
        for variants in groups:
            if self.tally.first_failure:
                break
            progress.say("Running both sides on derived inputs", variants[0].case if variants else "")
            refused_before = len(self._refused_by_target)
            judged = next((batch for batch in variants if self._try_derived(batch)), None)
            del self._refused_by_target[refused_before + 1 :]
            first = first or judged
        return first

    def _try_derived(self, batch: Batch) -> bool:
        """Whether both sides could run it, to some purpose."""
        try:
            oracle_run = self._oracle.start(batch, Look.OUTPUTS)
        except CANNOT_RUN:
            return False
        actual = None
        with suppress(*CANNOT_RUN):
            actual = self._target.start(batch, Look.OUTPUTS)()
        try:
            answered = Answered(batch, oracle_run())
        except CANNOT_RUN:
            return False
        if actual is None:
            self._refused_by_target.append(batch.case)
            return False
        pairs = self._paired(answered, self._target, actual, Look.OUTPUTS)
        if any(_is_void(pair) or judge(pair, self.tolerance).is_inconclusive for pair in pairs):
            return False
        if not agree(pairs, self.tolerance) and self._is_chaotic(batch):
            # What the probes conclude must come from a batch that counts.
            self.retry(self._target)
            return False
        self.derived.append(batch.case)
        self._judge(answered, pairs, Look.OUTPUTS)
        return True

    def _is_chaotic(self, batch: Batch) -> bool:
        """Whether rounding throws the source's last layer about. A saturated output hides that from the noise."""
        with suppress(*CANNOT_RUN):
            actual = self._target.start(batch, Look.INSIDE)()

            def inner(seed: int) -> dict[tuple[str, str], Array]:
                expected = self._oracle.start(replace(batch, nudge=seed), Look.INSIDE)()
                pairs = self._probes.pairs(expected, actual, Look.INSIDE)
                return {pair.key: pair.expected for pair in pairs if not pair.output and pair.expected is not None}

            still, moved = inner(0), inner(TARGET_SEEDS[0])
            for key in [key for key in still if key in moved][-1:]:
                # Randomness excuses nothing.
                return relative_error(still[key], moved[key]) > _CHAOS and np.array_equal(still[key], inner(0)[key])
        return False

    def _paired(self, answered: Answered[Expected], target: Side[Actual], actual: Actual, look: Look) -> list[Pair]:
        """With the noise of those pairs that need it."""
        batch = answered.batch

        def pairs(expected: Expected, actual: Actual, look: Look) -> list[Pair]:
            return [_without_padding(pair, batch.padding) for pair in self._probes.pairs(expected, actual, look)]

        found = pairs(answered.expected, actual, look)
        in_doubt_inside = any(not pair.output and judge(pair, self.tolerance).may_be_noise for pair in found)
        again = look if in_doubt_inside else Look.OUTPUTS

        def rerun_target(seed: int) -> dict[tuple[str, str], Array | None]:
            moved = target.start(replace(batch, nudge=seed), again)()
            return {pair.key: pair.actual for pair in pairs(answered.expected, moved, again)}

        def rerun_source(seed: int) -> dict[tuple[str, str], Array | None]:
            moved = self._oracle.start(replace(batch, nudge=seed), again)()
            return {pair.key: pair.expected for pair in pairs(moved, actual, again)}

        return with_noise(found, self.tolerance, rerun_target, rerun_source if self._oracle.is_live else None)

    def _judge(self, answered: Answered[Expected], pairs: list[Pair], look: Look) -> None:
        failure_before, batch = self.tally.first_failure, answered.batch
        if look is Look.OUTPUTS and not failure_before and not agree(pairs, self.tolerance):
            look = Look.INSIDE
            answered = Answered(batch, self._oracle.start(batch, look)())
            inside = self._probes.pairs(answered.expected, self._target.start(batch, look)(), look)
            # The run that failed stands, even if a second one would pass.
            decided = {pair.key for pair in pairs}
            pairs = [replace(pair, advisory=True) for pair in inside if pair.key not in decided] + pairs
        self.tally.add(batch.case, pairs, batch.samples)
        if look is Look.INSIDE and self.tally.first_failure is not failure_before:
            self.kept = [answered]
        elif not failure_before and len(self.kept) < _KEPT_BATCHES and batch.case not in self.derived:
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

    def retry(self, target: Side[Actual], look: Look = Look.INSIDE) -> Report:
        """Judge a variant of the target on the batches that were kept, up to its first failure."""
        # By whole tensors, which takes no further runs, unless the proof's own failure was finer than that.
        failure = self.tally.first_failure
        is_fine = failure is not None and failure.error <= self.tolerance
        tally = Tally(self.tolerance if is_fine else max(float(self.tolerance), self._largest_excused()))
        for answered in self.kept:
            actual = target.start(answered.batch, look)()
            if is_fine:
                pairs = self._paired(answered, target, actual, look)
            else:
                pairs = self._probes.pairs(answered.expected, actual, look)
            if not tally.add(answered.batch.case, pairs):
                break
        return tally.report()

    def _largest_excused(self) -> float:
        errors = [probe.badness for probe in self.tally.report().probes if probe.passed and probe.noise_ratio]
        return 2 * max(errors, default=0.0)


def _is_void(pair: Pair) -> bool:
    """The source overflowed, or found nothing."""
    return pair.expected is not None and (not pair.expected.size or not (pair.expected.real < np.inf).all())


def _without_padding(pair: Pair, padding: Array | None) -> Pair:
    expected, actual = pair.expected, pair.actual
    if padding is None or expected is None or actual is None:
        return pair
    if expected.shape != actual.shape or expected.shape[:2] != padding.shape:
        return pair
    hidden = padding.reshape(padding.shape + (1,) * (expected.ndim - 2))
    return replace(pair, expected=np.where(hidden, 0, expected), actual=np.where(hidden, 0, actual))


def _another(values: Array) -> Array:
    return values * 0.5 + 0.25 if values.dtype.kind == "f" else np.roll(values, 1)
