"""Pools, upsampling and crops. The global pools are translated by their operations."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import Expression, call, same_on_each_axis, unless
from porter.jobs.translate.layers.windows import Window, channel_axis
from porter.jobs.translate.values import Value
from porter.network.steps import Step
from porter.network.translator import Translator


def pooled(code: Code, settings: Mapping[str, Any], x: Value, *, is_max: bool) -> Value:
    x = code.channels_first(x, channel_axis(settings))
    window = Window.of(settings, np.broadcast_to(settings["pool_size"], x.rank - 2).tolist())
    kind = f"nn.{'Max' if is_max else 'Avg'}Pool{x.rank - 2}d"
    size = same_on_each_axis(window.size)
    stride = unless(same_on_each_axis(window.stride), size)
    if pads := window.even_pads:
        padding = unless(same_on_each_axis(pads), 0)
        counts_padding = False if padding and not is_max else None
        text = f"{code.module(call(kind, size, stride=stride, padding=padding, count_include_pad=counts_padding))}({x})"
    elif window.size == window.stride and max(window.size) <= 2:
        text = f"{code.module(call(kind, size, ceil_mode=True))}({x})"
    elif is_max:
        text = f"{code.module(call(kind, size, stride=stride))}({window.padded(x, -math.inf)})"
    else:
        text = f"average_same({code.module(call(kind, window.size, window.stride))}, {x})"
    return code.like(x, text, leads=True)


def _pool(code: Code, step: Step, x: Value) -> Value:
    return pooled(code, step.settings, x, is_max=step.kind.startswith("Max"))


def _upsampling(code: Code, step: Step, x: Value) -> Value:
    x = code.channels_first(x, channel_axis(step.settings))
    factors, mode = np.ravel(step.settings["size"]).tolist(), step.settings.get("interpolation", "nearest")
    # torch rounds the pixels' positions differently, unless they are exact in binary.
    if mode == "bilinear" and any(factor.bit_count() > 1 for factor in factors):
        sizes = [Expression(f"{factor} * {x}.shape[{dim}]") for dim, factor in enumerate(factors, 2)]
        return code.like(x, call("resize_bilinear", Expression(x), sizes, centred=True))
    return code.like(x, call("F.interpolate", Expression(x), scale_factor=same_on_each_axis(factors), mode=mode))


def _has_torch_mode(step: Step) -> bool:
    return step.settings.get("interpolation", "nearest") in ("nearest", "bilinear")


def _center_crop(code: Code, step: Step, x: Value) -> Value:
    x = code.channels_first(x, channel_axis(step.settings))
    return code.like(x, call("center_crop", Expression(x), step.settings["height"], step.settings["width"]))


def _has_free_size(step: Step) -> bool:
    """Whether the image size is dynamic. A crop of a fixed size is translated as a plain slice."""
    return len(step.inputs[0].shape) == 4 and None in step.inputs[0].shape[1:]


TRANSLATORS = [
    Translator("CenterCrop", _center_crop, _has_free_size, any_layout=True),
    *(Translator(f"{kind}Pooling{rank}D", _pool, any_layout=True) for kind in ("Max", "Average") for rank in (1, 2, 3)),
    *(Translator(f"UpSampling{rank}D", _upsampling, _has_torch_mode, any_layout=True) for rank in (1, 2, 3)),
]
