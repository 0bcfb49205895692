"""Compare a model with a dump, or with a program that writes one."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder
from porter.formats import dumps
from porter.formats.dumps import Dump
from porter.proof.comparison import Batches, Comparison, Look, Oracle, Side
from porter.proof.contract import OutputContract
from porter.proof.driver import Proof
from porter.proof.dumps import results, stepwise
from porter.proof.dumps.pairing import DumpPairing, Located
from porter.proof.dumps.replay import has_matrix
from porter.proof.dumps.results import DumpedOutput
from porter.proof.dumps.stepwise import ReplayedStep
from porter.proof.recording import Recording
from porter.proof.traced import TracedSource, TracedTarget
from porter.running.calling import CANNOT_RUN, into_model, reporting_model_errors
from porter.running.operations import plain_name
from porter.running.rounding import Precision
from porter.running.runner import Runner
from porter.running.trace import Call, Trace
from porter.running.worker import Pending
from porter.support.arrays import Inputs
from porter.support.errors import PorterError, some
from porter.verdict.loss import LayerLoss
from porter.verdict.pair import Failure, Pair
from porter.verdict.report import Report
from porter.verdict.standard import Standard, WithinRounding
from porter.verdict.text import percent

# A transformer's block or a stage of a ResNet has up to this many layers with a matrix.
_MOST_IN_A_STEP = 12
_SUGGESTED = 4
# What rounding its weights to 4 bits can do to a step.
_FOUR_BITS = 0.2
_CHOOSES = re.compile(r"topk|argmax|argmin|sort")


class _OperationsModel(TracedSource):
    """A side that shows its single operations in place of its layers, since a dump may hold any of their values."""

    def __init__(self, runner: Runner, batches: Batches, role: str) -> None:
        super().__init__(runner, batches)
        self._role = role

    def fed(self, batch: Batch) -> Inputs:
        return batch.inputs if batch.target_inputs is None or self._role == "source" else batch.target_inputs

    def _inside(self, inputs: Inputs, order: CallOrder) -> Trace:
        with self.runner.seeded(), reporting_model_errors(f"the {self._role} failed"):
            return into_model(self.runner.replayable_operations, inputs)


class _LayersAsDump(TracedTarget):
    """A lossy model that cannot be expanded. It runs as it is, and its layers' outputs serve as its dump."""

    @contextmanager
    def widened(self, bits: int) -> Iterator[Pending[bool]]:
        yield lambda: False

    def run(self, batch: Batch, look: Look) -> Trace:
        trace = super().run(batch, look)
        layers = [(call.name, call.outputs[0]) for call in trace.calls if call.kind not in ("input", "output")]
        return replace(trace, dump=dumps.of_arrays(layers, "the target"))


def _side(runner: Runner, batches: Batches, role: str) -> Oracle[Trace]:
    if runner.is_live:
        return _OperationsModel(runner, batches, role)
    first, *others = batches()
    if others:
        raise PorterError("a dump comes from one run, but the inputs are a folder. Give that run's input as one file.")
    return Recording([(first, runner.trace(first.inputs))])


