"""Operators that only choose, order and repeat values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from porter.network import sizes
from porter.network.sizes import Free, Size
from porter.network.steps import Axes, Edge, Operator, TensorType, Untranslatable
from porter.support.arrays import Array


def replaced(axes: Axes, axis: int, size: Size | None) -> list[Size | None]:
    return [size if place == axis else other for place, other in enumerate(axes)]


@dataclass(frozen=True)
class Lengths(Operator):
    """A tensor that holds sizes."""

    items: Axes
    shape: tuple[int, ...]
    dtype: str

    def types(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def compute(self) -> Array:
        return np.array(self.items, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Reshape(Operator):
    """Replace the axes from `start` to `stop` with others. One of their lengths may be -1."""

    moves = 1
    start: int
    stop: int
    lengths: Axes

    def types(self, x: Edge) -> TensorType:
        lengths = self.lengths
        if -1 in lengths:
            rest = sizes.product(x.axes[self.start : self.stop]) // -sizes.product(lengths)
            lengths = tuple(rest if size == -1 else size for size in lengths)
        return TensorType((*x.axes[: self.start], *lengths, *x.axes[self.stop :]), x.dtype)

    def compute(self, x: Any) -> Any:
        return x.reshape((*x.shape[: self.start], *self.lengths, *x.shape[self.stop :]))


@dataclass(frozen=True)
class Transpose(Operator):
    moves = 1
    order: tuple[int, ...]

    def types(self, x: Edge) -> TensorType:
        if len(self.order) != x.rank:
            raise Untranslatable("its order of axes does not fit its input")
        return TensorType([x.axes[axis] for axis in self.order], x.dtype)

    def compute(self, x: Array) -> Array:
        return x.transpose(self.order)


class Interval(NamedTuple):
    """A slice, as Python means it."""

    start: "Size | None" = None
    stop: "Size | None" = None
    stride: int = 1

    def length_in(self, size: Size) -> Size | None:
        start, stop, stride = self
        if not any(isinstance(value, Free) for value in (size, start, stop)):
            return len(range(size)[start:stop:stride])  # type: ignore[arg-type, index]
        if stride < 0:
            return size if self == Interval(stride=-1) else None
        if not isinstance(start, Free) and stop == ((start or 0) + 1 or None):
            return 1
        first, last = _position(start or 0, size), size if stop is None else _position(stop, size)
        if first is None or last is None:
            return None
        # A fixed bound may lie beyond a free axis. A computed one is taken to be within it.
        if isinstance(size, Free) and isinstance(stop, int) and stop > 0:
            last = sizes.combined("min", last, size)
        if isinstance(size, Free) and isinstance(start, int) and start < 0:
            first = sizes.combined("max", first, 0)
        return (last - first + stride - 1) // stride


def _position(bound: Size, size: Size) -> Size | None:
    if sizes.is_never_negative(bound):
        return bound
    return size + bound if sizes.is_never_negative(-bound) else None


#: What to take of one axis: an interval, or one element without the axis.
Index = Interval | int | Free
WHOLE = Interval()


def _numpy_index(indices: tuple[Index, ...]) -> Any:
    return (*(slice(*index) if isinstance(index, Interval) else index for index in indices), ...)


@dataclass(frozen=True)
class Indexing(Operator):
    moves = 1
    indices: tuple[Index, ...]

    def types(self, x: Edge) -> TensorType:
        both = zip(self.indices, x.axes, strict=True)
        return TensorType([index.length_in(size) for index, size in both if isinstance(index, Interval)], x.dtype)

    def compute(self, x: Array) -> Any:
        return x[_numpy_index(self.indices)]


@dataclass(frozen=True)
class Overwrite(Operator):
    """A copy of the first input, with the second in place of one part."""

    moves = 2
    indices: tuple[Index, ...]

    def compute(self, x: Array, part: Array) -> Array:
        result = x.copy()
        result[_numpy_index(self.indices)] = part
        return result


@dataclass(frozen=True)
class Gather(Operator):
    """Index one axis. Each element of the first `batch_axes` axes has indices of its own."""

    moves = 1
    axis: int
    batch_axes: int = 0

    def types(self, x: Edge, indices: Edge) -> TensorType:
        return TensorType((*x.axes[: self.axis], *indices.axes[self.batch_axes :], *x.axes[self.axis + 1 :]), x.dtype)

    def compute(self, x: Array, indices: Array) -> Any:
        if self.batch_axes:
            raise NotImplementedError
        return np.take(x, indices, self.axis)


@dataclass(frozen=True)
class GatherElements(Operator):
    """The result has the shape of the indices, which say where along the axis each element comes from."""

    axis: int

    def types(self, x: Edge, indices: Edge) -> TensorType:
        return TensorType(indices.axes, x.dtype)


@dataclass(frozen=True)
class GatherPoints(Operator):
    """The last axis of the indices holds coordinates, along the axes after the first `batch_axes`."""

    batch_axes: int = 0

    def types(self, x: Edge, points: Edge) -> TensorType:
        if points.shape[-1] is None:
            raise Untranslatable("the number of its coordinates is not fixed")
        return TensorType((*points.axes[:-1], *x.axes[self.batch_axes + points.shape[-1] :]), x.dtype)


@dataclass(frozen=True)
class Scatter(Operator):
    """The reverse of `GatherElements` along an axis, or of `GatherPoints` without one."""

    axis: int | None
    #: sum, prod, max or min. Without one, the new values replace the old.
    reduction: str = ""


@dataclass(frozen=True)
class Concatenate(Operator):
    moves = -1
    axis: int

    def types(self, *parts: Edge) -> TensorType:
        if len({part.rank for part in parts}) > 1:
            raise Untranslatable("its inputs have different numbers of axes")
        columns = list(zip(*(part.axes for part in parts), strict=True))
        shared = tuple(min(column, key=lambda size: isinstance(size, Free)) for column in columns)
        return TensorType(replaced(shared, self.axis, sum(columns[self.axis])), parts[0].dtype)

    def compute(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Stacking(Operator):
    moves = -1
    axis: int

    def types(self, *parts: Edge) -> TensorType:
        axes = parts[0].axes
        return TensorType((*axes[: self.axis], len(parts), *axes[self.axis :]), parts[0].dtype)

    def compute(self, *parts: Array) -> Array:
        return np.stack(parts, self.axis)


@dataclass(frozen=True)
class Unstacking(Operator):
    moves = 1
    axis: int

    def types(self, x: Edge) -> list[TensorType]:
        count = x.shape[self.axis]
        if count is None:
            raise Untranslatable("the number of its results is not fixed")
        return [TensorType((*x.axes[: self.axis], *x.axes[self.axis + 1 :]), x.dtype)] * count

    def compute(self, x: Array) -> list[Array]:
        return list(np.moveaxis(x, self.axis, 0))


@dataclass(frozen=True)
class Split(Operator):
    moves = 1
    axis: int
    lengths: Axes

    def types(self, x: Edge) -> list[TensorType]:
        return [TensorType(replaced(x.axes, self.axis, length), x.dtype) for length in self.lengths]

    def compute(self, x: Array) -> list[Array]:
        return np.split(x, np.cumsum(np.array(self.lengths[:-1], int)), self.axis)


@dataclass(frozen=True)
class Pad(Operator):
    """A negative amount crops."""

    moves = 1
    #: What goes before and after each axis.
    amounts: tuple[tuple[Size, Size], ...]
    #: constant, reflect, symmetric, edge or wrap, as in numpy.
    mode: str = "constant"
    filling: float = 0

    def types(self, x: Edge) -> TensorType:
        both = zip(x.axes, self.amounts, strict=True)
        return TensorType([size + before + after for size, (before, after) in both], x.dtype)

    def compute(self, x: Array) -> Any:
        amounts: Any = self.amounts
        if np.min(amounts, initial=0) < 0:
            raise NotImplementedError
        options: Any = {"constant_values": self.filling} if self.mode == "constant" else {}
        return np.pad(x, amounts, self.mode, **options)  # type: ignore[call-overload]


@dataclass(frozen=True)
class Tile(Operator):
    moves = 1
    counts: Axes

    def types(self, x: Edge) -> TensorType:
        return TensorType([size * count for size, count in zip(x.axes, self.counts, strict=True)], x.dtype)

    def compute(self, x: Array) -> Array:
        return np.tile(x, np.array(self.counts))


@dataclass(frozen=True)
class Expand(Operator):
    """Broadcast a tensor. An axis whose length is -1 keeps the input's."""

    moves = 1
    lengths: Axes

    def _shape(self, given: tuple[Any, ...]) -> list[Any]:
        own = (1,) * (len(self.lengths) - len(given)) + given
        return [old if new == -1 else new for old, new in zip(own, self.lengths, strict=True)]

    def types(self, x: Edge) -> TensorType:
        return TensorType(self._shape(x.axes), x.dtype)

    def compute(self, x: Array) -> Array:
        return np.broadcast_to(x, self._shape(x.shape))


