"""The first place where two runs part, and the experiments that can be made there."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from porter.parity import contract, feeding, views
from porter.parity.pairing import Pairing
from porter.running.runner import CANNOT_RUN, Runner, Weights
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    #: The target's module to blame, if that is not the site's own.
    at: str | None = None
    #: It is true, but does not explain the whole difference.
    partial: bool = False


class LeadUp(NamedTuple):
    """What comes before the site on one side, in order."""

    #: The last calls that agree or have weights.
    starts: list[Call]
    #: The calls since.
    steps: list[Call]


@dataclass
class Site:
    pairing: Pairing
    source: Call
    target: Call
    source_runner: Runner
    target_runner: Runner
    source_inputs: Inputs
    target_inputs: Inputs

    @property
    def tolerance(self) -> float:
        return self.pairing.tolerance

    @cached_property
    def fed_alike(self) -> bool:
        return views.closest(self.source.inputs[:1], self.target.inputs[:1]).error <= self.tolerance

    def lead_up(self, call: Call) -> LeadUp:
        def between(step: Call) -> bool:
            return step not in self.pairing.agreed and not step.weights and step.kind != "input"

        upstream = set(call.ancestors(between))
        trace = self.pairing.target if call is self.target else self.pairing.source
        ordered = [step for step in trace.calls if step in upstream]
        return LeadUp([step for step in ordered if not between(step)], [step for step in ordered if between(step)])

    def agreed_values(self, calls: list[Call]) -> list[Array]:
        """The outputs of those calls that agree with the other side."""
        return [values for call in calls if call in self.pairing.agreed for values in call.outputs]

    def module_of(self, call: Call) -> str:
        """An operation is no module, so it is placed at the next one."""
        while not call.is_layer and call is not self.target and self.pairing.consumers[call]:
            call = self.pairing.consumers[call][0]
        return call.name

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        """One side's layer, run again with a change. Empty if it cannot be."""
        runner = self.source_runner if call in self.pairing.source.calls else self.target_runner
        try:
            with feeding.running(f"{call.name} failed"):
                return runner.rerun(call, weights, **config)
        except CANNOT_RUN:
            return []

    def restored_by(self, weights: Weights | None = None, **config: object) -> bool:
        """Whether the target's layer agrees when it is run again with this change."""
        # One side may have the next norm or activation inside the layer.
        expected = list(self.source.outputs)
        for following in self.pairing.consumers[self.source]:
            if not following.weights:
                expected += following.outputs
        return views.closest(expected, self.rerun(self.target, weights, **config)).error <= self.tolerance

    def _target_again(self, weights: Weights | None, inputs: Inputs, *, inner: bool) -> Trace | None:
        try:
            return feeding.traced(self.target_runner, inputs, "target", weights, inner=inner)
        except CANNOT_RUN:
            return None

    def model_restored_by(self, weights: Weights | None = None, inputs: Inputs | None = None) -> bool:
        """Whether the site agrees when the whole target is run again with this change."""
        again = self._target_again(weights, self.target_inputs if inputs is None else inputs, inner=True)
        call = self.pairing.target.same_call(self.target, again) if again else None
        if call is None:
            return False
        if call.kind == "output":
            return contract.error(self.source, call) <= self.tolerance
        return views.closest(self.source.outputs, call.outputs).error <= self.tolerance

    def outputs_restored_by(self, weights: Weights) -> bool:
        again = self._target_again(weights, self.target_inputs, inner=False)
        if again is None:
            return False
        return contract.all_agree(contract.pair_outputs(self.pairing.source, again, self.tolerance), self.tolerance)
