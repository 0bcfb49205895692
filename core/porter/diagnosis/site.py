"""The first place where two runs part, and the experiments that can be made there."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from porter.diagnosis.alignment import Stretch, hide_masked, locate
from porter.proof import joining, views
from porter.proof.pairing import Pairing
from porter.running.calling import CANNOT_RUN, NotSupported, into_model, reporting_model_errors
from porter.running.runner import Runner, Weights
from porter.running.survey import Operation
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    #: The target's module to blame, if that is not the site's own.
    at: str | None = None
    #: Whether the finding is true, but does not explain the whole difference.
    partial: bool = False


def contrast(kind: str, source: str, target: str, change: str, at: str | None = None) -> Finding:
    """What each side does, and what to change."""
    return Finding(kind, f"the source {source};\nthe target {target}.\n{change}", at)


class Stretches(NamedTuple):
    source: Stretch
    target: Stretch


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

    @cached_property
    def ran_otherwise(self) -> bool:
        """Whether an output is not what the traced run gave, as when hooks keep a model off its fused kernels."""
        traced = [values for call in self.target.parents for values in call.outputs]
        if self.target.kind != "output" or not traced:
            return False
        return (
            views.closest(traced, self.source.outputs).error <= self.tolerance
            and not self.target.conventions.either_order
        )

    @cached_property
    def operations(self) -> Stretches | None:
        """Both sides' single operations, up to the site's input if that differs already, and else to its output."""
        try:
            with reporting_model_errors("a model failed"):
                theirs = into_model(self.source_runner.operations, self.source_inputs, fused=self.ran_otherwise)
                ours = into_model(self.target_runner.operations, self.target_inputs, fused=self.ran_otherwise)
        except CANNOT_RUN:
            return None
        both = (self.source, self.target)
        theirs, ours = self.pairing.joined(theirs, ours)
        # Only one side may pad in a step of its own.
        is_padded = self.target.kind == "conv" and len({call.inputs[0].size for call in both if call.inputs}) > 1
        at_inputs = not self.fed_alike and not is_padded and all(call.inputs and call.parents for call in both)
        their_end, our_end = (
            locate(trace, call.inputs[0] if at_inputs else call.outputs[0])
            for trace, call in zip((theirs, ours), both, strict=True)
        )
        for trace in (theirs, ours, theirs.unjoined, ours.unjoined):
            if trace:
                hide_masked(trace)
        if not their_end or not our_end or not all(any(call.parents for call in side.calls) for side in (theirs, ours)):
            return None
        return Stretches(
            Stretch(theirs, ours, their_end, self.tolerance), Stretch(ours, theirs, our_end, self.tolerance)
        )

    def place_of(self, operation: Call) -> str:
        """Name the layer of one of the target's operations, or else the next layer in its module, or that module."""
        assert self.operations
        layers = {call.name for call in self.pairing.target.calls if call.is_layer}
        for call in [operation, *self.operations.target.following(operation)]:
            scopes = [call.name[: mark.start()] for mark in re.finditer(r"[./]|$", call.name)]
            if layer := next((scope for scope in scopes if scope in layers), None):
                is_beside = call is operation or layer.startswith(operation.name)
                return layer if is_beside else operation.name
        return operation.name or self.target.name

    def position(self, call: Call) -> int:
        source, target = self.pairing.source.positions, self.pairing.target.positions
        return source[call] if call in source else target[call]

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
            with reporting_model_errors(f"{call.name} failed"):
                results = [into_model(runner.rerun, step, weights, **config) for step in call.steps or [call]]
        except CANNOT_RUN:
            return []
        if call.time_axis is None:
            return results[0]
        return [np.concatenate([outputs[0] for outputs in results], call.time_axis)]

    def agrees_without(self, operations: list[Call], *, in_source: bool) -> bool | None:
        """Whether the outputs agree once one side leaves these operations out. None if it cannot."""
        skipped = {Operation(call.name, call.label, call.line) for call in operations}
        runner, inputs = (
            (self.source_runner, self.source_inputs) if in_source else (self.target_runner, self.target_inputs)
        )
        try:
            with reporting_model_errors("the model failed"):
                without = into_model(runner.outputs_without, inputs, skipped)
        except NotSupported:
            return None
        except CANNOT_RUN:
            return False
        contract = self.pairing.contract
        source, target = (without, self.pairing.target) if in_source else (self.pairing.source, without)
        # Bare outputs do not show whether their channels may have moved, so any usual layout will do.
        errors = [
            views.closest(theirs.outputs, ours.outputs).error if ours else np.inf
            for theirs, ours in contract.paired(source, target, self.tolerance)
        ]
        before = max(contract.error(theirs, ours) for theirs, ours in self.pairing.outputs if ours)
        return max(errors) <= min(self.tolerance, max(before / 10, views.ROUNDING / 10))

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
            again = self.target_runner.checked_trace(inputs, "target", weights, inner=inner)
        except CANNOT_RUN:
            return None
        return joining.joined(again, self.pairing.cuts[1], self.pairing.source) if inner else again

    def model_restored_by(self, weights: Weights | None = None, inputs: Inputs | None = None) -> bool:
        """Whether the site agrees when the whole target is run again with this change."""
        again = self._target_again(weights, self.target_inputs if inputs is None else inputs, inner=True)
        call = self.pairing.target.same_call(self.target, again) if again else None
        if call is None:
            return False
        if call.kind == "output":
            return self.pairing.contract.error(self.source, call) <= self.tolerance
        return views.closest(self.source.outputs, call.outputs).error <= self.tolerance

    def next_restored_by(self, weights: Weights) -> bool:
        """Whether the next paired layer then gets what the source's does."""
        reached = {self.target}
        for call in self.pairing.target.calls:
            if reached.isdisjoint(call.parents):
                continue
            if call in self.pairing.partners:
                again = self._target_again(weights, self.target_inputs, inner=True)
                mended = self.pairing.target.same_call(call, again) if again else None
                theirs = self.pairing.partners[call]
                return mended is None or views.closest(theirs.inputs[:1], mended.inputs[:1]).error <= self.tolerance
            reached.add(call)
        return False

    def outputs_restored_by(self, weights: Weights) -> bool:
        again = self._target_again(weights, self.target_inputs, inner=False)
        if again is None:
            return False
        contract = self.pairing.contract
        return contract.all_agree(contract.paired(self.pairing.source, again, self.tolerance), self.tolerance)
