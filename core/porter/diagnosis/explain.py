"""Give a failed proof a sharper place and cause. Traces find them, and a plugin's declarations add what they know."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from porter.declare.inputs.batch import Batch, CallOrder
from porter.diagnosis import search
from porter.diagnosis.causes import length
from porter.diagnosis.declarations import Declarations
from porter.diagnosis.dumps import search as dump_search
from porter.diagnosis.search import Divergence
from porter.mapping.plan import Plan
from porter.proof import views
from porter.proof.comparison import Look, Witness
from porter.proof.declared import DeclaredProof
from porter.proof.driver import Proof
from porter.proof.dumps.comparison import DumpComparison
from porter.proof.pairing import Pairing
from porter.proof.traced import TracedComparison
from porter.running.calling import CANNOT_RUN
from porter.running.trace import Call
from porter.support import progress
from porter.support.arrays import Array
from porter.support.errors import PluginError, PorterError, WorkerError
from porter.support.modules import failure as in_one_line
from porter.verdict.measure import relative_error
from porter.verdict.pair import Pair
from porter.verdict.report import Cause, Report

# A tap at the wrong place is off by more than any fault that the outputs could absorb.
_GROSS = 0.1


def traced_report(proof: Proof[TracedComparison]) -> Report:
    """The report of a proof of two models with no plugin, with the cause of any difference."""
    report, comparison = proof.report(), proof.comparison
    if not proof.tally.first_failure or report.is_inconclusive:
        return report
    progress.say("Looking for the cause")
    batch, pairing = proof.kept[0].batch, comparison.pairing
    if batch.order is CallOrder.SECOND:
        reached = pairing.reached()
        differing = [call for call in pairing.target.calls if call in reached and call not in pairing.agreed]
        return _state_is_kept(report, next((call.name for call in differing if call.weights), None))
    if proof.can_look_inside:
        source, target = comparison.oracle.runner, comparison.target.runner
        with _surviving_bugs(report), ExitStack() as stack:
            # One token at a time shows too little of its attention, so the steps are set beside a whole pass.
            whole = replace(batch, order=CallOrder.FIRST)
            if batch.order is CallOrder.STEPPED:
                expected = comparison.oracle.run(whole, Look.INSIDE)
                pairing = Pairing(expected, pairing.target, proof.standard, pairing.contract)
            for side, run in ((comparison.oracle, whole), (comparison.target, batch)):
                stack.enter_context(side.runner.seeded())
                stack.enter_context(side.set_up_for(run))
            inputs = (batch.inputs, comparison.target.fed(batch))
            if found := search.explain(pairing, (source, target), inputs, surely_differ=True):
                report = report.explained(found.cause, found.at)
    return by_length(proof, report)


def dump_report(proof: Proof[DumpComparison]) -> Report:
    """The report of a proof with a dump or a program, with the cause of any difference."""
    report = proof.report()
    if not proof.tally.first_failure or report.is_inconclusive:
        return report
    progress.say("Looking for the cause")
    if proof.can_look_inside:
        with _surviving_bugs(report):
            found = dump_search.explain(proof.comparison, proof.standard)
            report = report.explained(Cause(found.kind, found.message), found.at)
    return by_length(proof, report)


def by_length(proof: Proof[Any], report: Report) -> Report:
    """Where nothing else explains a difference on a long input, the position at which it begins may."""
    if not proof.hunt or not report.cause or report.cause.kind != "unknown":
        return report
    batch, limits = proof.kept[0].batch, proof.hunt.limits
    causes = (length.explain(pair, batch, limits, proof.standard.tolerance) for pair in proof.failing_outputs)
    return next((report.explained(cause) for cause in causes if cause), report)


def declared_report(proof: DeclaredProof, witness: Callable[[Batch], Witness | None], right: Plan | None) -> Report:
    """The report of a plugin's proof, with the cause of any difference. `right` is what the target should be."""
    report, failure = proof.report(), proof.tally.first_failure
    if failure is None or report.is_inconclusive:
        return report
    progress.say("Looking for the cause")
    if proof.kept[0].batch.order is CallOrder.SECOND:
        return _state_is_kept(report, None)
    if not proof.can_look_inside or proof.kept[0].batch.order is CallOrder.STEPPED:
        return by_length(proof, report)
    # Whatever cannot be run or traced costs an explanation, never the verdict.
    found = None
    with _surviving_bugs(report), suppress(WorkerError, *CANNOT_RUN):
        found = _in_traces(proof, witness, failure)
    if found:
        report = report.explained(found.cause, found.at)
    # The traits and layouts of the user's own class, or of an ONNX file, are not the plugin's to vary.
    if proof.comparison.target.author and report.cause:
        with suppress(WorkerError, *CANNOT_RUN):
            cause = _by_declarations(Declarations(proof, failure, right), report.cause)
            report = report.explained(cause)
            if right and not found and cause.kind == "unknown":
                _rule_out_the_taps(proof, report, failure)
    return by_length(proof, report)


