"""The one diagnosis. Traces find the place and the cause; a plugin's declarations add what they know."""

from collections.abc import Callable
from contextlib import suppress

from porter.declare.inputs.batch import Batch
from porter.diagnosis import search
from porter.diagnosis.declarations import Declarations
from porter.diagnosis.guard import surviving_bugs
from porter.diagnosis.search import Divergence
from porter.mapping.plan import Plan
from porter.proof import views
from porter.proof.declared import DeclaredProof
from porter.proof.pairing import Pairing
from porter.proof.sides import Witness
from porter.running.runner import CANNOT_RUN
from porter.running.trace import Call
from porter.support import progress
from porter.support.arrays import Array
from porter.support.errors import PluginError, WorkerError
from porter.verdict.measure import relative_error
from porter.verdict.report import Cause, Report
from porter.verdict.standard import Pair

# A tap at the wrong place is off by more than any fault that the outputs could absorb.
_GROSS = 0.1


def diagnose(
    proof: DeclaredProof, report: Report, witness: Callable[[Batch], Witness | None], right: Plan | None
) -> None:
    """Sharpen the report of a failed proof. `right` is what the target should be, where that is known."""
    failure = proof.tally.first_failure
    if failure is None or report.cause is None:
        return
    progress.say("Looking for the cause")
    # Whatever cannot be run or traced costs an explanation, never the verdict.
    found = None
    with surviving_bugs(report), suppress(WorkerError, *CANNOT_RUN):
        found = _in_traces(proof, witness, failure)
    if found:
        report.first_divergence, report.cause = found.at, found.cause
    # The traits and layouts of any other model are not the plugin's to vary.
    if proof.target.by_plugin:
        with suppress(WorkerError, *CANNOT_RUN):
            report.cause = _by_declarations(Declarations(proof, failure, right), report.cause)
            if right and not found and report.cause.kind == "unknown":
                _rule_out_the_taps(proof, report, failure)


def _in_traces(
    proof: DeclaredProof, witness_for: Callable[[Batch], Witness | None], failure: Pair
) -> Divergence | None:
    target, batch = proof.target.runner, proof.kept[0].batch
    # A trimmed target differs from any witness in its last layer.
    if proof.trim or not target.conventions.shows_layers:
        return None
    witness = witness_for(batch)
    if witness is None or not witness.runner.conventions.shows_layers:
        return None
    inputs = (witness.inputs, proof.target.fed(batch))
    pairing = Pairing(witness.runner.trace(inputs[0]), target.trace(inputs[1]), proof.tolerance)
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
    target = proof.target
    same_taps = proof.oracle.model.flavour.name == target.model.flavour.name
    if same_taps or failure.expected is None or failure.actual is None:
        return
    failed = [result for result in report.probes if not result.passed]
    if not failure.output and any(proof.compared[result.name].output for result in failed):
        return
    if relative_error(failure.expected, failure.actual) < _GROSS:
        return
    trace = target.runner.trace(target.fed(proof.kept[0].batch))
    # An output that is computed but not returned is a fault of the model.
    calls = trace.outputs.values() if failure.output else trace.calls
    place = next((call for call in calls if _gives(call, failure.expected, failure.output, proof.tolerance)), None)
    if place:
        raise PluginError(
            f"the plugin {target.model.architecture.name} taps {failure.name} at different points: "
            f"{proof.oracle.model.flavour.name} at {failure.source}, and {target.model.flavour.name} at "
            f"{failure.target}, which has the same values at {place.name} instead.\nCorrect one of the taps."
        )


def _gives(call: Call, expected: Array, exactly: bool, tolerance: float) -> bool:
    if exactly:
        return relative_error(expected, views.channels_first(call.outputs[0], call)) <= tolerance
    return views.closest([expected], call.outputs)[0] <= tolerance
