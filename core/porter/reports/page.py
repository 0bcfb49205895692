"""The page for one port, verification or comparison."""

import base64
import io
import math
from collections.abc import Iterator, Sequence

import numpy as np

from porter.mapping.plan import PlanStep
from porter.reports.markup import Markup, page, table, tag
from porter.support.arrays import Array
from porter.verdict.report import ProbeResult, Report

_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 960, 280, 48, 28
_LOWEST, _HIGHEST = -9, 1
_STATES = {True: "passed", False: "failed", None: "skipped"}


def render(report: Report, headline: str, steps: Sequence[PlanStep] = (), facts: Sequence[str] = ()) -> str:
    body: list[object] = [tag("h1", headline, class_=_STATES[report.passed], id="verdict")]
    if report.cause:
        body.append(tag("p", tag("strong", report.cause.kind), ": ", report.cause.message, class_="cause", id="cause"))
    listed = [*facts, *(f"Assumed: {assumption}" for assumption in report.assumptions), *report.notes]
    if report.unproven:
        listed.append(f"No compared value depends on {', '.join(report.unproven)}")
    body.append(tag("ul", [tag("li", line) for line in listed]))
    if report.probes:
        body += [tag("h2", "Error against depth"), _chart(report)]
    if report._evidence and (pictures := list(_pictures(*report._evidence))):
        first = next(probe for probe in report.probes if not probe.passed)
        body += [tag("h2", f"Where the error lies in {first.target}"), pictures]
    if report.probes:
        body.append(_measurements(report.probes))
    if steps:
        body.append(_plan(steps))
    return page(headline, body)


def _shown(probe: ProbeResult) -> str:
    return probe.note or f"{probe.error:.1e}"


def _measurements(probes: Sequence[ProbeResult]) -> Markup:
    rows = []
    for probe in probes:
        error = tag("span", _shown(probe), class_=_STATES[probe.passed])
        rows.append((probe.case, probe.source, probe.target, error))
    summary = tag("summary", f"All {len(probes)} measurements")
    return tag("details", summary, table(("case", "source", "target", "error"), rows))


def _plan(steps: Sequence[PlanStep]) -> Markup:
    rows = [(step.action, step.source, step.target, step.detail) for step in steps]
    summary = tag("summary", f"The plan, in {len(steps)} steps")
    return tag("details", summary, table(("action", "source", "target", "how"), rows), id="plan")


def _height(error: float) -> float:
    power = min(max(math.log10(error) if error else _LOWEST, _LOWEST), _HIGHEST)
    return round(10 + (_HIGHEST - power) / (_HIGHEST - _LOWEST) * (_HEIGHT - _BOTTOM - 10), 1)


def _chart(report: Report) -> Markup:
    worst: dict[str, ProbeResult] = {}
    for probe in report.probes:
        if probe.name not in worst or probe.badness > worst[probe.name].badness:
            worst[probe.name] = probe
    marks: list[Markup] = []
    for power in range(_LOWEST, _HIGHEST + 1):
        y = _height(10.0**power)
        marks += [tag("line", x1=_LEFT, x2=_WIDTH, y1=y, y2=y, class_="grid"), tag("text", f"1e{power}", x=4, y=y + 4)]
    limit = _height(report.tolerance)
    marks.append(tag("line", x1=_LEFT, x2=_WIDTH, y1=limit, y2=limit, stroke="var(--bad)", stroke_dasharray="5 4"))
    marks.append(tag("text", f"tolerance {report.tolerance:g}", x=_LEFT + 4, y=limit - 4))
    step = (_WIDTH - _LEFT - 20) / max(len(worst) - 1, 1)
    points, dots = [], []
    for number, probe in enumerate(worst.values()):
        x, y = round(_LEFT + 10 + number * step, 1), _height(probe.badness)
        points.append(f"{x},{y}")
        title = tag("title", f"{probe.target}: {_shown(probe)}")
        dots.append(tag("circle", title, cx=x, cy=y, r=3, fill="var(--dot)" if probe.passed else "var(--bad)"))
    marks.append(tag("polyline", points=" ".join(points), fill="none", stroke="var(--line)"))
    marks += dots
    marks.append(tag("text", "the probes, from input to output; relative L2 error", x=_LEFT, y=_HEIGHT - 6))
    return tag(
        "svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Error at each probe, on a log scale"
    )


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
        yield _heat(gap.reshape(-1, *gap.shape[-2:]).mean(0), "by position, over all channels")
    yield _heat(gap.reshape(*gap.shape[:2], -1).mean(2)[:256, :4096], "by sample (rows) and channel (columns)")


def _heat(values: Array, caption: str) -> Markup:
    from PIL import Image

    level = np.sqrt(values / (values.max() or 1))[..., None]
    buffer = io.BytesIO()
    Image.fromarray((255 - level * (255 - np.array([207, 34, 46]))).astype(np.uint8)).save(buffer, "PNG")
    image = tag(
        "img", src="data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode(), alt=f"The error {caption}"
    )
    return tag("figure", image, tag("figcaption", f"{caption}; red is {values.max():.2g}"))
