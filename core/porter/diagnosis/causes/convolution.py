"""A convolution with other padding or another stride."""

import numpy as np

from porter.diagnosis import windows
from porter.diagnosis.site import Finding, Site
from porter.parity import units, views
from porter.running.trace import Call
from porter.support.arrays import Array

_CHANNELS = 4
_MODES: dict[windows.PadMode, str] = {
    "constant": "zeros",
    "reflect": "reflected",
    "edge": "repeated",
    "wrap": "wrapped",
}


def _spread(x: Array, steps: tuple[int, ...]) -> Array:
    """With zeros between its values."""
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[1:], steps, strict=True)]
    spread = np.zeros((len(x), *sizes))
    spread[(slice(None), *(slice(None, None, step) for step in steps))] = x
    return spread


def _readings(call: Call, fed: Array) -> list[windows.Window]:
    """Computes a few channels of the first sample by hand, and finds the layer's output in them."""
    roles = units.canonical(call)
    output = views.channels_first(call.outputs[0], call)[0]
    if not roles or fed.ndim != roles["weight"].ndim:
        return []
    x = fed[0]
    kernel = roles["weight"]
    max_stride = 8
    if call.kind == "conv_transpose":
        # The same as a plain convolution, flipped, over an input spread out by the stride.
        x = _spread(x, tuple(call.config["stride"]))
        kernel = np.flip(kernel.swapaxes(0, 1), tuple(range(2, kernel.ndim)))
        max_stride = 1
    if len(x) % kernel.shape[1]:
        return []
    # Only the first group's channels.
    count = min(_CHANNELS, len(kernel) * kernel.shape[1] // len(x))
    if not count:
        return []
    x = x[: kernel.shape[1]]
    kernel = kernel[:count]
    dilation = tuple(call.config.get("dilation", (1,) * (x.ndim - 1)))
    margins = tuple((size - 1) * step + 2 for size, step in zip(kernel.shape[2:], dilation, strict=True))
    bias = roles["bias"][:count].reshape(-1, *[1] * len(margins)) if "bias" in roles else 0
    for mode, word in _MODES.items():
        full = bias
        for place, seen in windows.shifted(windows.padded(x, margins, mode), kernel.shape[2:], dilation):
            full = full + np.tensordot(np.moveaxis(kernel, (0, 1), (-2, -1))[place], seen, 1)
        if found := list(windows.locate(np.asarray(full), margins, output[:count], word, max_stride)):
            return found
    return []


def _finding(source: Call, target: Call, theirs: windows.Window, ours: windows.Window) -> Finding:
    message = f"the source's {source.name} uses {theirs}, but {target.name} uses {ours}."
    strides_differ = source.config.get("stride") != target.config.get("stride")
    if strides_differ and (theirs.stride != ours.stride or target.kind == "conv_transpose"):
        return Finding("stride", message)
    if max(theirs.stride) > 1:
        message += " TensorFlow's SAME pads more at the end; pad explicitly."
    return Finding("padding", message)


def explain(site: Site) -> Finding | None:
    source, target = site.source, site.target
    if target.kind not in ("conv", "conv_transpose") or source.kind != target.kind:
        return None
    # The padding may be a step of its own, so start from the last values that agree.
    for start in site.agreed_values(site.lead_up(target).starts):
        if start.ndim < 3:
            continue
        for fed in (start, np.moveaxis(start, -1, 1)):
            if nearest := windows.nearest_two(_readings(source, fed), _readings(target, fed)):
                return _finding(source, target, *nearest)
    return None
