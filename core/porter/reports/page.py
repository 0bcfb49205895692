"""The page for one port, verification or comparison."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from porter.mapping.plan import PlanStep
from porter.reports import charts
from porter.reports.markup import Markup, fragment, page, table, tag
from porter.support.arrays import Array
from porter.support.errors import PorterError
from porter.support.staging import write_text
from porter.verdict.loss import Loss
from porter.verdict.report import ProbeResult, Report
from porter.verdict.standard import WithinRounding
from porter.verdict.text import of_loss, percent

_STATES = {True: "passed", False: "failed", None: "skipped"}
_LISTED_LAYERS = 10


def require_name(path: Path, endings: Sequence[str] = (".html", ".htm")) -> None:
    """A report replaces an earlier one, so its name must not be able to be anything else's."""
    if path.suffix.lower() not in endings:
        raise PorterError(f"the name of the report {path} must end in {endings[0]}.")


def write(
    path: Path,
    report: Report,
    headline: str,
    steps: Sequence[PlanStep] = (),
    facts: Sequence[str] = (),
    about: Mapping[str, str] | None = None,
) -> None:
    """`about` names the two models and the input."""
    require_name(path)
    write_text(path, page(headline, _body(report, headline, steps, facts, about or {})))


def for_notebook(report: Report) -> str:
    return fragment(_body(report, str(report).partition("\n")[0], (), (), {}))


def _body(
    report: Report, headline: str, steps: Sequence[PlanStep], facts: Sequence[str], about: Mapping[str, str]
) -> list[object]:
    body: list[object] = [tag("h1", headline, class_=_STATES[report.passed], id="verdict")]
    body.append(tag("dl", [[tag("dt", role), tag("dd", name)] for role, name in about.items()], id="about"))
    if report.cause:
        body.append(tag("p", tag("strong", report.cause.kind), ": ", report.cause.message, class_="cause", id="cause"))
    listed = [*facts, *(f"Assumed: {assumption}" for assumption in report.assumptions), *report.notes]
    if report.unproven:
        listed.append(f"No compared value depends on {', '.join(report.unproven)}")
    if report.passed and report.derived:
        listed.append(f"Also compared on {len(report.derived)} derived inputs: {report.exercised}")
    body.append(tag("ul", [tag("li", line) for line in [*listed, *(f"Asleep: {line}" for line in report.asleep)]]))
    if report.loss:
        body.append(_loss(report.loss))
    if report.probes:
        legend = f"Dots are the errors. The brown line is the most that each may be: {report.standard.rule_in_words()}."
        if report.loss and not isinstance(report.standard, WithinRounding):
            legend += " The rounding was taken out for this comparison."
        body += [
            tag("h2", "Error against depth"),
            charts.of_probes(report.probes),
            tag("p", legend, class_="quiet", id="standard"),
        ]
    if report._evidence and (pictures := list(_pictures(*report._evidence))):
        first = next(probe for probe in report.probes if not probe.passed)
        body += [tag("h2", f"Where the error lies in {first.target}"), pictures]
    if report.probes:
        body.append(_measurements(report.probes))
    if steps:
        body.append(_plan(steps))
    return body


def _loss(loss: Loss) -> Markup:
    parts: list[object] = [tag("h2", "What is lost"), tag("p", f"On the given inputs: {next(of_loss(loss))}.")]
    if loss.layers:
        legend = "Bars are what each layer adds, in brown if it saturates. The line is the error so far."
        rows = [
            (
                layer.name,
                percent(layer.added),
                percent(layer.error),
                percent(layer.saturated) if layer.saturated else "",
            )
            for layer in loss.worst_layers(_LISTED_LAYERS)
        ]
        heading = ("layers to keep in float32 first", "adds", "error so far", "values that saturate")
        parts += [charts.of_loss(loss), tag("p", legend, class_="quiet"), table(heading, rows)]
    return tag("section", parts, id="loss")


def _measurements(probes: Sequence[ProbeResult]) -> Markup:
    rows = []
    for probe in probes:
        error = tag("span", charts.measured(probe), class_=_STATES[probe.passed])
        rows.append(
            (probe.case, probe.source, probe.target, error, "" if probe.limit is None else f"{probe.limit:.1e}")
        )
    summary = tag("summary", f"All {len(probes)} measurements")
    return tag("details", summary, table(("case", "source", "target", "error", "allowed"), rows))


def _plan(steps: Sequence[PlanStep]) -> Markup:
    rows = [(step.action, step.source, step.target, step.detail) for step in steps]
    summary = tag("summary", f"The plan, in {len(steps)} steps")
    return tag("details", summary, table(("action", "source", "target", "how"), rows), id="plan")


def _pictures(expected: Array, actual: Array) -> Iterator[Markup]:
    """Both arrays have their channels first. Padding shows at the edges; a permutation, in stripes."""
    if expected.shape != actual.shape:
        yield tag("p", f"The shapes differ: {expected.shape} in the source, {actual.shape} in the target.")
        return
    with np.errstate(all="ignore"):
        gap = np.abs(expected.astype(np.float64) - actual)
    gap = np.atleast_2d(np.nan_to_num(gap, nan=1e30, posinf=1e30))
    if not gap.size:
        return
    if gap.ndim > 3:
        yield _heat(
            gap.reshape(-1, *gap.shape[-2:]).mean(0), "along the last two axes, such as an image's height and width"
        )
    if gap.ndim == 3:
        yield _heat(
            gap.mean(0)[:1024, :4096], "along axis 1 (rows) and axis 2 (columns), such as positions and features"
        )
    columns = "axis 1" if gap.ndim == 3 else "channel"
    yield _heat(gap.reshape(*gap.shape[:2], -1).mean(2)[:256, :4096], f"by sample (rows) and {columns} (columns)")


def _heat(values: Array, caption: str) -> Markup:
    from PIL import Image

    level = np.sqrt(values / (values.max() or 1))[..., None]
    buffer = io.BytesIO()
    Image.fromarray((255 - level * (255 - np.array([207, 34, 46]))).astype(np.uint8)).save(buffer, "PNG")
    image = tag(
        "img", src="data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode(), alt=f"The error {caption}"
    )
    return tag(
        "figure",
        image,
        tag("figcaption", f"{caption}; {values.shape[0]} by {values.shape[1]}; red is {values.max():.2g}"),
    )
