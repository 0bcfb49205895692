"""Inputs made from the given ones, on which a dormant fault may wake."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder
from porter.support.arrays import Array, each, listed, sample_count

#: Alternatives, of which the first that the source accepts is used.
Variants = list[Batch]

_SCALE = 4
# Attention's memory grows with the square of the length.
_MOST_ADDED_STEPS = 256
_ALIKE = 1e-4


#: A shape in which None stands for an axis of any length.
FreeShape = tuple[int | None, ...]


@dataclass(frozen=True)
class InputSpace:
    """What a source says about the inputs that it is meant for."""

    #: The shape of each input, in any order. Empty if the source declares none.
    shapes: Sequence[FreeShape] = ()
    #: The size of a batch, if the source was saved for only one.
    batch_size: int | None = None
    #: The shortest length that a free axis may have.
    min_length: int = 1
    #: For each input, the axes of any length, where `shapes` does not tell them.
    known_free_axes: Sequence[Sequence[int]] | None = None

    def holds(self, batch: Batch) -> bool:
        """Whether the batch has the declared shapes. A Keras model may also run on sizes that it was not made for."""
        if self.batch_size not in (None, sample_count(batch.inputs)):
            return False
        return all(any(_has_shape(values, shape) for values in listed(batch.inputs)) for shape in self.shapes)

    def free_axes(self, batch: Batch) -> Sequence[Sequence[int]]:
        """For each array of the batch, the axes after the first that are free in every declared shape that it has."""
        if self.known_free_axes is not None:
            return self.known_free_axes
        found = []
        for values in listed(batch.inputs):
            shapes = [shape for shape in self.shapes if _has_shape(values, shape)]
            axes = [axis for axis in range(1, values.ndim) if all(shape[axis] is None for shape in shapes)]
            found.append(axes if shapes else [])
        return found


def _has_shape(values: Array, shape: FreeShape) -> bool:
    sizes = zip(values.shape[1:], shape[1:], strict=False)
    return values.ndim == len(shape) and all(wanted in (size, None) for size, wanted in sizes)


def second_call(batch: Batch) -> Variants:
    """The same input after another one, which shows any state that a model keeps."""
    return [replace(batch, case="a second call", samples=(), order=CallOrder.SECOND)]


def other_values(batch: Batch) -> Iterator[Variants]:
    """Other batch sizes, larger values, padding, repeated indices and longer sequences."""
    count = sample_count(batch.inputs) or 0
    if count > 1:
        yield [_first_sample(batch, "a batch of one")]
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
    """Repeat the last index but one, so that sorted indices stay sorted."""
    return np.append(values[:-1], values[-2]) if _is_distinct_indices(values) else values


def _with_second_sample(values: Array) -> Array:
    return np.concatenate([values, values / 2 if _is_signal(values) else values])


def _padded(batch: Batch) -> Batch:
    """Pad the end of the first sample: a mask hides it, by ones or by zeros, and other arrays get zeros there."""
    arrays = listed(batch.inputs)
    masks = [values for values in arrays[1:] if values.ndim == 2 and _is_mask(values)]

    def pad(values: Array) -> Array:
        hides_by_ones = any(values is mask for mask in masks) and not values.any()
        return _with_tail(values, hides_by_ones)

    padding = _with_tail(np.zeros(masks[0].shape, bool), True) if masks else None
    return replace(_changed(batch, "the input with its tail zeroed", pad), padding=padding)


def _with_tail(values: Array, fill: bool) -> Array:
    """Fill the last third of the first sample's steps, or of an image's rows."""
    if values.ndim < 2:
        return values
    changed = values.copy()
    steps = changed[0] if values.ndim < 4 else changed[0].swapaxes(0, 1)
    steps[max(1, 2 * len(steps) // 3) :] = fill
    return changed


def _longer(batch: Batch) -> Variants:
    """Lengthen the sequences. Which axis is time shows in the variant that the source accepts."""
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


def other_sizes(batch: Batch, space: InputSpace) -> Iterator[Variants]:
    """Other lengths along the free axes. A source that declares none may be meant for one size, and its port too."""
    free_axes = space.free_axes(batch)
    if not any(free_axes) or batch.target_inputs is not None:
        return

    def variants(case: str, new_length: Callable[[int], int]) -> Variants:
        resized = _resized(batch, case, free_axes, new_length)
        both = list(zip(listed(batch.inputs), listed(resized.inputs), free_axes, strict=True))
        if any(after.shape[axis] < space.min_length for _, after, axes in both for axis in axes if axis < after.ndim):
            return []
        if any(_has_empty_mask(after) and not _has_empty_mask(before) for before, after, _ in both):
            return []
        # One sample is enough to show a size, and takes less time.
        return [_first_sample(resized, case), resized] if (sample_count(batch.inputs) or 0) > 1 else [resized]

    def scaled(factor: float) -> Variants:
        return variants(f"an input of {factor:g} times the size", lambda length: max(int(length * factor), 1))

    is_image = listed(batch.inputs)[0].ndim > 3
    if is_image:
        # Padding that is right at an odd size may be wrong at an even one.
        yield variants("images one pixel larger", lambda length: length + 1)
    # Code that looks at a size may take another path.
    yield [*scaled(0.125), *scaled(0.25), *scaled(0.5)]
    if is_image:
        yield scaled(1.5)


def _resized(batch: Batch, case: str, free_axes: Sequence[Sequence[int]], new_length: Callable[[int], int]) -> Batch:
    """Cut each free axis short, or repeat it from its start."""
    axes_of_each = iter(free_axes)

    def resize(values: Array) -> Array:
        for axis in next(axes_of_each):
            if axis < values.ndim:
                values = values.take(np.arange(new_length(values.shape[axis])), axis, mode="wrap")
        return values

    return _changed(batch, case, resize)


def _first_sample(batch: Batch, case: str) -> Batch:
    return _changed(batch, case, lambda values: values[:1])


def _has_empty_mask(values: Array) -> bool:
    """Whether a mask hides the whole of a sample, as when a sequence that is padded on the left is cut short."""
    return values.ndim == 2 and _is_mask(values) and not values.any(1).all()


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
