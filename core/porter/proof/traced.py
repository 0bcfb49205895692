"""A proof of two models with no plugin. Its probes are found by pairing their traces."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from porter.declare.inputs import derived
from porter.declare.inputs.batch import Batch
from porter.declare.inputs.derived import Variants
from porter.proof import contract, long_sums, target_layout, unreached
from porter.proof.driver import Proof
from porter.proof.pairing import Pairing
from porter.proof.sides import Look
from porter.running.nudging import nudged_inputs
from porter.running.runner import Runner
from porter.running.trace import Trace
from porter.running.worker import Pending
from porter.support.arrays import Array, Inputs, each, listed, sample_count
from porter.support.errors import some
from porter.verdict.measure import TOLERANCE
from porter.verdict.report import Cause, Report
from porter.verdict.standard import Pair
from porter.verdict.tally import Tally


@dataclass(frozen=True)
class KnownLayout:
    """Of a target that porter wrote: it takes its inputs by position, and says where each axis is."""

    #: For each input, the source's axes in the target's order.
    inputs: Sequence[tuple[int, ...]]
    #: For each of the source's outputs, its place among the target's, and its axes in the target's order.
    outputs: Sequence[tuple[int, tuple[int, ...]]]
    #: The size of a batch, if the source was saved for only one.
    samples: int | None = None
    #: For each input, the axes along which the source may take other lengths.
    free_axes: Sequence[Sequence[int]] = ()

    def fed(self, inputs: Inputs) -> Inputs:
        """An input of another rank is one whose shape the source leaves open."""
        both = zip(listed(inputs), self.inputs, strict=True)
        return tuple(values.transpose(order).copy() if len(order) == values.ndim else values for values, order in both)


@dataclass(frozen=True)
class Terms:
    """What the user asks of the proof."""

    tolerance: float = TOLERANCE
    #: Empty for all of them.
    outputs: Sequence[str] = ()
    only_given_inputs: bool = False
    #: Whether weights that never ran must be equal too.
    idle_weights_count: bool = True
    #: None where it must be found out.
    layout: KnownLayout | None = None


def _run(runner: Runner, inputs: Inputs, batch: Batch, look: Look, side: str) -> Trace:
    inputs = nudged_inputs(inputs, batch.nudge)

    def trace(*, inner: bool) -> Trace:
        with runner.seeded():
            if not batch.is_second_call:
                return target_layout.traced(runner, inputs, side, inner=inner)
            first = each(lambda values: values[::-1].copy(), inputs) if sample_count(inputs) else inputs
            with target_layout.running(f"the {side} failed in a second call"):
                return runner.trace_second_call(first, inputs, inner=inner)

    with runner.nudged(batch.nudge) if batch.nudge else nullcontext():
        plain = trace(inner=False)
        if look is Look.OUTPUTS or not runner.conventions.shows_layers:
            return plain
        return _with_outputs(trace(inner=True), plain)


def _with_outputs(traced: Trace, plain: Trace) -> Trace:
    """Hooks can send a model down another path than the one that users get, so its outputs come from a plain run."""
    seen = traced.outputs
    outputs = [
        replace(call, parents=seen[name].parents if name in seen else []) for name, call in plain.outputs.items()
    ]
    return replace(traced, calls=[call for call in traced.calls if call.kind != "output"] + outputs)


class TracedSource:
    is_live = True

    def __init__(self, runner: Runner, batches: Iterator[Batch]) -> None:
        self.runner = runner
        self.batches = batches
        self.notes: list[str] = []
        #: Of its latest run.
        self.trace = Trace([])

    def start(self, batch: Batch, look: Look) -> Pending[Trace]:
        trace = self.trace = _run(self.runner, batch.inputs, batch, look, "source")
        return lambda: trace


class TracedTarget:
    def __init__(self, runner: Runner, source: TracedSource, layout: KnownLayout | None = None) -> None:
        self.runner = runner
        self._source = source
        self._arrange: target_layout.Arrangement | None = layout.fed if layout else None
        #: Whether its inputs showed that it has the source's layout.
        self.has_same_layout = False

    def fed(self, batch: Batch) -> Inputs:
        """The source's first run tells which layout the target takes."""
        if batch.target_inputs is not None:
            return batch.target_inputs
        if self._arrange:
            return self._arrange(batch.inputs)
        with self.runner.seeded():
            self._arrange = target_layout.arrangement(
                self._source.runner, self.runner, self._source.trace, batch.inputs
            )
        fed = self._arrange(batch.inputs)
        arrays = zip(listed(batch.inputs), listed(fed), strict=True)
        if any(given.ndim == 3 and given is not moved for given, moved in arrays):
            self._source.notes.append("The target was given the input with its last two axes exchanged.")
        self.has_same_layout = self._arrange is target_layout.unchanged and self._input_tells_layout(fed)
        return fed

    def _input_tells_layout(self, fed: Inputs) -> bool:
        """An ONNX file or a function has no layout of its own, and follows the model that it was made from."""
        sides = [self._source.runner.conventions, self.runner.conventions]
        firmly_last = any(side.channels_last and not side.either_order for side in sides)
        has_channels = any(values.ndim > 2 for values in listed(fed))
        return any(side.either_order for side in sides) and (has_channels or not firmly_last)

    def start(self, batch: Batch, look: Look) -> Pending[Trace]:
        trace = _run(self.runner, self.fed(batch), batch, look, "target")
        return lambda: trace


