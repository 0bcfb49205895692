"""Compare two flavours of an architecture at the probes that its plugin declares."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from porter.declare.inputs.batch import Batch
from porter.declare.layers import Settings
from porter.declare.model import Model
from porter.declare.probes import Probe
from porter.proof import cases, unreached
from porter.proof.comparison import Comparison, Look, Oracle, Side
from porter.proof.driver import Proof
from porter.proof.hosted import Hosted, Values, Variant
from porter.proof.observation import Observation
from porter.proof.prefetch import Prefetched
from porter.running.calling import CANNOT_RUN
from porter.running.own_code import named_limit
from porter.running.runner import Weights
from porter.running.survey import Survey
from porter.support.arrays import Array
from porter.verdict.pair import Pair
from porter.verdict.report import Report
from porter.verdict.standard import Standard

Observations = list[Observation]
#: Given the names of the target's weights on which no probe depends, it finds those that are not the source's.
WeightAudit = Callable[[Sequence[str], Standard], Iterator[unreached.WeightDifference]]


class FlavourOracle(Oracle[Observations]):
    """An oracle that answers in the terms of one flavour."""

    model: Model

    @property
    def probes(self) -> set[str]:
        """The probes that it can observe."""
        raise NotImplementedError

    def survey(self, batch: Batch, *, in_depth: bool = False) -> Survey:
        """Its settings alone are read, so that a source whose answers are cached need not start."""
        limits = (named_limit(name, value) for name, value in self.model.settings.items())
        return Survey(limits=set(filter(None, limits)))


class DeclaredComparison(Comparison[Observations, Values]):
    oracle: FlavourOracle
    target: Hosted

    def __init__(
        self,
        oracle: FlavourOracle,
        target: Hosted,
        *,
        trim: bool = False,
        audit: WeightAudit | None = None,
        foreseen: Settings | None = None,
    ) -> None:
        """`foreseen` are other settings with which the caller is going to try the target."""
        super().__init__(oracle, target)
        self.trim = trim
        self.may_run_ahead = not target.is_streamed
        self._audit = audit
        self._foreseen = foreseen
        self._foreseen_variant: Side[Values] | None = None
        self._unexercised: list[str] = []
        every = {probe.name: probe for model in (oracle.model, target.model) for probe in model.probes()}
        for name, probe in list(every.items()):
            if probe.output and name not in oracle.probes and probe.stand_in in oracle.probes:
                every[name] = replace(probe, output=False)
                every[probe.stand_in] = replace(every[probe.stand_in], output=True)
        #: An output that only one side has is a difference. Such an inner probe is just not compared.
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
            place = self.target.taps[name].at if name in self.target.taps else name
            for observation in by_probe.get(name, [Observation(name, name, None)]):
                seen = self._trimmed(observation, probe)
                pairs.append(Pair(name, seen.name, place, *seen.beside(actual.get(name)), output=probe.output))
        return pairs

    def _trimmed(self, seen: Observation, probe: Probe) -> Observation:
        """Take out of the source's values the first class, which the user had the port drop."""
        trim = self.target.model.architecture.trim if self.trim else None
        if not trim or probe.vector not in trim.dimensions:
            return seen
        if seen.values is None or seen.values.shape[1:] != (trim.length,):
            return seen
        rest = seen.values[:, 1:]
        return replace(seen, values=rest / rest.sum(1, keepdims=True) if seen.view == "softmax" else rest)

    def varied(self, batch: Batch) -> Iterable[Batch]:
        return cases.for_flavour(self.oracle.model, None)

    def plan_ahead(self, batches: Sequence[Batch], thread: ThreadPoolExecutor) -> None:
        if self._foreseen:
            variant = Prefetched(Variant(self.target, self._foreseen), thread)
            variant.plan((batch, Look.OUTPUTS) for batch in batches[:1])
            self._foreseen_variant = variant

    def variant(self, settings: Settings) -> Side[Values]:
        """The target with other settings."""
        if self._foreseen_variant and settings == self._foreseen:
            return self._foreseen_variant
        return Variant(self.target, settings)

    def check(self, proof: Proof[Any]) -> None:
        self._unexercised = self.target.runner.unexercised()
        if self._audit and proof.tally.is_passing:
            unreached.report_to(proof.tally, self._audit(self._unexercised, proof.standard))

    def described(self, report: Report) -> Report:
        return replace(report, unproven=self._unexercised)


DeclaredProof = Proof[DeclaredComparison]


@dataclass(frozen=True)
class Trial:
    """How a variant of the target fared."""

    agrees: bool
    #: The largest error at an output, or None if it has no finite one.
    output_error: float | None
    #: The names of the probes that differ.
    failed: frozenset[str]
    ran: bool = True


def trial(
    proof: DeclaredProof,
    settings: Settings | None = None,
    replaced: Weights | None = None,
    change: Callable[[Array], Array] | None = None,
) -> Trial:
    """Run the target again with other settings, other weights or a changed input, and judge every probe."""
    return _trial(proof, Variant(proof.comparison.target, settings or {}, replaced or {}, change), Look.INSIDE)


def trial_of_outputs(proof: DeclaredProof, settings: Settings) -> Trial:
    return _trial(proof, proof.comparison.variant(settings), Look.OUTPUTS)


def _trial(proof: DeclaredProof, variant: Side[Values], look: Look) -> Trial:
    compared = proof.comparison.compared
    try:
        results = proof.retry(variant, look).probes
    except CANNOT_RUN:
        return Trial(agrees=False, output_error=None, failed=frozenset(compared), ran=False)
    outputs = [result for result in results if compared[result.name].output]
    failed = frozenset(result.name for result in results if not result.passed)
    return Trial(not failed, max(outputs, key=lambda result: result.badness).error, failed)
