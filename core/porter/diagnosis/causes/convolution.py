"""A convolution with other padding or another stride."""

import numpy as np

from porter.diagnosis import windows
from porter.diagnosis.site import Finding, Site
from porter.parity import units, views
from porter.running.trace import Call
from porter.support.arrays import Array

_CHANNELS = 4
_MODES = {"constant": "zeros", "reflect": "reflected", "edge": "repeated", "wrap": "wrapped"}


def _readings(call: Call, fed: Array) -> list[windows.Window]:
    """Computes a few channels of the first sample by hand, and finds the layer's output in them."""
    roles, output = units.canonical(call), views.channels_first(call.outputs[0], call)[0]
    if not roles or fed.ndim != roles["weight"].ndim:
        return []
    x, kernel, stride = fed[0], roles["weight"], 8
    if call.kind == "conv_transpose":
        # The same as a plain convolution, flipped, over an input spread out by the stride.
        steps, stride = tuple(call.config["stride"]), 1
        spread = np.zeros((len(x), *((size - 1) * step + 1 for size, step in zip(x.shape[1:], steps, strict=True))))
        spread[(slice(None), *(slice(None, None, step) for step in steps))] = x
        x, kernel = spread, np.flip(kernel.swapaxes(0, 1), tuple(range(2, kernel.ndim)))
    if len(x) % kernel.shape[1]:
        return []
    count = min(_CHANNELS, len(kernel) * kernel.shape[1] // len(x))
    x, kernel, dilation = x[: kernel.shape[1]], kernel[:count], tuple(call.config.get("dilation", (1,) * (x.ndim - 1)))
    margins = tuple((size - 1) * step + 2 for size, step in zip(kernel.shape[2:], dilation, strict=True))
    bias = roles["bias"][:count].reshape(-1, *[1] * len(margins)) if "bias" in roles else 0
    for mode, word in _MODES.items():
        views_by_place = windows.shifted(windows.padded(x, margins, mode), kernel.shape[2:], dilation)
        full = bias
        for place, seen in views_by_place:
            full = full + np.tensordot(np.moveaxis(kernel, (0, 1), (-2, -1))[place], seen, 1)
        if found := list(windows.locate(np.asarray(full), margins, output[:count], word, stride)):
            return found
    return []


def explain(site: Site) -> Finding | None:
    source, target = site.source, site.target
    if target.kind not in ("conv", "conv_transpose") or source.kind != target.kind:
        return None
    # The padding may be a step of its own, so start from the last values that agree.
    starts = [values for call in site.lead_up(target)[0] if call in site.pairing.agreed for values in call.outputs]
    for start in starts:
        for fed in [start, np.moveaxis(start, -1, 1)] if start.ndim > 2 else []:
            if two := windows.nearest_two(_readings(source, fed), _readings(target, fed)):
                strides = (source.config.get("stride"), target.config.get("stride"))
                kind = "stride" if two[0].stride != two[1].stride and strides[0] != strides[1] else "padding"
                kind = "stride" if target.kind == "conv_transpose" and strides[0] != strides[1] else kind
                hint = " TensorFlow's SAME pads more at the end; pad explicitly." * (
                    kind == "padding" and max(two[0].stride) > 1
                )
                return Finding(
                    kind, f"the source's {source.name} uses {two[0]}, but {target.name} uses {two[1]}.{hint}"
                )
    return None
