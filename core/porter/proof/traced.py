"""Compare two models that have no plugin. Their probes are found by pairing their traces."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder, Drive
from porter.declare.inputs.space import InputSpace
from porter.proof import drives, joining, target_layout, unreached
from porter.proof.comparison import Batches, Comparison, Look, Oracle, Side
from porter.proof.contract import OutputContract, OutputPlace
from porter.proof.driver import Proof
from porter.proof.hunt.lead import Lead
from porter.proof.pairing import Pairing
from porter.running.calling import into_model, reporting_model_errors
from porter.running.nudging import nudged_inputs
from porter.running.rounding import Expansion
from porter.running.runner import Runner
from porter.running.survey import Operation, Survey
from porter.running.trace import Call, Trace
from porter.running.worker import Pending
from porter.support.arrays import Array, Inputs, listed
from porter.support.errors import some
from porter.verdict.measure import relative_error
from porter.verdict.pair import Pair
from porter.verdict.report import Report
from porter.verdict.standard import Standard


@dataclass(frozen=True)
class KnownLayout:
    """The layout of a target that porter wrote. It takes its inputs by position."""

    #: For each input, the source's axes in the target's order.
    inputs: Sequence[tuple[int, ...]]
    #: One for each of the source's outputs.
    outputs: Sequence[OutputPlace]

    def arranged(self, inputs: Inputs) -> Inputs:
        """An input of another rank is one whose shape the source leaves open, and stays as it is."""
        both = zip(listed(inputs), self.inputs, strict=True)
        return tuple(values.transpose(order).copy() if len(order) == values.ndim else values for values, order in both)

    def places(self, source: Trace) -> dict[str, OutputPlace]:
        return dict(zip(source.outputs, self.outputs, strict=True))


class TracedModel(Side[Trace]):
    """A model in this process. `role` is what errors call it."""

    def __init__(self, runner: Runner, role: str, arrange: target_layout.Arrangement = target_layout.unchanged) -> None:
        self.runner = runner
        self._role = role
        self._arrange = arrange
        #: What widening it to float32 runs in its place, if it is meant to be lossy.
        self.expansion: Expansion | None = None

    def fed(self, batch: Batch) -> Inputs:
        return self._arrange(batch.inputs)

    @contextmanager
    def widened(self, bits: int) -> Iterator[Pending[bool]]:
        expansion = self.expansion if bits == 32 else None
        with expansion.applied() if expansion else nullcontext(), self.runner.widened(bits) as is_changed:
            yield lambda: is_changed or expansion is not None

    @contextmanager
    def set_up_for(self, batch: Batch) -> Iterator[None]:
        """Within this context, the model runs as the batch asks: in steps, or with a layer amplified."""
        with ExitStack() as stack:
            if batch.order is CallOrder.STEPPED:
                stack.enter_context(self.runner.stepping())
            if batch.drive:
                names = batch.drive.source_weights if self._role == "source" else batch.drive.target_weights
                stack.enter_context(self.runner.amplified(names, batch.drive.gain))
            yield

    def survey(self, batch: Batch, *, in_depth: bool = False) -> Survey:
        with self.set_up_for(batch), reporting_model_errors(f"the {self._role} failed"):
            return into_model(self.runner.survey, self.fed(batch), in_depth=in_depth)

    def longest_sum(self, batch: Batch) -> int:
        with self.runner.seeded():
            return self.runner.longest_sum(self.fed(batch))

    def declares(self, batch: Batch) -> bool:
        return self.runner.declares(self.fed(batch))

    def start(self, batch: Batch, look: Look) -> Pending[Trace]:
        trace = self.run(batch, look)
        return lambda: trace

    def run(self, batch: Batch, look: Look) -> Trace:
        inputs = nudged_inputs(self.fed(batch), batch.nudge)
        with self.set_up_for(batch), self.runner.nudged(batch.nudge) if batch.nudge else nullcontext():
            with self.runner.seeded():
                plain = self.runner.checked_trace(inputs, self._role, inner=False, order=batch.order)
            if look is Look.OUTPUTS or not self.runner.conventions.shows_layers:
                return plain
            return _with_outputs(self._inside(inputs, batch.order), plain)

    def _inside(self, inputs: Inputs, order: CallOrder) -> Trace:
        with self.runner.seeded():
            return self.runner.checked_trace(inputs, self._role, order=order)


def _with_outputs(traced: Trace, plain: Trace) -> Trace:
    """Hooks can send a model down another path than the one that users get, so its outputs come from a plain run."""
    seen = traced.outputs
    outputs = [
        replace(call, parents=seen[name].parents if name in seen else []) for name, call in plain.outputs.items()
    ]
    return replace(traced, calls=[call for call in traced.calls if call.kind != "output"] + outputs)


class TracedSource(TracedModel, Oracle[Trace]):
    def __init__(
        self, runner: Runner, batches: Batches, space: InputSpace | None = None, expansion: Expansion | None = None
    ) -> None:
        """`space` is for a caller that knows more about the inputs than the model declares.

        `expansion` is for a lossy source from whose expansion the target was made.
        """
        super().__init__(runner, "source")
        self.expansion = expansion
        self._batches = batches
        self._space = space
        self.latest = Trace([])

    def batches(self) -> Iterator[Batch]:
        return self._batches()

    def run(self, batch: Batch, look: Look) -> Trace:
        self.latest = super().run(batch, look)
        return self.latest

    def input_space(self) -> InputSpace:
        return self._space or InputSpace(self.runner.input_shapes())


class TracedTarget(TracedModel):
    """It finds out from the source's first run in which layout to take the inputs, unless that is known."""

    def __init__(self, runner: Runner, source: TracedSource, layout: KnownLayout | None = None) -> None:
        super().__init__(runner, "target", layout.arranged if layout else self._arranged_as_found)
        self._source = source
        #: Whether its inputs showed that it has the source's layout.
        self.has_same_layout = False
        self.notes: list[str] = []

    def fed(self, batch: Batch) -> Inputs:
        return super().fed(batch) if batch.target_inputs is None else batch.target_inputs

    def _arranged_as_found(self, inputs: Inputs) -> Inputs:
        with self.runner.seeded():
            self._arrange = target_layout.arrangement(self._source.runner, self.runner, self._source.latest, inputs)
        fed = self._arrange(inputs)
        arrays = zip(listed(inputs), listed(fed), strict=True)
        if any(given.ndim == 3 and given is not moved for given, moved in arrays):
            self.notes.append("The target was given the input with its last two axes exchanged.")
        self.has_same_layout = self._arrange is target_layout.unchanged and self._input_tells_layout(fed)
        return fed

    def _input_tells_layout(self, fed: Inputs) -> bool:
        """An ONNX file or a function has no layout of its own, and follows the model that it was made from."""
        sides = [self._source.runner.conventions, self.runner.conventions]
        firmly_last = any(side.channels_last and not side.either_order for side in sides)
        has_channels = any(values.ndim > 2 for values in listed(fed))
        return any(side.either_order for side in sides) and (has_channels or not firmly_last)


