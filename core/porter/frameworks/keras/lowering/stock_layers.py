"""Keras's own layers as porter's steps.

A reader is called with the `Builder`, the step in Keras's terms and its inputs. If it raises `Untranslatable`, the
layer is read as the operations that it runs.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from porter.frameworks.keras.lowering.call_trace import MERGE_TIME, SPLIT_TIME
from porter.network.builder import Builder
from porter.network.operators.arithmetic import Softmax
from porter.network.operators.layers import (
    BatchNorm,
    CenterCrop,
    Convolution,
    Embedding,
    GroupNorm,
    LayerNorm,
    Linear,
    MultiheadAttention,
    Noise,
    ParametricRelu,
    Pool,
    Resize,
    TransposedConvolution,
    Window,
    spatial_axes,
)
from porter.network.steps import Edge, Operator, Step, Untranslatable, derived
from porter.support.arrays import Array

_SAME_NAME = (
    "relu", "relu6", "elu", "selu", "gelu", "silu", "mish", "sigmoid", "tanh", "softplus", "softsign", "log_sigmoid",
    "hard_tanh", "hard_sigmoid", "hard_swish",
)  # fmt: skip
ACTIVATIONS = {
    **{name: name for name in _SAME_NAME},
    "swish": "silu", "exponential": "exp", "hard_silu": "hard_swish", "keras_2_hard_sigmoid": "steep_hard_sigmoid",
    "linear": "identity",
}  # fmt: skip
_NORM_ROLES = {
    "gamma": "weight", "scale": "weight", "beta": "bias", "moving_mean": "running_mean",
    "moving_variance": "running_var",
}  # fmt: skip
_PROJECTIONS = ("query", "key", "value")
_MOST_AXES = 5


def require(condition: object) -> None:
    if not condition:
        raise Untranslatable("torch has no such layer")


def add_layer(
    graph: Builder, call: Step, operator: Operator, *inputs: Edge, weights: Mapping[str, Edge] = {}, **extras: Edge
) -> Step:
    types = operator.types(*inputs, **weights, **extras)
    step = graph.append(operator, inputs, types if isinstance(types, list) else [types], extras)
    step.weights, step.key = dict(weights), call.key
    step.is_frozen, step.never_trains = call.is_frozen, call.never_trains
    return step


def _channels(call: Step, x: Edge) -> int:
    return 1 if call.settings.get("data_format") == "channels_first" else x.rank - 1


def _with_bias(call: Step, weight: Edge) -> dict[str, Edge]:
    """A layer with other weights than its usual ones is quantized, or has an adapter."""
    require(set(call.weights) <= {"kernel", "bias", "depthwise_kernel", "pointwise_kernel"})
    return {"weight": weight} | ({"bias": derived(np.ravel, call.weights["bias"])} if "bias" in call.weights else {})


def _activation(graph: Builder, call: Step, x: Edge) -> Edge:
    name = call.settings["activation"]
    if name in ("softmax", "log_softmax"):
        return graph.add(Softmax(x.rank - 1, is_log=name != "softmax"), x)
    require(name in ACTIVATIONS)
    return graph.apply(ACTIVATIONS[name], x)


def _parametric_relu(graph: Builder, call: Step, x: Edge) -> Step:
    slopes = call.weights["alpha"]
    axes = [axis for axis, size in enumerate(slopes.shape, x.rank - slopes.rank) if size != 1]
    require(len(axes) <= 1)
    operator = ParametricRelu(axes[0] if axes else None)
    return add_layer(graph, call, operator, x, weights={"weight": derived(np.ravel, slopes)})


# Convolutions and pools


def _in_torch_layout(kernel: Array) -> Array:
    return kernel.transpose(kernel.ndim - 1, kernel.ndim - 2, *range(kernel.ndim - 2))


def _by_channel(kernel: Array) -> Array:
    return _in_torch_layout(kernel.reshape(*kernel.shape[:-2], 1, -1))


def _window(call: Step, size: Any) -> Window:
    settings = call.settings
    return Window.of(size, settings.get("strides") or size, settings.get("dilation_rate", 1), settings["padding"])


def _convolution(graph: Builder, call: Step, x: Edge) -> Step:
    weights = _with_bias(call, derived(_in_torch_layout, call.weights["kernel"]))
    window = _window(call, weights["weight"].shape[2:])
    layer = Convolution(window, _channels(call, x), int(call.settings.get("groups", 1)))
    return add_layer(graph, call, layer, x, weights=weights)


def _depthwise(graph: Builder, call: Step, x: Edge) -> Step:
    kernel = call.weights.get("kernel") or call.weights["depthwise_kernel"]
    layer = Convolution(_window(call, kernel.shape[:-2]), _channels(call, x), kernel.stored().shape[-2])
    return add_layer(graph, call, layer, x, weights=_with_bias(call, derived(_by_channel, kernel)))


def _separable(graph: Builder, call: Step, x: Edge) -> Step:
    first = _depthwise(graph, call, x)
    first.weights.pop("bias", None)
    weights = _with_bias(call, derived(_in_torch_layout, call.weights["pointwise_kernel"]))
    layer = Convolution(Window.of(weights["weight"].shape[2:]), _channels(call, x))
    second = add_layer(graph, call, layer, first.outputs[0], weights=weights)
    for step, part in ((first, "depthwise"), (second, "pointwise")):
        step.name, step.key = f"{call.name}_{part}", (call.key, part)
    return second


def _transposed(graph: Builder, call: Step, x: Edge) -> Step:
    weights = _with_bias(call, derived(_in_torch_layout, call.weights["kernel"]))
    window, given = _window(call, weights["weight"].shape[2:]), call.settings.get("output_padding")
    is_same, pads = call.settings["padding"] == "same", []
    for axis, (reach, stride) in enumerate(zip(window.reach, window.stride, strict=True)):
        # How much shorter the result is than the full, uncropped output.
        if given is None:
            short = reach - stride if is_same else min(reach - stride, 0)
        else:
            short = reach // 2 * 2 * is_same - int(np.broadcast_to(given, len(window.size))[axis])
        pads.append((max(short, 0) // 2, short - max(short, 0) // 2))
    return add_layer(graph, call, TransposedConvolution(window.padded(pads), _channels(call, x)), x, weights=weights)


def _pool(graph: Builder, call: Step, x: Edge) -> Step:
    window = _window(call, np.broadcast_to(call.settings["pool_size"], x.rank - 2).tolist())
    return add_layer(graph, call, Pool(window, _channels(call, x), is_max=call.kind.startswith("Max")), x)


def _upsampling(graph: Builder, call: Step, x: Edge) -> Edge:
    factors, mode = np.ravel(call.settings["size"]).tolist(), call.settings.get("interpolation", "nearest")
    require(mode in ("nearest", "bilinear"))
    # torch rounds the pixels' positions differently, unless they are exact in binary.
    is_inexact = mode == "bilinear" and any(factor.bit_count() > 1 for factor in factors)
    axes, mode = tuple(spatial_axes(x.rank, _channels(call, x))), mode.removeprefix("bi")
    return graph.add(Resize(axes, (), tuple(factors), mode, rounding="half_up", rounds_as_tensorflow=is_inexact), x)


def _center_crop(graph: Builder, call: Step, x: Edge) -> Edge:
    """The crop of an image of a fixed size is read as a plain slice."""
    require(x.rank == 4 and None in x.shape[1:])
    return graph.add(CenterCrop(call.settings["height"], call.settings["width"], _channels(call, x)), x)


# Dense layers and attention


def _dense(graph: Builder, call: Step, x: Edge) -> Step:
    return add_layer(graph, call, Linear(), x, weights=_with_bias(call, derived(np.transpose, call.weights["kernel"])))


def _einsum_dense(graph: Builder, call: Step, x: Edge) -> Edge:
    """Only a plain matrix product over the input's last axes is a linear layer."""
    found = re.fullmatch(r"([\w.]+),(\w+)->([\w.]+)", call.settings["equation"])
    given, letters, result = found.groups() if found else ("", "", "")
    count, kernel = sum(letter in given for letter in letters), call.weights["kernel"]
    require(
        0 < count < len(letters) and (given[-count:], result) == (letters[:count], given[:-count] + letters[count:])
    )
    require("bias" not in call.weights or call.weights["bias"].shape == kernel.shape[count:])
    width = math.prod(kernel.stored().shape[:count])
    weights = _with_bias(call, derived(lambda values: values.reshape(width, -1).T, kernel))
    step = add_layer(graph, call, Linear(), graph.reshape(x, [*x.axes[:-count], width]), weights=weights)
    return graph.reshape(step.outputs[0], [*x.axes[:-count], *kernel.axes[count:]])


