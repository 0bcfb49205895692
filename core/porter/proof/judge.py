"""Pair two runs, and measure whatever could excuse a difference between them: padding, ties and rounding."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.proof import ties
from porter.proof.comparison import Comparison, Look, Side
from porter.proof.hunt.anatomy import Anatomy, Meaning, with_arrays
from porter.proof.padding import Masks
from porter.running.calling import CANNOT_RUN
from porter.support.arrays import Array, listed
from porter.verdict.measure import relative_error
from porter.verdict.noise import ByPair, UsualNoise, with_jitter, with_noise
from porter.verdict.pair import Failure, Key, Pair
from porter.verdict.standard import Standard

Result = TypeVar("Result")
Values = Mapping[Key, Array]
#: Gives some of one side's values in the form in which they are compared.
Amendment = Callable[[Values], Values]

# This share of an input's spread changes how inner values round, and is too small to show a model's curvature.
_SMALL_STEP = 2.0**-15


@dataclass(frozen=True)
class Answered:
    """A batch, and what the oracle gave for it."""

    batch: Batch
    expected: Any


@dataclass(frozen=True)
class Judged:
    pairs: list[Pair]
    #: Whether the models differ at positions that a mask hides, or list tied rows in another order.
    hides_padding: bool = False
    has_ties: bool = False
    #: Whether some tied rows could not be compared at all.
    has_gaps: bool = False


def if_it_runs(side: Side[Result], batch: Batch, look: Look) -> Result | None:
    try:
        return side.start(batch, look)()
    except CANNOT_RUN:
        return None


def stepped_aside(batch: Batch, steps: float, *, keeps_whole: bool = False) -> Batch | None:
    """Move the signals away from zero by some small steps. None if the batch has no signals."""
    arrays, signals = listed(batch.inputs), Anatomy(batch).where(Meaning.SIGNAL)
    if not signals or batch.target_inputs is not None:
        return None
    generator = np.random.default_rng(0)
    for position in signals:
        values = arrays[position]
        step = _SMALL_STEP * (values.std() or np.abs(values).max()) * generator.uniform(0.5, 1, values.shape)
        if keeps_whole:
            step = np.where(values == np.rint(values), 0, step)
        arrays[position] = np.asarray(values + steps * step * np.sign(values), values.dtype)
    return with_arrays(batch, batch.case, arrays)


class Judge:
    def __init__(self, comparison: Comparison[Any, Any], standard: Standard) -> None:
        self._comparison = comparison
        self._oracle = comparison.oracle
        self._standard = standard
        #: The noise of each output on the first batch that needed it measured.
        self._usual: dict[Key, UsualNoise] = {}
        #: The largest error that has been put down to a runtime's own kernels.
        self.kernel_rounding = 0.0

    def judged(
        self, answered: Answered, target: Side[Any], actual: Any, look: Look, *, positions: int | None = None
    ) -> Judged:
        """`positions` is None for a given batch. For a derived one, it is the length that attention sees, or 0."""
        batch, is_derived = answered.batch, positions is not None
        judged, amendments = self.amended(answered, target, actual, look, is_derived=is_derived)
        pairs = judged.pairs
        if positions is not None:
            pairs = [self._with_known_rounding(pair, positions) if pair.output else pair for pair in pairs]
        pairs = self._with_rounding_of_kernels(pairs, batch, target)
        is_in_doubt_inside = any(not pair.output and self._is_above_noise(pair) for pair in pairs)
        look_again = look if is_in_doubt_inside else Look.OUTPUTS

        def of_target(other: Batch) -> ByPair | None:
            moved = if_it_runs(target, other, look_again)
            if moved is None:
                return None
            return _amended(_actual(self._comparison.pairs(answered.expected, moved, look_again)), amendments)

        def of_source(other: Batch) -> ByPair | None:
            moved = if_it_runs(self._oracle, other, look_again)
            if moved is None:
                return None
            return _amended(_expected(self._comparison.pairs(moved, actual, look_again)), amendments)

        pairs = with_noise(
            pairs,
            self._standard,
            source=(lambda seed: of_source(replace(batch, nudge=seed))) if self._oracle.is_live else None,
            target=(lambda seed: of_target(replace(batch, nudge=seed))) if target.is_live else None,
        )
        pairs = self._with_rounding_of_sums(pairs, batch, target if is_derived else None)
        if self._oracle.is_live:
            pairs = self._with_jitter(pairs, batch, of_source)
        self._learn_noise(pairs)
        return replace(judged, pairs=pairs)

    def amended(
        self,
        answered: Answered,
        target: Side[Any],
        actual: Any,
        look: Look,
        *,
        is_derived: bool,
        only_padding: bool = False,
    ) -> tuple[Judged, list[Amendment]]:
        """Pair the runs without what no user reads. Only a difference that is no rounding is worth the experiments."""
        judged, amendments = Judged(self._comparison.pairs(answered.expected, actual, look)), []
        if not self._differ_clearly(judged.pairs):
            return judged, []
        outputs, inner = ([pair for pair in judged.pairs if pair.output is wanted] for wanted in (True, False))
        if self._comparison.judges_inside:
            # The experiments need the outputs of the source's own run, and not of its replayed last step.
            outputs = self._comparison.pairs(answered.expected, actual, Look.OUTPUTS)
        side = _expected if self._oracle.is_live else _actual
        masks = self.masks(answered, target, actual)
        if hidden := masks.hidden(
            self._comparison.with_samples_first(answered.batch), side(outputs), side(inner), is_derived=is_derived
        ):
            amendments.append(lambda values: _without(values, hidden))
            judged = Judged(_amended_pairs(judged.pairs, amendments[-1]), hides_padding=True)
        if only_padding:
            return judged, amendments
        for tied in self._ties(answered.batch, target, judged.pairs):
            before = _actual(judged.pairs)
            aligned, has_gaps = tied.aligned(before)
            if not all(np.array_equal(values, before[key], equal_nan=True) for key, values in aligned.items()):
                amendments.append(lambda values, tied=tied: tied.aligned(values)[0])  # type: ignore[misc]
                pairs = _amended_pairs(judged.pairs, amendments[-1])
                judged = replace(judged, pairs=pairs, has_ties=True, has_gaps=judged.has_gaps or has_gaps)
        return judged, amendments

    def _differ_clearly(self, pairs: Sequence[Pair]) -> bool:
        return any(pair.error > self._standard.same_values and self._standard.refutes(pair) for pair in pairs)

    def masks(self, answered: Answered, target: Side[Any], actual: Any) -> Masks:
        """The experiments are made on the source, unless that is a recording."""

        def outputs(batch: Batch) -> Values | None:
            fed = self._comparison.as_given(batch, answered.batch)
            seen = if_it_runs(self._oracle if self._oracle.is_live else target, fed, Look.OUTPUTS) if fed else None
            if seen is None:
                return None
            both = (seen, actual) if self._oracle.is_live else (answered.expected, seen)
            pairs = [pair for pair in self._comparison.pairs(*both, Look.OUTPUTS) if pair.output]
            return _expected(pairs) if self._oracle.is_live else _actual(pairs)

        return Masks(outputs, self._standard)

    def _ties(self, batch: Batch, target: Side[Any], pairs: Sequence[Pair]) -> list[ties.Ties]:
        outputs = [pair for pair in pairs if pair.output]
        if not self._differ_clearly(outputs):
            return []
        for side in (self._oracle, target):
            with suppress(*CANNOT_RUN):
                if (survey := side.survey(batch, in_depth=True)).work:
                    return list(ties.among(_expected(outputs), survey.ties, self._standard.same_values))
        return []

    def _is_above_noise(self, pair: Pair) -> bool:
        return self._standard.judge(pair).failure is Failure.ABOVE_NOISE

    def _learn_noise(self, pairs: Sequence[Pair]) -> None:
        for pair in pairs:
            is_new = pair.output and pair.noise is not None and pair.key not in self._usual
            if is_new and self._standard.judge(pair).passed:
                self._usual[pair.key] = UsualNoise.of(pair)

    def _with_known_rounding(self, pair: Pair, positions: int) -> Pair:
        """What the usual noise and the length already explain needs no runs to measure its noise."""
        usual = self._usual.get(pair.key)
        rounding = self._standard.rounding_of_derived(usual.share if usual else 0, positions)
        pair = replace(pair, rounding=rounding) if rounding else pair
        if usual and self._is_above_noise(pair) and pair.error <= self._standard.most_sum_rounding:
            guessed = replace(pair, noise=usual.carried_to(pair))
            return guessed if self._standard.judge(guessed).passed else pair
        return pair

    def _with_rounding_of_kernels(self, pairs: list[Pair], batch: Batch, target: Side[Any]) -> list[Pair]:
        """No nudge shows the rounding of a table in 16 bits, or of rotary angles that are built step by step."""
        standard = self._standard
        if not any(pair.output and pair.error <= standard.gross and self._is_above_noise(pair) for pair in pairs):
            return pairs
        effects = [found for side in (self._oracle, target) if (found := side.kernel_rounding(batch)) is not None]
        if not effects:
            return pairs
        of_kernels = min(standard.leeway_multiple * max(effects), standard.gross)
        self.kernel_rounding = max(self.kernel_rounding, of_kernels)
        rounding = max(of_kernels, standard.rounding_of_derived(0, listed(batch.inputs)[0].shape[-1]))

        def excused(pair: Pair) -> Pair:
            size = 0 if pair.expected is None else float(np.linalg.norm(pair.expected)) / pair.expected.size**0.5
            return replace(pair, rounding=max(rounding, pair.rounding), kernel_gap=of_kernels * size)

        return [excused(pair) if pair.output else pair for pair in pairs]

    def _with_rounding_of_sums(self, pairs: list[Pair], batch: Batch, target: Side[Any] | None) -> list[Pair]:
        """A nudge leaves the rounding of a long sum as it is. On a derived input, the `target`'s sums count too."""
        slight = self._standard.most_excused
        if not any(pair.output and pair.error <= slight and self._is_above_noise(pair) for pair in pairs):
            return pairs
        terms = self._longest_sum(batch, target)
        # Derived inputs have flat regions, whose equal terms all round the same way.
        rounding = self._standard.rounding_of_sum(terms, are_equal=target is not None)
        return [replace(pair, rounding=max(rounding, pair.rounding)) if pair.output else pair for pair in pairs]

    def _longest_sum(self, batch: Batch, target: Side[Any] | None) -> int:
        try:
            return max(self._oracle.longest_sum(batch), target.longest_sum(batch) if target else 1)
        except CANNOT_RUN:
            return 1

    def _with_jitter(self, pairs: list[Pair], batch: Batch, run: Callable[[Batch], ByPair | None]) -> list[Pair]:
        """A nudge may be too small to change how a large inner value rounds, as where a norm gets 100 ± 0.03."""
        doubtful = [pair for pair in pairs if self._is_above_noise(pair)]
        if not doubtful or any(pair.error > 10 * self._standard.gross for pair in doubtful):
            return pairs
        batches = [stepped_aside(batch, steps) for steps in range(1, 5)]
        runs = [(run(stepped) if stepped else None) or {} for stepped in batches]
        measured = {
            pair.key: with_jitter(pair, [run.get(pair.key) for run in runs], self._standard) for pair in doubtful
        }
        return [measured.get(pair.key, pair) for pair in pairs]

    def could_be_drift(self, batch: Batch, target: Side[Any], pairs: Sequence[Pair]) -> bool:
        """Whether a sum of many equal terms rounds further than any pass allows, and as far as the pairs differ."""
        worst = max(pair.error for pair in pairs if self._standard.refutes(pair))
        if worst > self._standard.most_excused:
            return False
        drift = self._longest_sum(batch, target) * self._standard.drift_per_term
        return max(worst, self._standard.most_sum_rounding) < drift

    def is_source_unstable(self, batch: Batch, target: Side[Any]) -> bool:
        """Whether a nudge moves the source's last inner probe far. A saturated output hides that from the noise."""
        with suppress(*CANNOT_RUN):
            actual = target.start(batch, Look.INSIDE)()

            def inner(seed: int) -> Values:
                expected = self._oracle.start(replace(batch, nudge=seed), Look.INSIDE)()
                pairs = self._comparison.pairs(expected, actual, Look.INSIDE)
                return _expected([pair for pair in pairs if not pair.output])

            still, moved = inner(0), inner(1)
            shared = [key for key in still if key in moved]
            if shared and relative_error(still[shared[-1]], moved[shared[-1]]) > self._standard.unstable:
                # A value that also moves without a nudge is random, which excuses nothing.
                again = inner(0).get(shared[-1])
                return again is not None and np.array_equal(still[shared[-1]], again)
        return False


def _expected(pairs: Sequence[Pair]) -> dict[Key, Array]:
    return {pair.key: pair.expected for pair in pairs if pair.expected is not None}


def _actual(pairs: Sequence[Pair]) -> dict[Key, Array]:
    return {pair.key: pair.actual for pair in pairs if pair.actual is not None}


def _without(values: Values, hidden: Values) -> Values:
    fitting = [key for key in hidden if key in values and values[key].shape == hidden[key].shape]
    return {key: np.where(hidden[key], values[key].dtype.type(0), values[key]) for key in fitting}


def _amended(values: Values, amendments: Sequence[Amendment]) -> dict[Key, Array]:
    found = dict(values)
    for amend in amendments:
        found |= amend(found)
    return found


def _amended_pairs(pairs: Sequence[Pair], amend: Amendment) -> list[Pair]:
    expected, actual = amend(_expected(pairs)), amend(_actual(pairs))
    both = expected.keys() & actual.keys()
    return [
        replace(pair, expected=expected[pair.key], actual=actual[pair.key]) if pair.key in both else pair
        for pair in pairs
    ]
