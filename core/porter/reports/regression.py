"""The page for a parity run: the matrix, and each case's recent errors."""

import math

from porter.reports.markup import Markup, page, table, tag
from porter.verdict.standard import Standard
from porter.zoo.result import Result
from porter.zoo.trends import RECENT, CaseOutcome, ParityRun

_STEP, _HEIGHT = 12, 48
_LOWEST, _HIGHEST = -8, 0


def render(run: ParityRun) -> str:
    numbered = list(enumerate(run.outcomes))
    left_out = None
    if run.left_out:
        left_out = tag("p", f"Left out, as not yet verified: {', '.join(run.left_out)}", class_="quiet")
    body = [
        tag("h1", run.headline(), class_="passed" if run.passed else "failed", id="verdict"),
        tag("p", f"Started {run.started}.", class_="quiet"),
        _findings(numbered),
        tag("h2", "Entries and targets"),
        _matrix(numbered),
        left_out,
        tag("h2", "Recent errors"),
        tag("p", "One dot a run, on a log scale. The line is the tolerance.", class_="quiet"),
        table(("case", "runs", "errors, the newest last", "versions"), (_row(*item) for item in numbered)),
    ]
    return page(run.headline(), body)


def _findings(numbered: list[tuple[int, CaseOutcome]]) -> list[Markup]:
    """The newly broken cases, then the other broken ones, then whatever else is no plain pass."""
    ordered = sorted(numbered, key=lambda item: (item[1].newly_broken, item[1].result.broken), reverse=True)
    return [
        _finding(number, outcome) for number, outcome in ordered if outcome.result.status != "passed" or outcome.flags()
    ]


def _finding(number: int, outcome: CaseOutcome) -> Markup:
    result = outcome.result
    title = tag("a", result.name, href=f"#case-{number}")
    labels = ", ".join([*outcome.flags(), result.kind or result.status])
    where = f" at {result.first_divergence}" if result.first_divergence else ""
    lines = [tag("div", remark) for remark in outcome.remarks()]
    return tag("div", tag("strong", title, f": {labels}{where}"), lines, class_="cause" if result.broken else "remark")


def _shown(result: Result) -> str:
    return f"{result.error:.1e}" if result.status == "passed" else result.kind or result.status


def _matrix(numbered: list[tuple[int, CaseOutcome]]) -> Markup:
    links: dict[str, dict[str, Markup]] = {}
    for number, outcome in numbered:
        result = outcome.result
        link = tag("a", _shown(result), href=f"#case-{number}", class_=result.status, title=result.status)
        links.setdefault(result.entry, {})[result.target] = link
    targets = sorted({outcome.result.target for _, outcome in numbered})
    rows = []
    for entry, by_target in links.items():
        rows.append([entry, *(by_target.get(target, "") for target in targets)])
    return tag("div", table(("entry", *targets), rows), id="matrix")


def _row(number: int, outcome: CaseOutcome) -> list[object]:
    runs = [*outcome.recent, ("this run", outcome.result)]
    errors = [_shown(result) if result.error is None else f"{result.error:.1e}" for _, result in runs[-5:]]
    versions = ", ".join(f"{name} {version}" for name, version in outcome.result.versions.items())
    name = tag("span", outcome.result.name, id=f"case-{number}", class_=outcome.result.status)
    return [name, _dots(runs), ", ".join(errors), tag("span", versions, class_="quiet")]


def _height(error: float | None) -> float:
    power = _HIGHEST if error is None else min(max(math.log10(error or 1e-30), _LOWEST), _HIGHEST)
    return round(4 + (_HIGHEST - power) / (_HIGHEST - _LOWEST) * (_HEIGHT - 8), 1)


def _dots(runs: list[tuple[str, Result]]) -> Markup:
    dots = []
    for position, (when, result) in enumerate(runs):
        title = tag("title", f"{when}: {_shown(result)}")
        x, y = _STEP * position + _STEP // 2, _height(result.error)
        dots.append(tag("circle", title, cx=x, cy=y, r=3, fill="currentColor", class_=result.status))
    _, newest = runs[-1]
    width, limit = _STEP * (RECENT + 1), _height(newest.tolerance or Standard.tolerance)
    line = tag("line", x1=0, x2=width, y1=limit, y2=limit, class_="grid")
    return tag("svg", line, dots, width=width, height=_HEIGHT, role="img")
