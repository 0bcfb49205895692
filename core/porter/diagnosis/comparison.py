"""Compare two running models with no declarations: pair, judge, diagnose."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from porter.diagnosis.diagnose import diagnose
from porter.parity import contract, feeding
from porter.parity.pairing import Pairing
from porter.parity.report import Cause, Report
from porter.parity.tally import Pair, Tally
from porter.running.protocol import Inputs, Runner, Trace
from porter.support import progress
from porter.support.errors import PorterError, some


@dataclass(frozen=True)
class Feed:
    """One batch."""

    source: Inputs
    #: None to derive them from the source's.
    target: Inputs = None
    samples: Sequence[str] = ()


class Comparison:
    """The first batch is compared at every layer. The rest are compared at the outputs, unless those differ."""

    def __init__(self, source: Runner, target: Runner, tolerance: float) -> None:
        self.runners, self.tally = (source, target), Tally(tolerance)
        self._arrange: Callable[[Inputs], Inputs] | None = None
        self._verdict: tuple[str, Cause] | None = None
        self._notes: list[str] = []
        self._unproven: list[str] = []

    def run(self, feeds: Iterable[Feed]) -> Report:
        first: tuple[Inputs, Inputs] | None = None
        for number, feed in enumerate(feeds, 1):
            progress.say("Running both models", f"batch {number}" * (number > 1))
            if first is None:
                first = self._in_depth(feed)
                continue
            pairs = self._at_outputs(feed.source, self._target_inputs(feed))
            if self._verdict or self._agree(pairs):
                self.tally.add("input", pairs, feed.samples)
            else:
                self._in_depth(feed)
        if first is None:
            raise PorterError("there are no inputs to compare the models on. Give at least one sample.")
        if not self._verdict:
            self._try_others(*first)
        report = self.tally.report()
        if self._verdict:
            report.first_divergence, report.cause = self._verdict
        if report._evidence and self.runners[1].style == "keras" and report._evidence[0].ndim > 3:
            report._evidence = (np.moveaxis(report._evidence[0], -1, 1), np.moveaxis(report._evidence[1], -1, 1))
        report.notes += self._notes
        report.unproven = self._unproven
        return report

    def _agree(self, pairs: list[Pair]) -> bool:
        return Tally(self.tally.tolerance).add("", pairs)

    def _target_inputs(self, feed: Feed) -> Inputs:
        return feed.target if feed.target is not None or not self._arrange else self._arrange(feed.source)

    def _traces(self, inputs: tuple[Inputs, Inputs]) -> list[Trace]:
        sides = zip(self.runners, inputs, ("source", "target"), strict=True)
        return [feeding.traced(runner, batch, side, inner=False) for runner, batch, side in sides]

    def _at_outputs(self, *inputs: Inputs) -> list[Pair]:
        theirs, ours = self._traces((inputs[0], inputs[1]))
        return [contract.as_pair(*two) for two in contract.pair_outputs(theirs, ours, self.tally.tolerance)]

    def _in_depth(self, feed: Feed) -> tuple[Inputs, Inputs]:
        theirs = feeding.traced(self.runners[0], feed.source, "source")
        if feed.target is None and not self._arrange:
            self._arrange = feeding.arrangement(*self.runners, theirs, feed.source)
        inputs = (feed.source, self._target_inputs(feed))
        pairing = Pairing(theirs, feeding.traced(self.runners[1], inputs[1], "target"), self.tally.tolerance)
        if not self.tally.add("input", [link.pair for link in pairing.links], feed.samples):
            progress.say("Looking for the cause")
            link = next(link for link in pairing.links if not self._agree([link.pair]))
            finding = diagnose(pairing, link, self.runners, inputs)
            self._verdict = (finding.at or link.pair.target, Cause(finding.kind, finding.message))
        self._coverage(pairing)
        given, fed = map(feeding.arrays, inputs)
        if feed.target is None and any(a.ndim == 3 and a is not b for a, b in zip(given, fed, strict=True)):
            self._notes.append("The target was given the input with its last two axes exchanged.")
        return inputs

    def _coverage(self, pairing: Pairing) -> None:
        self._notes = []
        compared = {call for _, call in pairing.outputs if call}
        if extra := [name for name, call in pairing.target.outputs.items() if call not in compared]:
            self._notes.append(f"Only the target gives {some(extra)}; that was not compared.")
        if excused := [call.name for call in pairing.excused]:
            self._notes.append(f"Differences that the next layers undo, as a folded bias does: {some(excused, 3)}.")
        if not pairing.partners and not any(call.is_layer for call in pairing.twins):
            self._notes.append("No inner layers were paired, so only the outputs were compared.")
        reached = {name for call in compared for one in call.ancestors() for name in one.weights}
        self._unproven = [name for name in pairing.target.weights if name not in reached]

    def _try_others(self, theirs: Inputs, ours: Inputs) -> None:
        """Whether the outputs depend on the input, and whether a batch of one keeps its axis."""

        def other(values: np.ndarray) -> np.ndarray:
            return values * 0.5 + 0.25 if values.dtype.kind == "f" else np.roll(values, 1)

        count = {len(one) if one.ndim else 0 for one in feeding.arrays(theirs)}
        try:
            if not self.tally.responsive and count == {1}:
                self.tally.observe(self._at_outputs(feeding.each(other, theirs), feeding.each(other, ours)))
            if len(count) == 1 and min(count) > 1:
                single = self._at_outputs(*(feeding.each(lambda one: one[:1], batch) for batch in (theirs, ours)))
                if any(
                    pair.actual is not None and pair.expected is not None and pair.actual.ndim < pair.expected.ndim
                    for pair in single
                ):
                    self._notes.append("With a batch of one, the target loses its batch axis. Give squeeze() an axis.")
        except PorterError:
            pass  # a model may insist on its batch size
