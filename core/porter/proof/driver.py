"""The one driver: every command proves its result by calling `prove`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder
from porter.proof import padding
from porter.proof.comparison import Comparison, Look, Side
from porter.proof.hunt.blank import is_blank
from porter.proof.hunt.lead import Lead
from porter.proof.hunt.search import Hunt
from porter.proof.judge import Answered, Judge, Judged, if_it_runs, stepped_aside
from porter.proof.lossy import measuring
from porter.proof.narrow import NarrowCheck, WideRun
from porter.proof.prefetch import Prefetched
from porter.running.calling import CANNOT_RUN, RunFailed, is_gpu_out_of_memory
from porter.running.rounding import Precision
from porter.support import progress
from porter.support.arrays import Array, listed, sample_count
from porter.support.errors import PorterError
from porter.verdict.measure import is_softmax, log_probabilities, relative_error
from porter.verdict.pair import Failure, Pair
from porter.verdict.report import Cause, Report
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
_ROUNDING_HIDES = "rounding would hide a fault"
_ONLY_TIES = (
    "the models list different rows among scores that tie, on every input that was tried. "
    "Give inputs on which the scores differ."
)
# This many small steps move a value by a ten-thousandth of the input's spread.
_FAR_ENOUGH = 4
_BOTH_SAMPLE = (
    "both models give other values on each run, and one seed does not make them draw the same numbers. "
    "Put both in inference mode, or pass the random numbers in as an input."
)


@contextmanager
def prove(comparison: Compared, standard: Standard, *, budget: float = 1) -> Iterator["Proof[Compared]"]:
    """Run both sides, and give the finished proof. Within this context, the models stay as they were proven.

    `budget` multiplies the work that the hunt may do. With 0, only the given inputs are tried.
    """

    def attempt() -> Proof[Compared]:
        proof = Proof(comparison, standard, budget=budget)
        proof.run()
        return proof

    sides = {"source": comparison.oracle, "target": comparison.target}
    with in_float32(sides, attempt) as (first, widened):
        retried = _in_float64(sides, attempt) if first.is_lost_in_rounding else None
        proof = retried or first
        proof.conclude(widened)
        if retried:
            proof.tally.notes.append("Compared in float64, since float32 rounding moves the outputs by over 0.1%.")
        if not proof.tally.is_passing or not ("target" in widened or comparison.precision):
            yield proof
            return
    proof.run_as_it_is(widened)
    with in_float32(sides, lambda: None):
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


class Proof(Generic[Studied]):
    """One pass of a comparison over its inputs. Everything that it finds goes to its tally."""

    def __init__(self, comparison: Studied, standard: Standard, *, budget: float) -> None:
        self.comparison = comparison
        self.standard = standard
        self.tally = Tally(standard)
        #: For experiments: the batch with the earliest failure, or else the first few.
        self.kept: list[Answered] = []
        #: Whether that batch is small enough for a trace of every layer.
        self.can_look_inside = True
        #: The derived inputs that were judged.
        self.derived_batches: list[Batch] = []
        #: None until it starts, and where no inputs may be derived.
        self.hunt: Hunt | None = None
        #: For each topic, the first input on which only the source runs.
        self._rejected_by_target: dict[str, str] = {}
        self._skipped: list[str] = []
        self.failing_outputs: list[Pair] = []
        self._excuses: list[Judged] = []
        self._wide_runs: list[WideRun] = []
        self._oracle = comparison.oracle
        self._judge = Judge(comparison, standard)
        self._thread = ThreadPoolExecutor(1)
        self._target = Prefetched(comparison.target, self._thread)
        self._are_both_live = self._oracle.is_live and self._target.is_live
        self._budget = budget if self._are_both_live else 0
        self._derived_look = Look.INSIDE if comparison.judges_inside else Look.OUTPUTS

    @property
    def derived(self) -> list[str]:
        return [batch.case for batch in self.derived_batches]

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
        if given and self._budget and not is_blank(given[0]):
            self.hunt = Hunt(self.comparison, self._target, given[0], self._budget)
        derived = [lead.variants[0] for lead in self.hunt.first_leads] if self.hunt else []
        self._target.plan((batch, self._look_at(number)) for number, batch in enumerate(given, 1))
        self._target.plan((batch, Look.OUTPUTS) for batch in derived)
        self.comparison.plan_ahead(given, self._thread)
        # Most outputs are settled by their first nudge.
        seeds = self.standard.noise_seeds()[:1]
        self._target.plan((replace(batch, nudge=seed), Look.OUTPUTS) for batch in given for seed in seeds)

    def _look_at(self, number: int) -> Look:
        return Look.INSIDE if number == 1 or self.comparison.always_inside else self._derived_look

    def _run_batches(self, batches: Iterator[Batch]) -> None:
        varied = self._run_given(batches)
        if not self.tally.first_failure:
            self._follow(self.comparison.required_leads(varied or self.kept[0].batch))
        if self._budget and not self.tally.is_refuted and not self.tally.is_in_doubt:
            if varied is None:
                others = [Lead("varied values", [batch]) for batch in self.comparison.varied(self.kept[0].batch)]
                self._follow(others)
                varied = next((lead.judged for lead in others if lead.judged), None)
            if not self.tally.is_refuted:
                self.hunt = self.hunt or Hunt(self.comparison, self._target, varied or self.kept[0].batch, self._budget)
                self._follow(self.hunt.leads())
        if not varied:
            self.tally.doubt(_BLANK)
        if not self.tally.outputs_depend_on_input and not self.tally.first_failure:
            self._try_another_input()

    def _run_given(self, batches: Iterator[Batch]) -> Batch | None:
        """Judge every given batch, and give the first that is not constant or grey."""
        varied = None
        for number, batch in enumerate(batches, 1):
            progress.say(f"Running both sides: {batch.case}", f"batch {number}" if batch.samples else "")
            look = self._look_at(number)
            oracle_run, target_run = self._oracle.start(batch, look), self._target.start(batch, look)
            answered, actual = Answered(batch, oracle_run()), target_run()
            self._tally(answered, actual, self._judge.judged(answered, self._target, actual, look), look)
            if number == 1:
                self._wide_runs.append(WideRun(answered, actual))
            if varied is None and not is_blank(batch):
                varied = batch
        if not self.kept:
            raise PorterError("there are no inputs to compare the models on. Give at least one sample.")
        return varied

    def _follow(self, leads: Iterable[Lead]) -> None:
        for lead in leads:
            self._run_variants(lead)
            if self.tally.is_refuted:
                return

    def _run_variants(self, lead: Lead) -> None:
        """Judge the first variant that can be judged. If none can, record why."""
        reasons, refused = [], []
        for batch in lead.variants:
            progress.say("Running both sides on derived inputs", batch.case)
            answered, actual, error = self._run_both(batch)
            if answered is None:
                lead.rejected_by_source.append(batch)
            elif error is None:
                if not (reason := self._tally_derived(lead, answered, actual)):
                    break
                reasons.append(reason)
            elif is_gpu_out_of_memory(error):
                reasons.append("the GPU runs out of memory")
            elif batch not in lead.untrained and (lead.is_required or self._target.declares(batch)):
                self._refute_for_failing(batch, error, is_declared=not lead.is_required)
                return
            else:
                refused.append(batch.case)
        if lead.rejected_by_source and not lead.is_guess:
            reasons.append("the source rejects it")
        if refused and (lead.judged is None or refused[-1] != lead.judged.case):
            self._rejected_by_target.setdefault(lead.topic, refused[0 if lead.judged is None else -1])
        elif reasons and lead.judged is None:
            self._skipped.append(f"{lead.variants[0].case} ({reasons[0]})")

    def _refute_for_failing(self, batch: Batch, error: PorterError, *, is_declared: bool) -> None:
        shapes = ", ".join(str(values.shape) for values in listed(batch.inputs))
        promise = f" The target declares that it takes the shape {shapes}." if is_declared else ""
        message = f"only the source runs on {batch.case}.{promise}\n{error}"
        self.tally.refute(Cause("does-not-run", message), error.at if isinstance(error, RunFailed) else None)

    def _run_both(self, batch: Batch) -> tuple[Answered | None, Any, PorterError | None]:
        """Give the oracle's answer if it has one, and either the target's outputs or its error."""
        actual, target_error = None, None
        try:
            oracle_run = self._oracle.start(batch, self._derived_look)
            try:
                actual = self._target.start(batch, self._derived_look)()
            except CANNOT_RUN as error:
                target_error = error
            return Answered(batch, oracle_run()), actual, target_error
        except CANNOT_RUN:
            return None, None, None

    def _judge_derived(self, lead: Lead, batch: Batch) -> tuple[Answered, Any, Judged] | None:
        answered, actual, error = self._run_both(batch)
        if answered is None or error is not None:
            return None
        positions = lead.positions.get(batch, 0)
        return (
            answered,
            actual,
            self._judge.judged(answered, self._target, actual, self._derived_look, positions=positions),
        )

    def _agree_on(self, lead: Lead, batch: Batch) -> bool:
        tried = self._judge_derived(lead, batch)
        return tried is not None and self.standard.agree(tried[2].pairs)

    def _tally_derived(self, lead: Lead, answered: Answered, actual: Any) -> str | None:
        """Judge a derived batch, or else say why it shows nothing."""
        positions = lead.positions.get(answered.batch, 0)
        judged = self._judge.judged(answered, self._target, actual, self._derived_look, positions=positions)
        if reason := self._why_unfit(judged):
            return reason
        if not self.standard.agree(judged.pairs):
            answered, actual, judged = self._simplest_failure(lead, answered) or (answered, actual, judged)
            if self._judge.could_be_drift(answered.batch, self._target, judged.pairs):
                return _ROUNDING_HIDES
            if reason := self._why_no_fault(lead, answered, actual):
                return reason
        lead.judged = answered.batch
        self.derived_batches.append(answered.batch)
        if lead.is_telling:
            self._wide_runs.append(WideRun(answered, actual))
        self._tally(answered, actual, judged, self._derived_look, is_too_large=answered.batch in lead.too_large)
        return None

    def _why_unfit(self, judged: Judged) -> str | None:
        if any(map(_is_void, judged.pairs)):
            return "the source overflows or gives nothing"
        if any(self.standard.judge(pair).failure is Failure.INCONCLUSIVE for pair in judged.pairs):
            return _ROUNDING_HIDES
        return None

    def _simplest_failure(self, lead: Lead, failing: Answered) -> tuple[Answered, Any, Judged] | None:
        for batch in itertools.takewhile(lambda batch: batch is not failing.batch, lead.simpler):
            tried = self._judge_derived(lead, batch)
            if tried and not self._why_unfit(tried[2]) and not self.standard.agree(tried[2].pairs):
                return tried
        return None

    def _why_no_fault(self, lead: Lead, answered: Answered, actual: Any) -> str | None:
        """Why a difference on a derived batch says nothing about real inputs, if that is so."""
        batch = answered.batch
        masks = self._judge.masks(answered, self._target, actual)
        if lead.pads_left and not masks.hides_on_left(self.comparison.with_samples_first(batch)):
            return "the source's mask does not hide it"
        if lead.control and not self._agree_on(lead, lead.control):
            return "the two layers do not scale alike"
        # With enough values, one falls so near a threshold that the two models round it to different sides.
        if (nearby := stepped_aside(batch, _FAR_ENOUGH, keeps_whole=True)) and self._agree_on(lead, nearby):
            return "rounding tips a choice on it"
        if batch not in lead.too_large and self._judge.is_source_unstable(batch, self._target):
            return "the source is numerically unstable on it"
        return None if batch in lead.too_large else self.comparison.why_unreal(batch)

    def _tally(
        self, answered: Answered, actual: Any, judged: Judged, look: Look, *, is_too_large: bool = False
    ) -> None:
        failure_before, batch, pairs = self.tally.first_failure, answered.batch, judged.pairs
        if self.standard.agree(pairs):
            self._excuses.append(replace(judged, pairs=[]))
        if not failure_before and not self.standard.agree(pairs):
            self.can_look_inside = not is_too_large
            if judged.hides_padding and (plain := self._failure_without_padding(batch, look)):
                answered, actual, pairs = plain[0], plain[1], plain[2].pairs
            if self.can_look_inside and look is Look.OUTPUTS:
                answered = Answered(answered.batch, self._oracle.start(answered.batch, Look.INSIDE)())
                actual = self._target.start(answered.batch, Look.INSIDE)()
                # The run that failed stands, even if this one would pass. The inner probes only locate the fault.
                decided = {pair.key for pair in pairs}
                inside = self.comparison.pairs(answered.expected, actual, Look.INSIDE)
                pairs = [replace(pair, advisory=True) for pair in inside if pair.key not in decided] + pairs
            look = Look.INSIDE
        self.tally.add(batch.case, pairs, batch.samples)
        is_earliest_failure = look is Look.INSIDE and self.tally.first_failure is not failure_before
        if is_earliest_failure or not self.kept:
            self.comparison.keep(answered.expected, actual)
        if is_earliest_failure:
            self.kept = [answered]
            self.failing_outputs = [pair for pair in pairs if pair.output and not pair.advisory]
        elif not failure_before and len(self.kept) < _KEPT_BATCHES and batch.case not in self.derived:
            self.kept.append(answered)

    def _failure_without_padding(self, batch: Batch, look: Look) -> tuple[Answered, Any, Judged] | None:
        """The harmless differences under a mask would mislead the search for a cause, so prefer a batch without any."""
        plain = self.comparison.as_given(padding.without_padding(self.comparison.with_samples_first(batch)), batch)
        if plain is None or not self._are_both_live:
            return None
        expected, actual = (if_it_runs(side, plain, look) for side in (self._oracle, self._target))
        if expected is None or actual is None:
            return None
        answered = Answered(plain, expected)
        judged = self._judge.judged(answered, self._target, actual, look, positions=0)
        return None if self.standard.agree(judged.pairs) else (answered, actual, judged)

    def _try_another_input(self) -> None:
        """One sample cannot show that the outputs depend on it. Several of one shape must show that themselves."""
        first = self.kept[0]
        shapes = [[values.shape for values in listed(answered.batch.inputs)] for answered in self.kept]
        if shapes[0] in shapes[1:] or sample_count(first.batch.inputs) != 1:
            return
        other = first.batch.changed(_another)
        if self._target.is_live:
            actual = if_it_runs(self._target, other, Look.OUTPUTS)
            pairs = [] if actual is None else self.comparison.pairs(first.expected, actual, Look.OUTPUTS)
        else:
            # A recording has agreed with the source, so it is enough that the source's outputs depend on the input.
            expected, recorded = (
                if_it_runs(self._oracle, other, Look.OUTPUTS),
                self._target.start(first.batch, Look.OUTPUTS)(),
            )
            if expected is None:
                return
            given, pairs = (self.comparison.pairs(run, recorded, Look.OUTPUTS) for run in (first.expected, expected))
            self.tally.observe(list(map(_as_the_source_has_it, given)), afresh=True)
            pairs = list(map(_as_the_source_has_it, pairs))
        self.tally.observe([pair for pair in pairs if pair.output])

    @property
    def is_lost_in_rounding(self) -> bool:
        """Whether no probe differs, but rounding moves some too far to judge them."""
        return not self.tally.first_failure and any(not result.passed for result in self.tally.results)

    def conclude(self, widened: Sequence[str]) -> None:
        """Make the checks that follow the last batch. `widened` names the sides that ran widened to float32."""
        if self.tally.first_failure:
            if widened and self.standard.could_be_16_bit_rounding(self.failing_outputs):
                self.tally.doubt_failures(f"one of the models could not be widened. {IN_16_BITS}")
            elif self._differ_by_sampling():
                self.tally.doubt_failures(_BOTH_SAMPLE)
        self.comparison.check(self)
        if self.hunt and (doubt := self.hunt.doubt()):
            self.tally.doubt(doubt)
        if self._excuses and all(judged.has_gaps for judged in self._excuses):
            self.tally.doubt(_ONLY_TIES)
        if any(judged.hides_padding for judged in self._excuses):
            self.tally.notes.append("The positions that the mask hides differ, and were not compared.")
        if any(judged.has_ties for judged in self._excuses):
            self.tally.notes.append("Rows whose scores tie come in another order, which does not count.")
        if self._rejected_by_target:
            self.tally.notes.append(f"Only the source runs on {'; '.join(self._rejected_by_target.values())}.")
        if (allowed := self._judge.kernel_rounding) > self.standard.tolerance:
            self.tally.notes.append(
                f"One runtime rounds further than float32 must, so errors up to {allowed:.1e} pass."
            )
        self.tally.notes += self._oracle.notes
        if widened and not self.comparison.precision:
            self.tally.notes.append(f"The {' and the '.join(widened)} ran widened from 16 bits to float32.")

    def run_as_it_is(self, widened: Sequence[str]) -> None:
        """Call this outside the widening, once the widened models have agreed."""
        progress.say("Running the target as it is")
        precision = self.comparison.precision
        # A quantized model is only meant for inputs like those that it was calibrated on, and derived ones are not.
        if "target" in widened and precision is not Precision.QUANTIZED:
            check = NarrowCheck(self.comparison, self._judge, self.standard, is_source_narrow="source" in widened)
            check.report_to(self.tally, self._wide_runs)
        if precision and self.tally.is_passing:
            measuring.report_loss(self, self._judge, precision)

    def _differ_by_sampling(self) -> bool:
        """Whether both sides draw random numbers, and nothing shows that they differ in anything else."""
        batch = self.kept[0].batch
        if not self._are_both_live or batch.order is not CallOrder.FIRST:
            return False
        runs = []
        for order in (CallOrder.FIRST, CallOrder.REDRAWN):
            expected = if_it_runs(self._oracle, replace(batch, order=order), Look.OUTPUTS)
            actual = if_it_runs(self._target, replace(batch, order=order), Look.OUTPUTS)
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
        if self.hunt and report.passed:
            report = replace(report, exercised=self.hunt.exercised(), asleep=self.hunt.asleep())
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
                pairs = self._judge.judged(answered, target, actual, look).pairs
            elif padding.padded_sequences(answered.batch) or any(judged.has_ties for judged in self._excuses):
                pairs = self._judge.amended(answered, target, actual, look, is_derived=False)[0].pairs
            else:
                pairs = self.comparison.pairs(answered.expected, actual, look)
            if not tally.add(answered.batch.case, pairs):
                break
        return tally.report()


def _is_void(pair: Pair) -> bool:
    """Whether the source overflowed, or gave an empty result."""
    return pair.expected is not None and (not pair.expected.size or not (pair.expected.real < np.inf).all())


def _as_the_source_has_it(pair: Pair) -> Pair:
    """Saturated probabilities move only in their logarithms."""
    are_probabilities = pair.expected is not None and is_softmax(pair.expected)
    return replace(pair, actual=log_probabilities(np.asarray(pair.expected)) if are_probabilities else pair.expected)


def _another(values: Array) -> Array:
    return values * 0.5 + 0.25 if values.dtype.kind == "f" else np.roll(values, 1)
