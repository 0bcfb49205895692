"""Convolutions: plain, grouped, depthwise, separable and transposed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import call, same_on_each_axis, unless
from porter.jobs.translate.layers.windows import Window, channel_axis
from porter.jobs.translate.values import Untranslatable, Value
from porter.network.steps import Step
from porter.network.translator import Translator
from porter.support.arrays import Array


def _tensors(kernel: Array, bias: Array | None) -> dict[str, Array]:
    weight = kernel.transpose(kernel.ndim - 1, kernel.ndim - 2, *range(kernel.ndim - 2))
    return {"weight": weight} | ({} if bias is None else {"bias": bias.reshape(-1)})


def _weights(code: Code) -> dict[str, Array]:
    """Return the layer's weights, without the axis of length 1 that a graph adds to a 1D convolution's kernel."""
    weights = code.weights()
    return weights | {"kernel": weights["kernel"][0]} if code.step.settings.get("is_flat") else weights


def options(window: Window, padding: Sequence[int] | None) -> dict[str, object]:
    return {
        "stride": unless(same_on_each_axis(window.stride), 1),
        "padding": unless(same_on_each_axis(padding or [0]), 0),
        "dilation": unless(same_on_each_axis(window.dilation), 1),
    }


def _convolved(
    code: Code, x: object, window: Window, kernel: Array, bias: Array | None, groups: int, part: str = ""
) -> str:
    constructor = call(
        f"nn.Conv{kernel.ndim - 2}d",
        kernel.shape[-2] * groups,
        kernel.shape[-1],
        same_on_each_axis(window.size),
        **options(window, window.even_pads),
        groups=unless(groups, 1),
        bias=unless(bias is not None, True),
    )
    layer = code.module(constructor, _tensors(kernel, bias), part=part)
    return f"{layer}({x if window.even_pads else window.padded(x)})"


def _convolution(code: Code, step: Step, x: Value) -> Value:
    weights, x = _weights(code), code.channels_first(x, channel_axis(step.settings))
    kernel = weights["kernel"]
    window, groups = Window.of(step.settings, kernel.shape[:-2]), int(step.settings.get("groups", 1))
    return code.like(x, _convolved(code, x, window, kernel, weights.get("bias"), groups), leads=True)


def _by_channel(code: Code, x: Value, kernel: Array, bias: Array | None, part: str = "") -> str:
    window = Window.of(code.step.settings, kernel.shape[:-2])
    return _convolved(code, x, window, kernel.reshape(*window.size, 1, -1), bias, kernel.shape[-2], part)


def _depthwise(code: Code, step: Step, x: Value) -> Value:
    weights, x = _weights(code), code.channels_first(x, channel_axis(step.settings))
    kernel = weights["kernel" if "kernel" in weights else "depthwise_kernel"]
    return code.like(x, _by_channel(code, x, kernel, weights.get("bias")), leads=True)


def _separable(code: Code, step: Step, x: Value) -> Value:
    weights, x = _weights(code), code.channels_first(x, channel_axis(step.settings))
    spread = code.let(_by_channel(code, x, weights["depthwise_kernel"], None, "depthwise"), leads=True)
    kernel = weights["pointwise_kernel"]
    window = Window.of({"padding": "valid"}, kernel.shape[:-2])
    return code.like(x, _convolved(code, spread, window, kernel, weights.get("bias"), 1, "pointwise"), leads=True)


def crops(window: Window, settings: Mapping[str, Any]) -> tuple[list[int], list[int], str]:
    """Return torch's padding and output padding for a transposed convolution, and an index that crops any excess."""
    given = settings.get("output_padding")
    paddings, extensions, cuts = [], [], []
    for axis, (reach, stride) in enumerate(zip(window.reach, window.stride, strict=True)):
        # How much shorter the result is than the full, uncropped output.
        if given is None:
            short = reach - stride if window.padding == "same" else min(reach - stride, 0)
        else:
            short = (reach // 2 * 2 if window.padding == "same" else 0) - int(
                np.broadcast_to(given, len(window.size))[axis]
            )
        before = max(short, 0) // 2
        after = short - before
        if before - after >= max(stride, window.dilation[axis]):
            raise Untranslatable("its output padding is as long as its stride")
        paddings.append(before)
        extensions.append(max(before - after, 0))
        cuts.append(f":{before - after}" if after > before else ":")
    return paddings, extensions, f"[..., {', '.join(cuts)}]" if set(cuts) != {":"} else ""


def _transposed(code: Code, step: Step, x: Value) -> Value:
    weights, x = _weights(code), code.channels_first(x, channel_axis(step.settings))
    kernel, bias = weights["kernel"], weights.get("bias")
    window = Window.of(step.settings, kernel.shape[:-2])
    paddings, extensions, cut = crops(window, step.settings)
    constructor = call(
        f"nn.ConvTranspose{kernel.ndim - 2}d",
        kernel.shape[-1],
        kernel.shape[-2],
        same_on_each_axis(window.size),
        **options(window, paddings),
        output_padding=unless(same_on_each_axis(extensions), 0),
        bias=unless(bias is not None, True),
    )
    return code.like(x, f"{code.module(constructor, _tensors(kernel, bias))}({x}){cut}", leads=True)


def _is_plain(step: Step) -> bool:
    """Whether the layer has only its usual weights: it is not quantized and has no adapter."""
    return set(step.weights) <= {"kernel", "bias", "depthwise_kernel", "pointwise_kernel"}


_KINDS = {
    "Conv{}D": _convolution,
    "DepthwiseConv{}D": _depthwise,
    "SeparableConv{}D": _separable,
    "Conv{}DTranspose": _transposed,
}
TRANSLATORS = [
    Translator(kind.format(rank), write, _is_plain, any_layout=True)
    for kind, write in _KINDS.items()
    for rank in (1, 2, 3)
]
