"""The one driver: every command proves its result by calling `prove`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder
from porter.declare.inputs.derived import Variants, is_blank
from porter.proof.comparison import Comparison, Look, Side
from porter.proof.prefetch import Prefetched
from porter.running.calling import CANNOT_RUN
from porter.support import progress
from porter.support.arrays import Array, listed, sample_count
from porter.support.errors import PorterError
from porter.verdict.measure import relative_error
from porter.verdict.noise import ByPair, with_noise
from porter.verdict.pair import Failure, Pair
from porter.verdict.report import Report
from porter.verdict.standard import IN_16_BITS, Standard, WithinTolerance
from porter.verdict.tally import Tally

Compared = TypeVar("Compared", bound=Comparison[Any, Any])
Studied = TypeVar("Studied", bound=Comparison[Any, Any], covariant=True)
Result = TypeVar("Result")

# Enough for an odd and an even size, without holding a data set's activations.
_KEPT_BATCHES = 2
_BLANK = (
    "the inputs are constant or grey, which hides transposed kernels and exchanged channels. "
    "Give varied inputs, such as colour photographs."
)
_BOTH_SAMPLE = (
    "both models give other values on each run, and one seed does not make them draw the same numbers. "
    "Put both in inference mode, or pass the random numbers in as an input."
)


@contextmanager
def prove(comparison: Compared, standard: Standard, *, only_given_inputs: bool = False) -> Iterator["Proof[Compared]"]:
    """Run both sides, and give the finished proof. Within this context, the models stay as they were proven."""

    def attempt() -> Proof[Compared]:
        proof = Proof(comparison, standard, only_given_inputs=only_given_inputs)
        proof.run()
        return proof

    sides = {"source": comparison.oracle, "target": comparison.target}
    with in_float32(sides, attempt) as (proof, widened):
        retried = _in_float64(sides, attempt) if proof.is_lost_in_rounding else None
        proof = retried or proof
        proof.conclude(widened)
        if retried:
            proof.tally.notes.append("Compared in float64, since float32 rounding moves the outputs by over 0.1%.")
        yield proof


@contextmanager
def in_float32(sides: Mapping[str, Side[Any]], work: Callable[[], Result]) -> Iterator[tuple[Result, list[str]]]:
    """Do the work with 16-bit models widened, since their rounding is as large as a fault. Name those that were."""
    with ExitStack() as widening:
        is_widened = {role: widening.enter_context(side.widened(32)) for role, side in sides.items()}
        try:
            result = work()
        except PorterError:
            # A model that casts to 16 bits in its own code does not run widened.
            if not any(ask() for ask in is_widened.values()):
                raise
        else:
            yield result, [role for role, ask in is_widened.items() if ask()]
            return
    yield work(), []


def _in_float64(sides: Mapping[str, Side[Any]], attempt: Callable[[], "Proof[Compared]"]) -> "Proof[Compared] | None":
    """Try again without the rounding that could hide a fault. Only a pass that needs no noise to excuse it counts."""
    progress.say("Running both sides in float64")
    with suppress(PorterError), ExitStack() as widening:
        is_widened = [widening.enter_context(side.widened(64)) for side in sides.values()]
        if any(ask() for ask in is_widened):
            proof = attempt()
            if proof.tally.is_passing and not any(result.noise_ratio for result in proof.tally.results):
                return proof
    return None


@dataclass(frozen=True)
class Answered:
    """A batch, and what the oracle gave for it."""

    batch: Batch
    expected: Any


class Proof(Generic[Studied]):
    """One pass of a comparison over its inputs. Everything that it finds goes to its tally."""

    def __init__(self, comparison: Studied, standard: Standard, *, only_given_inputs: bool) -> None:
        self.comparison = comparison
        self.standard = standard
        self.tally = Tally(standard)
        #: For experiments: the batch with the earliest failure, or else the first few.
        self.kept: list[Answered] = []
        #: The names of the derived inputs that were judged.
        self.derived: list[str] = []
        #: The derived inputs on which only the source runs, each with the target's error.
        self.rejected_by_target: dict[str, str] = {}
        self._skipped: list[str] = []
        self._failing_outputs: list[Pair] = []
        self._oracle = comparison.oracle
        self._thread = ThreadPoolExecutor(1)
        self._target = Prefetched(comparison.target, self._thread)
        self._derived_early: dict[Batch, list[Variants]] = {}
        self._are_both_live = self._oracle.is_live and self._target.is_live
        self._may_derive = self._are_both_live and not only_given_inputs

    def run(self) -> None:
        try:
            batches = self._oracle.batches()
            if self._oracle.is_starting and self.comparison.may_run_ahead:
                first_batches = list(itertools.islice(batches, _KEPT_BATCHES))
                batches = itertools.chain(first_batches, batches)
                self._plan_ahead(first_batches)
            self._oracle.get_ready()
            self._run_batches(batches)
        except PorterError:
            self._thread.shutdown(cancel_futures=True)
            raise
        except BaseException:
            # After Ctrl-C or a bug, nothing will use the worker again, so there is no need to wait for it.
            self._thread.shutdown(wait=False, cancel_futures=True)
            raise
        self._thread.shutdown(cancel_futures=True)

    def _plan_ahead(self, given: list[Batch]) -> None:
        """While the oracle starts, have the target make the runs that nearly every proof needs."""
        self._target.plan((batch, self._look_at(number)) for number, batch in enumerate(given, 1))
        derived = []
        if given and self._may_derive:
            self._derived_early[given[0]] = list(self.comparison.derived(given[0]))
            derived = [variants[0] for variants in self._derived_early[given[0]] if variants]
        self._target.plan((batch, Look.OUTPUTS) for batch in derived)
        self.comparison.plan_ahead(given, self._thread)
        seeds = self.standard.noise_seeds()
        self._target.plan((replace(batch, nudge=seed), Look.OUTPUTS) for batch in given + derived for seed in seeds)

    def _look_at(self, number: int) -> Look:
        return Look.INSIDE if number == 1 or self.comparison.always_inside else Look.OUTPUTS

    def _run_batches(self, batches: Iterator[Batch]) -> None:
        varied = self._run_given(batches)
        if self._may_derive and not self.tally.first_failure and not self.tally.is_in_doubt:
            varied = varied or self._run_derived(self.comparison.varied(self.kept[0].batch))
            origin = varied or self.kept[0].batch
            self._run_derived(self._derived_early.get(origin) or self.comparison.derived(origin))
        if not varied:
            self.tally.doubt(_BLANK)
        if not self.tally.outputs_depend_on_input and not self.tally.first_failure and self._target.is_live:
            self._try_another_input()

    def _run_given(self, batches: Iterator[Batch]) -> Batch | None:
        """Judge every given batch, and give the first that is not constant or grey."""
        varied = None
        for number, batch in enumerate(batches, 1):
            progress.say(f"Running both sides: {batch.case}", f"batch {number}" if batch.samples else "")
            look = self._look_at(number)
            oracle_run, target_run = self._oracle.start(batch, look), self._target.start(batch, look)
            answered, actual = Answered(batch, oracle_run()), target_run()
            self._tally(answered, actual, self._measured(answered, self._target, actual, look), look)
            if varied is None and not is_blank(batch):
                varied = batch
        if not self.kept:
            raise PorterError("there are no inputs to compare the models on. Give at least one sample.")
        return varied

    def _run_derived(self, groups: Iterable[Variants]) -> Batch | None:
        """Judge one variant of each group, up to the first failure. Give the first batch that was judged."""
        first = None
        for variants in groups:
            if self.tally.first_failure:
                break
            judged = self._run_variants(variants)
            first = first or judged
        return first

    def _run_variants(self, variants: Variants) -> Batch | None:
        """Judge the first variant that can be judged, and give it. If none can, record why."""
        reasons, target_errors = [], []
        for batch in variants:
            progress.say("Running both sides on derived inputs", batch.case)
            answered, actual, target_error = self._run_both(batch)
            if answered is None:
                reasons.append("the source rejects it")
            elif target_error is not None:
                target_errors.append((batch.case, target_error))
            elif reason := self._tally_derived(answered, actual):
                reasons.append(reason)
            else:
                self.rejected_by_target.update(rejected for rejected in target_errors[:1] if rejected[0] != batch.case)
                return batch
        if target_errors:
            self.rejected_by_target.update(target_errors[:1])
        elif reasons:
            self._skipped.append(f"{variants[0].case} ({reasons[0]})")
        return None

    def _run_both(self, batch: Batch) -> tuple[Answered | None, Any, str | None]:
        """Give the oracle's answer if it has one, and either the target's outputs or its error."""
        actual, target_error = None, None
        try:
            oracle_run = self._oracle.start(batch, Look.OUTPUTS)
            try:
                actual = self._target.start(batch, Look.OUTPUTS)()
            except CANNOT_RUN as error:
                target_error = str(error)
            return Answered(batch, oracle_run()), actual, target_error
        except CANNOT_RUN:
            return None, None, None

    def _tally_derived(self, answered: Answered, actual: Any) -> str | None:
        """Judge a derived batch, or else say why it shows nothing."""
        pairs = self._measured(answered, self._target, actual, Look.OUTPUTS, is_derived=True)
        if any(map(_is_void, pairs)):
            return "the source overflows or gives nothing"
        if any(self.standard.judge(pair).failure is Failure.INCONCLUSIVE for pair in pairs):
            return "rounding would hide a fault"
        if not self.standard.agree(pairs) and self._is_source_unstable(answered.batch):
            return "the source is numerically unstable on it"
        self.derived.append(answered.batch.case)
        self._tally(answered, actual, pairs, Look.OUTPUTS)
        return None

    def _is_source_unstable(self, batch: Batch) -> bool:
        """Whether a nudge moves the source's last inner probe far. A saturated output hides that from the noise."""
        with suppress(*CANNOT_RUN):
            actual = self._target.start(batch, Look.INSIDE)()

            def inner(seed: int) -> dict[tuple[str, str], Array]:
                expected = self._oracle.start(replace(batch, nudge=seed), Look.INSIDE)()
                pairs = self.comparison.pairs(expected, actual, Look.INSIDE)
                return {pair.key: pair.expected for pair in pairs if not pair.output and pair.expected is not None}

            still, moved = inner(0), inner(1)
            shared = [key for key in still if key in moved]
            if shared and relative_error(still[shared[-1]], moved[shared[-1]]) > self.standard.unstable:
                # A value that also moves without a nudge is random, which excuses nothing.
                again = inner(0).get(shared[-1])
                return again is not None and np.array_equal(still[shared[-1]], again)
        return False

    def _pairs(self, batch: Batch, expected: Any, actual: Any, look: Look) -> list[Pair]:
        return [_without_padding(pair, batch.padding) for pair in self.comparison.pairs(expected, actual, look)]

    def _measured(
        self, answered: Answered, target: Side[Any], actual: Any, look: Look, *, is_derived: bool = False
    ) -> list[Pair]:
        """Pair the two runs, and measure the noise and the rounding of the pairs that need it."""
        batch = answered.batch
        pairs = self._pairs(batch, answered.expected, actual, look)
        is_in_doubt_inside = any(not pair.output and self._is_above_noise(pair) for pair in pairs)
        look_again = look if is_in_doubt_inside else Look.OUTPUTS

        def rerun_target(seed: int) -> ByPair | None:
            moved = _if_it_runs(target, replace(batch, nudge=seed), look_again)
            if moved is None:
                return None
            return {pair.key: pair.actual for pair in self._pairs(batch, answered.expected, moved, look_again)}

        def rerun_source(seed: int) -> ByPair | None:
            moved = _if_it_runs(self._oracle, replace(batch, nudge=seed), look_again)
            if moved is None:
                return None
            return {pair.key: pair.expected for pair in self._pairs(batch, moved, actual, look_again)}

        pairs = with_noise(
            pairs,
            self.standard,
            source=rerun_source if self._oracle.is_live else None,
            target=rerun_target if target.is_live else None,
        )
        return self._with_rounding_of_sums(pairs, batch, is_derived=is_derived)

    def _is_above_noise(self, pair: Pair) -> bool:
        return self.standard.judge(pair).failure is Failure.ABOVE_NOISE

    def _with_rounding_of_sums(self, pairs: list[Pair], batch: Batch, *, is_derived: bool) -> list[Pair]:
        """A nudge leaves the rounding of a long sum as it is, so the noise does not show it."""
        slight = self.standard.most_excused
        if not any(pair.output and pair.error <= slight and self._is_above_noise(pair) for pair in pairs):
            return pairs
        try:
            terms = self._oracle.longest_sum(batch)
        except CANNOT_RUN:
            return pairs
        # Derived inputs have flat regions, whose equal terms all round the same way.
        rounding = self.standard.rounding_of_sum(terms, are_equal=is_derived)
        return [replace(pair, rounding=rounding) if pair.output else pair for pair in pairs]

    def _tally(self, answered: Answered, actual: Any, pairs: list[Pair], look: Look) -> None:
        failure_before, batch = self.tally.first_failure, answered.batch
        if look is Look.OUTPUTS and not failure_before and not self.standard.agree(pairs):
            look = Look.INSIDE
            answered = Answered(batch, self._oracle.start(batch, look)())
            actual = self._target.start(batch, look)()
            # The run that failed stands, even if this second one would pass. The inner probes only locate the fault.
            decided = {pair.key for pair in pairs}
            inside = self.comparison.pairs(answered.expected, actual, look)
            pairs = [replace(pair, advisory=True) for pair in inside if pair.key not in decided] + pairs
        self.tally.add(batch.case, pairs, batch.samples)
        is_earliest_failure = look is Look.INSIDE and self.tally.first_failure is not failure_before
        if is_earliest_failure or not self.kept:
            self.comparison.keep(answered.expected, actual)
        if is_earliest_failure:
            self.kept = [answered]
            self._failing_outputs = [pair for pair in pairs if pair.output and not pair.advisory]
        elif not failure_before and len(self.kept) < _KEPT_BATCHES and batch.case not in self.derived:
            self.kept.append(answered)

    def _try_another_input(self) -> None:
        """One sample cannot show that the outputs depend on it. Several of one shape must show that themselves."""
        first = self.kept[0]
        shapes = [[values.shape for values in listed(answered.batch.inputs)] for answered in self.kept]
        if shapes[0] in shapes[1:] or sample_count(first.batch.inputs) != 1:
            return
        actual = _if_it_runs(self._target, first.batch.changed(_another), Look.OUTPUTS)
        if actual is not None:
            pairs = self.comparison.pairs(first.expected, actual, Look.OUTPUTS)
            self.tally.observe([pair for pair in pairs if pair.output])

    @property
    def is_lost_in_rounding(self) -> bool:
        """Whether no probe differs, but rounding moves some too far to judge them."""
        return not self.tally.first_failure and any(not result.passed for result in self.tally.results)

    def conclude(self, widened: Sequence[str]) -> None:
        """Make the checks that follow the last batch. `widened` names the sides that ran widened to float32."""
        if self.tally.first_failure:
            if widened and self.standard.could_be_16_bit_rounding(self._failing_outputs):
                self.tally.doubt_failures(f"one of the models could not be widened. {IN_16_BITS}")
            elif self._differ_by_sampling():
                self.tally.doubt_failures(_BOTH_SAMPLE)
        self.comparison.check(self)
        if self.rejected_by_target:
            self.tally.notes.append(f"Only the source runs on {'; '.join(self.rejected_by_target)}.")
        self.tally.notes += self._oracle.notes
        if widened:
            self.tally.notes.append(f"The {' and the '.join(widened)} ran widened from 16 bits to float32.")

    def _differ_by_sampling(self) -> bool:
        """Whether both sides draw random numbers, and nothing shows that they differ in anything else."""
        batch = self.kept[0].batch
        if not self._are_both_live or batch.order is not CallOrder.FIRST:
            return False
        runs = []
        for order in (CallOrder.FIRST, CallOrder.REDRAWN):
            expected = _if_it_runs(self._oracle, replace(batch, order=order), Look.OUTPUTS)
            actual = _if_it_runs(self._target, replace(batch, order=order), Look.OUTPUTS)
            if expected is None or actual is None:
                return False
            runs.append(self.comparison.pairs(expected, actual, Look.OUTPUTS))
        both = list(zip(*runs, strict=False))
        source_samples = any(self._moves(first.expected, second.expected) for first, second in both)
        target_samples = any(self._moves(first.actual, second.actual) for first, second in both)
        return source_samples and target_samples and not self.comparison.differs_apart_from_sampling(batch)

    def _moves(self, first: Array | None, second: Array | None) -> bool:
        if first is None or second is None or np.array_equal(first, second, equal_nan=True):
            return False
        return relative_error(first, second) > self.standard.same_values

    def report(self) -> Report:
        """The tally's verdict, with what was tried and what was not covered."""
        report = self.tally.report()
        failing_case = next((probe.case for probe in report.probes if not probe.passed), None)
        probes = [probe for probe in report.probes if probe.case == failing_case or probe.case not in self.derived]
        report = replace(
            report, probes=probes, oracle=self._oracle.description, derived=self.derived, skipped=self._skipped
        )
        if note := report.derived_input_note:
            report.notes.insert(0, note)
        return self.comparison.described(report)

    def retry(self, target: Side[Any], look: Look = Look.INSIDE) -> Report:
        """Judge a variant of the target on the batches that were kept, up to its first failure."""
        # Whole tensors take no further runs to judge, so they serve unless the proof's own failure was finer.
        failure = self.tally.first_failure
        is_fine = failure is not None and failure.error <= self.standard.tolerance
        excused = [result.badness for result in self.tally.results if result.passed and result.noise_ratio]
        by_whole_tensors = WithinTolerance(max(self.standard.tolerance, 2 * max(excused, default=0.0)))
        tally = Tally(self.standard if is_fine else by_whole_tensors)
        for answered in self.kept:
            actual = target.start(answered.batch, look)()
            if is_fine:
                pairs = self._measured(answered, target, actual, look)
            else:
                pairs = self.comparison.pairs(answered.expected, actual, look)
            if not tally.add(answered.batch.case, pairs):
                break
        return tally.report()


def _if_it_runs(side: Side[Result], batch: Batch, look: Look) -> Result | None:
    try:
        return side.start(batch, look)()
    except CANNOT_RUN:
        return None


def _is_void(pair: Pair) -> bool:
    """Whether the source overflowed, or gave an empty result."""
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
