"""A proof on the probes that a plugin declares."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from porter.declare.inputs.batch import Batch
from porter.declare.inputs.derived import Variants
from porter.declare.layers import Settings
from porter.declare.model import Model
from porter.declare.probes import Probe
from porter.proof import cases
from porter.proof.driver import Proof
from porter.proof.hosted import Hosted, Values, Variant
from porter.proof.prefetch import Ahead
from porter.proof.reference import Observation
from porter.proof.sides import Look, Oracle, Side
from porter.running.runner import CANNOT_RUN, Weights
from porter.support.arrays import Array
from porter.verdict.report import Report
from porter.verdict.standard import Pair
from porter.verdict.tally import Tally

Observations = list[Observation]


class FlavourOracle(Oracle[Observations], Protocol):
    """An oracle that answers in one flavour's terms."""

    model: Model
    #: What it is, for the verdict.
    basis: str

    @property
    def probes(self) -> set[str]:
        """Those that it can observe."""


class DeclaredProbes:
    always_inside = True

    def __init__(self, oracle: FlavourOracle, target: Hosted, trim: bool) -> None:
        self._source = oracle.model
        self._target = target
        self._trim = target.model.architecture.trim if trim else None
        every = {probe.name: probe for model in (oracle.model, target.model) for probe in model.probes()}
        for name, probe in list(every.items()):
            if probe.output and name not in oracle.probes and probe.stand_in in oracle.probes:
                every[name] = replace(probe, output=False)
                every[probe.stand_in] = replace(every[probe.stand_in], output=True)
        #: An output that only one side has is a difference. An inner probe is just not compared.
        self.compared = {
            name: probe
            for name, probe in every.items()
            if probe.output or (name in oracle.probes and name in target.taps)
        }
        target.become_target(self.compared)

    def pairs(self, expected: Observations, actual: Values, look: Look) -> list[Pair]:
        by_probe: dict[str, Observations] = {}
        for observation in expected:
            by_probe.setdefault(observation.probe, []).append(observation)
        pairs = []
        for name, probe in self.compared.items():
            if look is Look.OUTPUTS and not probe.output:
                continue
            place = self._target.taps[name].at if name in self._target.taps else name
            for observation in by_probe.get(name, [Observation(name, name, None)]):
                seen = self._trimmed(observation, probe)
                pairs.append(Pair(name, seen.name, place, *seen.beside(actual.get(name)), output=probe.output))
        return pairs

    def _trimmed(self, seen: Observation, probe: Probe) -> Observation:
        if not self._trim or probe.vector not in self._trim.dimensions:
            return seen
        if seen.values is None or seen.values.shape[1:] != (self._trim.length,):
            return seen
        rest = seen.values[:, 1:]
        return replace(seen, values=rest / rest.sum(1, keepdims=True) if seen.view == "softmax" else rest)

    def derived(self, batch: Batch) -> Iterable[Variants]:
        return self._source.input_kind.derived(self._source, batch)

    def varied(self, blank: Batch) -> Iterable[Variants]:
        return ([batch] for batch in cases.for_flavour(self._source, None))

    def conclude(self, tally: Tally) -> Report:
        report = tally.report()
        report.unproven = self._target.runner.unexercised()
        return report


@dataclass(frozen=True)
class Trial:
    """How a variant of the target fared."""

    agrees: bool
    #: The largest error at an output, or None if it has no finite one.
    output_error: float | None
    failed: frozenset[str]
    ran: bool = True


class DeclaredProof(Proof[Observations, Values]):
    def __init__(
        self,
        oracle: FlavourOracle,
        target: Hosted,
        tolerance: float,
        *,
        trim: bool = False,
        only_given_inputs: bool = False,
    ) -> None:
        probes = DeclaredProbes(oracle, target, trim)
        super().__init__(oracle, target, probes, tolerance, only_given_inputs=only_given_inputs)
        self.oracle = oracle
        self.target = target
        self.trim = trim
        self.compared = probes.compared
        self._foreseen: tuple[Settings, Side[Values]] | None = None

    def run(self) -> Report:
        report = super().run()
        report.oracle = self.oracle.basis
        return report

    def trial(
        self,
        settings: Settings | None = None,
        replaced: Weights | None = None,
        change: Callable[[Array], Array] | None = None,
    ) -> Trial:
        """Run the target again with other settings, weights or input."""
        return self._trial(Variant(self.target, settings or {}, replaced or {}, change), Look.INSIDE)

    def foresee_trial(self, settings: Settings, batches: Iterable[Batch]) -> None:
        """While `running_ahead`."""
        variant = Ahead(Variant(self.target, settings), self._early)
        variant.plan((batch, Look.OUTPUTS) for batch in batches)
        self._foreseen = (settings, variant)

    def trial_of_outputs(self, settings: Settings) -> Trial:
        if self._foreseen and self._foreseen[0] == settings:
            return self._trial(self._foreseen[1], Look.OUTPUTS)
        return self._trial(Variant(self.target, settings), Look.OUTPUTS)

    def _trial(self, variant: Side[Values], look: Look) -> Trial:
        try:
            results = self.retry(variant, look).probes
        except CANNOT_RUN:
            return Trial(False, None, frozenset(self.compared), ran=False)
        outputs = [result for result in results if self.compared[result.name].output]
        failed = frozenset(result.name for result in results if not result.passed)
        return Trial(not failed, max(outputs, key=lambda result: result.badness).error, failed)
