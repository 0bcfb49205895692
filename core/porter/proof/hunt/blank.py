"""Tell inputs that cannot show a fault, and make others in their place."""

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.support.arrays import Array, each, listed

_ALIKE = 1e-4


def is_blank(batch: Batch) -> bool:
    """Whether the batch is constant or grey, and so cannot show a transposed kernel or exchanged channels."""
    first, *others = listed(batch.inputs)
    # Beside a larger input, a constant one may be a time step or a flag.
    return _shows_nothing(first) and all(values.size <= first.size or _shows_nothing(values) for values in others)


def _shows_nothing(values: Array) -> bool:
    if values.size <= 1:
        return not values.any()
    if values.size == len(values):
        return bool(values.min() == values.max())
    is_picture = values.ndim == 4 and values.size > 3 * len(values)
    for axis in (1, 3) if is_picture else ():
        if values.shape[axis] == 3 and all(map(_is_grey, np.moveaxis(values, axis, 1))):
            return True
    samples = values.reshape(len(values), -1)
    return bool((samples == samples[:, :1]).all())


def _is_grey(image: Array) -> bool:
    """Whether the channels are the same picture. Each may have been normalised in its own way."""
    channels = image.reshape(3, -1).astype(np.float64)
    channels -= channels.min(1, keepdims=True)
    peaks = channels.max(1, keepdims=True)
    channels /= np.where(peaks > 0, peaks, 1)
    return bool(np.abs(channels - channels[0]).max() <= _ALIKE)


def varied(batch: Batch) -> Batch:
    """Replace a blank batch with seeded random values in the same range."""
    generator = np.random.default_rng(0)

    def vary(values: Array) -> Array:
        may_be_mask = values.dtype.kind != "f" or (values == 1).all()
        if not _shows_nothing(values) or (may_be_mask and values is not listed(batch.inputs)[0]):
            return values
        low, high = float(values.min()), float(values.max())
        if low == high:
            low, high = min(low, 0), max(high, 1)
        drawn = np.asarray(generator.uniform(low, high, values.shape))
        return (drawn if values.dtype.kind == "f" else drawn.round()).astype(values.dtype)

    return Batch("random values in place of the blank input", each(vary, batch.inputs))