def _embedding(graph: Builder, call: Step, ids: Edge) -> Step:
    require(set(call.weights) == {"embeddings"})
    return add_layer(graph, call, Embedding(), ids, weights={"weight": call.weights["embeddings"]})


def _attention(graph: Builder, call: Step, query: Edge) -> Step:
    """nn.MultiheadAttention gives NaN for a fully masked query, and needs equal widths."""
    settings, own, width = call.settings, call.weights, query.shape[-1] or 0
    has_masks = settings.get("is_masked") or settings.get("use_causal_mask") or set(call.extras) - {"key", "value"}
    require(not has_masks and len(own) in (4, 8) and query.rank == call.outputs[0].rank == 3)
    require(tuple(np.ravel(settings.get("attention_axes") or 1)) in ((1,), (-2,)))
    kernels = [own[f"{part}/kernel"] for part in _PROJECTIONS]
    require({call.outputs[0].shape[-1], *(kernel.stored()[0].size for kernel in kernels)} == {width})

    def matrix(*parts: Array) -> Array:
        return np.concatenate([part.reshape(-1, width).T for part in parts])

    weights = {"out_proj.weight": derived(matrix, own["output/kernel"])}
    if all(kernel.shape[0] == width for kernel in kernels):
        weights["in_proj_weight"] = derived(matrix, *kernels)
    else:
        weights |= {f"{part[0]}_proj_weight": derived(matrix, own[f"{part}/kernel"]) for part in _PROJECTIONS}
    if "output/bias" in own:
        biases = (own[f"{part}/bias"] for part in _PROJECTIONS)
        weights["in_proj_bias"] = derived(lambda *parts: np.concatenate(parts, None), *biases)
        weights["out_proj.bias"] = own["output/bias"]
    value, layer = call.extras["value"], MultiheadAttention(settings["num_heads"], settings["dropout"])
    step = add_layer(graph, call, layer, query, call.extras.get("key", value), value, weights=weights)
    del step.outputs[len(call.outputs) :]
    return step


