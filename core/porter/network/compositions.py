"""Layers as several formats have them, in porter's own steps. The weights have torch's layout."""

import dataclasses
from collections.abc import Sequence

from porter.network import sizes
from porter.network.builder import Builder
from porter.network.operators.arrangement import Interval, Reshape, Transpose
from porter.network.operators.layers import (
    BatchNorm,
    Convolution,
    ParametricRelu,
    Resize,
    TransposedConvolution,
    Window,
    spatial_axes,
)
from porter.network.sizes import Free, Size
from porter.network.steps import Edge, Untranslatable


def fixed(lengths: Sequence[Size], what: str) -> list[int]:
    found = [size for size in lengths if not isinstance(size, Free)]
    if len(found) < len(lengths):
        raise Untranslatable(f"its {what} is not fixed")
    return found


def convolution(
    graph: Builder, x: Edge, kernel: Edge, bias: Edge | None, window: Window, channels: int, groups: int = 0
) -> Edge:
    """Some libraries add an axis to a sequence, and convolve it as an image. That axis is taken out again."""
    count, width = x.shape[channels], kernel.shape[1]
    groups = groups or (count // width if count and width else 1)
    maker, axes = graph.maker(x), spatial_axes(x.rank, channels)
    if maker and isinstance(maker.operator, Transpose):
        maker = graph.maker(maker.inputs[0])
    was_reshaped = (
        maker
        and isinstance(maker.operator, Reshape)
        and maker.inputs[0].rank < x.rank
        and x.rank > 3
        and not kernel.path
    )
    for place, axis in enumerate(axes if was_reshaped else ()):
        if x.axes[axis] == window.size[place] == 1 and (window.pads is None or window.pads[place] == (0, 0)):
            rest = [values and (*values[:place], *values[place + 1 :]) for values in dataclasses.astuple(window)]
            x, kernel = graph.squeeze(x, [axis]), graph.squeeze(kernel, [2 + place])
            layer = Convolution(Window(*rest), min(channels, x.rank - 1), groups)
            return graph.unsqueeze(graph.add(layer, x, weight=kernel, bias=bias), axis)
    return graph.add(Convolution(window, channels, groups), x, weight=kernel, bias=bias)


def transposed_to_size(
    graph: Builder, x: Edge, kernel: Edge, window: Window, channels: int, wanted: Sequence[Size], *, is_centred: bool
) -> Edge:
    """A transposed convolution whose result is cut to these lengths: at both ends, or else as its pads say."""
    axes = spatial_axes(x.rank, channels)
    every = zip(axes, window.stride, window.reach, wanted, strict=True)
    excesses = [(x.axes[axis] - 1) * stride + reach - length for axis, stride, reach, length in every]
    starts: list[Size] = [before for before, _ in window.pads or ()]
    if is_centred:
        starts = [sizes.combined("max", excess, 0) // 2 for excess in excesses]
    if not any(isinstance(excess, Free) for excess in excesses):
        both = zip(fixed(starts, "padding"), fixed(excesses, "padding"), strict=True)
        layer = TransposedConvolution(window.padded([(start, excess - start) for start, excess in both]), channels)
        return graph.add(layer, x, weight=kernel)
    longest = window.padded([(0, 1 - stride) for stride in window.stride])
    full = graph.add(TransposedConvolution(longest, channels), x, weight=kernel)
    cuts = zip(axes, starts, wanted, strict=True)
    return graph.index(full, {axis: Interval(start, start + length) for axis, start, length in cuts})


def resized(graph: Builder, x: Edge, resize: Resize) -> Edge:
    """New lengths that are whole multiples of the old ones become factors, which hold for any size."""
    factors = [length // (x.axes[axis] or 1) for axis, length in zip(resize.axes, resize.lengths, strict=False)]
    whole = [factor for factor in factors if isinstance(factor, int)]
    if whole and [x.axes[axis] * factor for axis, factor in zip(resize.axes, whole, strict=False)] == [*resize.lengths]:
        resize = dataclasses.replace(resize, lengths=(), factors=tuple(whole))
    return x if not resize.axes or set(resize.factors) == {1} else graph.add(resize, x)


def parametric_relu(graph: Builder, x: Edge, slopes: Edge) -> Edge:
    varying = [axis for axis, size in enumerate(slopes.axes, x.rank - slopes.rank) if size != 1]
    if len(varying) > 1 or varying == [0] or not x.is_float:
        return graph.apply("where", graph.apply("greater", x, 0), x, graph.apply("multiply", x, slopes))
    return graph.add(ParametricRelu(varying[0] if varying else None), x, weight=graph.reshape(slopes, [-1]))


def batch_norm(graph: Builder, x: Edge, norm: BatchNorm, weights: Sequence[Edge]) -> Edge:
    """`weights` are in the order of its roles. torch's function takes no statistics that are computed from x."""
    statistics = weights[2:]
    if not any(graph.is_from_inputs(edge) for edge in statistics):
        return graph.add(norm, x, **dict(zip(norm.roles, weights, strict=False)))
    weight, bias, mean, variance = (graph.along(edge, norm.axis, x.rank) for edge in weights)
    scale = graph.apply("multiply", graph.apply("rsqrt", graph.apply("add", variance, norm.epsilon)), weight)
    return graph.apply("add", graph.apply("multiply", graph.apply("subtract", x, mean), scale), bias)


def linear(graph: Builder, x: Edge, matrix: Edge, bias: Edge | None) -> Edge:
    """`matrix` is (inputs, outputs). The finder makes a layer of the product."""
    product = graph.matmul(x, matrix)
    return graph.apply("add", product, bias) if bias else product
