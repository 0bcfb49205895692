"""Detect a different channel order, scale or mean at the input."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views
from porter.running.trace import Call
from porter.support.arrays import Array, each, listed

_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
#: These take images with their channels last.
USUAL: dict[str, Callable[[Array], Array]] = {
    "": lambda x: x,
    "divided by 255": lambda x: x / 255,
    "multiplied by 255": lambda x: x * 255,
    "taken from 0..255 to -1..1": lambda x: x / 127.5 - 1,
    "taken from 0..1 to -1..1": lambda x: x * 2 - 1,
    "taken from -1..1 to 0..1": lambda x: (x + 1) / 2,
    "normalised by ImageNet's mean and std": lambda x: (x - _MEAN) / _STD,
    "divided by 255 and normalised by ImageNet's mean and std": lambda x: (x / 255 - _MEAN) / _STD,
    "less Caffe's mean": lambda x: x - [103.939, 116.779, 123.68],
}


def _first_layer_input(site: Site, call: Call) -> Array | None:
    """Return the preprocessed input that `call` receives, or None if it is not the first layer."""
    upstream = list(call.ancestors())
    roots = [step for step in upstream if step.kind == "input"]
    if len(roots) != 1 or any(step.weights and step in site.pairing.partners for step in upstream):
        return None
    size = roots[0].outputs[0].size
    return next((step.outputs[0] for step in upstream if step.outputs[0].size == size), None)


def _format_numbers(values: Array) -> str:
    if np.allclose(values, values[0], 1e-4, 1e-6):
        values = values[:1]
    return ", ".join(f"{number:.4g}" for number in values)


def _describe_fit(order: tuple[int, ...], fit: views.AffineFit, wanted: Array) -> str:
    steps = []
    if list(order) != sorted(order):
        steps.append(f"its channels in the order {order} (RGB against BGR?)")
    if not np.allclose(fit.scale, 1, 1e-5):
        steps.append(f"a scale of {_format_numbers(fit.scale)}")
    if np.abs(fit.shift).max() > 1e-5 * np.abs(wanted).max():
        steps.append(f"a shift of {_format_numbers(fit.shift)}")
    return ", then ".join(steps)


def _fitting_conversions(theirs: Array, ours: Array) -> Iterator[str]:
    for view in views.layouts(theirs, ours.shape):
        axes = [axis for axis in (1, -1) if ours.ndim > 2 and ours.shape[axis] <= 4]
        rows = [(views.by_channel(ours, axis), views.by_channel(view, axis)) for axis in axes]
        for x, y in [(ours.reshape(1, -1), view.reshape(1, -1)), *rows]:
            for order in itertools.permutations(range(len(x))):
                fit = views.affine_fit(x[list(order)], y)
                if fit.error <= views.ROUNDING and x.shape[1] > 2:
                    yield _describe_fit(order, fit, y)


def explain(site: Site) -> Finding | None:
    theirs, ours = _first_layer_input(site, site.source), _first_layer_input(site, site.target)
    if theirs is None or ours is None or site.target.kind == "output":
        return None
    steps = next(_fitting_conversions(theirs, ours), None)
    if steps is None and views.same_values(theirs, ours, views.ROUNDING) and ours.ndim > 3:
        steps = "its axes in another order"
    if not steps:
        return None
    message = f"to equal what the source's first layer gets, the input of {site.target.name} needs {steps}."
    return Finding("input-convention", message)


def try_exchanged(site: Site) -> Finding | None:
    inputs = site.target_inputs
    names = list(inputs) if isinstance(inputs, Mapping) else list(range(len(listed(inputs))))
    arrays = dict(zip(names, listed(inputs), strict=True))
    for first, second in itertools.combinations(arrays, 2):
        if (arrays[first].shape, arrays[first].dtype) == (arrays[second].shape, arrays[second].dtype):
            exchanged = iter((arrays | {first: arrays[second], second: arrays[first]}).values())
            if site.model_restored_by(inputs=each(lambda _: next(exchanged), inputs)):  # noqa: B023 - used at once
                source = f"takes the inputs {first} and {second} in one order"
                return contrast("input-convention", source, "in the other", "Exchange them.")
    return None


def try_usual(site: Site) -> Finding | None:
    """Feed the target each common preprocessing. This is for models whose inner layers cannot be paired."""
    batch = site.target_inputs
    if not isinstance(batch, np.ndarray) or batch.dtype.kind != "f" or site.pairing.partners:
        return None
    colour_axis = next((axis for axis in (-1, 1) if batch.ndim == 4 and batch.shape[axis] == 3), None)
    axis = colour_axis or -1
    flips = (False, True) if colour_axis else (False,)
    channels_last = np.moveaxis(batch, axis, -1)
    for (name, change), flip in itertools.product(USUAL.items(), flips):
        steps = ["with its channels reversed (RGB against BGR)"] if flip else []
        if name:
            steps.append(name)
        if not steps or ("mean" in name and not colour_axis):
            continue
        changed = change(channels_last[..., ::-1] if flip else channels_last)
        if site.model_restored_by(inputs=np.ascontiguousarray(np.moveaxis(changed, -1, axis).astype(batch.dtype))):
            return Finding("input-convention", f"the target agrees when it gets the input {' and '.join(steps)}.")
    return None
