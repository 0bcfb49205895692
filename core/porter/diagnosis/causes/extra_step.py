"""Steps that only one side has at the site. They are missing only if the other side has them nowhere else."""

import math
from dataclasses import replace

from porter.diagnosis.alignment import Stretch, common_name, described, kind_of_difference
from porter.diagnosis.site import Finding, Site, Stretches, contrast
from porter.proof import views
from porter.running.trace import Call

#: They choose or place values, and compute none. A loop over chunks has them, and they are no fault in it.
_SELECTING = ("slice", "select", "stridedslice", "split", "splitwithsizes", "narrow", "unbind", "cat")


def explain(site: Site, sides: Stretches, extra: list[Call], at: str, *, in_source: bool) -> Finding:
    own, other = sides if in_source else sides[::-1]
    steps = described(extra)
    if idle := _same_step_on_same_values(extra[0], other, site.tolerance):
        words = [f"computes {described(calls)}" for calls in (extra[:1], [idle])]
        source, target = words if in_source else words[::-1]
        if extra[0].arguments == idle.arguments:
            target += ", with another constant"
        return contrast(
            kind_of_difference(extra[0], idle), source, target, "Make it compute what the source's does.", at
        )
    if later := _same_step_later(extra[0], own, other):
        layer = site.source.name if in_source else site.target.name
        early, late = f"computes {steps} before {layer}", f"has that step after the layer: {described([later])}"
        change = "They are the same steps in another order. Use the source's order."
        source, target = (early, late) if in_source else (late, early)
        return contrast("operation", source, target, change, at)
    source, target = (f"computes {steps}", "does not") if in_source else ("has no such step", f"computes {steps}")
    edit = "Add that step." if in_source else "Remove that step."
    agrees = site.agrees_without(extra, in_source=in_source)
    if agrees:
        evidence = "Without it, the source gives the target's outputs." if in_source else "Then the outputs agree."
        return contrast("operation", source, target, f"{edit} {evidence}", at)
    if all(common_name(call) in _SELECTING for call in extra):
        advice = "From there on, the two work on different parts of the same values."
    elif agrees is None:
        advice = edit
    else:
        advice = "The outputs differ with or without that step, so look at what follows it too."
    return replace(contrast("operation", source, target, advice, at), partial=True)


def _same_step_on_same_values(step: Call, other: Stretch, tolerance: float) -> Call | None:
    """The other side may have the step with other arguments, with which it changes nothing on this input."""
    if common_name(step) in _SELECTING or not step.inputs:
        return None
    for call in other.trace.calls:
        is_alike = common_name(call) == common_name(step) and call.inputs and not _has_same_settings(call, step)
        if not is_alike or views.closest(call.inputs[:1], step.inputs[:1]).error > tolerance:
            continue
        # One whose result both sides compute is for something else, as a residual stream is added to twice.
        if not other.has_counterpart(call) or views.closest(call.inputs[:1], call.outputs[:1]).error <= tolerance:
            return call
    return None


def _has_same_settings(first: Call, second: Call) -> bool:
    return first.arguments == second.arguments and _is_like(first, second)


def _is_like(first: Call, second: Call) -> bool:
    """Whether two operations do the same, on operands of any layout. Each side may hold a table in its own way."""
    if common_name(first) != common_name(second) or len(first.constants) != len(second.constants):
        return False
    numbers = [[value for value in call.arguments.values() if isinstance(value, float)] for call in (first, second)]
    for summary, call in zip(numbers, (first, second), strict=True):
        for values in call.constants:
            summary += [float(values.real.min()), float(values.real.max()), float(values.real.mean())]
    both = zip(*numbers, strict=False)
    return len(numbers[0]) == len(numbers[1]) and all(math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-6) for pair in both)


def _same_step_later(step: Call, own: Stretch, other: Stretch) -> Call | None:
    """Both sides do as much of this step in the whole run, and the other side has one still to come."""
    ours, theirs = ([call for call in side.trace.calls if _is_like(step, call)] for side in (own, other))
    amounts = [sum(call.outputs[0].size for call in calls) for calls in (ours, theirs)]
    if common_name(step) in _SELECTING or (len(ours) != len(theirs) and amounts[0] != amounts[1]):
        return None
    alike = set(theirs)
    return next((call for call in other.following(other.end) if call in alike), None)
