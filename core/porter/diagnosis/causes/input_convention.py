"""Another channel order, scale or mean at the input."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from porter.diagnosis.site import Finding, Site
from porter.parity import views
from porter.running.trace import Call
from porter.support.arrays import Array

_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# Channels last.
_USUAL: dict[str, Callable[[Array], Array]] = {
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


def _prepared(site: Site, call: Call) -> Array | None:
    """The input as the first layer gets it, if the site is a first layer."""
    upstream = list(call.ancestors())
    roots = [one for one in upstream if one.kind == "input"]
    if len(roots) != 1 or any(one.weights and one in site.pairing.partners for one in upstream):
        return None
    return next((one.outputs[0] for one in upstream if one.outputs[0].size == roots[0].outputs[0].size), None)


def _numbers(values: Array) -> str:
    return ", ".join(f"{one:.4g}" for one in (values[:1] if np.allclose(values, values[0], 1e-4, 1e-6) else values))


def _fitted(theirs: Array, ours: Array) -> Iterator[str]:
    for view in views.layouts(theirs, ours.shape):
        axes = [axis for axis in (1, -1) if ours.ndim > 2 and ours.shape[axis] <= 4]
        rows = [(views.by_channel(ours, axis), views.by_channel(view, axis)) for axis in axes]
        for x, y in [(ours.reshape(1, -1), view.reshape(1, -1)), *rows]:
            for order in itertools.permutations(range(len(x))):
                scale, shift, error = views.affine_fit(x[list(order)], y)
                if error <= views.ROUNDING and x.shape[1] > 2:
                    steps = [f"its channels in the order {order} (RGB against BGR?)"] * (order != tuple(range(len(x))))
                    steps += [f"a scale of {_numbers(scale)}"] * (not np.allclose(scale, 1, 1e-5))
                    steps += [f"a shift of {_numbers(shift)}"] * bool(np.abs(shift).max() > 1e-5 * np.abs(y).max())
                    yield ", then ".join(steps)


def explain(site: Site) -> Finding | None:
    theirs, ours = _prepared(site, site.source), _prepared(site, site.target)
    if theirs is not None and ours is not None and site.target.kind != "output":
        steps = next(_fitted(theirs, ours), None)
        if steps is None and views.same_values(theirs, ours, views.ROUNDING) and ours.ndim > 3:
            steps = "its axes in another order"
        if steps:
            return Finding(
                "input-convention",
                f"to equal what the source's first layer gets, the input of {site.target.name} needs {steps}.",
            )
    return None


def try_usual(site: Site) -> Finding | None:
    """For a model that cannot be looked into: feed it each usual convention."""
    batch = site.inputs[1]
    if not isinstance(batch, np.ndarray) or batch.dtype.kind != "f" or site.pairing.partners:
        return None
    axis = next((axis for axis in (-1, 1) if batch.ndim == 4 and batch.shape[axis] == 3), None)
    for (name, change), flip in itertools.product(_USUAL.items(), (False, True) if axis else (False,)):
        if (name or flip) and (axis or "mean" not in name):
            last = np.moveaxis(batch, axis or -1, -1)
            changed = np.moveaxis(change(last[..., ::-1] if flip else last), -1, axis or -1).astype(batch.dtype)
            if site.model_restored_by(inputs=np.ascontiguousarray(changed)):
                steps = " and ".join(filter(None, ["with its channels reversed (RGB against BGR)" * flip, name]))
                return Finding("input-convention", f"the target agrees when it gets the input {steps}.")
    return None