@dataclass(frozen=True)
class Counting(Operator):
    """The numbers from its first input up to its second, in strides of its third."""

    def types(self, *bounds: Edge) -> TensorType:
        known = [edge.items if edge.values is None else edge.values for edge in bounds]
        start, stop, stride = (None if values is None else values.item() for values in known)
        if start is None or stop is None or not isinstance(stride, int) or stride <= 0 or bounds[0].is_float:
            return TensorType([None], bounds[0].dtype)
        length = (stop - start + stride - 1) // stride
        return TensorType([length if isinstance(length, Free) else max(length, 0)], bounds[0].dtype)

    def compute(self, start: Array, stop: Array, stride: Array) -> Array:
        return np.asarray(start + stride * np.arange(np.ceil((stop - start) / stride), dtype=start.dtype))


@dataclass(frozen=True)
class Roll(Operator):
    moves = 1
    shifts: Axes
    axes: tuple[int, ...]

    def compute(self, x: Array) -> Array:
        return np.roll(x, np.array(self.shifts), self.axes)


@dataclass(frozen=True)
class Triangle(Operator):
    """Set to zero what lies on one side of a diagonal of the last two axes."""

    is_upper: bool
    diagonal: Size = 0

    def compute(self, x: Array) -> Any:
        diagonal: Any = self.diagonal
        return (np.triu if self.is_upper else np.tril)(x, diagonal)


@dataclass(frozen=True)
class ReverseSequences(Operator):
    """Reverse as many first steps of each sample as its second input says."""

    batch_axis: int
    time_axis: int


@dataclass(frozen=True)
class Frames(Operator):
    """Cut an axis into windows that may overlap. Their elements lie along a new last axis."""

    axis: int
    size: int
    stride: int

    def types(self, x: Edge) -> TensorType:
        count = (x.axes[self.axis] - self.size) // self.stride + 1
        return TensorType([*replaced(x.axes, self.axis, count), self.size], x.dtype)


@dataclass(frozen=True)
class PixelShuffle(Operator):
    """Move the channels of an image into square blocks of pixels, or with `is_reversed` back."""

    block: int
    channels: int
    is_reversed: bool
    #: Whether the channels for one pixel lie together. In torch's own, those for one new channel do.
    is_by_pixel: bool = True

    def types(self, x: Edge) -> TensorType:
        lengths = [x.axes[0]]
        for axis, size in enumerate(x.axes[1:], 1):
            factor = self.block**2 if axis == self.channels else self.block
            lengths.append(size * factor if self.is_reversed == (axis == self.channels) else size // factor)
        return TensorType(lengths, x.dtype)
