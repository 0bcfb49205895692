"""The page for a parity run: the matrix, and each case's recent errors."""

import math

from porter.parity.measure import TOLERANCE
from porter.reports.markup import Markup, page, table, tag
from porter.zoo.result import Result
from porter.zoo.trends import RECENT, Outcome, Run

_STEP, _HEIGHT = 12, 48
_LOWEST, _HIGHEST = -8, 0


def render(run: Run) -> str:
    numbered = list(enumerate(run.outcomes))
    notable = [(number, one) for number, one in numbered if one.result.status != "passed" or one.flags()]
    notable.sort(key=lambda item: (not item[1].newly_broken, not item[1].result.broken))
    body = [
        tag("h1", run.headline(), class_="passed" if run.passed else "failed", id="verdict"),
        tag("p", f"Started {run.started}.", class_="quiet"),
        [_finding(number, one) for number, one in notable],
        tag("h2", "Entries and targets"),
        _matrix(numbered),
        tag("p", f"Left out, as not yet verified: {', '.join(run.left_out)}", class_="quiet") if run.left_out else "",
        tag("h2", "Recent errors"),
        tag("p", "One dot a run, on a log scale. The line is the tolerance.", class_="quiet"),
        table(("case", "runs", "errors, the newest last", "versions"), (_row(*item) for item in numbered)),
    ]
    return page(run.headline(), body)


def _finding(number: int, outcome: Outcome) -> Markup:
    result = outcome.result
    title = tag("a", result.name, href=f"#case-{number}")
    labels = ", ".join([*outcome.flags(), result.kind or result.status])
    where = f" at {result.first_divergence}" if result.first_divergence else ""
    lines = [tag("div", remark) for remark in outcome.remarks()]
    return tag("div", tag("strong", title, f": {labels}{where}"), lines, class_="cause" if result.broken else "remark")


def _shown(result: Result) -> str:
    return f"{result.error:.1e}" if result.status == "passed" else result.kind or result.status


def _matrix(numbered: list[tuple[int, Outcome]]) -> Markup:
    cells = {
        (one.result.entry, one.result.target): tag(
            "a", _shown(one.result), href=f"#case-{number}", class_=one.result.status, title=one.result.status
        )
        for number, one in numbered
    }
    entries, targets = dict.fromkeys(entry for entry, _ in cells), sorted({target for _, target in cells})
    rows = ([entry, *(cells.get((entry, target), "") for target in targets)] for entry in entries)
    return tag("div", table(("entry", *targets), rows), id="matrix")


def _row(number: int, outcome: Outcome) -> list[object]:
    runs = [*outcome.recent, ("this run", outcome.result)]
    errors = [_shown(one) if one.error is None else f"{one.error:.1e}" for _, one in runs[-5:]]
    versions = ", ".join(f"{name} {version}" for name, version in outcome.result.versions.items())
    name = tag("span", outcome.result.name, id=f"case-{number}", class_=outcome.result.status)
    return [name, _dots(runs), ", ".join(errors), tag("span", versions, class_="quiet")]


def _height(error: float | None) -> float:
    power = _HIGHEST if error is None else min(max(math.log10(error or 1e-30), _LOWEST), _HIGHEST)
    return round(4 + (_HIGHEST - power) / (_HIGHEST - _LOWEST) * (_HEIGHT - 8), 1)


def _dots(runs: list[tuple[str, Result]]) -> Markup:
    width, limit = _STEP * (RECENT + 1), _height(runs[-1][1].tolerance or TOLERANCE)
    dots = [
        tag(
            "circle",
            tag("title", f"{when}: {_shown(one)}"),
            cx=_STEP * position + _STEP // 2, cy=_height(one.error), r=3, fill="currentColor", class_=one.status,
        )
        for position, (when, one) in enumerate(runs)
    ]  # fmt: skip
    line = tag("line", x1=0, x2=width, y1=limit, y2=limit, class_="grid")
    return tag("svg", line, dots, width=width, height=_HEIGHT, role="img")