class TracedComparison(Comparison[Trace, Trace]):
    always_inside = False
    oracle: TracedSource
    target: TracedTarget

    def __init__(
        self,
        source: TracedSource,
        target: Runner,
        standard: Standard,
        *,
        outputs: Sequence[str] = (),
        layout: KnownLayout | None = None,
    ) -> None:
        """`outputs` names those to compare, if not all of them."""
        super().__init__(source, TracedTarget(target, source, layout))
        if source.expansion:
            # What the source's own rounding loses is no fault of the target.
            self.precision, self.may_lose_all = source.expansion.precision, True
        self._standard = standard
        self._chosen = outputs
        self._layout = layout
        #: The pairing of the earliest failure, or else of the first batch.
        self.pairing = self._latest = Pairing(Trace([]), Trace([]), standard)

    def _contract(self, expected: Trace) -> OutputContract:
        places = self._layout.places(expected) if self._layout else {}
        return OutputContract(self._chosen, self.target.has_same_layout, places)

    def pairs(self, expected: Trace, actual: Trace, look: Look) -> list[Pair]:
        contract = self._contract(expected)
        if look is Look.OUTPUTS:
            return [contract.as_pair(*calls) for calls in contract.paired(expected, actual, self._standard.tolerance)]
        self._latest = Pairing(expected, actual, self._standard, contract)
        return [link.pair for link in self._latest.links]

    def keep(self, expected: Trace, actual: Trace) -> None:
        paired = [trace.unjoined or trace for trace in (self._latest.source, self._latest.target)]
        if paired[0] is not expected or paired[1] is not actual:
            self.pairs(expected, actual, Look.INSIDE)
        self.pairing = self._latest

    def leads(self, batch: Batch) -> Iterable[Lead]:
        for rows in unreached.unseen_rows(self.pairing):
            if any(np.array_equal(values, rows.source.inputs[0]) for values in listed(batch.inputs)):
                yield Lead("the ids whose rows differ", [_looking_up(batch, rows)])

    def drives(self, in_source: bool, operation: Operation) -> Iterable[tuple[str, Drive]]:
        return drives.before(self.pairing, in_source, operation)

    def differs_apart_from_sampling(self, batch: Batch) -> bool:
        """They do if a layer before the target's first random step differs, or if that step agrees."""
        first = self.pairing.target
        redrawn = self.target.run(replace(batch, order=CallOrder.REDRAWN), Look.INSIDE)
        redrawn = joining.joined(redrawn, self.pairing.cuts[1], self.pairing.source)
        differing = {link.target for link in self.pairing.links if link.pair.error > self._standard.tolerance}
        for call in first.calls:
            if self._is_redrawn(call, first.same_call(call, redrawn)):
                return call in self.pairing.agreed
            if call in differing:
                return True
        return False

    def _is_redrawn(self, call: Call, again: Call | None) -> bool:
        return again is not None and relative_error(call.outputs[0], again.outputs[0]) > self._standard.same_values

    def check(self, proof: Proof[Any]) -> None:
        pairing, tally = self.pairing, proof.tally
        if tally.is_passing:
            unreached.report_to(tally, self._unreached_differences(proof.derived))
        compared = {call for _, call in pairing.outputs if call}
        if extra := [name for name, call in pairing.target.outputs.items() if call not in compared]:
            start = "--output left out" if self._chosen else "Only the target gives"
            tally.notes.append(f"{start} {some(extra)}; that was not compared.")
        # Layers that work on parts of other sizes have not been compared at all.
        excused = [call for call in pairing.excused if call.outputs[0].size == pairing.partners[call].outputs[0].size]
        if names := list(dict.fromkeys(call.name for call in excused)):
            tally.notes.append(f"These layers differ in a way that later ones undo: {some(names, 3)}.")
        if not pairing.partners and not any(call.is_layer for call in pairing.twins):
            tally.notes.append("No inner layers were paired, so only the outputs were compared.")
        tally.notes += self.target.notes

    def _unreached_differences(self, derived_cases: Sequence[str]) -> Iterator[unreached.WeightDifference]:
        for rows in unreached.unseen_rows(self.pairing):
            # Rows below the first that was used, as where positions start at 2, may never be looked up.
            if _case_for(rows) not in derived_cases and rows.rows[-1] > rows.target.inputs[0].min():
                yield unreached.of_rows(rows.target.name, rows.rows)
        yield from unreached.silent_channels(self.pairing)
        yield from unreached.unchosen_experts(self.pairing)
        yield from unreached.idle_layers(self.pairing, self.oracle.runner, self.target.runner)

    def described(self, report: Report) -> Report:
        reached = {name for call in self.pairing.reached() for name in call.weights}
        report = replace(report, unproven=[name for name in self.pairing.target.weights if name not in reached])
        if report._evidence and self.target.runner.conventions.channels_last and report._evidence[0].ndim > 3:
            expected, actual = report._evidence
            return replace(report, _evidence=(np.moveaxis(expected, -1, 1), np.moveaxis(actual, -1, 1)))
        return report


class OutputComparison(Comparison[Trace, Trace]):
    """Compares outputs alone, as where one side is a recording of them."""

    def __init__(self, oracle: Oracle[Trace], target: Side[Trace], contract: OutputContract, tolerance: float) -> None:
        super().__init__(oracle, target)
        self._contract = contract
        self._tolerance = tolerance

    def pairs(self, expected: Trace, actual: Trace, look: Look) -> list[Pair]:
        return [self._contract.as_pair(*calls) for calls in self._contract.paired(expected, actual, self._tolerance)]


def _case_for(unseen: unreached.UnseenRows) -> str:
    return f"ids that differ in {unseen.target.name}"


def _looking_up(batch: Batch, unseen: unreached.UnseenRows) -> Batch:
    """Put the ids of some of the differing rows into the second half of the last sample."""

    def put(values: Array) -> Array:
        if not np.array_equal(values, unseen.source.inputs[0]):
            return values
        changed = values.copy().reshape(-1)
        rows = unseen.rows[-max(1, values.shape[-1] // 2 if values.ndim else 1) :]
        changed[-len(rows) :] = rows
        return changed.reshape(values.shape)

    return replace(batch.changed(put), case=_case_for(unseen), samples=())
