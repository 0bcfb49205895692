"""Draw errors layer by layer, on a logarithmic axis."""

import math
from collections.abc import Sequence

from porter.reports.markup import Markup, tag
from porter.verdict.loss import Loss
from porter.verdict.report import ProbeResult
from porter.verdict.text import percent

_WIDTH, _PLOT, _LEFT, _TOP = 960, 250, 64, 10
# Below the plot lie the layers' names, at a slant, and then the title of the axis.
_PER_LETTER, _TITLE = 4.2, 36
_MOST_NAMES, _LONGEST_NAME = 30, 28


class _Axes:
    def __init__(self, names: Sequence[str], lowest: int, highest: int, marked: int | None = None) -> None:
        """`lowest` and `highest` are powers of ten. The name at the place `marked` is shown, whichever others are."""
        self._names, self._lowest, self._highest, self._marked = names, lowest, highest, marked
        self.step = (_WIDTH - _LEFT - 70) / max(len(names), 1)

    def x(self, place: float) -> float:
        return round(_LEFT + 60 + (place + 0.5) * self.step, 1)

    def y(self, error: float) -> float:
        power = min(max(math.log10(error) if error else self._lowest, self._lowest), self._highest)
        return round(_TOP + (self._highest - power) / (self._highest - self._lowest) * _PLOT, 1)

    def _labels(self) -> list[Markup]:
        every, last, marks = math.ceil(len(self._names) / _MOST_NAMES), len(self._names) - 1, []
        fixed = [last] if self._marked is None else [self._marked, *([last] if last - self._marked >= every else [])]
        spaced = [place for place in range(0, last, every) if all(abs(place - other) >= every for other in fixed)]
        for place in sorted({*spaced, *fixed}):
            name, x, y = self._names[place], self.x(place), _TOP + _PLOT + 14
            short = name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"
            weight = "bold" if place == self._marked else "normal"
            marks.append(
                tag("text", short, x=x, y=y, text_anchor="end", font_weight=weight, transform=f"rotate(-38 {x} {y})")
            )
        return marks

    def drawn(self, marks: Sequence[Markup], description: str) -> Markup:
        frame = []
        for power in range(self._lowest, self._highest + 1):
            y = self.y(10.0**power)
            frame.append(tag("line", x1=_LEFT, x2=_WIDTH, y1=y, y2=y, class_="grid"))
            frame.append(tag("text", f"1e{power}", x=_LEFT - 6, y=y + 4, text_anchor="end"))
        longest = min(max(map(len, self._names)), _LONGEST_NAME)
        middle, height = _TOP + _PLOT / 2, round(_TOP + _PLOT + _PER_LETTER * longest + _TITLE)
        frame.append(
            tag("text", "relative L2 error", x=12, y=middle, text_anchor="middle", transform=f"rotate(-90 12 {middle})")
        )
        frame.append(
            tag("text", "layers, from input to output", x=(_LEFT + _WIDTH) / 2, y=height - 4, text_anchor="middle")
        )
        return tag(
            "svg", frame, self._labels(), marks, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=description
        )

    def line(self, errors: Sequence[float]) -> Markup:
        points = " ".join(f"{self.x(place)},{self.y(error)}" for place, error in enumerate(errors))
        return tag("polyline", points=points, fill="none", stroke="#888", stroke_width=1)


def measured(probe: ProbeResult) -> str:
    return probe.note or f"{probe.error:.1e}"


def of_probes(probes: Sequence[ProbeResult]) -> Markup:
    """Each probe's worst error as a dot, and the most that it was allowed as a dash."""
    by_name: dict[str, ProbeResult] = {}
    for probe in probes:
        earlier = by_name.setdefault(probe.name, probe)
        if (not probe.passed, probe.badness) > (not earlier.passed, earlier.badness):
            by_name[probe.name] = probe
    worst = list(by_name.values())
    first_failing = next((place for place, probe in enumerate(worst) if not probe.passed), None)
    axes = _Axes([probe.target for probe in worst], -9, 1, first_failing)
    marks = [axes.line([probe.badness for probe in worst])]
    for place, probe in enumerate(worst):
        if probe.limit is not None:
            ends, y = {"x1": axes.x(place - 0.5), "x2": axes.x(place + 0.5)}, axes.y(probe.limit)
            marks.append(tag("line", **ends, y1=y, y2=y, stroke="var(--warn)", stroke_width=2, class_="limit"))
    for place, probe in enumerate(worst):
        title, colour = (
            tag("title", f"{probe.target}: {measured(probe)}"),
            "var(--dot)" if probe.passed else "var(--bad)",
        )
        marks.append(tag("circle", title, cx=axes.x(place), cy=axes.y(probe.badness), r=3, fill=colour))
    return axes.drawn(marks, "Error at each probe, on a log scale")


def of_loss(loss: Loss) -> Markup:
    """What each layer adds as a bar, and the error so far as a line."""
    most = max(range(len(loss.layers)), key=lambda place: loss.layers[place].added)
    axes = _Axes([layer.name for layer in loss.layers], -5, 0, most)
    marks = []
    for place, layer in enumerate(loss.layers):
        words = f"{layer.name}: adds {percent(layer.added)}, and is off by {percent(layer.error)}"
        words += f"; {percent(layer.saturated)} of its values saturate" if layer.saturated else ""
        top, width = axes.y(layer.added), max(min(0.8 * axes.step, 24), 1)
        box = {"x": axes.x(place) - width / 2, "y": top, "width": width, "height": round(axes.y(0) - top, 1)}
        marks.append(tag("rect", tag("title", words), **box, fill="var(--warn)" if layer.saturated else "var(--dot)"))
    marks.append(axes.line([layer.error for layer in loss.layers]))
    return axes.drawn(marks, "Loss in each layer, on a log scale")