@contextmanager
def _surviving_bugs(report: Report) -> Iterator[None]:
    """A bug in the search for a cause is reported, and does not cost the user the verdict."""
    try:
        yield
    except PorterError:
        raise
    except Exception as error:
        if os.environ.get("PORTER_DEBUG"):
            raise
        report.notes.append(
            f"A bug in porter ended the search for the cause: {in_one_line(error)}. PORTER_DEBUG=1 shows where."
        )


def _state_is_kept(report: Report, at: str | None) -> Report:
    at = at or report.first_divergence
    return report.explained(
        Cause("recurrence", f"{at} agrees in a first call, but not in a second: a state is kept."), at
    )


def _in_traces(
    proof: DeclaredProof, witness_for: Callable[[Batch], Witness | None], failure: Pair
) -> Divergence | None:
    hosted, batch = proof.comparison.target, proof.kept[0].batch
    target = hosted.runner
    # A trimmed target differs from any witness in its last layer.
    if proof.comparison.trim or not target.conventions.shows_layers:
        return None
    witness = witness_for(batch)
    if witness is None or not witness.runner.conventions.shows_layers:
        return None
    inputs = (witness.inputs, hosted.fed(batch))
    pairing = Pairing(witness.runner.trace(inputs[0]), target.trace(inputs[1]), proof.standard)
    found = search.explain(pairing, (witness.runner, target), inputs)
    probes_saw_more = found and found.at_output and not failure.output
    return None if probes_saw_more else found


def _by_declarations(declarations: Declarations, cause: Cause) -> Cause:
    if cause.kind == "unknown":
        return declarations.cause() or Cause(cause.kind, f"{cause.message.rstrip('.')}. {declarations.evidence()}")
    if trait := declarations.trait_behind(cause.kind):
        return Cause(cause.kind, f"{cause.message}\n{trait.message[0].upper()}{trait.message[1:]}")
    return cause


def _rule_out_the_taps(proof: DeclaredProof, report: Report, failure: Pair) -> None:
    """Two equal models differ at a probe if their taps are at different places."""
    target = proof.comparison.target
    same_taps = proof.comparison.oracle.model.flavour.name == target.model.flavour.name
    if same_taps or failure.expected is None or failure.actual is None:
        return
    failed = [result for result in report.probes if not result.passed]
    if not failure.output and any(proof.comparison.compared[result.name].output for result in failed):
        return
    if relative_error(failure.expected, failure.actual) < _GROSS:
        return
    trace = target.runner.trace(target.fed(proof.kept[0].batch))
    # An output that is computed but not returned is a fault of the model.
    calls = trace.outputs.values() if failure.output else trace.calls
    place = next(
        (call for call in calls if _gives(call, failure.expected, failure.output, proof.standard.tolerance)), None
    )
    if place:
        raise PluginError(
            f"the plugin {target.model.architecture.name} taps {failure.name} at different points: "
            f"{proof.comparison.oracle.model.flavour.name} at {failure.source}, and {target.model.flavour.name} at "
            f"{failure.target}, which has the same values at {place.name} instead.\nCorrect one of the taps."
        )


def _gives(call: Call, expected: Array, exactly: bool, tolerance: float) -> bool:
    if exactly:
        return relative_error(expected, views.channels_first(call.outputs[0], call)) <= tolerance
    return views.closest([expected], call.outputs)[0] <= tolerance
