"""Judge each sample, position and channel of an output by itself, so that a box in pixels cannot hide a score."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from porter.support.arrays import Array
from porter.verdict.measure import SMALLEST_PROBABILITY, is_softmax, log_probabilities, relative_error

if TYPE_CHECKING:
    from porter.verdict.standard import Standard


class Slice(NamedTuple):
    #: Its error divided by its noise. 0 if the error is negligible, and infinite if there is no noise to excuse it.
    ratio: float
    axis: int = 0
    position: int = 0
    #: The root mean square of the difference.
    gap: float = 0.0
    in_logarithms: bool = False

    def __str__(self) -> str:
        scale = " in its logarithms" if self.in_logarithms else ""
        against = f", {self.ratio:,.0f} times as far as rounding moves it" if math.isfinite(self.ratio) else ""
        return f"index {self.position} of axis {self.axis} is off by {self.gap:.1e}{scale}{against}"


def worst_slice(
    expected: Array, actual: Array, noise: Array | None, rounding: float, standard: "Standard", allowed_gap: float = 0
) -> Slice:
    """Find the slice that is furthest above its noise. The error of the two arrays must be finite."""
    negligible = max(standard.negligible, rounding)
    is_close = relative_error(expected, actual) <= standard.same_values
    are_probabilities = is_softmax(expected) and is_softmax(actual)
    finite = np.isfinite(expected)
    wide = np.result_type(expected, actual, np.float64)
    expected, actual = (np.where(finite, values, 0).astype(wide) for values in (expected, actual))
    size = np.abs(expected)
    if noise is not None and not noise.any():
        # Neither side had an input or a weight that could be nudged, so each slice gets the whole tensor's limit.
        noise = size * standard.same_values / standard.noise_multiple
    elif noise is not None and are_probabilities:
        noise = _with_floor_for_probabilities(noise, size, standard)
    largest = float(size.max())
    may_be_sigmoid = expected.real.min() >= 0 and largest <= 1
    approximation = standard.sigmoid_error if may_be_sigmoid else standard.function_error * min(largest, 1)
    least_gap = max(approximation if is_close else 0, allowed_gap)
    worst = _worst(np.abs(expected - actual), size, noise, least_gap, negligible, standard)
    if not are_probabilities:
        return worst
    logs = log_probabilities(expected)
    log_gap = np.abs(logs - log_probabilities(actual))
    log_noise = None if noise is None else noise / np.maximum(np.maximum(expected, actual), SMALLEST_PROBABILITY)
    in_logs = _worst(log_gap, np.abs(logs), log_noise, negligible, negligible, standard)
    return max(worst, in_logs._replace(in_logarithms=True))


def _with_floor_for_probabilities(noise: Array, probabilities: Array, standard: "Standard") -> Array:
    """Large probabilities can have almost no noise by chance, so their floor is a quantile of the relative noise."""
    moved = (noise > 0) & (probabilities > SMALLEST_PROBABILITY)
    if not moved.any():
        return noise
    floor = float(np.quantile(noise[moved] / probabilities[moved], standard.noise_floor_quantile))
    floor = min(floor, standard.same_values / standard.noise_multiple)
    return np.asarray(np.maximum(noise, floor * probabilities * (1 - probabilities)))


def _root_mean_square_by_slice(values: Array, axis: int) -> Array:
    values = np.atleast_1d(values)
    others = tuple(other for other in range(values.ndim) if other != axis)
    return np.asarray(np.sqrt(np.square(values, dtype=np.float64).mean(others)))


def _worst(
    gap: Array, size: Array, noise: Array | None, least_gap: float, negligible: float, standard: "Standard"
) -> Slice:
    """Slices whose gap is below `least_gap`, or below `negligible` times their size, do not count."""
    floor = 0.0
    if noise is not None and noise.any():
        floor = float(np.quantile(noise[noise > 0], standard.noise_floor_quantile))
    worst = Slice(0.0)
    for axis in range(max(gap.ndim, 1)):
        gaps = _root_mean_square_by_slice(gap, axis)
        counted = np.flatnonzero(gaps > np.maximum(negligible * _root_mean_square_by_slice(size, axis), least_gap))
        if not counted.size:
            continue
        if noise is None or not floor:
            index = int(counted[gaps[counted].argmax()])
            worst = max(worst, Slice(math.inf, axis, index, float(gaps[index])))
            continue
        own_noise = _root_mean_square_by_slice(noise, axis)
        raised = np.clip(standard.most_noise_raised * own_noise, floor / standard.noise_multiple, floor)
        ratios = gaps / np.maximum(own_noise, raised)
        index = int(counted[ratios[counted].argmax()])
        worst = max(worst, Slice(float(ratios[index]), axis, index, float(gaps[index])))
    return worst
