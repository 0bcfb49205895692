"""Detect a different or missing activation function between two layers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import log_softmax, relative_error

_erf = np.vectorize(math.erf, otypes=[np.float64])
_SAMPLE = 4000
_EXACT = 4e-6


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(np.minimum(x, 0))),
    "exact (erf) GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "tanh GELU": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick GELU": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(0, x),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hard sigmoid (slope 1/6)": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard sigmoid (slope 0.2)": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard swish (slope 0.2)": lambda x: x * np.clip(x / 5 + 0.5, 0, 1),
    "squared relu": lambda x: np.maximum(x, 0) ** 2,
    "hard tanh": lambda x: np.clip(x, -1, 1),
}


class Applied(NamedTuple):
    name: str
    call: Call


def _softmaxes(x: Array, step: int) -> dict[str, Array]:
    """Compute each kind of softmax of x, keeping every `step`th value."""
    results = {}
    for axis in (-1, 1):
        if x.shape[axis] == 1:
            continue
        logs = log_softmax(x, axis).ravel()[::step]
        if axis == -1 or x.ndim > 2:
            results[f"softmax over axis {axis}" if x.ndim > 2 else "softmax"] = np.exp(logs)
        results["log softmax"] = logs
    return results


def identify(x: Array, y: Array) -> str | None:
    """Name the activation function that maps x to y, if a known one does."""
    if x.dtype.kind != "f":
        return None
    step = max(1, y.size // _SAMPLE) | 1
    for view in views.layouts(x, y.shape):
        few = view.ravel()[::step].astype(np.float64)
        wanted = y.ravel()[::step]
        if relative_error(few, wanted) <= _EXACT:
            return None
        results = {name: function(few) for name, function in FUNCTIONS.items()}
        negative = few < 0
        if negative.any():
            slope = float(np.median(wanted[negative] / few[negative]))
            # A slope of nearly 1 only fits rounding.
            if 0 < slope < 0.999:
                results[f"leaky relu ({slope:.3g})"] = np.where(few > 0, few, slope * few)
        if view.ndim > 1 and view.size < 10**6:
            results |= _softmaxes(view, step)
        best = min(results, key=lambda name: relative_error(results[name], wanted))
        if relative_error(results[best], wanted) <= _EXACT:
            return best
    return None


def applied(start: Array, steps: list[Call]) -> Applied | None:
    """Find the last activation of `start` among the steps, and the first step that outputs it."""
    found = [Applied(name, call) for call in steps if (name := identify(start, call.outputs[0]))]
    return next((activation for activation in found if activation.name == found[-1].name), None)


def _only_rearranges(start: Array, call: Call) -> bool:
    return bool(call.inputs) and views.same_values(start, call.inputs[0], views.ROUNDING)


def explain(site: Site) -> Finding | None:
    ours, theirs = site.lead_up(site.target), site.lead_up(site.source)
    for start in site.agreed_values(ours.starts):
        wanted, found = applied(start, theirs.steps), applied(start, ours.steps)
        # A side is said to have no activation only if all that it does is rearrange or pool.
        if not (wanted or _only_rearranges(start, site.source) or _pools_only(theirs.steps)):
            continue
        if not (found or _only_rearranges(start, site.target) or _pools_only(ours.steps)):
            continue
        their_name = wanted.name if wanted else "no activation"
        our_name = found.name if found else "no activation"
        if their_name.startswith("softmax") and our_name.startswith("softmax"):
            continue  # the same function, with another argument
        if their_name != our_name:
            owner = next((call.name for call in [*ours.starts, *site.target.ancestors()] if call.weights), None)
            at = site.module_of(found.call) if found else owner
            where = f"in {at}" if found and found.call.is_layer else f"before {site.target.name}"
            return contrast(
                "activation", f"applies {their_name}", f"applies {our_name}, {where}", f"Apply {their_name}.", at
            )
    return _final_activation(site)


def _pools_only(steps: list[Call]) -> bool:
    return bool(steps) and all(
        any(word in step.label.lower() for word in ("pool", "flatten", "mean")) for step in steps
    )


def _final_activation(site: Site) -> Finding | None:
    """Check whether one model's output is an activation of the other's. This needs no inner layers."""
    if site.target.kind != "output":
        return None
    theirs, ours = site.source.outputs[0], site.target.outputs[0]
    for side, x, y in (("source", ours, theirs), ("target", theirs, ours)):
        if name := identify(x, y):
            return Finding("activation", f"only the {side} ends in {name}.")
    return None
