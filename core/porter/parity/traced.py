"""A proof of two models with no plugin. Its probes are found by pairing their traces."""

from collections.abc import Iterator

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.parity import contract, feeding
from porter.parity.pairing import Pairing
from porter.parity.proof import Proof
from porter.parity.report import Report
from porter.parity.sides import Look
from porter.parity.tally import Pair, Tally
from porter.running.runner import CANNOT_RUN, Runner
from porter.running.trace import Trace
from porter.running.worker import Pending
from porter.support.arrays import Inputs, listed, sample_count
from porter.support.errors import some


class TracedSource:
    def __init__(self, runner: Runner, batches: Iterator[Batch]) -> None:
        self.runner = runner
        self.batches = batches
        self.notes: list[str] = []
        #: Of its latest run.
        self.trace = Trace([])

    def start(self, batch: Batch, look: Look) -> Pending[Trace]:
        trace = self.trace = feeding.traced(self.runner, batch.inputs, "source", inner=look is Look.INSIDE)
        return lambda: trace


class TracedTarget:
    def __init__(self, runner: Runner, source: TracedSource) -> None:
        self.runner = runner
        self._source = source
        self._arrange: feeding.Arrangement | None = None

    def fed(self, batch: Batch) -> Inputs:
        """The source's first run tells which layout the target takes."""
        if batch.target_inputs is not None:
            return batch.target_inputs
        if self._arrange:
            return self._arrange(batch.inputs)
        self._arrange = feeding.arrangement(self._source.runner, self.runner, self._source.trace, batch.inputs)
        fed = self._arrange(batch.inputs)
        arrays = zip(listed(batch.inputs), listed(fed), strict=True)
        if any(given.ndim == 3 and given is not moved for given, moved in arrays):
            self._source.notes.append("The target was given the input with its last two axes exchanged.")
        return fed

    def start(self, batch: Batch, look: Look) -> Pending[Trace]:
        trace = feeding.traced(self.runner, self.fed(batch), "target", inner=look is Look.INSIDE)
        return lambda: trace


class FoundProbes:
    always_inside = False

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        #: Of the latest look inside, which is the first failure if there is one.
        self.pairing = Pairing(Trace([]), Trace([]), tolerance)

    def pairs(self, expected: Trace, actual: Trace, look: Look) -> list[Pair]:
        if look is Look.OUTPUTS:
            return [contract.as_pair(*calls) for calls in contract.pair_outputs(expected, actual, self._tolerance)]
        self.pairing = Pairing(expected, actual, self._tolerance)
        return [link.pair for link in self.pairing.links]

    def conclude(self, tally: Tally) -> Report:
        report, pairing = tally.report(), self.pairing
        compared = {call for _, call in pairing.outputs if call}
        if extra := [name for name, call in pairing.target.outputs.items() if call not in compared]:
            report.notes.append(f"Only the target gives {some(extra)}; that was not compared.")
        if excused := [call.name for call in pairing.excused]:
            report.notes.append(f"Differences that the next layers undo, as a folded bias does: {some(excused, 3)}.")
        if not pairing.partners and not any(call.is_layer for call in pairing.twins):
            report.notes.append("No inner layers were paired, so only the outputs were compared.")
        reached = {name for output in compared for call in output.ancestors() for name in call.weights}
        report.unproven = [name for name in pairing.target.weights if name not in reached]
        return report


class TracedProof(Proof[Trace, Trace]):
    def __init__(self, source: Runner, target: Runner, batches: Iterator[Batch], tolerance: float) -> None:
        self.source = TracedSource(source, batches)
        self.target = TracedTarget(target, self.source)
        self.probes = FoundProbes(tolerance)
        super().__init__(self.source, self.target, self.probes, tolerance)

    def run(self) -> Report:
        report = super().run()
        if not self.tally.first_failure and self._loses_batch_axis():
            report.notes.append("With a batch of one, the target loses its batch axis. Give squeeze() an axis.")
        if report._evidence and self.target.runner.conventions.channels_last and report._evidence[0].ndim > 3:
            expected, actual = report._evidence
            report._evidence = (np.moveaxis(expected, -1, 1), np.moveaxis(actual, -1, 1))
        return report

    def _loses_batch_axis(self) -> bool:
        batch = self.kept[0].batch
        if (sample_count(batch.inputs) or 0) < 2:
            return False
        try:
            _, pairs = self._run_both(batch.changed(lambda values: values[:1]), Look.OUTPUTS)
        except CANNOT_RUN:  # a model may insist on its batch size
            return False
        both = [(pair.expected, pair.actual) for pair in pairs if pair.expected is not None]
        return any(actual is not None and actual.ndim < expected.ndim for expected, actual in both)
