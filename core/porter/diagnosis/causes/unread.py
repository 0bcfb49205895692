"""Detect weights that the source reads on the way to the site, and the target never does."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from porter.diagnosis.site import Finding, Site, Stretches, contrast
from porter.proof import views
from porter.running.trace import Call
from porter.support.arrays import Array


def explain(site: Site) -> Finding | None:
    if (sides := site.operations) is None:
        return None
    reading = [call for call in sides.source.unexplained(sides.source.end) if call.weights]
    return (_never_read(site, sides, reading) or _left_out(site, sides, reading)) if reading else None


def _is_among(values: Array, others: Sequence[Array]) -> bool:
    alike = (other for other in others if other.size == values.size and other.max() == values.max())
    return any(views.same_values(other, values, views.ROUNDING) for other in alike)


def _count(weights: Iterable[Array]) -> int:
    return sum(values.size for values in weights)


def _never_read(site: Site, sides: Stretches, reading: list[Call]) -> Finding | None:
    read = {name for call in sides.target.trace.calls for name in call.weights}
    idle = site.target_runner.weights_named([name for name in site.pairing.target.weights if name not in read])
    for call in reading:
        for their_name, expected in call.weights.items():
            name = next((name for name, values in idle.items() if _is_among(values, [expected])), None)
            if name and not views.is_constant(expected):
                source = f"reads {their_name} in {call.label}{f' at {call.line}' if call.line else ''}"
                target = f"holds the same values in {name}, and never reads them"
                at = re.sub(r"[./][^./]*$", "", name)
                return contrast("operation", source, target, "Use them as the source does.", at if at != name else None)
    return None


def _left_out(site: Site, sides: Stretches, reading: list[Call]) -> Finding | None:
    """The target has some of a set of like matrices, such as experts, and nothing in place of the others."""
    ours = [values for call in sides.target.trace.calls for values in call.constants if values.ndim > 1]
    used = [(call, values) for call in reading for values in call.constants if values.ndim > 1]
    for call, values in used:
        alike = [other for other in ours if other.size == values.size]
        if not alike or _is_among(values, alike) or not any(_is_among(other, alike) for _, other in used):
            continue
        theirs = list(site.source_runner.weights().values())
        lacks_as_many = _count(theirs) - _count(site.target_runner.weights().values()) >= values.size
        if lacks_as_many and all(any(np.isin(other.flat[:8], stored).all() for stored in theirs) for other in alike):
            name, whole = next(iter(call.weights.items()))
            source = f"takes a branch that reads {'a part of ' if whole.size > values.size else ''}{name}"
            change = "An export by tracing keeps only the branches and experts that its example took. Compute them all."
            return contrast("operation", source, "has the other branches, but not this one", change)
    return None
