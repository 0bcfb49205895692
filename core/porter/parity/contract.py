"""The output contract: which of the target's outputs answers each of the source's."""

import numpy as np

from porter.parity.measure import log_probabilities, relative_error
from porter.parity.tally import Pair
from porter.running.slots import FEATURES_LAST
from porter.running.trace import Call, Trace
from porter.support.arrays import Array


def sides(source: Call, target: Call) -> tuple[Array, Array]:
    """Two outputs as they are compared. Only between frameworks may the channel axis move."""
    expected, actual = source.outputs[0], target.outputs[0]
    if may_move(source, target):
        moved = [expected, np.moveaxis(expected, -1, 1), np.moveaxis(expected, 1, -1)]
        fitting = [view for view in moved if view.shape == actual.shape]
        if len(fitting) > 1:
            expected = min(fitting, key=lambda view: relative_error(view, actual))
        elif fitting:
            expected = fitting[0]
    if expected.shape == actual.shape and _is_softmax(expected) and _is_softmax(actual):
        # Saturation hides errors from the probabilities, and many classes dilute them in the logarithms.
        logs = log_probabilities(expected), log_probabilities(actual)
        if relative_error(*logs) > relative_error(expected, actual):
            return logs
    return expected, actual


def may_move(source: Call, target: Call) -> bool:
    between_frameworks = source.conventions.name != target.conventions.name and source.outputs[0].ndim >= 3
    return between_frameworks and _may_have_channels(source) and _may_have_channels(target)


def _may_have_channels(output: Call) -> bool:
    """Whether the frameworks' conventions could explain a moved axis. After a torch Linear, they cannot."""
    if output.conventions.channels_last or output.conventions.either_order:
        return True
    if output.outputs[0].ndim > 3:
        upstream = [call for call in output.ancestors() if call.weights or call.kind == "input"]
        if any(call.outputs[0].ndim > 3 for call in upstream if call.outputs and call.kind not in FEATURES_LAST):
            return True
    nearest = [call for call in output.ancestors(lambda step: not step.weights) if call.weights]
    return not nearest or any(call.kind not in FEATURES_LAST for call in nearest)


def _is_softmax(values: Array) -> bool:
    if values.ndim < 2 or values.dtype.kind != "f" or not values.size or not values.min() >= 0:
        return False
    return any(values.shape[axis] > 1 and np.allclose(values.sum(axis), 1, 0, 1e-3) for axis in (1, -1))


def error(source: Call, target: Call) -> float:
    return relative_error(*sides(source, target))


def all_agree(pairs: list[tuple[Call, Call | None]], tolerance: float) -> bool:
    return all(ours and error(theirs, ours) <= tolerance for theirs, ours in pairs)


def pair_outputs(source: Trace, target: Trace, tolerance: float) -> list[tuple[Call, Call | None]]:
    """By name where both sides have names in common, and by position where both have only an order."""
    theirs, ours = source.outputs, target.outputs
    if source.named and target.named and theirs.keys() & ours.keys():
        return [(call, ours.get(name)) for name, call in theirs.items()]
    if not source.named and not target.named:
        remaining = iter(ours.values())
        return [(call, next(remaining, None)) for call in theirs.values()]
    # Names that the other side lacks promise no order, so the values decide.
    free = list(ours.values())
    found: dict[Call, Call] = {}
    for limit in (tolerance, np.inf):
        for call in theirs.values():
            if call in found or not free:
                continue
            best = min(free, key=lambda candidate: error(call, candidate))
            if error(call, best) <= limit:
                found[call] = best
                free.remove(best)
    return [(call, found.get(call)) for call in theirs.values()]


def as_pair(source: Call, target: Call | None) -> Pair:
    if target is None:
        return Pair(source.name, source.name, source.name, source.outputs[0], None, True)
    return Pair(source.name, source.name, target.name, *sides(source, target), True)