class FoundProbes:
    always_inside = False

    def __init__(self, source: Runner, target: TracedTarget, terms: Terms) -> None:
        self._source = source
        self._target = target
        self._terms = terms
        self._is_deriving = False
        #: Of the latest look inside, which is the first failure if there is one.
        self.pairing = Pairing(Trace([]), Trace([]), terms.tolerance)

    def pairs(self, expected: Trace, actual: Trace, look: Look) -> list[Pair]:
        tolerance = self._terms.tolerance
        expected.chosen = self._terms.outputs
        for output in expected.outputs.values():
            output.config[contract.SAME_LAYOUT] = self._target.has_same_layout
        if self._terms.layout:
            for output, answer in zip(expected.outputs.values(), self._terms.layout.outputs, strict=True):
                output.config[contract.ANSWER] = answer
        if look is Look.OUTPUTS:
            found = [contract.as_pair(*calls) for calls in contract.pair_outputs(expected, actual, tolerance)]
        else:
            self.pairing = Pairing(expected, actual, tolerance)
            found = [link.pair for link in self.pairing.links]
        rounding = long_sums.rounding(self.pairing.source, repeats=self._is_deriving)
        return [replace(pair, rounding=rounding) if pair.output else pair for pair in found]

    def derived(self, batch: Batch) -> Iterable[Variants]:
        self._is_deriving = True
        unseen = list(unreached.unseen_rows(self.pairing))
        yield [replace(batch, case="a second call", samples=(), is_second_call=True)]
        declared = self._source.input_shapes()
        count = self._terms.layout.samples if self._terms.layout else None
        for variants in derived.derived(batch):
            variants = [variant for variant in variants if count in (None, sample_count(variant.inputs))]
            yield [variant for variant in variants if _fits(variant, declared) or not _fits(batch, declared)]
        # A source that declares nothing may well be meant for one size, and its port too.
        yield [variant for variant in derived.resized(batch) if declared and _fits(variant, declared)]
        if self._terms.layout:
            yield from derived.other_sizes(batch, self._terms.layout.free_axes)
        for found in unseen if batch.target_inputs is None else ():
            if any(np.array_equal(values, found.source.inputs[0]) for values in listed(batch.inputs)):
                yield [_looking_up(batch, found)]

    def varied(self, blank: Batch) -> Iterable[Variants]:
        return [[derived.varied(blank)]] if blank.target_inputs is None else []

    def conclude(self, tally: Tally) -> Report:
        report, pairing = tally.report(), self.pairing
        compared = {call for _, call in pairing.outputs if call}
        if extra := [name for name, call in pairing.target.outputs.items() if call not in compared]:
            start = "--output left out" if self._terms.outputs else "Only the target gives"
            report.notes.append(f"{start} {some(extra)}; that was not compared.")
        if excused := [call.name for call in pairing.excused]:
            report.notes.append(f"Differences that the next layers undo, as a folded bias does: {some(excused, 3)}.")
        if not pairing.partners and not any(call.is_layer for call in pairing.twins):
            report.notes.append("No inner layers were paired, so only the outputs were compared.")
        reached = {name for call in pairing.reached() for name in call.weights}
        report.unproven = [name for name in pairing.target.weights if name not in reached]
        return report


def _fits(batch: Batch, declared: Sequence[tuple[int | None, ...]]) -> bool:
    """A Keras model may run on sizes that it was not made for. Named inputs may come in any order."""

    def has_shape(values: Array, shape: tuple[int | None, ...]) -> bool:
        sizes = zip(values.shape[1:], shape[1:], strict=False)
        return values.ndim == len(shape) and all(wanted in (size, None) for size, wanted in sizes)

    return all(any(has_shape(values, shape) for values in listed(batch.inputs)) for shape in declared)


def _case_for(unseen: unreached.UnseenRows) -> str:
    return f"ids that differ in {unseen.target.name}"


def _looking_up(batch: Batch, unseen: unreached.UnseenRows) -> Batch:
    """With some of the rows' ids in the second half of the last sample."""

    def put(values: Array) -> Array:
        if not np.array_equal(values, unseen.source.inputs[0]):
            return values
        changed = values.copy().reshape(-1)
        rows = unseen.rows[-max(1, values.shape[-1] // 2 if values.ndim else 1) :]
        changed[-len(rows) :] = rows
        return changed.reshape(values.shape)

    return replace(batch.changed(put), case=_case_for(unseen), samples=())


class TracedProof(Proof[Trace, Trace]):
    def __init__(self, source: Runner, target: Runner, batches: Iterator[Batch], terms: Terms) -> None:
        self.source = TracedSource(source, batches)
        self.target = TracedTarget(target, self.source, terms.layout)
        self.probes = FoundProbes(source, self.target, terms)
        self._terms = terms
        super().__init__(
            self.source, self.target, self.probes, terms.tolerance, only_given_inputs=terms.only_given_inputs
        )

    def run(self) -> Report:
        report = super().run()
        if report.passed and (difference := next(self._unreached_differences(), None)):
            report.passed, report.first_divergence = False, difference.at
            report.cause = Cause("weights-differ", difference.message)
            report.notes.insert(0, "The outputs agree on every input that was tried.")
        if report._evidence and self.target.runner.conventions.channels_last and report._evidence[0].ndim > 3:
            expected, actual = report._evidence
            report._evidence = (np.moveaxis(expected, -1, 1), np.moveaxis(actual, -1, 1))
        return report

    def _unreached_differences(self) -> Iterator[unreached.WeightDifference]:
        pairing = self.probes.pairing
        for unseen in unreached.unseen_rows(pairing):
            # Rows below the first that was used, as where positions start at 2, may never be.
            if _case_for(unseen) not in self.derived and unseen.rows[-1] > unseen.target.inputs[0].min():
                yield unseen.difference
        yield from unreached.silent_channels(pairing)
        if self._terms.idle_weights_count:
            yield from unreached.idle_layers(pairing, self.source.runner, self.target.runner)
