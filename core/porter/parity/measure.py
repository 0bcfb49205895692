"""How far apart two arrays are."""

import math
from typing import Any

import numpy as np

from porter.support.arrays import Array

TOLERANCE = 1e-4
# Below this, frameworks flush probabilities to zero.
_LOG_FLOOR = math.log(1e-30)
_BLOCK = 1 << 16


def relative_error(expected: Array, actual: Array) -> float:
    """The relative L2 error. Infinite for unequal shapes, no values, or a value that is not finite."""
    if expected.shape != actual.shape or not expected.size:
        return math.inf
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


def log_softmax(logits: Array, axis: int = 1) -> Array:
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis, keepdims=True)
        logs: Array = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    return np.maximum(logs, _LOG_FLOOR)


def log_probabilities(probabilities: Array) -> Array:
    """A softmax taken back to its input, where saturation hides nothing."""
    with np.errstate(all="ignore"):
        return np.maximum(np.log(probabilities.astype(np.float64)), _LOG_FLOOR)