# Norms


def _axes(call: Step, x: Edge) -> tuple[int, ...]:
    axes = tuple(sorted(map(x.axis, np.ravel(call.settings["axis"]))))
    require(all(x.shape[axis] for axis in axes))
    return axes


def _norm(graph: Builder, call: Step, operator: Operator, x: Edge) -> Step:
    shape, own = [x.shape[axis] or 0 for axis in _axes(call, x)], call.weights
    weights = {
        role: derived(lambda values: values.reshape(shape), own[name])
        for name, role in _NORM_ROLES.items()
        if name in own
    }
    return add_layer(graph, call, operator, x, weights=weights)


def _batch_norm(graph: Builder, call: Step, x: Edge) -> Step:
    axis, *others = _axes(call, x)
    require(axis and not others and x.rank <= _MOST_AXES)
    if "mask" in call.extras and not call.never_trains:
        graph.left_behind.setdefault("leaving masked steps out of a batch's statistics", []).append(call.name)
    return _norm(graph, call, BatchNorm(axis, call.settings["epsilon"], round(1 - call.settings["momentum"], 12)), x)


def _layer_norm(graph: Builder, call: Step, x: Edge) -> Step:
    return _norm(graph, call, LayerNorm(_axes(call, x), call.settings["epsilon"], call.kind.startswith("Layer")), x)


def _group_norm(graph: Builder, call: Step, x: Edge) -> Step:
    axis, groups = _axes(call, x)[0], call.settings["groups"]
    require("mask" not in call.extras and axis in (1, x.rank - 1))
    operator = GroupNorm(axis, x.shape[axis] or 0 if groups == -1 else groups, call.settings["epsilon"])
    return _norm(graph, call, operator, x)


# Noise


def _dropout(graph: Builder, call: Step, x: Edge) -> Step | Edge:
    rate, noise_shape = call.settings["rate"], call.settings.get("noise_shape") or x.shape
    lengths = (1,) * (x.rank - len(noise_shape)) + tuple(noise_shape)
    shared = [axis for axis in range(x.rank) if lengths[axis] == 1 and x.shape[axis] != 1]
    if call.kind.startswith("Spatial"):
        shared = spatial_axes(x.rank, _channels(call, x))
    return add_layer(graph, call, Noise("dropout", rate, tuple(shared)), x) if rate else x


def _noise(manner: str, setting: str, graph: Builder, call: Step, x: Edge) -> Step:
    return add_layer(graph, call, Noise(manner, call.settings[setting]), x)


def _gaussian_dropout(graph: Builder, call: Step, x: Edge) -> Step | Edge:
    rate = call.settings["rate"]
    return add_layer(graph, call, Noise("multiplied", math.sqrt(rate / (1 - rate))), x) if rate < 1 else x


_FOR_EACH_RANK: dict[str, Callable[..., Any]] = {
    "Conv{}D": _convolution, "DepthwiseConv{}D": _depthwise, "SeparableConv{}D": _separable,
    "Conv{}DTranspose": _transposed, "MaxPooling{}D": _pool, "AveragePooling{}D": _pool, "UpSampling{}D": _upsampling,
    "SpatialDropout{}D": _dropout,
}  # fmt: skip
READERS: dict[str, Callable[..., Any]] = {
    **{kind.format(rank): reader for kind, reader in _FOR_EACH_RANK.items() for rank in (1, 2, 3)},
    "Activation": _activation,
    "PReLU": _parametric_relu,
    "CenterCrop": _center_crop,
    "Dense": _dense,
    "EinsumDense": _einsum_dense,
    "Embedding": _embedding,
    "MultiHeadAttention": _attention,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "Dropout": _dropout,
    "AlphaDropout": partial(_noise, "alpha_dropout", "rate"),
    "GaussianNoise": partial(_noise, "added", "stddev"),
    "GaussianDropout": _gaussian_dropout,
    MERGE_TIME: lambda graph, _, x: graph.reshape(x, [-1, *x.axes[2:]]),
    SPLIT_TIME: lambda graph, _, x, sequence: graph.reshape(x, [*sequence.axes[:2], *x.axes[1:]]),
}
