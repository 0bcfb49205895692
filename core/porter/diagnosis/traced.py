"""Prove and diagnose two models that have no plugin, in floats wide enough to tell a fault from rounding."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from porter.declare.inputs.batch import Batch
from porter.declare.tolerance import is_stated
from porter.diagnosis import search
from porter.diagnosis.guard import surviving_bugs
from porter.proof.pairing import Pairing
from porter.proof.traced import Terms, TracedProof
from porter.running.runner import Runner
from porter.support import progress
from porter.support.arrays import Inputs
from porter.support.errors import PorterError
from porter.verdict.measure import TOLERANCE, fits_16_bits, relative_error
from porter.verdict.report import INCONCLUSIVE, Cause, Report
from porter.verdict.standard import IN_16_BITS, ROUNDING_16_BITS

_BOTH_SAMPLE = (
    "both models give other values on each run, and one seed does not make them draw the same numbers. "
    "Put both in inference mode, or pass the random numbers in as an input."
)


def compare(source: Runner, target: Runner, batches: Callable[[], Iterator[Batch]], terms: Terms) -> Report:
    """`batches` gives the inputs, from the start each time."""

    def new_proof() -> TracedProof:
        return TracedProof(source, target, batches(), terms)

    with source.widened() as source_is_narrow, target.widened() as target_is_narrow:
        if not source_is_narrow and not target_is_narrow:
            return _settled(new_proof)
        # A model that casts to 16 bits in its own code does not run widened.
        with suppress(PorterError):
            report = _settled(new_proof, widened=True)
            narrow = [side for side, flag in (("source", source_is_narrow), ("target", target_is_narrow)) if flag]
            report.notes.append(f"The {' and the '.join(narrow)} ran widened from 16 bits to float32.")
            return report
    return _settled(new_proof)


def _settled(new_proof: Callable[[], TracedProof], *, widened: bool = False) -> Report:
    proof = new_proof()
    report = proof.run()
    if proof.tally.first_failure:
        if widened and not is_stated(proof.tolerance) and _within_16_bit_rounding(proof.probes.pairing):
            report.first_divergence = None
            report.cause = Cause(INCONCLUSIVE, f"one of the models could not be widened. {IN_16_BITS}")
        else:
            with surviving_bugs(report):
                _explain(proof, report)
    elif any(not probe.passed for probe in report.probes):
        return _in_float64(new_proof()) or report
    return report


def _in_float64(proof: TracedProof) -> Report | None:
    """For models whose rounding is as large as a fault. Only a pass that needs no excuse counts."""
    progress.say("Running both sides in float64")
    with suppress(PorterError), proof.source.runner.widened(64), proof.target.runner.widened(64):
        report = proof.run()
        if report.passed and not any(probe.noise_ratio for probe in proof.tally.report().probes):
            report.notes.append("Compared in float64, since rounding in float32 moves the outputs by over 0.1%.")
            return report
    return None


def _within_16_bit_rounding(pairing: Pairing) -> bool:
    outputs = [link.pair for link in pairing.links if link.source.kind == "output"]
    if any(pair.error > ROUNDING_16_BITS for pair in outputs):
        return False
    sides = [values for pair in outputs for values in (pair.expected, pair.actual)]
    return any(values is not None and fits_16_bits(values) for values in sides)


def _explain(proof: TracedProof, report: Report) -> None:
    progress.say("Looking for the cause")
    batch, source, target = proof.kept[0].batch, proof.source.runner, proof.target.runner
    if batch.is_second_call:
        pairing = proof.probes.pairing
        reached = pairing.reached()
        parting = (
            call for call in pairing.target.calls if call.weights and call in reached and call not in pairing.agreed
        )
        report.first_divergence = next((call.name for call in parting), report.first_divergence)
        message = f"{report.first_divergence} agrees in a first call, but not in a second: a state is kept."
        report.cause = Cause("recurrence", message)
        return
    inputs = (batch.inputs, proof.target.fed(batch))
    with source.seeded(), target.seeded():
        found = search.explain(proof.probes.pairing, (source, target), inputs, surely_differ=True)
        if found and found.cause.kind == "training-mode" and all(map(_samples, (source, target), inputs)):
            report.first_divergence, report.cause = None, Cause(INCONCLUSIVE, _BOTH_SAMPLE)
        elif found:
            report.first_divergence, report.cause = found.at, found.cause


def _samples(runner: Runner, inputs: Inputs) -> bool:
    first, second = (runner.trace(inputs, inner=False).outputs.values() for _ in range(2))
    both = zip(first, second, strict=False)
    return any(relative_error(one.outputs[0], other.outputs[0]) > TOLERANCE for one, other in both)
