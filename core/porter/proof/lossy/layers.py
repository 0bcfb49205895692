"""What a lossy model loses in each layer: the error so far, and what the layer's own rounding adds to it."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from porter.proof import views
from porter.proof.dumps.replay import Dataflow, Point, points_of, redone
from porter.proof.lossy.ranges import Bounds
from porter.running.calling import CANNOT_RUN
from porter.running.trace import Call, Trace
from porter.support.arrays import MASKED, Array
from porter.verdict.loss import LayerLoss
from porter.verdict.measure import relative_error

_GLANCE = 16


def _error(exact: Array, rounded: Array, bounds: Bounds) -> float:
    """A mask's -3e38 becomes -inf or -65504, which is no loss."""
    shown = ~((exact < MASKED) & (rounded < MASKED) & ~np.isclose(exact, rounded, 0.5))
    return relative_error(np.clip(exact[shown], *bounds), rounded[shown]) if exact[shown].any() else 0.0


def _points_behind(calls: list[Call], operations: Trace) -> dict[Point, Call]:
    """The operations that give these layers' outputs. Both traces are of one model, so they have one order."""
    points = [point for call in operations.calls if call.kind != "output" for point in points_of(call)]
    found, start = {}, 0
    for call in calls:
        values = call.outputs[0]
        for place in range(start, len(points)):
            other = points[place].values
            is_alike = other.shape == values.shape and np.allclose(
                other.flat[:_GLANCE], values.flat[:_GLANCE], 1e-2, 1e-4
            )
            if is_alike and relative_error(values, other) <= 5 * views.ROUNDING:
                found[points[place]], start = call, place + 1
                break
    return found


def _added(rounded: Mapping[Call, Array], operations: Trace, bounds: Mapping[str, Bounds]) -> dict[Call, float]:
    """Give each exact layer the lossy model's own input for it, and compare the results."""
    flow, calls = Dataflow(operations), _points_behind(list(rounded), operations)
    values = {point: rounded[call] for point, call in calls.items() if point.call.kind == "input"}
    added = {calls[point]: _error(point.values, given, Bounds()) for point, given in values.items()}
    with suppress(*CANNOT_RUN):
        for step in flow.steps(calls):
            outputs = redone(step, flow.inputs_from(step, lambda point: values.get(point, point.values)))
            for point, exact in zip(points_of(step), outputs, strict=True):
                call, values[point] = calls.get(point), exact
                if call and exact.shape == rounded[call].shape:
                    added[call] = _error(exact, rounded[call], bounds.get(call.name, Bounds()))
                    values[point] = np.asarray(rounded[call], exact.dtype)
    return added


def losses(
    rounded: Mapping[Call, Array], operations: Trace, bounds: Mapping[str, Bounds], saturated: Mapping[Call, float]
) -> list[LayerLoss]:
    """`rounded` has the lossy model's values for the expanded model's calls, and `operations` are the latter's."""
    rounded = {
        call: values
        for call, values in rounded.items()
        if values.shape == call.outputs[0].shape and call.outputs[0].dtype.kind == "f" and values.size
    }
    added = _added(rounded, operations, bounds)
    found: dict[str, LayerLoss] = {}
    for call, values in rounded.items():
        error = _error(call.outputs[0], values, bounds.get(call.name, Bounds()))
        # The operations inside one module count as one layer.
        if call.name not in found or added.get(call, 0) > found[call.name].added:
            found[call.name] = LayerLoss(call.name, error, added.get(call, 0.0), saturated.get(call, 0.0))
    return list(found.values())
