"""Convolutions, pools, norms, and operators that resize and sample images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from porter.frameworks.onnx.lowering.nodes import OnnxNode, OnnxReaders
from porter.network import compositions, sizes
from porter.network.compositions import fixed
from porter.network.operators.layers import (
    BatchNorm,
    GridSample,
    GroupNorm,
    LayerNorm,
    Pool,
    RegionPool,
    Resize,
    ResponseNorm,
    TransposedConvolution,
    Window,
)
from porter.network.steps import Edge, Untranslatable

_ANCHORS = {
    "half_pixel": "edges", "pytorch_half_pixel": "edges_or_origin", "align_corners": "corners", "asymmetric": "origin",
    "half_pixel_symmetric": "middle", "tf_half_pixel_for_nn": "edges",
}  # fmt: skip
_ROUNDINGS = {"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil"}


def _stated_window(node: OnnxNode, size: Sequence[int]) -> Window:
    node.settings.ignore("kernel_shape")
    flat = node.get("pads") or [0] * 2 * len(size)
    pads = list(zip(flat[: len(size)], flat[len(size) :], strict=True))
    return Window.of(size, node.get("strides") or 1, node.get("dilations") or 1, pads)


def _window(node: OnnxNode, x: Edge, size: Sequence[int]) -> Window:
    window, manner = _stated_window(node, size), node["auto_pad"]
    if not manner.startswith("SAME"):
        return Window.of(size, window.stride, window.dilation) if manner == "VALID" else window
    same = Window.of(size, window.stride, window.dilation, "same")
    if manner == "SAME_UPPER":
        return same
    if same.pads is not None:
        return same.padded([(after, before) for before, after in same.pads])
    every = zip(fixed(x.axes[2:], "size, on which its padding depends,"), window.reach, window.stride, strict=True)
    totals = [max(reach - 1 - (length - 1) % stride, 0) for length, reach, stride in every]
    return same.padded([(total - total // 2, total // 2) for total in totals])


def convolution(node: OnnxNode, x: Edge, kernel: Edge, bias: Edge | None = None) -> Edge:
    window = _window(node, x, fixed(kernel.axes[2:], "kernel size"))
    return compositions.convolution(node.graph, x, kernel, bias, window, 1, node["group"])


def _transposed(node: OnnxNode, x: Edge, kernel: Edge, bias: Edge | None = None) -> Edge:
    window, manner = _stated_window(node, fixed(kernel.axes[2:], "kernel size")), node["auto_pad"]
    extensions, wanted = node.get("output_padding") or [0] * len(window.size), node.get("output_shape")
    pads = []
    for axis, (before, after) in enumerate(window.pads or ()):
        stride, extension = window.stride[axis], extensions[axis]
        if wanted or manner.startswith("SAME"):
            length = wanted[axis - len(window.size)] if wanted else x.axes[2 + axis] * stride
            (total,) = fixed([(x.axes[2 + axis] - 1) * stride + extension + window.reach[axis] - length], "padding")
            before = max(total + (manner != "SAME_UPPER"), 0) // 2
            after = total - before
        pads.append((before, after - extension))
    return node.graph.add(TransposedConvolution(window.padded(pads), 1, node["group"]), x, weight=kernel, bias=bias)


def _pool(node: OnnxNode, x: Edge, *, is_max: bool) -> Edge:
    node.settings.ignore("storage_order")
    window = _window(node, x, node["kernel_shape"])
    rounds_up = bool(node.get("ceil_mode")) and node["auto_pad"] in ("NOTSET", "")
    return node.graph.add(Pool(window, 1, is_max, bool(node.get("count_include_pad")), rounds_up), x)


def _power_pool(node: OnnxNode, x: Edge) -> Edge:
    graph, powers = node.graph, node.graph.apply("power", node.graph.apply("absolute", x), node["p"])
    if node.get("ceil_mode"):
        raise Untranslatable("its last window may hang over the end")
    if size := node.get("kernel_shape"):
        means = graph.add(Pool(_window(node, x, size), 1, is_max=False, counts_padding=True), powers)
        sums = graph.apply("multiply", means, math.prod(size))
    else:
        sums = graph.reduce("sum", powers, range(2, x.rank), keeps=True)
    return graph.apply("power", sums, 1 / node["p"])


def _global_pool(function: str, node: OnnxNode, x: Edge) -> Edge:
    return node.graph.reduce(function, x, range(2, x.rank), keeps=True)


def _batch_norm(node: OnnxNode, x: Edge, *weights: Edge) -> Edge:
    momentum = round(1 - float(node["momentum"]), 6)
    norm = BatchNorm(1, node["epsilon"], momentum)
    return compositions.batch_norm(node.graph, x, norm, weights[: 2 if node.get("training_mode") else 4])


def _group_norm(node: OnnxNode, x: Edge, weight: Edge, bias: Edge) -> Edge:
    """Version 18 had one weight for each group."""
    graph, (groups,) = node.graph, fixed([node.get("num_groups", weight.axes[0])], "number of channels")
    weight, bias = (
        graph.reshape(graph.expand(graph.unsqueeze(vector, 1), [x.axes[1] // groups]), [-1])
        if vector.axes[0] != x.axes[1] and x.shape[1]
        else vector
        for vector in (weight, bias)
    )
    return graph.add(GroupNorm(1, groups, node["epsilon"]), x, weight=weight, bias=bias)


def layer_norm(node: OnnxNode, x: Edge, weight: Edge, bias: Edge | None = None, *, is_centred: bool) -> list[Edge]:
    """Its further results are the mean and the reciprocal of the standard deviation."""
    node.settings.ignore("stash_type")
    graph, axes = node.graph, tuple(range(x.axis(node.get("axis", -1)), x.rank))
    epsilon, lengths = node.get("epsilon", 1e-5), x.axes[axes[0] :]
    operator = LayerNorm(axes, epsilon, is_centred)
    if all(vector is None or vector.axes == lengths for vector in (weight, bias)):
        result = graph.add(operator, x, weight=weight, bias=bias)
    else:
        result = graph.apply("add", graph.apply("multiply", graph.add(operator, x), weight), bias or 0)
    if node.count == 1 or not is_centred:
        return [result]
    mean = graph.reduce("mean", x, axes, keeps=True)
    variance = graph.reduce("mean", graph.apply("squared_difference", x, mean), axes, keeps=True)
    return [result, mean, graph.apply("rsqrt", graph.apply("add", variance, epsilon))]


def _response_norm(node: OnnxNode, x: Edge) -> Edge:
    if not node["size"] % 2:
        raise Untranslatable("torch places a window of an even size differently")
    return node.graph.add(ResponseNorm(1, node["size"], node["alpha"], node["beta"], node["bias"]), x)


def _resampling(node: OnnxNode) -> Resize:
    """Give its settings, without any axes."""
    node.settings.ignore("extrapolation_value")
    mode, transform = node["mode"].removeprefix("bi"), node.get("coordinate_transformation_mode", "asymmetric")
    if transform not in _ANCHORS:
        raise Untranslatable("it crops while it resizes")
    rounding = _ROUNDINGS[node.get("nearest_mode", "floor")]
    if transform == "tf_half_pixel_for_nn":
        if rounding != "floor":
            raise Untranslatable("torch has no such resizing")
        rounding = "half_up"
    is_smoothed = bool(node.get("antialias"))
    return Resize(
        (),
        mode=mode,
        anchor=_ANCHORS[transform],
        rounding=rounding,
        sharpness=float(node.get("cubic_coeff_a", -0.75)),
        drops_outside=bool(node.get("exclude_outside")),
        is_smoothed=is_smoothed and mode != "nearest",
    )


def _resize(node: OnnxNode, x: Edge, *given: Edge | None) -> Edge:
    graph, resize = node.graph, _resampling(node)
    # Version 11 put a region before the factors.
    factors, lengths = [*given[node.version > 10 :], None, None][:2]
    axes = [x.axis(axis) for axis in node.get("axes") or range(x.rank)]
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if lengths and lengths.shape != (0,):
        wanted = graph.sizes(lengths)
        if policy != "stretch":
            old = fixed([x.axes[axis] for axis in axes], "size")
            ratios = [new / size for new, size in zip(fixed(wanted, "size"), old, strict=True)]
            wanted = [int((min if policy == "not_larger" else max)(ratios) * size + 0.5) for size in old]
        # A file for one sample states the batch size as 1.
        changed = {
            axis: size for axis, size in zip(axes, wanted, strict=True) if x.axes[axis] not in (size, graph.batch)
        }
        # The batch and the channels may be read from another tensor, and stay as they are.
        changed = {axis: size for axis, size in changed.items() if axis or not isinstance(size, sizes.Free)}
        changed = {axis: changed.get(axis, x.axes[axis]) for axis in _image_axes(x, list(changed))}
        return compositions.resized(graph, x, replace(resize, axes=tuple(changed), lengths=tuple(changed.values())))
    by_axis = dict(zip(axes, factors.stored().tolist() if factors else node["scales"], strict=True))
    changing = _image_axes(x, [axis for axis, factor in by_axis.items() if factor != 1])
    resize = replace(resize, axes=tuple(changing), factors=tuple(float(by_axis.get(axis, 1)) for axis in changing))
    return compositions.resized(graph, x, resize)


def _image_axes(x: Edge, changing: Sequence[int]) -> list[int]:
    """torch resizes all the axes after the channels, so name those unless another one changes."""
    return list(range(2, x.rank)) if changing and min(changing) > 1 else sorted(changing)


def _grid_sample(node: OnnxNode, x: Edge, grid: Edge) -> Edge:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(node["mode"], node["mode"])
    return node.graph.add(GridSample(mode, node["padding_mode"], bool(node["align_corners"])), x, grid)


def _region_pool(node: OnnxNode, x: Edge, boxes: Edge, images: Edge) -> Edge:
    if node["mode"] != "avg":
        raise Untranslatable("it takes the maximum of each cell")
    size, is_centred = (node["output_height"], node["output_width"]), node.get("coordinate_transformation_mode")
    operator = RegionPool(size, node["spatial_scale"], node["sampling_ratio"], is_centred == "half_pixel")
    return node.graph.add(operator, x, boxes, images)


READERS: OnnxReaders = {
    "Conv": convolution,
    "ConvTranspose": _transposed,
    "MaxPool": partial(_pool, is_max=True),
    "AveragePool": partial(_pool, is_max=False),
    "LpPool": _power_pool,
    "GlobalLpPool": _power_pool,
    "GlobalAveragePool": partial(_global_pool, "mean"),
    "GlobalMaxPool": partial(_global_pool, "max"),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": partial(layer_norm, is_centred=True),
    "RMSNormalization": partial(layer_norm, is_centred=False),
    "SimplifiedLayerNormalization": partial(layer_norm, is_centred=False),
    "LRN": _response_norm,
    "Resize": _resize,
    "Upsample": _resize,
    "GridSample": _grid_sample,
    "RoiAlign": _region_pool,
}