class DumpComparison(Comparison[Trace, Trace]):
    """The side that gives no dump is called the model here, whether it is the source or the target."""

    always_inside = False
    keeps_values = True

    def __init__(
        self, source: Runner, target: Runner, batches: Batches, standard: Standard, outputs: Sequence[str] = ()
    ) -> None:
        oracle = _side(source, batches, "source")
        other: Side[Trace] = _side(target, batches, "target")
        #: Whether the target is the model.
        self.is_flipped = source.conventions.gives_dumps and not target.conventions.gives_dumps
        if isinstance(standard, WithinRounding):
            if source.conventions.gives_dumps or not isinstance(oracle, TracedSource):
                raise PorterError("--precision needs a source that porter can run. Give the model, and not its dump.")
            self.precision, self.judges_inside = standard.precision, True
            other = other if target.conventions.gives_dumps else _LayersAsDump(target, oracle)
        super().__init__(oracle, other)
        self._standard, self._chosen, self._conventions = standard, outputs, source.conventions
        #: Those of the earliest failure, or else of the first batch.
        self.pairing: DumpPairing | None = None
        self.steps: list[ReplayedStep] = []
        self._latest: tuple[Trace, Trace, DumpPairing, list[ReplayedStep]] | None = None
        self._why_no_replay: str | None = None

    def as_given(self, variant: Batch, given: Batch) -> Batch | None:
        """A program starts afresh for each run, so it has no state to try."""
        return super().as_given(variant, given) if variant.order is CallOrder.FIRST else None

    def _sides(self, expected: Trace, actual: Trace) -> tuple[Trace, Dump, list[DumpedOutput]]:
        model, other = (actual, expected) if self.is_flipped else (expected, actual)
        assert other.dump
        if model.dump:
            model = self._as_model(model.dump)
        if not other.outputs:
            return model, other.dump, results.of_dump(model, other.dump, self._chosen)
        contract = OutputContract(self._chosen)
        pairs = [
            (calls[0], contract.as_pair(*calls)) for calls in contract.paired(model, other, self._standard.tolerance)
        ]
        return model, other.dump, [results.as_given(output, pair) for output, pair in pairs]

    def _as_model(self, dump: Dump) -> Trace:
        """Where both sides are dumps, the source's arrays stand for a model's values, in the order of their names."""
        calls = []
        for name in dump.places:
            is_output = name in self._chosen or re.fullmatch(rf"(?i){dumps.RESULT}[ _]?\d*|logits", name)
            calls.append(Call(name, "output" if is_output else "other", name, self._conventions, outputs=[dump[name]]))
        if not any(call.kind == "output" for call in calls):
            raise PorterError(results.without_result(dump, []))
        return Trace(sorted(calls, key=lambda call: call.kind == "output"), named=True)

    def _facing(self, pair: Pair) -> Pair:
        """The pairs are made with the model first."""
        if not self.is_flipped:
            return pair
        return replace(pair, source=pair.target, target=pair.source, expected=pair.actual, actual=pair.expected)

    def _of_output(self, found: DumpedOutput) -> Pair:
        name = found.output.name
        return self._facing(Pair(name, name, found.name or name, found.output.outputs[0], found.values, output=True))

    def pairs(self, expected: Trace, actual: Trace, look: Look) -> list[Pair]:
        model, dump, outputs = self._sides(expected, actual)
        if look is Look.OUTPUTS:
            return list(map(self._of_output, outputs))
        pairing = DumpPairing(model, dump, outputs)
        steps = self._steps(pairing)
        self._latest = expected, actual, pairing, steps
        if not steps:
            return [*self._inner_pairs(pairing), *map(self._of_output, outputs)]
        replayed = {step.located.name: step.pair for step in steps if step.located.is_output}
        judged = [
            replace(replayed[str(found.name)], name=found.output.name, source=found.output.name)
            if found.name in replayed
            else self._of_output(found)
            for found in outputs
        ]
        return [step.pair for step in steps if not step.located.is_output] + judged

    def _steps(self, pairing: DumpPairing) -> list[ReplayedStep]:
        if not isinstance(self._standard, WithinRounding):
            return []
        try:
            return stepwise.judged_steps(pairing, self._standard)
        except CANNOT_RUN as error:
            self._why_no_replay = str(error)
            return []

    def _inner_pairs(self, pairing: DumpPairing) -> Iterator[Pair]:
        """Only the first wrong array stays in memory, for the picture on the page."""
        right, wrong = pairing.in_float32(self._standard.tolerance)
        shown = next((found for found in wrong if found.error > self._standard.tolerance), None)
        for found in sorted([*right, *wrong], key=pairing.position):
            if not found.is_output:
                pair = Pair(found.name, str(found.point), found.name, found.point.values, None, advisory=True)
                yield self._facing(
                    replace(pair, actual=found.read()) if found is shown else replace(pair, known_error=found.error)
                )

    def keep(self, expected: Trace, actual: Trace) -> None:
        if not self._latest or self._latest[0] is not expected or self._latest[1] is not actual:
            self.pairs(expected, actual, Look.INSIDE)
        assert self._latest
        self.pairing, self.steps = self._latest[2:]

    def judged(self) -> tuple[list[Located], list[Located]]:
        """The right arrays and the wrong ones, of the batch that was kept."""
        assert self.pairing
        if not self.steps:
            return self.pairing.in_float32(self._standard.tolerance)
        wrong = [step.located for step in self.steps if self._standard.refutes(step.pair)]
        return [step.located for step in self.steps if step.located not in wrong], wrong

    def why_unreal(self, batch: Batch) -> str | None:
        """A quantized runtime saturates on inputs outside its calibration. Only a clamp at 6 is a ReLU6 instead."""
        if self.precision is not Precision.QUANTIZED:
            return None
        pairs = self.pairs(
            self.oracle.start(batch, Look.INSIDE)(), self.target.start(batch, Look.INSIDE)(), Look.INSIDE
        )
        first = next(filter(self._standard.refutes, pairs), None)
        if first is None or first.expected is None or first.actual is None or math.isclose(first.actual.max(), 6):
            return None
        clipped = replace(first, expected=np.clip(first.expected, first.actual.min(), first.actual.max()))
        return (
            None if self._standard.refutes(clipped) else "it lies outside the range that the target was calibrated on"
        )

    def check(self, proof: Proof[Any]) -> None:
        assert self.pairing
        tally, (right, wrong) = proof.tally, self.judged()
        if ambiguous := next((found for found in self.pairing.outputs if found.is_ambiguous), None):
            tally.doubt_failures(
                f"{ambiguous.name} differs as it stands, but not if it is read with {ambiguous.nearer_layout}, and its "
                "shape could mean either. If the runtime is meant to give it so, dump it in the source's layout."
            )
        elif self._why_no_replay and tally.first_failure:
            if (
                self._standard.judge(tally.first_failure).failure is Failure.DIFFERENT
                and tally.first_failure.error < self._standard.broken
            ):
                tally.doubt_failures(f"rounding cannot be told from a fault, since {self._why_no_replay}.")
        elif self.steps and not tally.first_failure:
            self._check_coarseness(proof)
        elif self.steps and wrong and (doubt := self._doubt_about(wrong[0])):
            tally.doubt_failures(doubt)
        if not any(not found.is_output for found in [*right, *wrong]):
            tally.notes.append("No inner values were paired, so only the outputs were compared.")
        if (strays := self.pairing.strays([*right, *wrong])) and not isinstance(self.target, _LayersAsDump):
            tally.notes.append(f"These arrays are none of the model's values, and were left out: {some(strays, 3)}.")
        tally.notes += [f"{found.name} was read with {found.layout}." for found in self.pairing.outputs if found.layout]

    def calls_before(self, located: Located) -> list[Call]:
        """The model's operations between the nearest right arrays and this one."""
        assert self.pairing
        known = {found.point for found in self.judged()[0]} - {located.point}
        return self.pairing.flow.steps([located.point], known)

    def _doubt_about(self, wrong: Located) -> str | None:
        assert self.pairing
        calls = self.calls_before(wrong)
        if not stepwise.is_faithful(self.pairing, calls, self._standard.same_values):
            return f"porter cannot replay the source's steps before {wrong.name} exactly. Compare the port in float32."
        step = next(step for step in self.steps if step.located is wrong)
        if self.precision is Precision.QUANTIZED and step.error <= (
            _FOUR_BITS if any(map(has_matrix, calls)) else self._standard.most_hidden / 2
        ):
            return (
                f"the step to {wrong.name} is off by {percent(step.error)}, too much for 8 bits but not for 4. "
                "Give the source the runtime's dequantized weights, or compare the port in float32."
            )
        if any(_CHOOSES.search(plain_name(call.label)) for call in calls) and _is_off_in_few_rows(step, self._standard):
            return (
                f"a few rows of {wrong.name} differ, after a choice that rounding can tip, such as that of an expert. "
                "Try another input."
            )
        return None

    def _check_coarseness(self, proof: Proof[Any]) -> None:
        assert self.pairing and isinstance(self._standard, WithinRounding)
        standard, known = self._standard, {step.located.point for step in self.steps}
        hidden = {step.located: standard.largest_hidden_error(step.pair) for step in self.steps}
        for located, size in hidden.items():
            if size <= standard.gross:
                continue
            calls = self.pairing.flow.steps([located.point], known)
            if (
                size > standard.most_hidden
                or len({tuple(call.weights) for call in calls if has_matrix(call)}) > _MOST_IN_A_STEP
            ):
                advice = what_to_dump(calls) or "Compare the port in float32."
                proof.tally.doubt(
                    f"rounding could hide an error of {percent(size)} in the step to {located.name}. {advice}"
                )
                return
        worst = max(hidden, key=hidden.__getitem__)
        proof.tally.notes.append(
            f"Each step was judged against its own rounding. That can hide a small fault, such as another epsilon: an "
            f"error of up to {percent(hidden[worst])} at {worst.name}."
        )

    def described(self, report: Report) -> Report:
        """Until the loss is measured, the samples' errors are those of the last step alone."""
        return replace(report, samples=None) if self.steps and not report.loss else report

    def layer_losses(self, proof: Proof[Any]) -> list[LayerLoss]:
        return [LayerLoss(step.located.name, step.located.error, step.pair.error) for step in self.steps]


def _is_off_in_few_rows(step: ReplayedStep, standard: Standard) -> bool:
    expected, actual, noise = (
        np.atleast_2d(side).reshape(-1, np.shape(np.atleast_1d(side))[-1])
        for side in (np.asarray(step.pair.expected), np.asarray(step.pair.actual), np.asarray(step.pair.noise))
    )
    gaps, usual = np.linalg.norm(actual - expected, axis=1), np.linalg.norm(noise, axis=1)
    return bool(np.quantile(gaps, 0.8) <= standard.step_multiple * np.quantile(usual, 0.8))


def what_to_dump(calls: Sequence[Call]) -> str | None:
    """Name some layers that are spread over these operations. None if there is none between their ends."""
    layers = list(dict.fromkeys(call.name for call in calls if call.weights and call.name))
    if len(layers) < 2:
        return None
    layers = [name for name in layers if name != calls[-1].name]
    places = np.unique(np.linspace(0, len(layers) - 1, _SUGGESTED + 2).round().astype(int))
    chosen = layers if len(layers) <= _SUGGESTED + 2 else [layers[place] for place in places[1:-1]]
    return f"Next, dump the outputs of {', '.join(chosen)}."
