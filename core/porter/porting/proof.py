"""Run the target beside an oracle, and judge every probe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from porter.parity.reference import Observation
from porter.parity.report import Report
from porter.parity.tally import Pair, Tally
from porter.porting.batches import Batch
from porter.porting.oracles import Oracle
from porter.porting.sides import Side, Values
from porter.running.worker import ModelFailed
from porter.support import progress
from porter.support.arrays import Array

# Enough for an odd and an even size, without holding a data set's activations.
_KEPT_BATCHES = 2


@dataclass(frozen=True)
class Trial:
    """How a variant of the target fared."""

    agrees: bool
    #: The largest error at an output, or None if it has no finite one.
    output_error: float | None
    failed: frozenset[str]


class Proof:
    def __init__(self, oracle: Oracle, target: Side, tolerance: float, *, trim: bool = False) -> None:
        self.oracle, self.target, self.tolerance, self.trim = oracle, target, tolerance, trim
        ours, theirs = ({probe.name: probe for probe in one.probes()} for one in (target.model, oracle.model))
        every = theirs | ours
        for name, probe in list(every.items()):
            if probe.output and name not in oracle.probes and probe.stand_in in oracle.probes:
                every[name] = replace(probe, output=False)
                every[probe.stand_in] = replace(every[probe.stand_in], output=True)
        # An output that only one side has is a difference. An inner probe is just not compared.
        self._probes = {
            name: probe
            for name, probe in every.items()
            if probe.output or (name in oracle.probes and name in target.taps)
        }
        self.kept: list[tuple[Batch, list[Observation]]] = []
        self.tally = Tally(tolerance)

    def run(self) -> Report:
        for number, batch in enumerate(self.oracle.batches, 1):
            progress.say(f"Running both sides: {batch.case}", f"batch {number}" * bool(batch.samples))
            expected, actual = self.oracle.start(batch), self.target.start(batch, self._probes)
            observed = expected()
            failed_before = self.tally.first_failure
            agreed = self.tally.add(batch.case, self._pairs(observed, actual()), batch.samples)
            if not agreed and self.tally.first_failure is not failed_before:
                self.kept = [(batch, observed)]
            elif len(self.kept) < _KEPT_BATCHES and not self.tally.first_failure:
                self.kept.append((batch, observed))
        if not self.tally.responsive and not self.tally.first_failure:
            self._try_another_input()
        report = self.tally.report()
        report.unproven = self.target.ask("unexercised")
        report.notes += self.oracle.notes
        return report

    def _try_another_input(self) -> None:
        """One sample cannot show that the outputs depend on it. More than one must show it themselves."""
        if len(self.kept) == 1 and len(self.kept[0][0].values) == 1:
            batch, observed = self.kept[0]
            other = Batch(batch.case, np.flip(batch.values).copy())
            self.tally.observe(
                [pair for pair in self._pairs(observed, self.target.start(other, self._probes)()) if pair.output]
            )

    def _pairs(self, observed: list[Observation], actual: Values) -> list[Pair]:
        by_probe: dict[str, list[Observation]] = {}
        for observation in observed:
            by_probe.setdefault(observation.probe, []).append(observation)
        pairs = []
        for name, probe in self._probes.items():
            target = self.target.taps[name].at if name in self.target.taps else name
            for observation in by_probe.get(name, [Observation(name, name, None)]):
                seen = self._trimmed(observation, probe.vector)
                pairs.append(Pair(name, seen.name, target, *seen.beside(actual.get(name)), output=probe.output))
        return pairs

    def _trimmed(self, seen: Observation, dimension: str | None) -> Observation:
        trim = self.target.model.architecture.trim
        if not (self.trim and trim and dimension in trim.dimensions):
            return seen
        if seen.values is None or seen.values.shape[1:] != (trim.length,):
            return seen
        rest = seen.values[:, 1:]
        return replace(seen, values=rest / rest.sum(1, keepdims=True) if seen.view == "softmax" else rest)

    def trial(
        self,
        settings: Mapping[str, Any] | None = None,
        replaced: Values | None = None,
        change: Callable[[Array], Array] | None = None,
    ) -> Trial:
        """Run the target again with other settings, weights or input, on the batches that were kept."""
        self.target.vary(settings or {}, replaced)
        tally = Tally(self.tolerance)
        try:
            for batch, observed in self.kept:
                actual = self.target.start(
                    replace(batch, values=change(batch.values)) if change else batch, self._probes, variant=True
                )()
                if not tally.add(batch.case, self._pairs(observed, actual)):
                    break
        except ModelFailed:
            return Trial(False, None, frozenset(self._probes))
        results = tally.report().probes
        worst = max((one for one in results if self._probes[one.name].output), key=lambda one: one.badness)
        failed = frozenset(one.name for one in results if not one.passed)
        return Trial(not failed, worst.error, failed)
