"""Operators that are layers. Their weights have torch's names and layouts."""

from dataclasses import dataclass
from typing import Any

from porter.network.sizes import Size
from porter.network.steps import Axes, Edge, Operator, TensorType, Untranslatable

Pads = tuple[tuple[int, int], ...]
_AFFINE = ("weight", "bias")


def spatial_axes(rank: int, channels: int) -> list[int]:
    return [axis for axis in range(1, rank) if axis != channels]


def _image(x: Edge, channels: int, count: Size, lengths: list[Size | None]) -> TensorType:
    return TensorType([x.axes[0], *lengths[: channels - 1], count, *lengths[channels - 1 :]], x.dtype)


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    #: What goes before and after each axis. None if that depends on the input's size, as TensorFlow's "same" may.
    pads: Pads | None

    @classmethod
    def of(cls, size: Any, stride: Any = 1, dilation: Any = 1, padding: Any = "valid") -> "Window":
        """A stride or a dilation may be one number. The padding is valid, same, causal, or a pair for each axis."""

        def each(value: Any) -> tuple[int, ...]:
            numbers = tuple(map(int, value)) if hasattr(value, "__len__") else (int(value),)
            return numbers * len(size) if len(numbers) == 1 else numbers

        window = cls(each(size), each(stride), each(dilation), None)
        pads: Any = padding
        if isinstance(padding, str):
            if padding == "same" and any(min(pair) > 1 for pair in zip(window.stride, window.reach, strict=True)):
                return window
            totals = [0 if padding == "valid" else reach - 1 for reach in window.reach]
            pads = [(total, 0) if padding == "causal" else (total // 2, total - total // 2) for total in totals]
        return window.padded([(int(before), int(after)) for before, after in pads])

    def padded(self, pads: list[tuple[int, int]]) -> "Window":
        return Window(self.size, self.stride, self.dilation, tuple(pads))

    @property
    def reach(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True))

    def counts(self, x: Edge, channels: int, *, rounds_up: bool = False) -> list[Size | None]:
        """Count its positions along each spatial axis. With `rounds_up`, a last one may hang over the end."""
        lengths = [x.axes[axis] for axis in spatial_axes(x.rank, channels)]
        if len(lengths) != len(self.size):
            raise Untranslatable("its window does not fit its input")
        if self.pads is None:
            return [(length + stride - 1) // stride for length, stride in zip(lengths, self.stride, strict=True)]
        counts: list[Size | None] = []
        for length, reach, stride, (before, after) in zip(lengths, self.reach, self.stride, self.pads, strict=True):
            # The last window has to start before the padding.
            overhang = min(stride - 1, reach - 1 - after) if rounds_up else 0
            counts.append((length + before + after + overhang - reach + stride) // stride)
        return counts


@dataclass(frozen=True)
class Convolution(Operator):
    roles = _AFFINE
    window: Window
    #: The axis of the channels.
    channels: int
    groups: int = 1

    def types(self, x: Edge, weight: Edge, bias: Edge | None = None) -> TensorType:
        return _image(x, self.channels, weight.axes[0], self.window.counts(x, self.channels))


@dataclass(frozen=True)
class TransposedConvolution(Operator):
    """The window's pads are cut from the full result. A negative one at the end extends it."""

    roles = _AFFINE
    window: Window
    channels: int
    groups: int = 1

    def types(self, x: Edge, weight: Edge, bias: Edge | None = None) -> TensorType:
        window, axes = self.window, spatial_axes(x.rank, self.channels)
        every = zip(axes, window.stride, window.reach, window.pads or (), strict=True)
        lengths: list[Size | None] = [(x.axes[axis] - 1) * step + reach - sum(cut) for axis, step, reach, cut in every]
        return _image(x, self.channels, weight.axes[1] * self.groups, lengths)


@dataclass(frozen=True)
class Pool(Operator):
    window: Window
    channels: int
    is_max: bool
    #: Whether an average counts the padding.
    counts_padding: bool = False
    rounds_up: bool = False

    def types(self, x: Edge) -> TensorType:
        counts = self.window.counts(x, self.channels, rounds_up=self.rounds_up)
        return _image(x, self.channels, x.axes[self.channels], counts)


@dataclass(frozen=True)
class Resize(Operator):
    axes: tuple[int, ...]
    #: The new length of each of those axes, or else the factor for each.
    lengths: Axes = ()
    factors: tuple[float, ...] = ()
    #: nearest, linear or cubic.
    mode: str = "nearest"
    #: What stays in place: the `edges` of the image, its `corners`' pixels, its top left `origin`, or its `middle`.
    #: With `edges_or_origin`, an axis of one pixel takes the first.
    anchor: str = "edges"
    #: How a position becomes the nearest pixel: floor, ceil, half_up or half_down.
    rounding: str = "floor"
    sharpness: float = -0.75
    #: Whether pixels beyond the border are left out, and not taken to repeat it.
    drops_outside: bool = False
    is_smoothed: bool = False
    #: Whether positions are rounded as TensorFlow's kernels round them.
    rounds_as_tensorflow: bool = False

    def types(self, x: Edge) -> TensorType:
        new: dict[int, Size | None] = dict(zip(self.axes, self.lengths, strict=False))
        for axis, factor in zip(self.axes, self.factors, strict=False):
            size = x.shape[axis]
            new[axis] = x.axes[axis] * int(factor) if factor == int(factor) else size and int(size * factor)
        return TensorType([new.get(axis, size) for axis, size in enumerate(x.axes)], x.dtype)


@dataclass(frozen=True)
class CenterCrop(Operator):
    """An image that is too small is enlarged."""

    height: int
    width: int
    channels: int

    def types(self, x: Edge) -> TensorType:
        return _image(x, self.channels, x.axes[self.channels], [self.height, self.width])


@dataclass(frozen=True)
class GridSample(Operator):
    """Its settings are those of torch's `grid_sample`."""

    mode: str
    padding: str
    aligns_corners: bool

    def types(self, x: Edge, grid: Edge) -> TensorType:
        return TensorType((*x.axes[:2], *grid.axes[1:-1]), x.dtype)


@dataclass(frozen=True)
class RegionPool(Operator):
    """Average bilinear samples in the cells of each box. Its inputs are the maps, the boxes and their images."""

    size: tuple[int, int]
    scale: float
    #: The samples along each side of a cell. With 0, there is one for each pixel.
    samples: int
    is_centred: bool

    def types(self, x: Edge, boxes: Edge, _: Edge) -> TensorType:
        return TensorType((boxes.axes[0], x.axes[1], *self.size), x.dtype)


@dataclass(frozen=True)
class Linear(Operator):
    roles = _AFFINE

    def types(self, x: Edge, weight: Edge, bias: Edge | None = None) -> TensorType:
        return TensorType((*x.axes[:-1], weight.axes[0]), x.dtype)


@dataclass(frozen=True)
class Embedding(Operator):
    roles = ("weight",)

    def types(self, ids: Edge, weight: Edge) -> TensorType:
        return TensorType((*ids.axes, weight.axes[1]), weight.dtype)


@dataclass(frozen=True)
class BatchNorm(Operator):
    """Without running statistics, it uses those of each batch."""

    roles = (*_AFFINE, "running_mean", "running_var")
    axis: int
    epsilon: float
    #: The share of each batch in the running statistics. None if the source does not say.
    momentum: float | None = None


@dataclass(frozen=True)
class LayerNorm(Operator):
    """Its weights have the lengths of these axes. Unless it `is_centred`, it is an RMS norm."""

    roles = _AFFINE
    axes: tuple[int, ...]
    epsilon: float
    is_centred: bool = True


@dataclass(frozen=True)
class GroupNorm(Operator):
    roles = _AFFINE
    axis: int
    groups: int
    epsilon: float


@dataclass(frozen=True)
class ResponseNorm(Operator):
    """Its settings are those of torch's `local_response_norm`."""

    channels: int
    size: int
    alpha: float
    beta: float
    offset: float


@dataclass(frozen=True)
class ParametricRelu(Operator):
    """It has a slope for each element of the axis, or without one a single slope."""

    roles = ("weight",)
    axis: int | None


@dataclass(frozen=True)
class Noise(Operator):
    """It acts only in training."""

    #: dropout, alpha_dropout, added or multiplied.
    manner: str
    #: The rate of dropout, or the standard deviation.
    amount: float
    #: The axes along which one draw holds.
    shared: tuple[int, ...] = ()


@dataclass(frozen=True)
class Attention(Operator):
    """Scaled dot products of queries and keys, (…, positions, features) each, mix the values.

    A `mask` is added to the scores, or if it holds booleans says which of them count.
    """

    scale: float

    def types(self, query: Edge, key: Edge, value: Edge, mask: Edge | None = None) -> TensorType:
        return TensorType((*query.axes[:-1], value.axes[-1]), query.dtype)


@dataclass(frozen=True)
class MultiheadAttention(Operator):
    """torch's layer, batch first. Its second result is each head's scores."""

    heads: int
    dropout: float

    def types(self, query: Edge, key: Edge, value: Edge, **_: Edge) -> list[TensorType]:
        return [query.type, TensorType((query.axes[0], self.heads, query.axes[1], key.axes[1]), query.dtype)]


#: How many gates each kind of cell has. An LSTM's are in the order i, f, g, o, and a GRU's in the order r, z, n.
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


@dataclass(frozen=True)
class Recurrence(Operator):
    """A recurrent layer over (batch, time, features). Its other inputs and results are states, (directions, batch, …).

    It skips the steps at which a `mask` is false.
    """

    roles = tuple(
        f"{kind}_{side}{ending}" for ending in ("", "_reverse") for kind in _AFFINE for side in ("ih", "hh")
    )  # fmt: skip
    cell: str
    activation: str = "tanh"
    gate: str = "sigmoid"
    #: Whether a GRU's reset gate acts after the product with the state.
    resets_after: bool = True
    #: The greatest magnitude of an LSTM's memory, or 0 for no limit.
    limit: float = 0
    #: Whether a masked step gives zeros, and not the last output again.
    zeroes_masked: bool = False
    #: Whether each call starts from the state in which the last one ended.
    is_stateful: bool = False

    @property
    def is_torch_cell(self) -> bool:
        if self.cell == "RNN":
            return self.activation in ("tanh", "relu")
        return (self.activation, self.gate) == ("tanh", "sigmoid") and self.resets_after and not self.limit

    def types(self, x: Edge, *_: Edge, weight_hh: Edge, **named: Edge) -> list[TensorType]:
        directions, units = 1 + ("weight_hh_reverse" in named), weight_hh.axes[1]
        state = TensorType((directions, x.axes[0], units), x.dtype)
        return [TensorType((*x.axes[:2], directions * units), x.dtype), *[state] * (1 + (self.cell == "LSTM"))]


@dataclass(frozen=True, eq=False)
class LibraryClass(Operator):
    """A library's backbone, on images with their channels last."""

    #: Defines `_backbone` and `_features`.
    code: str
    tensors: dict[str, Any]
    left_behind: list[str]
