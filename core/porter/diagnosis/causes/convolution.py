"""Detect a convolution with a different padding, stride or dilation."""

import numpy as np

from porter.diagnosis import readings, windows
from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views, weight_roles
from porter.running.trace import Call
from porter.support.arrays import Array

_CHANNELS = 4
_MODES: dict[windows.PadMode, str] = {
    "constant": "pads with zeros",
    "reflect": "pads by reflection",
    "symmetric": "pads by mirroring, edge included",
    "edge": "pads by repeating the edge",
    "wrap": "pads by wrapping around",
}


def _zero_stuffed(x: Array, steps: tuple[int, ...]) -> Array:
    """Insert zeros between the values of x, as a transposed convolution's stride does."""
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[1:], steps, strict=True)]
    spread = np.zeros((len(x), *sizes))
    spread[(slice(None), *(slice(None, None, step) for step in steps))] = x
    return spread


def _stride(call: Call) -> tuple[int, ...]:
    return tuple(call.config.get("stride", (1,) * (call.outputs[0].ndim - 2)))


def _fitting_windows(call: Call, fed: Array) -> list[windows.WindowPlacement]:
    """Find the strides and paddings that reproduce a few channels of the layer's output for the first sample."""
    roles = weight_roles.canonical(call)
    output = views.channels_first(call.outputs[0], call)[0]
    if not roles or "weight" not in roles or fed.ndim != roles["weight"].ndim:
        return []
    x = fed[0]
    kernel = roles["weight"]
    max_stride = 8
    if call.kind == "conv_transpose":
        # The same as a plain convolution, flipped, over an input spread out by the stride.
        x = _zero_stuffed(x, _stride(call))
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
            if call.kind == "conv_transpose":
                return [_as_transposed(window, call, kernel.shape[2:], dilation) for window in found]
            return [window._replace(dilation=dilation) for window in found]
    return []


def _as_transposed(
    window: windows.WindowPlacement, call: Call, kernel: tuple[int, ...], dilation: tuple[int, ...]
) -> windows.WindowPlacement:
    """Restate a window as a transposed convolution's, whose padding crops the output."""
    cropped = tuple(
        (size - 1) * step - before for size, step, before in zip(kernel, dilation, window.before, strict=True)
    )
    return window._replace(stride=_stride(call), before=cropped, dilation=dilation)


def _finding(
    target: Call, theirs: list[windows.WindowPlacement], ours: list[windows.WindowPlacement]
) -> Finding | None:
    found = readings.difference(theirs, ours, windows.words)
    if found is None:
        return None
    kind = found.fields[0] if found.fields[0] in ("dilation", "stride") else "padding"
    source, own = found.source, found.target
    if target.kind == "conv_transpose":
        source, own = source.replace("pads", "crops"), own.replace("pads", "crops")
    return contrast(kind, source, own, f"Use the source's {kind} in {target.name}.")


def explain(site: Site) -> Finding | None:
    source, target = site.source, site.target
    if target.kind not in ("conv", "conv_transpose") or source.kind != target.kind:
        return None
    # The padding may be a step of its own, so start from the last values that agree.
    for start in site.agreed_values(site.lead_up(target).starts):
        if start.ndim < 3:
            continue
        for fed in (start, np.moveaxis(start, -1, 1)):
            if finding := _finding(target, _fitting_windows(source, fed), _fitting_windows(target, fed)):
                return finding
    return None
