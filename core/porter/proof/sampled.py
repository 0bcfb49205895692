"""A reference small enough to ship: whole outputs, and a fixed sample of each inner probe, for every case."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from porter.support.arrays import Array

SAMPLE_SIZE = 256
#: An output of more values than this, such as the logits of a vocabulary, is sampled too.
LARGEST_WHOLE, OUTPUT_SAMPLE_SIZE = 1 << 17, 1 << 14


def sample(values: Array, count: int = SAMPLE_SIZE) -> Array:
    """One value from each of `count` equal stretches. Stored references rely on these very positions."""
    edges = np.arange(count + 1, dtype=np.int64) * values.size // count
    offsets = np.random.RandomState(0).random_sample(count) * np.diff(edges)
    return np.asarray(values[np.unravel_index(edges[:-1] + offsets.astype(np.int64), values.shape)])


def in_rows(drawn: Array) -> Array:
    """An output is judged slice by slice, and the noise of a single value says little."""
    return drawn.reshape(-1, math.isqrt(OUTPUT_SAMPLE_SIZE)) if drawn.size == OUTPUT_SAMPLE_SIZE else drawn


def packed(values: Mapping[str, Array], whole: set[str]) -> tuple[Array, dict[str, dict[str, Any]]]:
    """One flat array, and for each probe its shape and how many values it has there."""
    kept, index = [], {}
    for probe, array in values.items():
        largest, count = (LARGEST_WHOLE, OUTPUT_SAMPLE_SIZE) if probe in whole else (SAMPLE_SIZE, SAMPLE_SIZE)
        kept.append(array.ravel() if array.size <= largest else sample(array, count))
        index[probe] = {"shape": array.shape, "count": kept[-1].size}
    return np.concatenate(kept, dtype=np.float32), index


def unpacked(flat: Array, index: Mapping[str, Mapping[str, Any]]) -> dict[str, tuple[Array, tuple[int, ...] | None]]:
    """Each probe's values, and if they are a sample, the shape that it was drawn from."""
    found: dict[str, tuple[Array, tuple[int, ...] | None]] = {}
    start = 0
    for probe, place in index.items():
        shape, count = tuple(map(int, place["shape"])), int(place["count"])
        values, start = flat[start : start + count].reshape(count), start + count
        found[probe] = (values.reshape(shape), None) if count == math.prod(shape) else (values, shape)
    return found
