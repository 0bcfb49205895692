"""How far apart two arrays are."""

import math
from typing import Any

import numpy as np

from porter.support.arrays import Array

# Below this, frameworks flush probabilities to zero.
SMALLEST_PROBABILITY = 1e-30
_LOG_FLOOR = math.log(SMALLEST_PROBABILITY)
_BLOCK = 1 << 16
_FEWEST_TELLING = 3
_SHORTEST_ROW = 8


def relative_error(expected: Array, actual: Array) -> float:
    """The relative L2 error. Infinite for unequal shapes, no values, a NaN, or an infinity on one side only."""
    if expected.shape != actual.shape or not expected.size:
        return math.inf
    error = _plain_error(expected, actual)
    if error == math.inf:
        finite = ~(np.isinf(expected) & (expected == actual))
        if finite.any() and not finite.all():
            return _plain_error(expected[finite], actual[finite])
    return error


def _plain_error(expected: Array, actual: Array) -> float:
    wide = np.complex128 if "c" in (expected.dtype.kind, actual.dtype.kind) else np.float64
    difference = size = 0.0
    flags: Any = ["external_loop", "buffered"]
    # In blocks that stay in the cache, whatever the two layouts are.
    blocks = np.nditer([expected, actual], flags, op_dtypes=[wide, wide], casting="unsafe", buffersize=_BLOCK)
    with np.errstate(all="ignore"):
        for one, other in blocks:
            gap = one - other
            difference += float(np.einsum("i,i", gap.conj(), gap).real)
            size += float(np.einsum("i,i", one.conj(), one).real)
    if not math.isfinite(difference + size):
        return math.inf
    return math.sqrt(difference / size) if size else math.inf if difference else 0.0


def why_unmeasurable(expected: Array, actual: Array) -> str:
    if expected.shape != actual.shape:
        return f"the source's shape is {expected.shape} and the target's {actual.shape}"
    if not expected.size:
        return "it is empty"
    sides = [side for side, values in (("source", expected), ("target", actual)) if not np.isfinite(values).all()]
    return f"NaN or infinity in the {' and the '.join(sides)}" if sides else "the source is all zeros"


def is_softmax(values: Array) -> bool:
    if values.ndim < 2 or values.dtype.kind != "f" or not values.size or not values.min() >= 0:
        return False
    return any(values.shape[axis] > 1 and np.allclose(values.sum(axis), 1, 0, 1e-3) for axis in (1, -1))


def output_error(expected: Array, actual: Array) -> float:
    """For probabilities, the larger of their own error and their logarithms', since saturation hides the former."""
    error = relative_error(expected, actual)
    if error and math.isfinite(error) and is_softmax(expected) and is_softmax(actual):
        return max(error, relative_error(log_probabilities(expected), log_probabilities(actual)))
    return error


def fits_16_bits(values: Array) -> bool:
    """Whether the values look as if they were computed in float16 or bfloat16."""
    if values.dtype.kind != "f":
        return False
    with np.errstate(all="ignore"):
        spread = values.flat[:: 1 + values.size // _BLOCK]
        fractions = spread[spread != np.rint(spread)].astype(np.float32)
        fits = (fractions.astype(np.float16) == fractions).all() or not (fractions.view(np.uint32) & 0xFFFF).any()
    return bool(fits) and np.unique(fractions).size >= _FEWEST_TELLING


def log_softmax(logits: Array, axis: int = 1) -> Array:
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis, keepdims=True)
        logs: Array = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    return np.maximum(logs, _LOG_FLOOR)


def log_probabilities(probabilities: Array) -> Array:
    """The logarithms of probabilities, in which saturation hides nothing."""
    with np.errstate(all="ignore"):
        return np.maximum(np.log(probabilities.astype(np.float64)), _LOG_FLOOR)


def error_by_rows(expected: Array, gap: Array) -> float:
    """The size of the gap, with each row in proportion to its own values, so that one huge row does not decide."""
    width = expected.shape[-1] if expected.ndim > 1 and expected.shape[-1] >= _SHORTEST_ROW else max(expected.size, 1)
    with np.errstate(all="ignore"):
        # A mask's huge values are no part of a row's size.
        counted = np.isfinite(expected) & (expected > -1e30)
        sizes, gaps = (
            np.linalg.norm(np.where(counted, side, 0).reshape(-1, width).astype(np.float64), axis=1)
            for side in (expected, gap)
        )
        if not sizes.any():
            return math.inf if gaps.any() else 0.0
        weights = 1 / np.maximum(sizes, np.median(sizes[sizes > 0]) / 2)
        return float(np.linalg.norm(gaps * weights) / np.linalg.norm(sizes * weights))
