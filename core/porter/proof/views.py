"""One activation in another framework's layout."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

#: What two exact computations of one thing may differ by in float32.
ROUNDING = 2e-5


class Closest(NamedTuple):
    error: float
    #: Both are None if no pair has a layout in common.
    expected: Array | None
    actual: Array | None


class Flattening(NamedTuple):
    #: The source's map, without the batch axis.
    shape: tuple[int, ...]
    #: The target's order of those axes.
    order: tuple[int, ...]


class AffineFit(NamedTuple):
    scale: Array
    shift: Array
    error: float


def layouts(values: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The usual rearrangements that give this shape: channels moved, time first, batch axes merged."""
    if values.size != math.prod(shape):
        return
    options = [values]
    if values.ndim >= 3:
        options += [np.moveaxis(values, -1, 1), np.moveaxis(values, 1, -1), values.swapaxes(0, 1)]
    squeezed = [size for size in shape if size != 1]
    for option in options:
        merged = option.ndim != len(shape) and option.shape[-1:] == shape[-1:]
        if merged or [size for size in option.shape if size != 1] == squeezed:
            yield option.reshape(shape)


def closest(expected: Iterable[Array], actual: Iterable[Array]) -> Closest:
    """The error of the best pair in the best layout, and that pair, laid out as `actual` is."""
    best = Closest(math.inf, None, None)
    for theirs, ours in itertools.product(expected, actual):
        for view in layouts(theirs, ours.shape):
            error = relative_error(view, ours)
            if error < best.error or best.expected is None:
                best = Closest(error, view, ours)
            if error <= ROUNDING:
                return best
    return best


def channels_first(values: Array, call: Call) -> Array:
    """Move the channels of a convolution's, a norm's or a pool's feature map to the second axis."""
    last = call.config.get("channels_last", call.conventions.channels_last)
    return np.moveaxis(values, -1, 1) if last and values.ndim >= 3 else values


def is_constant(values: Array) -> bool:
    return not values.size or bool(values.min() == values.max())


def same_values(one: Array, other: Array, tolerance: float = 0.0) -> bool:
    """Whether one is the other in some order."""
    return one.size == other.size and relative_error(np.sort(one, None), np.sort(other, None)) <= tolerance


def is_reordering(one: Array, other: Array, tolerance: float) -> bool:
    """Whether the order explains nearly all of their difference. Any two samples of one distribution sort alike."""
    gap = relative_error(one.ravel(), other.ravel()) if one.size == other.size else 0.0
    return same_values(one, other, min(tolerance, max(gap / 100, ROUNDING)))


def flatten_order(source: Call, target: Call, tolerance: float) -> Flattening | None:
    """If the two layers got one map flattened in different orders: its shape, and the target's order of its axes."""
    theirs, ours = source.inputs[0], target.inputs[0]
    if theirs.shape != ours.shape or theirs.ndim != 2 or relative_error(theirs, ours) <= tolerance:
        return None
    shapes: set[tuple[int, ...]] = set()
    for call in itertools.islice(source.ancestors(), 30):
        shapes |= {values.shape[1:] for values in call.outputs if values.size == theirs.size and 2 < values.ndim < 6}
    for shape in sorted(shape for shape in shapes if math.prod(shape) == theirs.shape[1]):
        for order in itertools.permutations(range(len(shape))):
            if relative_error(reordered(theirs, shape, order), ours) <= tolerance:
                return Flattening(shape, order)
    return None


def reordered(rows: Array, shape: tuple[int, ...], order: tuple[int, ...]) -> Array:
    return rows.reshape(len(rows), *shape).transpose(0, *(axis + 1 for axis in order)).reshape(len(rows), -1)


def affine_fit(x: Array, y: Array) -> AffineFit:
    """Row by row, the a and b for which a·x + b is nearest to y, and the error that remains."""
    x, y = x.astype(np.float64), y.astype(np.float64)
    centred = x - x.mean(1, keepdims=True)
    spread = (centred**2).sum(1, keepdims=True)
    a = np.divide((centred * y).sum(1, keepdims=True), spread, out=np.ones_like(spread), where=spread > 0)
    b = (y - a * x).mean(1, keepdims=True)
    return AffineFit(a[:, 0], b[:, 0], relative_error(y, a * x + b))


def by_channel(values: Array, axis: int) -> Array:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
