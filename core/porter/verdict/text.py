"""A report as plain text, with what the user must act on first."""

import math
import textwrap
from collections.abc import Iterator

from porter.mapping import names
from porter.support.errors import some
from porter.support.text import entry
from porter.verdict.loss import Loss
from porter.verdict.report import Report

_WIDTH = 104
# Any calibrated range misses a few values.
_NOTABLE = 1e-3


def _number(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def percent(share: float) -> str:
    """With two significant digits, however small it is."""
    return f"{float(f'{100 * share:.2g}'):g}%" if math.isfinite(share) else "everything"


def of_report(report: Report, claim: str) -> Iterator[str]:
    yield headline_of_pass(report, claim) if report.passed else headline_without_pass(report)
    yield from findings(report)


def headline_of_pass(report: Report, claim: str) -> str:
    if not report.loss:
        return f"Proven: {claim}"
    rounding, error = report.loss.precision.rounding_in_words, percent(report.loss.error)
    return f"Proven up to {rounding}, which moves the outputs by {error}: {claim}"


def headline_without_pass(report: Report) -> str:
    if report.passed is None:
        return "NOT PROVEN: nothing was checked"
    if report.is_inconclusive:
        return "Inconclusive: this comparison could not tell a right port from a wrong one"
    if report.first_divergence:
        return f"Not equal: the models first differ at {report.first_divergence}"
    return "Not equal: the target does not compute what the source does"


def _comparisons(report: Report) -> Iterator[str]:
    failed = [probe for probe in report.probes if not probe.passed]
    worst = max(failed or report.probes, key=lambda probe: probe.badness, default=None)
    if worst is None:
        return
    tensors = _counted(len({probe.name for probe in report.probes}), "tensor")
    cases = len({probe.case for probe in report.probes} - set(report.derived))
    on_inputs = f" on {cases} test inputs" if cases > 1 else ""
    limit = report.standard.limit_in_words()
    if not failed:
        yield f"{tensors}{on_inputs}; all agree within {limit}"
    elif report.is_inconclusive:
        yield f"{tensors}{on_inputs}; {len({probe.name for probe in failed})} could not be judged"
    else:
        yield f"{tensors}{on_inputs}; {len({probe.name for probe in failed})} off by more than {limit}"
    if worst.error == 0 and not failed:
        yield "every value is identical"
    else:
        yield f"largest relative error {_number(worst.error)}, at {worst.target}"


def _samples(report: Report) -> Iterator[str]:
    if not report.samples:
        return
    count, share = report.samples["count"], report.samples["top1_agreement"]
    agreement = "" if share is None else f"; the top class is the same for {round(share * count)} ({share:.1%})"
    yield f"{count}{agreement}"
    worst = [f"{sample['name']} ({_number(sample['error'])})" for sample in report.samples["worst"][:3]]
    yield f"largest errors: {', '.join(worst)}"


def of_loss(loss: Loss) -> Iterator[str]:
    figures = [f"relative error {_number(loss.error if math.isfinite(loss.error) else None)} at the outputs"]
    if loss.top1_agreement is not None:
        figures.append(f"top-1 agreement {loss.top1_agreement:.1%}")
    if loss.kl is not None:
        figures.append(f"KL {loss.kl:.1e}")
    yield "; ".join(figures)
    if worst := loss.worst_layers(3):
        yield "these layers lose most, so they are the first to keep in float32:"
        yield from (f"  {percent(layer.added):>6}  {layer.name}" for layer in worst)
    saturating = sorted(
        (layer for layer in loss.layers if layer.saturated >= _NOTABLE), key=lambda layer: -layer.saturated
    )
    if named := [f"{layer.name} ({percent(layer.saturated)})" for layer in saturating]:
        yield f"values lie outside the stored range in {some(named, 3)}"


def findings(report: Report) -> Iterator[str]:
    if report.cause:
        yield from entry("cause", f"{report.cause.kind}: {report.cause.message}".split("\n"))
    derived_input = report.derived_input_note
    if derived_input:
        yield from entry("only on", [derived_input])
    yield from entry("assumed", report.assumptions)
    if report.unproven:
        yield from entry("unproven", [f"no compared value depends on {some(names.brief(report.unproven), 4)}"])
    if report.loss:
        yield from entry("loss", of_loss(report.loss))
    if report.oracle:
        yield from entry("against", [report.oracle])
    yield from entry("compared", _comparisons(report))
    if report.passed:
        if report.derived:
            yield from entry("also on", [f"{_counted(len(report.derived), 'derived input')}: {report.exercised}"])
        yield from entry("asleep", report.asleep)
        yield from entry("skipped", textwrap.wrap("; ".join(report.skipped), _WIDTH))
    if not derived_input:
        yield from entry("samples", _samples(report))
    yield from entry("note", [note for note in report.notes if note != derived_input])
