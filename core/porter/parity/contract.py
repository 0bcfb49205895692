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
        options = [expected, np.moveaxis(expected, -1, 1), np.moveaxis(expected, 1, -1)]
        options = [one for one in options if one.shape == actual.shape] or [expected]
        expected = min(options, key=lambda one: relative_error(one, actual)) if options[1:] else options[0]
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
        upstream = [one for one in output.ancestors() if one.weights or one.kind == "input"]
        if any(one.outputs[0].ndim > 3 for one in upstream if one.outputs and one.kind not in FEATURES_LAST):
            return True
    nearest = [one for one in output.ancestors(lambda one: not one.weights) if one.weights]
    return not nearest or any(one.kind not in FEATURES_LAST for one in nearest)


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
    if source.named == target.named and (not source.named or theirs.keys() & ours.keys()):
        if len(theirs) == 1 and not source.named:
            return [(next(iter(theirs.values())), next(iter(ours.values()), None))]
        if source.named or list(theirs) == list(ours):
            return [(call, ours.get(name)) for name, call in theirs.items()]
        listed = list(ours.values())
        return [(call, listed[at] if at < len(listed) else None) for at, call in enumerate(theirs.values())]
    # Names that the other side lacks promise no order, so the values decide.
    free, found = list(ours.values()), dict[Call, Call]()
    for limit in (tolerance, np.inf):
        for call in theirs.values():
            best = min(free, key=lambda one: error(call, one), default=None)
            if call not in found and best and error(call, best) <= limit:
                free.remove(found.setdefault(call, best))
    return [(call, found.get(call)) for call in theirs.values()]


def as_pair(source: Call, target: Call | None) -> Pair:
    if target is None:
        return Pair(source.name, source.name, source.name, source.outputs[0], None, True)
    return Pair(source.name, source.name, target.name, *sides(source, target), True)
