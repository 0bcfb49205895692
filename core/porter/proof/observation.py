"""What a source gave at one probe: the values themselves, a function of them such as a softmax, or a sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.declare.probes import View
from porter.support.arrays import Array
from porter.verdict.measure import log_probabilities, log_softmax

SAMPLE_SIZE = 256
#: An output of more values than this, such as the logits of a vocabulary, is sampled too.
LARGEST_WHOLE, OUTPUT_SAMPLE_SIZE = 1 << 17, 1 << 14


@dataclass(frozen=True)
class Observation:
    """What the source gave at one probe, in the canonical layout."""

    probe: str
    #: The source's own name for it.
    name: str
    values: Array | None
    view: View = ""
    #: If `values` are a sample: the shape that it was drawn from.
    drawn_from: tuple[int, ...] | None = None

    def beside(self, actual: Array | None) -> tuple[Array | None, Array | None]:
        """Give these values and the target's, on the scale on which they are compared."""
        expected = self.values
        if self.drawn_from and expected is not None and actual is not None:
            if actual.shape != self.drawn_from:
                return np.broadcast_to(np.float32(0), self.drawn_from), actual
            # A NaN counts wherever it is.
            drawn = sample(actual, len(expected)) * (1 if np.isfinite(actual).all() else np.nan)
            return in_rows(expected), in_rows(drawn)
        if expected is None or actual is None or not self.view:
            return expected, actual
        if self.view == "relu":
            return expected, np.maximum(actual, 0)
        if actual.ndim < 2 or not actual.size:
            return expected, actual
        if self.view == "log_softmax":
            return expected, _log_softmax(actual)
        return log_probabilities(expected), log_softmax(actual)


def sample(values: Array, count: int = SAMPLE_SIZE) -> Array:
    """Draw one value from each of `count` equal stretches. Stored references rely on these very positions."""
    edges = np.arange(count + 1, dtype=np.int64) * values.size // count
    offsets = np.random.RandomState(0).random_sample(count) * np.diff(edges)
    return np.asarray(values[np.unravel_index(edges[:-1] + offsets.astype(np.int64), values.shape)])


def in_rows(drawn: Array) -> Array:
    """Arrange an output's sample in rows, since it is judged by slices and the noise of one value says little."""
    return drawn.reshape(-1, math.isqrt(OUTPUT_SAMPLE_SIZE)) if drawn.size == OUTPUT_SAMPLE_SIZE else drawn


def packed(values: Mapping[str, Array], whole: set[str]) -> tuple[Array, dict[str, dict[str, Any]]]:
    """Make a reference small enough to ship: one flat array, and each probe's shape and number of values in it."""
    kept, index = [], {}
    for probe, array in values.items():
        largest, count = (LARGEST_WHOLE, OUTPUT_SAMPLE_SIZE) if probe in whole else (SAMPLE_SIZE, SAMPLE_SIZE)
        kept.append(array.ravel() if array.size <= largest else sample(array, count))
        index[probe] = {"shape": array.shape, "count": kept[-1].size}
    return np.concatenate(kept, dtype=np.float32), index


def unpacked(flat: Array, index: Mapping[str, Mapping[str, Any]]) -> dict[str, tuple[Array, tuple[int, ...] | None]]:
    """Reverse `packed`. Give each probe's values, and if they are a sample, the shape that it was drawn from."""
    found: dict[str, tuple[Array, tuple[int, ...] | None]] = {}
    start = 0
    for probe, place in index.items():
        shape, count = tuple(map(int, place["shape"])), int(place["count"])
        values, start = flat[start : start + count].reshape(count), start + count
        found[probe] = (values.reshape(shape), None) if count == math.prod(shape) else (values, shape)
    return found


def _log_softmax(logits: Array) -> Array:
    """The log-softmax over the last axis, with no floor, as the libraries compute it."""
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)), np.float32)


def viewed(values: Array, view: View) -> Array:
    if view == "log_softmax":
        return _log_softmax(values)
    if view == "softmax":
        return np.asarray(np.exp(log_softmax(values)), np.float32)
    return np.asarray(np.maximum(values, 0)) if view == "relu" else values
