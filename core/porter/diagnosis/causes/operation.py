"""Find the first operation whose result the other model never computes, and say how it differs."""

import collections
from collections.abc import Sequence

import numpy as np

from porter.diagnosis import relation
from porter.diagnosis.alignment import (
    Stretch,
    as_text,
    common_name,
    described,
    differing_arguments,
    has_makers,
    kind_of_difference,
    maker,
    only_moves,
    where,
)
from porter.diagnosis.causes import extra_step, positions
from porter.diagnosis.site import Finding, Site, Stretches, contrast
from porter.proof import views
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

_SHOWN = 3
_MAY_OVERFLOW = ("pow", "mul", "exp", "square", "matmul", "sum", "add", "tocopy", "cast")


def explain(site: Site) -> Finding | None:
    sides = site.operations
    return _compare_up_to(site, sides, sides.source.end, sides.target.end) if sides else None


def explain_drowned(site: Site) -> Finding | None:
    """Compare the operands of the last operation, for an output whose large values hide the difference."""
    if (sides := site.operations) is None:
        return None
    theirs, ours = _origin(sides.source.end), _origin(sides.target.end)
    if common_name(theirs) != common_name(ours) or not (has_makers(theirs) and has_makers(ours)):
        return None
    for expected, actual in zip(theirs.inputs, ours.inputs, strict=False):
        if site.tolerance < views.closest([expected], [actual]).error < np.inf:
            return _compare_up_to(site, sides, maker(theirs, expected), maker(ours, actual))
    return None


def _compare_up_to(site: Site, sides: Stretches, their_end: Call, our_end: Call) -> Finding | None:
    theirs, ours = sides.source.unexplained(their_end), sides.target.unexplained(our_end)
    if not theirs and not ours:
        return _other_operand(site, sides, their_end, our_end)
    # The values of one step have no counterpart in a whole pass, whether they are right or wrong.
    if _has_single_steps(theirs, sides.source) or _has_single_steps(ours, sides.target):
        return None
    if finding := _overflow(site, theirs, ours) or _other_dilation(site, theirs, ours):
        return finding
    if theirs and ours and common_name(theirs[0]) == common_name(ours[0]):
        has_same_steps = list(map(common_name, theirs)) == list(map(common_name, ours))
        finding = _same_operation(site, sides, theirs[0], ours[0], has_same_steps)
        if finding or has_same_steps:
            return finding
    # Whole layers between the two values mean that the layers run in another order.
    if (not theirs or not ours) and sum(bool(call.weights) for call in [*theirs, *ours]) > 2:
        return _other_operand(site, sides, their_end, our_end)
    at = site.place_of(ours[0]) if ours else site.target.name
    while theirs and ours and common_name(theirs[-1]) == common_name(ours[-1]):
        theirs, ours = theirs[:-1], ours[:-1]
    if not theirs or not ours:
        return extra_step.explain(site, sides, theirs or ours, at, in_source=bool(theirs)) if theirs or ours else None
    # A layer that the two sides implement differently may differ in its weights instead.
    if _weights_differ(theirs, ours):
        return None
    change = "Compute it as the source does."
    if sorted(map(common_name, theirs)) == sorted(map(common_name, ours)):
        change = "They are the same steps in another order. Use the source's order."
    return contrast("operation", f"computes {described(theirs)}", f"computes {described(ours)}", change, at)


def _has_single_steps(calls: list[Call], side: Stretch) -> bool:
    """Whether some of the calls belong to one step of a loop, and could not be joined with their like."""
    single = [(call.identity, call.line) for call in calls if len(call.steps) == 1]
    every = collections.Counter((call.identity, call.line) for call in side.trace.calls) if single else {}
    return any(every[place] > 1 for place in single)


def _weights_differ(theirs: list[Call], ours: list[Call]) -> bool:
    expected, actual = ([values for call in calls for values in call.weights.values()] for calls in (theirs, ours))
    return bool(expected) and any(not _is_among(values, expected) for values in actual)


def _is_among(values: Array, others: Sequence[Array], tolerance: float = views.ROUNDING) -> bool:
    return any(views.same_values(other, values, tolerance) for other in others)


