"""Compare two models of which one rounds. It is expanded, with unrounded weights, so the usual standard holds."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.proof import unreached
from porter.proof.comparison import Look
from porter.proof.driver import Proof
from porter.proof.lossy import layers, ranges, restoring
from porter.proof.lossy.originals import Originals
from porter.proof.lossy.ranges import Bounds, Clamps, Excess
from porter.proof.lossy.restoring import Unaccounted
from porter.proof.traced import TracedComparison, TracedModel, TracedSource
from porter.running.calling import into_model, reporting_model_errors
from porter.running.rounding import Expansion, Precision
from porter.running.runner import Runner
from porter.running.trace import Trace
from porter.support.arrays import Array
from porter.support.errors import some
from porter.verdict.loss import LayerLoss, Loss
from porter.verdict.measure import relative_error
from porter.verdict.report import Cause, Report
from porter.verdict.standard import Standard, WithinTolerance
from porter.verdict.text import percent

# Ranges count as the cause of a loss if clipping to them alone gives this share of it.
_MOST_OF_IT = 0.7
_MOST_ROUNDS = 12


class ExpandedComparison(TracedComparison):
    """The target is the lossy side, unless only the source can be expanded."""

    def __init__(
        self,
        source: TracedSource,
        target: Runner,
        standard: Standard,
        expansions: tuple[Expansion | None, Expansion | None],
        outputs: Sequence[str] = (),
    ) -> None:
        """`expansions` are the source's and the target's. This runs the first batch several times."""
        super().__init__(source, target, standard, outputs=outputs)
        self.oracle.expansion, self.target.expansion = expansions
        sides: tuple[TracedModel, TracedModel] = (self.oracle, self.target)
        self._exact, self._lossy = sides if self.target.expansion else sides[::-1]
        assert self._lossy.expansion
        self._expansion = self._lossy.expansion
        self.precision: Precision = self._expansion.precision
        self._batch = next(source.batches())
        self._bounds: dict[str, Bounds] = {}
        self._unaccounted = self._restore()
        #: A tensor that is not what it should be the rounding of. The expanded model has the right one in its place.
        self._wrong: Unaccounted | None = None
        #: How far the rounding that could not be taken out may move the outputs.
        self._leeway = 0.0
        if self._unaccounted or self._expansion.unexpanded:
            self._weigh_the_rest()
        self._excesses: list[Excess] = []

    @property
    def standard(self) -> Standard:
        """The one to prove it by."""
        return self._standard

    @contextmanager
    def _expanded(self) -> Iterator[None]:
        with self.oracle.widened(32), self.target.widened(32):
            yield

    def _operations(self, batch: Batch) -> Trace:
        side = self._exact
        with side.set_up_for(batch), side.runner.seeded(), reporting_model_errors("a model failed"):
            return into_model(side.runner.replayable_operations, side.fed(batch))

    def _restore(self) -> list[Unaccounted]:
        with self._expanded():
            # The source runs first, since that tells in which layout the target takes its inputs.
            of_source = self.oracle.run(self._batch, Look.INSIDE)
            of_target = self.target.run(self._batch, Look.INSIDE if self._exact is self.target else Look.OUTPUTS)
            operations = self._operations(self._batch)
            stored = self._exact.runner.stored_floats()
            originals = Originals(stored, of_target if self._exact is self.target else of_source, operations)
        unaccounted = restoring.restore(self._expansion, originals, self._standard)
        self._restore_clamps(Clamps(operations))
        if other := self._exact.expansion:
            # Both sides round, and each may hold some tensors unrounded that the other has rounded.
            with self._lossy.widened(32):
                runner, fed = self._lossy.runner, self._lossy.fed(self._batch)
                stored, operations = runner.stored_floats(), into_model(runner.operations, fed)
                restoring.restore(
                    other, Originals(stored, self._lossy.run(self._batch, Look.INSIDE), operations), self._standard
                )
        return unaccounted

    def _restore_clamps(self, clamps: Clamps) -> None:
        """Each clamp that is put back brings the later values nearer to their counterparts."""
        stored = self._expansion.ranges
        found = {name: Bounds(low=0) for name in stored if stored[name].low == 0}
        for _ in range(_MOST_ROUNDS):
            if found == self._bounds:
                return
            self._bounds = found
            for name, bounds in found.items():
                self._expansion.clip(name, *bounds)
            with self._lossy.widened(32):
                expanded = self._lossy.run(self._batch, Look.INSIDE)
            by_range = {
                call.name: ranges.evident(stored[call.name], call)
                for call in expanded.calls
                if call.name in found and call.kind != "output"
            }
            found = found | by_range | clamps.behind(stored, expanded)

    def _outputs(self) -> tuple[Trace, Trace]:
        with self._expanded():
            return self.oracle.run(self._batch, Look.OUTPUTS), self.target.run(self._batch, Look.OUTPUTS)

    def _error(self) -> float:
        return max((pair.error for pair in self.pairs(*self._outputs(), Look.OUTPUTS)), default=math.inf)

    def _distance(self, first: Trace, second: Trace) -> float:
        """How far the outputs of two runs of the lossy side lie apart."""
        both = zip(first.outputs.values(), second.outputs.values(), strict=True)
        errors = [relative_error(one.outputs[0], other.outputs[0]) for one, other in both]
        return max(filter(math.isfinite, errors), default=0.0)

    def _lossy_outputs(self) -> Trace:
        with self._lossy.widened(32):
            return self._lossy.run(self._batch, Look.OUTPUTS)

    def _put(self, left: Unaccounted, values: Array | None = None) -> None:
        """Without `values`, the tensor gets back those that the proof is to use."""
        usual = left.guess.values if left.guess and left.is_ambiguous else left.weight.values
        self._expansion.put(left.weight.name, usual if values is None else values)

    def _effect_of_rounding(self, tensors: Sequence[Unaccounted]) -> float:
        """How far the outputs move if these tensors are rounded otherwise."""
        before, generator = self._lossy_outputs(), np.random.default_rng(0)
        for left in tensors:
            signs = generator.choice([-0.3, 0.3], left.weight.values.shape)
            self._put(left, left.weight.values + signs * left.weight.steps)
        effect = self._distance(before, self._lossy_outputs())
        for left in tensors:
            self._put(left)
        return effect

    def _weigh_the_rest(self) -> None:
        """Find whether what could not be accounted for is wrong, or could be rounding."""
        standard = self._standard
        if wrong := [left for left in self._unaccounted if left.is_partly_wrong(standard)]:
            self._replace_by_guesses(wrong)
        effect = self._effect_of_rounding(self._unaccounted) if self._unaccounted else 0.0
        if self._expansion.unexpanded:
            # The operators that remain round no more than the whole model does.
            effect = max(effect, standard.rounding_16_bits)
        self._leeway, error = standard.leeway_multiple * effect, self._error()
        if error <= max(self._leeway, standard.tolerance):
            return
        guessed = [left for left in self._unaccounted if left.guess and not left.is_ambiguous]
        for left in guessed:
            self._put(left, left.guess.values if left.guess else None)
        if guessed and self._error() <= max(min(self._leeway, error / 10), standard.tolerance):
            self._replace_by_guesses(guessed)
        else:
            for left in guessed:
                self._put(left)
        if self._leeway > standard.tolerance and (self._unaccounted or self._expansion.unexpanded):
            self._standard = WithinTolerance(self._leeway)

    def _replace_by_guesses(self, wrong: Sequence[Unaccounted]) -> None:
        for left in wrong:
            self._put(left, left.guess.values if left.guess else None)
        self._unaccounted = [left for left in self._unaccounted if all(left is not other for other in wrong)]
        self._wrong = self._wrong or max(wrong, key=lambda left: left.most_steps_off)

    def why_unreal(self, batch: Batch) -> str | None:
        """A range may also stand for a clamp that the first batch did not show."""
        if self._bounds:
            found = Clamps(self._operations(batch)).behind(self._expansion.ranges, self._lossy.run(batch, Look.INSIDE))
            if any(
                bounds.high < self._bounds[name].high or bounds.low < self._bounds[name].low
                for name, bounds in found.items()
            ):
                return "it lies outside the range that the target was calibrated on"
        return None

    def check(self, proof: Proof[Any]) -> None:
        tally = proof.tally
        if self._wrong and not tally.first_failure:
            tally.refute(_cause_of(self._wrong, self._standard), self._wrong.weight.at)
        super().check(proof)
        idle = unreached.idle_weights(self.pairing.target if self._lossy is self.target else self.pairing.source)
        if tally.first_failure:
            if max(pair.error for pair in proof.failing_outputs) <= self._leeway:
                tally.doubt_failures(self._doubt(self._unaccounted))
        elif self._expansion.unexpanded or (
            tensors := [
                left
                for left in self._unaccounted
                if left.weight.values.size > 1 and not left.is_ambiguous and left.weight.name not in idle
            ]
        ):
            tally.doubt(self._doubt(self._unaccounted if self._expansion.unexpanded else tensors))

    def described(self, report: Report) -> Report:
        how = "expanded to float32, with its weights as they were before rounding"
        how = f"the source; the target ran {how}" if self._lossy is self.target else f"the source, {how}"
        # The clamps that stand for ranges are none of the user's.
        report = replace(
            report, asleep=[line for line in report.asleep if not any(name in line for name in self._bounds)]
        )
        # Until the lossy side has run as it is, the samples' errors are those of the expansion.
        return replace(super().described(report), oracle=how, samples=report.samples if report.loss else None)

    def _doubt(self, tensors: Sequence[Unaccounted]) -> str:
        if self._expansion.unexpanded:
            what = f"porter cannot take the rounding out of {some(self._expansion.unexpanded, 3)}"
        else:
            names = some([left.weight.name for left in tensors], 3)
            what = f"porter cannot tell of which of the other model's tensors these are the rounding: {names}"
        has_other_framework = self._exact.runner.conventions.name != self._lossy.runner.conventions.name
        has_better_source = has_other_framework and not self._expansion.unexpanded
        advice = " Compare it with the float32 file that it was made from." if has_better_source else ""
        return f"{what}. So a small fault would not show.{advice}"

    def layer_losses(self, proof: Proof[Any]) -> list[LayerLoss]:
        side, batch = self._lossy, self._batch
        with side.widened(32):
            expanded = side.run(batch, Look.INSIDE)
        with side.runner.seeded(), reporting_model_errors("the model failed"):
            rounded = into_model(self._expansion.rounded_outputs, side.fed(batch), expanded)
            self._excesses = list(ranges.excesses(self._expansion.ranges, self._bounds, expanded))
            with side.widened(32):
                operations = into_model(side.runner.replayable_operations, side.fed(batch))
                return layers.losses(
                    rounded, operations, self._bounds, {found.call: found.share for found in self._excesses}
                )

    def check_loss(self, proof: Proof[Any], loss: Loss) -> None:
        standard = self._standard
        for excess in self._excesses:
            if not excess.range.step:
                message = f"{excess.call.name} reaches {excess.largest:.3g}, which overflows in float16"
                proof.tally.refute(Cause("non-finite", f"{message}. Keep that step in float32."), excess.call.name)
                return
        heavy = [
            excess
            for excess in self._excesses
            if excess.error > standard.most_saturation and excess.share > standard.gross
        ]
        if not heavy:
            return
        before = self._lossy_outputs()
        for excess in heavy:
            self._expansion.clip(excess.call.name, excess.range.low, excess.range.high)
        effect = self._distance(before, self._lossy_outputs())
        for excess in heavy:
            self._expansion.clip(excess.call.name, *self._bounds.get(excess.call.name, Bounds()))
        if effect > max(_MOST_OF_IT * loss.error, standard.gross):
            proof.tally.refute(_saturation(heavy, effect), heavy[0].call.name)


def _cause_of(wrong: Unaccounted, standard: Standard) -> Cause:
    assert wrong.guess and wrong.steps_off is not None
    off = ~(wrong.steps_off <= standard.most_steps)
    error = relative_error(wrong.guess.values, wrong.weight.values)
    where = ""
    if off.ndim > 1 and (rows := np.flatnonzero(off.reshape(len(off), -1).any(1))).size <= len(off) / 10:
        where = f", in rows {some([str(row) for row in rows])}"
    advice = "Check its scales, their axis and its clipping" if wrong.weight.ends is not None else "Convert it again"
    advice += ", and the epsilon of any norm that is folded in." if wrong.guess.is_fold else "."
    return Cause(
        "weights-differ",
        f"{wrong.weight.name} is not the rounding of {wrong.guess.name}: {off.sum():,} of its {off.size:,} values are "
        f"further off than rounding moves them{where}, and the whole is off by {error:.2g}.\n"
        f"With the right values in its place, the outputs agree. {advice}",
    )


def _saturation(excesses: Sequence[Excess], effect: float) -> Cause:
    first, stored = excesses[0], excesses[0].range
    clipping = "That alone moves" if len(excesses) == 1 else f"This and {len(excesses) - 1} later ranges move"
    return Cause(
        "precision",
        f"{first.call.name} saturates: it stores values from {stored.low:.3g} to {stored.high:.3g}, but "
        f"{first.share:.0%} of them lie outside, out to {first.largest:.3g}.\n{clipping} the outputs by "
        f"{percent(effect)}. Calibrate it on inputs like these, or keep that layer in float32.",
    )
