"""Models return a tensor, a tuple, a dict or an object that is both."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from porter.running.calling import RunFailed
from porter.support.arrays import Array


def pick(outputs: Any, key: int | str) -> Any:
    """One output by position or key, or None if the model gave no such output."""
    if isinstance(outputs, Mapping):
        if isinstance(key, str):
            return outputs.get(key)
        outputs = list(outputs.values())
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    return listed[key] if isinstance(key, int) and key < len(listed) else None


def joined_samples(parts: Sequence[Array]) -> Array:
    """Join the results of a model that takes one sample at a time."""
    if len({part.shape[1:] for part in parts}) > 1:
        raise RunFailed("the model takes one sample at a time, and its results differ in shape. Give one sample.")
    return np.concatenate(parts)
