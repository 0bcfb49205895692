"""A reference small enough to ship: whole outputs, and a fixed sample of each inner probe, for every case."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from porter.support.arrays import Array

SAMPLE_SIZE = 256
#: The images are stored as one small tile. Its sides are prime, so that it repeats in step with no stride.
TILE = (59, 61)


def tiled(tile: Array, size: tuple[int, int]) -> Array:
    rows, columns = (np.arange(side) % period for side, period in zip(size, tile.shape[1:3], strict=True))
    images: Array = tile[:, rows][:, :, columns]
    return images


def sample(values: Array, count: int = SAMPLE_SIZE) -> Array:
    """One value from each of `count` equal stretches. Stored references rely on these very positions."""
    edges = np.arange(count + 1, dtype=np.int64) * values.size // count
    offsets = np.random.RandomState(0).random_sample(count) * np.diff(edges)
    return np.asarray(values[np.unravel_index(edges[:-1] + offsets.astype(np.int64), values.shape)])


def packed(values: Mapping[str, Array], whole: set[str]) -> tuple[Array, dict[str, dict[str, Any]]]:
    """One flat array, and for each probe its shape and how many values it has there."""
    kept = {
        probe: one.ravel() if probe in whole or one.size <= SAMPLE_SIZE else sample(one)
        for probe, one in values.items()
    }
    index = {probe: {"shape": values[probe].shape, "count": one.size} for probe, one in kept.items()}
    return np.concatenate(list(kept.values()), dtype=np.float32), index


def unpacked(flat: Array, index: Mapping[str, Mapping[str, Any]]) -> dict[str, tuple[Array, tuple[int, ...] | None]]:
    """Each probe's values, and if they are a sample, the shape that it was drawn from."""
    found: dict[str, tuple[Array, tuple[int, ...] | None]] = {}
    start = 0
    for probe, place in index.items():
        shape, count = tuple(map(int, place["shape"])), int(place["count"])
        values, start = flat[start : start + count].reshape(count), start + count
        found[probe] = (values.reshape(shape), None) if count == math.prod(shape) else (values, shape)
    return found
