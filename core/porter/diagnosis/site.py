"""The first place where two runs part, and the experiments that can be made there."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from porter.parity import contract, views
from porter.parity.pairing import Pairing
from porter.running.protocol import Call, Inputs, Runner, Trace
from porter.support.arrays import Array


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    #: The target's module to blame, if that is not the site's own.
    at: str | None = None


@dataclass
class Site:
    pairing: Pairing
    source: Call
    target: Call
    runners: tuple[Runner, Runner]
    inputs: tuple[Inputs, Inputs]

    @property
    def tolerance(self) -> float:
        return self.pairing.tolerance

    @cached_property
    def fed_alike(self) -> bool:
        return views.closest(self.source.inputs[:1], self.target.inputs[:1])[0] <= self.tolerance

    def lead_up(self, call: Call) -> tuple[list[Call], list[Call]]:
        """On one side: the last calls before the site that agree or have weights, and the steps since, in order."""

        def between(one: Call) -> bool:
            return one not in self.pairing.agreed and not one.weights and one.kind != "input"

        upstream = set(call.ancestors(between))
        trace = self.pairing.target if call is self.target else self.pairing.source
        ordered = [one for one in trace.calls if one in upstream]
        return [one for one in ordered if not between(one)], [one for one in ordered if between(one)]

    def module_of(self, call: Call) -> str:
        """An operation is no module, so it is placed at the next one."""
        while not call.is_layer and call is not self.target and self.pairing.consumers[call]:
            call = self.pairing.consumers[call][0]
        return call.name

    def restored_by(self, weights: Mapping[str, Array] | None = None, **config: Any) -> bool:
        """Whether the target's layer agrees when it is run again with this change."""
        # One side may have the next norm or activation inside the layer.
        expected, after = list(self.source.outputs), self.pairing.consumers[self.source]
        expected += [values for one in after if not one.weights for values in one.outputs]
        try:
            return views.closest(expected, self.runners[1].rerun(self.target, weights, **config))[0] <= self.tolerance
        except Exception:
            return False

    def model_restored_by(self, weights: Mapping[str, Array] | None = None, inputs: Inputs = None) -> bool:
        """Whether the site agrees when the whole target is run again with this change."""
        try:
            again = self.runners[1].trace(self.inputs[1] if inputs is None else inputs, weights)
        except Exception:
            return False
        call = same_call(self.pairing.target, self.target, again)
        if call is None or call.kind == "output":
            return call is not None and contract.error(self.source, call) <= self.tolerance
        return views.closest(self.source.outputs, call.outputs)[0] <= self.tolerance

    def outputs_restored_by(self, weights: Mapping[str, Array]) -> bool:
        again = self.runners[1].trace(self.inputs[1], weights, inner=False)
        pairs = contract.pair_outputs(self.pairing.source, again, self.tolerance)
        return contract.all_agree(pairs, self.tolerance)


def same_call(trace: Trace, call: Call, again: Trace) -> Call | None:
    """The call that a second run made in this one's place."""
    first, second = (
        [one for one in run.calls if (one.name, one.label) == (call.name, call.label)] for run in (trace, again)
    )
    return second[first.index(call)] if len(first) == len(second) else None