def _overflow(site: Site, theirs: list[Call], ours: list[Call]) -> Finding | None:
    """Detect an overflow in the target. It may not reach the output, as a later step can turn infinity into zero."""
    if not all(np.isfinite(call.outputs[0]).all() for call in theirs):
        return None
    for call in ours:
        was_finite = all(np.isfinite(values).all() for values in [*call.inputs, *call.constants])
        if was_finite and common_name(call) in _MAY_OVERFLOW and np.isposinf(call.outputs[0]).any():
            overflows = f"overflows in {described([call])}"
            return contrast("non-finite", "stays finite", overflows, "Compute it in float32.", site.place_of(call))
    return None


def _dilation(calls: list[Call]) -> int | None:
    """Return the first convolution's dilation. TensorFlow implements a dilated one as three operations."""
    for call in calls[:2]:
        is_spread = common_name(call) == "spacetobatchnd"
        if is_spread or common_name(call) == "convolution":
            rates = [call.arguments.get(name, 1) for name in (("1",) if is_spread else ("dilation", "dilations"))]
            return max(int(np.max(np.asarray(rate))) for rate in rates)
    return None


def _other_dilation(site: Site, theirs: list[Call], ours: list[Call]) -> Finding | None:
    wanted, found = _dilation(theirs), _dilation(ours)
    if not wanted or not found or wanted == found:
        return None
    source, target = f"has a dilation of {wanted}", f"has a dilation of {found}"
    return contrast("dilation", source, target, f"Set it to {wanted}.", site.place_of(ours[0]))


def _same_operation(site: Site, sides: Stretches, theirs: Call, ours: Call, has_same_steps: bool) -> Finding | None:
    """Both sides first differ at the same kind of operation: find which operand, argument or constant differs."""
    if not (has_makers(theirs) and has_makers(ours)):
        return None
    strays = [values for values in ours.inputs if not _is_among(values, theirs.inputs, site.tolerance)]
    if strays or len(ours.inputs) != len(theirs.inputs):
        missed = [values for values in theirs.inputs if not _is_among(values, ours.inputs, site.tolerance)]
        if strays and missed and has_same_steps:
            return _other_operand(site, sides, maker(theirs, missed[0]), maker(ours, strays[0]), ours)
        return None
    if theirs.conventions.name == ours.conventions.name and (finding := _other_arguments(site, theirs, ours)):
        return finding
    if len(theirs.constants) == len(ours.constants) and (finding := _other_constants(site, theirs, ours)):
        return finding
    for expected, actual in zip(theirs.inputs, ours.inputs, strict=True):
        if views.closest([expected], [actual]).error > site.tolerance:
            return _other_operand(site, sides, maker(theirs, expected), maker(ours, actual), ours)
    return _other_arguments(site, theirs, ours)


def _other_arguments(site: Site, theirs: Call, ours: Call) -> Finding | None:
    differing = differing_arguments(theirs, ours)
    shapes = [call.inputs[0].shape for call in (theirs, ours)]
    if not differing and theirs.label == ours.label and shapes[0] == shapes[1]:
        return None
    if theirs.conventions.name != ours.conventions.name and ours.weights:
        return None  # two frameworks never name a layer's settings alike
    # An axis means something else in another shape.
    on = [f" on {shape}" if shapes[0] != shapes[1] else "" for shape in shapes]
    source, target = (
        f"computes {as_text(call, differing or None)}{shape}{where(call)}"
        for call, shape in zip((theirs, ours), on, strict=True)
    )
    kind = kind_of_difference(theirs, ours)
    return contrast(kind, source, target, "Make it compute what the source's does.", site.place_of(ours))


def _is_same_constant(theirs: Call, ours: Call, expected: Array, actual: Array) -> bool:
    """Compare two constants, ignoring the order of the values where frameworks lay them out differently."""
    expected, actual = np.squeeze(expected), np.squeeze(actual)
    is_table = common_name(ours) in ("add", "mul") and actual.ndim <= 2 and len(ours.constants) == 1
    if expected.shape == actual.shape and (is_table or theirs.conventions.name == ours.conventions.name):
        return relative_error(expected, actual) <= views.ROUNDING
    return _is_among(actual, theirs.constants)


def _other_constants(site: Site, theirs: Call, ours: Call) -> Finding | None:
    for expected, actual in zip(theirs.constants, ours.constants, strict=True):
        if _is_same_constant(theirs, ours, expected, actual):
            continue
        if finding := positions.of_fixed_table(site, ours, expected, actual):
            return finding
        if finding := positions.of_frequencies(site, ours, expected, actual):
            return finding
        name = next((name for name, stored in ours.weights.items() if views.same_values(stored, actual)), None)
        if name and (finding := _other_weights(site, theirs, ours, name, expected)):
            return finding
        source = f"gives {theirs.label} a constant {_summary(expected)}{where(theirs)}"
        target = f"gives {ours.label} another, {_summary(actual)}{where(ours)}"
        return contrast("operation", source, target, "Compute that constant as the source does.", site.place_of(ours))
    return None


