"""Convolutions, pools, norms and other operations on images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from porter.network import compositions, sizes
from porter.network.builder import Builder
from porter.network.compositions import fixed
from porter.network.operators.arithmetic import Pointwise
from porter.network.operators.arrangement import Frames, Interval, PixelShuffle
from porter.network.operators.layers import BatchNorm, Convolution, Pool, Resize, ResponseNorm, Window, spatial_axes
from porter.network.settings import Settings
from porter.network.steps import Edge, Foreign, TensorType, Untranslatable

_SMOOTHED = {"triangle": "linear", "keyscubic": "cubic"}
_SPREADING = "tf.SpaceToBatchND"
_ONLY_FOR_DILATION = "it is not part of a dilated convolution"


def _channels(settings: Settings, x: Edge) -> int:
    return 1 if settings.get("data_format", "").startswith("NC") else x.rank - 1


def _spatial(values: Sequence[Any], channels: int) -> list[Any]:
    return [values[axis] for axis in spatial_axes(len(values), channels)]


def _window(settings: Settings, size: Sequence[int], channels: int) -> Window:
    padding = settings["padding"].lower()
    if padding == "explicit":
        flat = settings["explicit_paddings"]
        padding = _spatial(list(zip(flat[::2], flat[1::2], strict=True)), channels)
    dilation = _spatial(settings.get("dilations", ()), channels) or 1
    return Window.of(size, _spatial(settings["strides"], channels), dilation, padding)


def _in_torch_layout(graph: Builder, kernel: Edge) -> Edge:
    return graph.transpose(kernel, -1, -2, *range(kernel.rank - 2))


def _convolution(graph: Builder, settings: Settings, x: Edge, kernel: Edge) -> Edge:
    channels = _channels(settings, x)
    window = _window(settings, fixed(kernel.axes[:-2], "kernel size"), channels)
    return compositions.convolution(graph, x, _in_torch_layout(graph, kernel), None, window, channels)


def _depthwise(graph: Builder, settings: Settings, x: Edge, kernel: Edge) -> Edge:
    return _convolution(graph, settings, x, graph.reshape(kernel, [*kernel.axes[:2], 1, -1]))


def _transposed(graph: Builder, settings: Settings, shape: Edge, kernel: Edge, x: Edge) -> Edge:
    channels, wanted = _channels(settings, x), graph.sizes(shape)
    window = _window(settings, fixed(kernel.axes[:-2], "kernel size"), channels)
    wanted = _spatial(wanted, channels) if len(wanted) == x.rank else wanted
    kernel, is_same = _in_torch_layout(graph, kernel), settings["padding"] == "SAME"
    return compositions.transposed_to_size(graph, x, kernel, window, channels, wanted, is_centred=is_same)


def _spread(graph: Builder, _: Settings, x: Edge, rates: Edge, pads: Edge) -> Edge:
    """TensorFlow dilates a convolution by moving pixels into the batch before it, and back after it."""
    count = rates.stored().size
    result = TensorType([*[None] * (count + 1), *x.axes[count + 1 :]], x.dtype)
    step = graph.append(Foreign(_SPREADING), [x, rates, pads], [result])
    step.unreadable = _ONLY_FOR_DILATION
    return step.outputs[0]


def _gathered_back(graph: Builder, settings: Settings, x: Edge, rates: Edge, crops: Edge) -> Edge:
    step = graph.maker(x)
    if step and isinstance(step.operator, Pointwise) and all(edge.values is not None for edge in step.inputs[1:]):
        return graph.add(step.operator, _gathered_back(graph, settings, step.inputs[0], rates, crops), *step.inputs[1:])
    spreading = graph.maker(step.inputs[0]) if step else None
    if not step or not isinstance(step.operator, Convolution) or not spreading or spreading.kind != _SPREADING:
        raise Untranslatable(_ONLY_FOR_DILATION)
    window = step.operator.window
    if window != Window.of(window.size):
        raise Untranslatable(_ONLY_FOR_DILATION)
    # What is padded only to make the size divisible is cropped again.
    both = zip(graph.sizes(spreading.inputs[2]), graph.sizes(crops), strict=True)
    flat = fixed([pad - crop for pad, crop in both], "padding")
    window = Window.of(window.size, 1, rates.stored(), zip(flat[::2], flat[1::2], strict=True))
    return graph.add(replace(step.operator, window=window), spreading.inputs[0], **step.extras)


def _pool(graph: Builder, settings: Settings, x: Edge, *, is_max: bool) -> Edge:
    channels = _channels(settings, x)
    size = _spatial(settings["ksize"], channels)
    if math.prod(size) != math.prod(settings["ksize"]):
        raise Untranslatable("it pools over samples or channels")
    return graph.add(Pool(_window(settings, size, channels), channels, is_max), x)


def _batch_norm(graph: Builder, settings: Settings, x: Edge, *weights: Edge) -> Edge:
    """Keras 2 also uses it for layer norm, and some graphs for instance norm."""
    norm = BatchNorm(_channels(settings, x), settings["epsilon"])
    return compositions.batch_norm(graph, x, norm, weights[: 2 if settings["is_training"] else 4])


def _response_norm(graph: Builder, settings: Settings, x: Edge) -> Edge:
    size = 2 * settings["depth_radius"] + 1
    return graph.add(ResponseNorm(3, size, float(str(settings["alpha"])) * size, settings["beta"], settings["bias"]), x)


def _resize(mode: str, graph: Builder, settings: Settings, x: Edge, size: Edge) -> Edge:
    is_centred, is_aligned = settings["half_pixel_centers"], settings["align_corners"]
    anchor = "edges" if is_centred else "corners" if is_aligned else "origin"
    resize = Resize(
        (1, 2),
        tuple(graph.sizes(size)),
        mode=mode,
        anchor=anchor,
        rounding="floor" if anchor == "origin" else "half_up",
        rounds_as_tensorflow=mode == "cubic" or (mode, anchor) == ("linear", "origin"),
    )
    return compositions.resized(graph, x if mode == "nearest" else graph.cast(x, "float32"), resize)


def _smoothed(graph: Builder, settings: Settings, x: Edge, size: Edge, *_: Edge) -> Edge:
    if not settings["antialias"] or settings["kernel_type"] not in _SMOOTHED:
        raise Untranslatable("torch has no such resizing")
    mode, lengths = _SMOOTHED[settings["kernel_type"]], tuple(graph.sizes(size))
    resize = Resize((1, 2), lengths, mode=mode, sharpness=-0.5, drops_outside=True, is_smoothed=True)
    return graph.add(resize, graph.cast(x, "float32"))


def _blocks(graph: Builder, settings: Settings, x: Edge, *, is_reversed: bool) -> Edge:
    return graph.add(PixelShuffle(settings["block_size"], _channels(settings, x), is_reversed), x)


def _patches(graph: Builder, settings: Settings, x: Edge) -> Edge:
    window = Window.of(*(settings[name][1:3] for name in ("ksizes", "strides", "rates")))
    for axis, reach, stride, rate in zip((1, 2), window.reach, window.stride, window.dilation, strict=True):
        if settings["padding"] == "SAME":
            total = sizes.combined("max", reach - 1 - (x.axes[axis] - 1) % stride, 0)
            x = graph.pad(x, {axis: (total // 2, total - total // 2)})
        x = graph.index(graph.add(Frames(axis, reach, stride), x), {-1: Interval(stride=rate)})
    return graph.reshape(graph.move_axis(x, 3, -1), [*x.axes[:3], -1])


READERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Conv2D", "Conv3D"), _convolution),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _transposed),
    **dict.fromkeys(("MaxPool", "MaxPool3D"), partial(_pool, is_max=True)),
    **dict.fromkeys(("AvgPool", "AvgPool3D"), partial(_pool, is_max=False)),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    "DepthwiseConv2dNative": _depthwise,
    "SpaceToBatchND": _spread,
    "BatchToSpaceND": _gathered_back,
    "LRN": _response_norm,
    "ResizeNearestNeighbor": partial(_resize, "nearest"),
    "ResizeBilinear": partial(_resize, "linear"),
    "ResizeBicubic": partial(_resize, "cubic"),
    "ScaleAndTranslate": _smoothed,
    "DepthToSpace": partial(_blocks, is_reversed=False),
    "SpaceToDepth": partial(_blocks, is_reversed=True),
    "ExtractImagePatches": _patches,
}
