"""Inputs made from the given ones, on which a dormant fault may wake."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.support.arrays import Array, each, listed, sample_count

#: Alternatives, of which the first that the source accepts is used.
Variants = list[Batch]

_SCALE = 4
# Attention's memory grows with the square of the length.
_MOST_ADDED_STEPS = 256
_ALIKE = 1e-4


def derived(batch: Batch) -> Iterator[Variants]:
    count = sample_count(batch.inputs) or 0
    if count > 1:
        yield [_changed(batch, "a batch of one", lambda values: values[:1])]
    # The target's own inputs may have another scale and other axes.
    if batch.target_inputs is not None:
        return
    arrays = listed(batch.inputs)
    if count == 1:
        yield [_changed(batch, "a batch of two", _with_second_sample)]
    if any(map(_is_signal, arrays)):
        yield [_changed(batch, f"the input times {_SCALE}", _scaled)]
    if any(values.ndim > 1 and values.shape[1] > 1 for values in arrays):
        yield [_padded(batch)]
    if any(map(_is_distinct_indices, arrays)):
        yield [_changed(batch, "an index repeated", _with_repeat)]
    yield _longer(batch)


def _changed(batch: Batch, case: str, change: Callable[[Array], Array]) -> Batch:
    return replace(batch.changed(change), case=case, samples=())


def _is_mask(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _is_signal(values: Array) -> bool:
    return values.dtype.kind == "f" and not _is_mask(values)


def _scaled(values: Array) -> Array:
    return np.asarray(values * _SCALE) if _is_signal(values) else values


def _is_distinct_indices(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.ndim == 1 and np.unique(values).size == values.size > 2


def _with_repeat(values: Array) -> Array:
    """Sorted indices stay sorted."""
    return np.append(values[:-1], values[-2]) if _is_distinct_indices(values) else values


def _with_second_sample(values: Array) -> Array:
    return np.concatenate([values, values / 2 if _is_signal(values) else values])


def _padded(batch: Batch) -> Batch:
    """A mask that hides nothing, by ones or by zeros, hides the tail. Other arrays get zeros there."""
    arrays = listed(batch.inputs)
    masks = [values for values in arrays[1:] if values.ndim == 2 and _is_mask(values)]

    def pad(values: Array) -> Array:
        hides_by_ones = any(values is mask for mask in masks) and not values.any()
        return _with_tail(values, hides_by_ones)

    padding = _with_tail(np.zeros(masks[0].shape, bool), True) if masks else None
    return replace(_changed(batch, "the input with its tail zeroed", pad), padding=padding)


def _with_tail(values: Array, fill: bool) -> Array:
    """The last third of the first sample's steps, or of an image's rows."""
    if values.ndim < 2:
        return values
    changed = values.copy()
    steps = changed[0] if values.ndim < 4 else changed[0].swapaxes(0, 1)
    steps[max(1, 2 * len(steps) // 3) :] = fill
    return changed


def _longer(batch: Batch) -> Variants:
    """Of the sequences. The source tells along which axis, by the variant that it accepts."""
    first = listed(batch.inputs)[0]
    variants = []
    for axis in range(1, first.ndim) if first.ndim <= 3 else ():
        length = first.shape[axis]
        added = [min(steps, _MOST_ADDED_STEPS) for steps in (3 * length + 1, length, 1)]
        for steps in dict.fromkeys(added):
            lengthen = partial(_lengthened, axis=axis, length=length, steps=steps)
            variants.append(_changed(batch, f"a longer input, of {length + steps} steps", lengthen))
    return variants


def _lengthened(values: Array, axis: int, length: int, steps: int) -> Array:
    if values.ndim == 0:
        return values
    if values.ndim <= axis or values.shape[axis] != length:
        return values[:2]
    widths = [(0, steps if other == axis else 0) for other in range(values.ndim)]
    return np.pad(values[:2], widths, "symmetric")


def resized(batch: Batch) -> Variants:
    """Images one pixel larger, since padding that is right at an odd size may be wrong at an even one."""
    shape = listed(batch.inputs)[0].shape
    if len(shape) < 4 or batch.target_inputs is not None:
        return []
    channels_first, channels_last = range(2, len(shape)), range(1, len(shape) - 1)
    likeliest_first = [channels_first, channels_last] if shape[1] < shape[-1] else [channels_last, channels_first]

    def enlarged(axes: range, values: Array) -> Array:
        if values.ndim != len(shape):
            return values
        return np.pad(values, [(0, int(axis in axes)) for axis in range(values.ndim)], "edge")

    return [_changed(batch, "images one pixel larger", partial(enlarged, axes)) for axes in likeliest_first]


def other_sizes(batch: Batch, free_axes: Sequence[Sequence[int]]) -> Iterator[Variants]:
    """Much smaller, and larger. Code that looks at a size in Python shows a trace only one of its paths."""

    def scaled(factor: float) -> Batch:
        axes_of = iter(free_axes)

        def change(values: Array) -> Array:
            for axis in (axis for axis in next(axes_of) if axis < values.ndim):
                length = values.shape[axis]
                values = values.take(np.arange(max(int(length * factor), 1)) % length, axis)
            return values

        return _changed(batch, f"an input of {factor:g} times the size", change)

    if any(free_axes):
        yield [scaled(factor) for factor in (0.125, 0.25, 0.5)]
        yield [scaled(1.5)] if listed(batch.inputs)[0].ndim > 3 else []


def is_blank(batch: Batch) -> bool:
    """Whether it is constant or grey, and so cannot show a transposed kernel or exchanged channels."""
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
    """Or of one colour. Each channel may have been normalised in its own way."""
    channels = image.reshape(3, -1).astype(np.float64)
    channels -= channels.min(1, keepdims=True)
    peaks = channels.max(1, keepdims=True)
    channels /= np.where(peaks > 0, peaks, 1)
    return bool(np.abs(channels - channels[0]).max() <= _ALIKE)


def varied(batch: Batch) -> Batch:
    """Seeded noise in the range of a blank batch."""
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