def _summary(values: Array) -> str:
    return f"of shape {values.shape}, from {values.real.min():.4g} to {values.real.max():.4g}"


def _other_weights(site: Site, theirs: Call, ours: Call, name: str, expected: Array) -> Finding | None:
    """Detect wrong weights in a layer that was not traced as one, or whose weight the source computes."""
    replaced = {}
    for key, stored in ours.weights.items():
        options = [values for values in theirs.constants if values.size == stored.size]
        if not options:
            return None
        nearest = expected if key == name and expected.size == stored.size else options[0]
        # An operation may get its weight transposed.
        as_used = next((values for values in ours.constants if views.same_values(values, stored)), stored)
        ways = [nearest.T] if not np.array_equal(as_used.ravel(), stored.ravel()) else [nearest]
        if ways[0].shape != stored.shape and ways[0].T.shape == stored.shape:
            ways = [ways[0].T]
        replaced[key] = ways[0].reshape(stored.shape)
    wrong = relation.differing(replaced, ours.weights)
    if not wrong or not (site.outputs_restored_by(replaced) or site.model_restored_by(replaced)):
        return None
    kind, message = relation.classify(wrong, replaced, ours.weights, {})
    at = site.place_of(ours) if ours.name else name.rpartition(".")[0]
    return Finding(kind, f"{message}\nWith the values that the source uses there, it agrees.", at)


def _origin(call: Call) -> Call:
    while len(call.parents) == 1 and (call.kind == "output" or only_moves(call)):
        call = call.parents[0]
    return call


def _describe_value(call: Call) -> str:
    call = _origin(call)
    if call.kind == "input":
        return "the input" if call.name == "input" else f"the input {call.name}"
    return f"the result of {call.label}{f' in {call.name}' if call.name else where(call)}"


def _other_operand(
    site: Site, sides: Stretches, theirs: Call, ours: Call, reader: Call | None = None
) -> Finding | None:
    """Detect that the two sides pass different tensors to an operation, or the same values in another order."""
    if views.closest(theirs.outputs, ours.outputs).error <= site.tolerance:
        return None
    if views.same_values(theirs.outputs[0], ours.outputs[0], site.tolerance):
        if not views.is_reordering(theirs.outputs[0], ours.outputs[0], site.tolerance):
            return None
        their_moves, our_moves = _rearranging_steps(sides.source, theirs), _rearranging_steps(sides.target, ours)
        at = site.place_of(our_moves[0]) if our_moves else site.place_of(reader) if reader else site.target.name
        while min(len(their_moves), len(our_moves)) > 1 and as_text(their_moves[-1]) == as_text(our_moves[-1]):
            their_moves, our_moves = their_moves[:-1], our_moves[:-1]
        change = "The values are the same, in another order. Arrange them as the source does."
        return contrast("operation", _describe_arrangement(their_moves), _describe_arrangement(our_moves), change, at)
    if not reader and site.fed_alike:
        return None
    at = site.place_of(reader) if reader else site.target.name
    passes = f"passes {reader.label if reader else at}"
    source = f"{passes} {_describe_value(theirs)}"
    target = f"{passes} {_describe_value(ours)}{where(reader) if reader else ''}"
    if _origin(ours).in_place:
        overwritten = f"{passes} a tensor that {_origin(ours).label} has overwritten in place{where(_origin(ours))}"
        return contrast("operation", source, overwritten, "Do not work in place there.", at)
    return contrast("operation", source, target, "Pass it the value that the source does.", at)


def _rearranging_steps(side: Stretch, end: Call) -> list[Call]:
    steps = side.steps_before(end) or [end]
    return [call for call in steps if not call.weights and call.parents and common_name(call) != "clone"]


def _describe_arrangement(moves: list[Call]) -> str:
    if join := next((call for call in moves if len(call.parents) > 1), None):
        return f"joins {', then '.join(map(_describe_value, join.parents[:_SHOWN]))}"
    return f"arranges them by {described(moves)}" if moves else "leaves them in their order"
