"""Describe how wrong weights relate to the right ones: rounded, transposed, swapped or never loaded."""

import itertools
from collections.abc import Mapping

import numpy as np

from porter.formats import dtypes
from porter.proof.views import by_channel, is_constant, same_values
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

# A fold computed in another order rounds differently.
_SAME = 1e-6


def differing(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> list[str]:
    return [
        name for name, values in expected.items() if name in actual and relative_error(values, actual[name]) > _SAME
    ]


def rounded_to(expected: Array, actual: Array) -> str | None:
    """Name the 16-bit type that rounds one of the two arrays to the other, if any does."""
    for name in ("bfloat16", "float16"):
        for wide, narrow in ((expected, actual), (actual, expected)):
            with np.errstate(all="ignore"):
                if np.array_equal(wide.astype(np.float32).astype(dtypes.named(name)).astype(np.float32), narrow):
                    return name
    return None


def _sorted_slices(values: Array, axis: int) -> list[bytes]:
    return sorted(line.tobytes() for line in by_channel(values, axis).astype(np.float32))


def _rearrangement(expected: Array, actual: Array) -> str:
    axes = range(expected.ndim)
    for first, second in itertools.combinations(axes, 2):
        if np.array_equal(expected.swapaxes(first, second), actual):
            return "transposed" if expected.ndim == 2 else f"axes {first} and {second} are exchanged"
    if expected.ndim < 6:
        for order in itertools.permutations(axes):
            if np.array_equal(expected.transpose(order).ravel(), actual.ravel()):
                return "it was reshaped where it had to be transposed"
    for count in (1, 2, 3):
        for flipped in itertools.combinations(axes, count):
            if np.array_equal(np.flip(expected, flipped), actual):
                return f"it is reversed along axis {' and '.join(map(str, flipped))}"
    for axis in axes:
        if expected.ndim > 1 and _sorted_slices(expected, axis) == _sorted_slices(actual, axis):
            return f"its slices along axis {axis} are reordered, as gates, heads or channels are"
    return "its values are shuffled"


def _rescaling(expected: Array, actual: Array) -> str | None:
    """Describe a matrix or a kernel that has the right values, each multiplied by a factor for its row or column."""
    if expected.ndim < 2 or expected.shape != actual.shape or np.count_nonzero(expected) < expected.size / 2:
        return None
    with np.errstate(all="ignore"):
        ratios = np.where(expected != 0, actual / expected, np.nan).astype(np.float64)

    def is_one(values: Array) -> bool:
        return bool(np.isfinite(values).any() and np.nanmax(np.abs(values - 1)) <= 100 * _SAME)

    if is_one(ratios / np.nanmedian(ratios)):
        return f"is {np.nanmedian(ratios):.4g} times the source's"
    for axis in range(expected.ndim):
        lines = np.ma.masked_invalid(by_channel(ratios, axis))
        if lines.shape[1] > 2 and is_one((lines / lines.mean(1, keepdims=True)).filled(np.nan)):
            return f"has each slice along axis {axis} scaled by another factor"
    for first, second in itertools.combinations(range(expected.ndim), 2):
        if 1 < expected.shape[first] == expected.shape[second] and is_one(ratios * ratios.swapaxes(first, second)):
            return f"has the scales of its channels on the wrong axis: exchange axis {first} and axis {second} for them"
    return None


def classify(
    wrong: list[str], expected: Mapping[str, Array], actual: Mapping[str, Array], others: Mapping[str, Array]
) -> tuple[str, str]:
    """Return the kind of fault in one layer's tensors, and a message. `others` are tensors that belong elsewhere."""
    types = [rounded_to(expected[name], actual[name]) for name in wrong]
    if all(types):
        return "precision", f"{wrong[0]} was rounded to {types[0]}. Keep the weights in float32."
    for name in wrong:
        if same_values(expected[name], actual[name]):
            how = _rearrangement(expected[name], actual[name])
            return "weights-permuted", f"{name} has the right values in the wrong order: {how}."
    for name in wrong:
        ours = actual[name]
        if is_constant(ours):
            continue
        for other, values in others.items():
            if values.size == ours.size and values.max() == ours.max() and same_values(values, ours):
                return "weights-swapped", f"{name} holds the values of {other}. Exchange them."
    name = wrong[0]
    if is_constant(actual[name]):
        return "weights-differ", f"{name} is all {actual[name].flat[0] + 0:g}: it was left out or never loaded."
    if is_constant(expected[name]):
        return "weights-differ", f"{name} should be all {expected[name].flat[0] + 0:g}."
    if rescaling := _rescaling(expected[name], actual[name]):
        return "weights-differ", f"{name} {rescaling}."
    error = relative_error(expected[name], actual[name])
    if error > 0.7:
        return "weights-differ", f"{name} is off by {error:.2g}: it was likely never loaded."
    return "weights-differ", f"{name} is off by {error:.2g}."
