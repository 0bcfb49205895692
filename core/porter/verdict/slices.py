"""Judge each sample, position and channel of an output by itself, so that a box in pixels cannot hide a score."""

import math
from typing import NamedTuple

import numpy as np

from porter.support.arrays import Array
from porter.verdict.measure import SMALLEST_PROBABILITY, TOLERANCE, is_softmax, log_probabilities, relative_error

#: Right ports stay near 1, and faults start at about 60.
NOISE_MULTIPLE = 12
# Relative to the slice: too small to matter, whatever the noise.
_NEGLIGIBLE = 3e-6
# Runtimes approximate a sigmoid, and other functions such as GELU, to within this much, however small the result.
_SIGMOID_ERROR = 2e-7
_FUNCTION_ERROR = 1e-6
# A slice of a few values may move little by chance. It then borrows from the quieter values of the whole output.
_QUIET_SHARE = 0.15
_MOST_BORROWED = 20


class Slice(NamedTuple):
    #: Its error over its noise. 0 if the error is negligible, and infinite if there is no noise to excuse it.
    ratio: float
    axis: int = 0
    position: int = 0
    #: The root mean square of the difference.
    gap: float = 0.0
    in_logarithms: bool = False

    def __str__(self) -> str:
        scale = " in its logarithms" if self.in_logarithms else ""
        against = f", {self.ratio:,.0f} times its noise" if math.isfinite(self.ratio) else ""
        return f"index {self.position} of axis {self.axis} is off by {self.gap:.1e}{scale}{against}"


def worst_slice(expected: Array, actual: Array, noise: Array | None, rounding: float = 0.0) -> Slice:
    """Of two arrays with a finite error."""
    negligible = max(_NEGLIGIBLE, rounding)
    is_close = relative_error(expected, actual) <= TOLERANCE
    has_logarithms = is_softmax(expected) and is_softmax(actual)
    finite = np.isfinite(expected)
    wide = np.result_type(expected, actual, np.float64)
    expected, actual = (np.where(finite, values, 0).astype(wide) for values in (expected, actual))
    size = np.abs(expected)
    if noise is not None and not noise.any():
        # Neither side had anything that could be moved.
        noise = size * TOLERANCE / NOISE_MULTIPLE
    elif noise is not None and has_logarithms:
        noise = _in_proportion(noise, size)
    largest = float(size.max())
    approximation = _SIGMOID_ERROR if expected.real.min() >= 0 and largest <= 1 else _FUNCTION_ERROR * min(largest, 1)
    worst = _worst(np.abs(expected - actual), size, noise, approximation if is_close else 0, negligible)
    if not has_logarithms:
        return worst
    logs = log_probabilities(expected)
    log_noise = None if noise is None else noise / np.maximum(np.maximum(expected, actual), SMALLEST_PROBABILITY)
    in_logs = _worst(np.abs(logs - log_probabilities(actual)), np.abs(logs), log_noise, negligible, negligible)
    return max(worst, in_logs._replace(in_logarithms=True))


def _in_proportion(noise: Array, probabilities: Array) -> Array:
    """A large probability may stay put by chance. It is as unsteady, for its size, as the quieter ones that moved."""
    moved = (noise > 0) & (probabilities > SMALLEST_PROBABILITY)
    if not moved.any():
        return noise
    quiet = min(float(np.quantile(noise[moved] / probabilities[moved], _QUIET_SHARE)), TOLERANCE / NOISE_MULTIPLE)
    return np.asarray(np.maximum(noise, quiet * probabilities * (1 - probabilities)))


def _by_slice(values: Array, axis: int) -> Array:
    values = np.atleast_1d(values)
    others = tuple(other for other in range(values.ndim) if other != axis)
    return np.asarray(np.sqrt(np.square(values, dtype=np.float64).mean(others)))


def _worst(gap: Array, size: Array, noise: Array | None, least: float, negligible: float) -> Slice:
    quiet = float(np.quantile(noise[noise > 0], _QUIET_SHARE)) if noise is not None and noise.any() else 0.0
    worst = Slice(0.0)
    for axis in range(max(gap.ndim, 1)):
        gaps = _by_slice(gap, axis)
        matters = np.flatnonzero(gaps > np.maximum(negligible * _by_slice(size, axis), least))
        if not matters.size:
            continue
        if noise is None or not quiet:
            index = int(matters[gaps[matters].argmax()])
            worst = max(worst, Slice(math.inf, axis, index, float(gaps[index])))
            continue
        own = _by_slice(noise, axis)
        ratios = gaps / np.maximum(own, np.clip(_MOST_BORROWED * own, quiet / NOISE_MULTIPLE, quiet))
        index = int(matters[ratios[matters].argmax()])
        worst = max(worst, Slice(float(ratios[index]), axis, index, float(gaps[index])))
    return worst
