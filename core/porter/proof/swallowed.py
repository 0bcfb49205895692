"""Tell a difference that a later step undoes from one that it only swallows, on this input."""

import re
from collections.abc import Container, Mapping

import numpy as np

from porter.proof import views
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import relative_error
from porter.verdict.standard import Standard

_SWALLOWING = re.compile(r"(?i)sigmoid|tanh|relu|clamp|clip|(?<!soft)max|sign|round|floor|ceil|topk|sort")
_ADDING = re.compile(r"(?i)add")


def is_swallowed(
    call: Call,
    compared: views.Closest,
    consumers: Mapping[Call, list[Call]],
    agreed: Container[Call],
    standard: Standard,
) -> bool:
    """Whether an argmax, a saturation or a much larger term hides a gross difference at this layer."""
    error, expected, actual = compared
    tolerance = standard.tolerance
    if expected is None or actual is None or not tolerance < error < np.inf:
        return False
    if not _is_gross(expected, actual, standard.gross) or views.same_values(expected, actual, tolerance):
        return False
    pending = [call]
    for step in pending:
        for following in consumers[step]:
            if following in pending or following.kind == "output":
                continue
            is_saturated = step is call and following in agreed and "softmax" in following.label.lower()
            if is_saturated or all(values.dtype.kind in "biu" for values in following.outputs):
                if not _ranks_alike(expected, actual, tolerance):
                    return True
            elif following not in agreed and any(values.any() for values in following.outputs):
                pending.append(following)
            elif _SWALLOWING.search(following.label) or _drowns(following, step, standard.drowned):
                return True
    return False


def _is_gross(expected: Array, actual: Array, gross: float) -> bool:
    """Look at each value by itself, since one saturated logit outweighs all the others."""
    sizes = np.abs(expected)
    return bool((np.abs(expected - actual) > gross * np.maximum(sizes, np.median(sizes[sizes > 0]))).any())


def _drowns(step: Call, term: Call, share: float) -> bool:
    if not _ADDING.search(step.label):
        return False
    return bool(np.linalg.norm(term.outputs[0]) <= share * np.linalg.norm(step.outputs[0]))


def _ranks_alike(expected: Array, actual: Array, tolerance: float) -> bool:
    """Scores that differ by a temperature, and a shift for each sample, give the same label for any input."""
    options = [(expected, actual)]
    for axis in (1, -1) if actual.ndim > 1 else ():
        if actual.shape[axis] > 1:
            options.append((expected - expected.mean(axis, keepdims=True), actual - actual.mean(axis, keepdims=True)))
    return any(
        ours.any() and relative_error(theirs, ours * np.linalg.norm(theirs) / np.linalg.norm(ours)) <= tolerance
        for theirs, ours in options
    )
