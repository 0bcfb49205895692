"""A report as plain text, with what the user must act on first."""

from collections.abc import Iterator

from porter.declare.tolerance import is_stated
from porter.mapping import names
from porter.support.errors import some
from porter.support.text import entry
from porter.verdict.report import INCONCLUSIVE, ONLY_DERIVED, Report


def _number(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"


def of_report(report: Report, claim: str) -> Iterator[str]:
    yield f"Proven: {claim}" if report.passed else no_pass(report)
    yield from findings(report)


def no_pass(report: Report) -> str:
    if report.passed is None:
        return "NOT PROVEN: nothing was checked"
    if report.cause and report.cause.kind == INCONCLUSIVE:
        return "Inconclusive: the proof could not have seen a fault"
    if report.first_divergence:
        return f"Not equal: the first divergence is at {report.first_divergence}"
    return "Not equal: nothing was proven"


def _probes(report: Report) -> Iterator[str]:
    failed = [probe for probe in report.probes if not probe.passed]
    worst = max(failed or report.probes, key=lambda probe: probe.badness, default=None)
    if worst is None:
        return
    count = len({probe.name for probe in report.probes})
    cases = len({probe.case for probe in report.probes} - set(report.derived))
    tally = f"{len({probe.name for probe in failed})} of {count} differ" if failed else f"{count} agree"
    on = f" on {cases} cases" if cases > 1 else ""
    limit = f"tolerance {report.tolerance:g}" if is_stated(report.tolerance) else "judged against noise"
    yield f"{tally}{on}; worst {_number(worst.error)} at {worst.target} ({limit})"
    if report.derived and report.passed:
        yield f"also tried: {'; '.join(report.derived)}"


def findings(report: Report) -> Iterator[str]:
    if report.cause:
        yield from entry("cause", f"{report.cause.kind}: {report.cause.message}".split("\n"))
    urgent = [note for note in report.notes if note.startswith(ONLY_DERIVED)]
    yield from entry("input", urgent)
    yield from entry("assumed", report.assumptions)
    if report.unproven:
        yield from entry("unproven", [some(names.brief(report.unproven), 4)])
    yield from entry("against", [report.oracle] if report.oracle else [])
    yield from entry("probes", _probes(report))
    if (samples := report.samples) and not urgent:
        top = samples["top1_agreement"]
        agreement = "" if top is None else f"; top-1 agrees on {round(top * samples['count'])} ({top:.1%})"
        worst_samples = [f"{sample['name']} ({_number(sample['error'])})" for sample in samples["worst"][:3]]
        yield from entry("samples", [f"{samples['count']}{agreement}", f"worst: {', '.join(worst_samples)}"])
    yield from entry("note", [note for note in report.notes if note not in urgent])
