"""Detect a norm with a different formula, by recomputing each side's output from the last values that agree."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from porter.diagnosis import readings
from porter.diagnosis.alignment import Stretch
from porter.diagnosis.causes.norm_epsilon import USUAL
from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

_NORMING = re.compile(r"(?i)norm|sqrt|var|std|pow")
_EXACT = 3e-6
_MOST_TRIED = 5


class _Form(NamedTuple):
    over: str
    centred: bool
    one_plus: bool
    unbiased: bool
    epsilon_outside: bool
    epsilon: float


def _words(form: _Form) -> dict[str, str]:
    return {
        "over": f"normalises {form.over}",
        "centred": "subtracts the mean" if form.centred else "does not subtract the mean (RMS)",
        "one_plus": "multiplies by 1 + weight" if form.one_plus else "multiplies by the weight",
        "unbiased": "takes the unbiased variance (n - 1)" if form.unbiased else "takes the biased variance (n)",
        "epsilon_outside": f"adds epsilon {'outside' if form.epsilon_outside else 'inside'} the root",
        "epsilon": f"has epsilon {form.epsilon:g}",
    }


def _partitions(shape: tuple[int, ...], axis: int) -> Iterator[tuple[str, int]]:
    """Yield each way to group the values, in words and as a number of groups. 0 normalises each position alone."""
    yield f"over axis {axis % len(shape)}", 0
    channels, has_space = shape[axis], len(shape) > 2
    for groups in range(1 if has_space else 2, channels + has_space):
        if channels % groups == 0:
            yield f"in {groups} group{'s' * (groups > 1)} of channels", groups


def _rows(values: Array, groups: int) -> Array:
    """Reshape (samples, channels, positions) to one row for each set of values that is normalised together."""
    return values.reshape(len(values) * groups, -1) if groups else values.swapaxes(1, 2).reshape(-1, values.shape[1])


def _divisors(x: Array, y: Array, gain: Array, *, centred: bool) -> tuple[Array, Array] | None:
    """Return each row's variance and divisor, or None if y is not `x * gain` divided by one number per row."""
    x = x - x.mean(1, keepdims=True) if centred else x
    scaled = x * gain
    ratios = (scaled * y).sum(1) / np.square(scaled).sum(1)
    lively = np.isfinite(ratios)
    if not relative_error(y[lively], (scaled * ratios[:, None])[lively]) <= _EXACT:
        return None
    return np.square(x).mean(1)[lively], 1 / ratios[lively]


def _fitting_denominators(variance: Array, divisor: Array, count: int) -> Iterator[tuple[bool, bool, float]]:
    for unbiased, outside in itertools.product((False, True), repeat=2):
        spread = variance * count / (count - 1) if unbiased else variance
        measured = float(np.median(divisor - np.sqrt(spread) if outside else divisor**2 - spread))
        for epsilon in dict.fromkeys([*USUAL, 0.0, float(f"{measured:.2g}")]):
            root = np.sqrt(spread) + epsilon if outside else np.sqrt(spread + epsilon)
            if epsilon >= 0 and relative_error(np.ones_like(root), root / divisor) <= _EXACT / 2:
                yield unbiased, outside, epsilon


def _fitting_forms(x: Array, y: Array, weights: list[Array]) -> Iterator[tuple[_Form, Array | None]]:
    """Yield each formula that maps x to y, with the gain that it uses."""
    for axis in dict.fromkeys((x.ndim - 1, 1)):
        fed, given = (np.moveaxis(values[:2], axis, 1).astype(np.float64) for values in (x, y))
        fed, given = (values.reshape(*values.shape[:2], -1) for values in (fed, given))
        vectors = [None, *(values.reshape(1, -1, 1) for values in weights if values.size == x.shape[axis])]
        for weight, shift, one_plus in itertools.product(vectors, vectors, (False, True)):
            if (weight is shift and weight is not None) or (weight is None and one_plus):
                continue
            gain = np.broadcast_to(1.0 if weight is None else weight + one_plus, fed.shape)
            arrays = (fed, given if shift is None else given - shift, gain)
            for (over, groups), centred in itertools.product(_partitions(x.shape, axis), (True, False)):
                # One row rules out most choices cheaply.
                first = [
                    (values[0, : fed.shape[1] // groups] if groups else values[0, :, 0]).reshape(1, -1)
                    for values in arrays
                ]
                if first[0].size < 2 or (first[0].any() and not _divisors(*first, centred=centred)):
                    continue
                if found := _divisors(*(_rows(values, groups) for values in arrays), centred=centred):
                    for root in _fitting_denominators(*found, first[0].size):
                        yield _Form(over, centred, one_plus, *root), None if weight is None else gain[0, :, 0]


def _find_norm(side: Stretch, x: Array) -> tuple[Call | None, dict[_Form, Array | None]]:
    """Find the last step that normalises x, and the formulas that fit it."""
    steps = side.steps
    for call in [call for call in steps if call.outputs[0].size == x.size][: -2 * _MOST_TRIED : -1]:
        used = [call, *call.ancestors(lambda step: step in steps)]
        weights = {name: values for step in used if step in steps for name, values in step.weights.items()}
        vectors = [values for values in weights.values() if values.size in x.shape][:3]
        for y in views.layouts(call.outputs[0], x.shape):
            if forms := dict(_fitting_forms(x, y, vectors)):
                return call, forms
    return None, {}


def explain(site: Site) -> Finding | None:
    if (sides := site.operations) is None:
        return None
    near = [
        call for start in sides.target.starts for call in [start, *itertools.islice(start.ancestors(), _MOST_TRIED)]
    ]
    if not any(_NORMING.search(call.label) for call in [*sides.target.steps, *near]):
        return None
    fed = [call.outputs[0] for call in sides.target.in_order(list(set(near))) if sides.target.has_twin(call)]
    # A norm's statistics agree too, and are smaller than its input.
    for x in sorted((x for x in fed if x.ndim > 1 and x.dtype.kind == "f"), key=lambda x: -x.size)[: 2 * _MOST_TRIED]:
        call, ours = _find_norm(sides.target, x)
        _, theirs = _find_norm(sides.source, x) if call else (None, {})
        if call and (finding := _finding(theirs, ours, site.place_of(call))):
            return finding
    return None


def _finding(theirs: dict[_Form, Array | None], ours: dict[_Form, Array | None], at: str) -> Finding | None:
    gains = [next(iter(side.values()), None) for side in (theirs, ours)]
    # The 1 of `1 + weight` may be in the code or in the stored weight, so compare the effective gains.
    excess = np.nan if gains[0] is None or gains[1] is None or len(gains[0]) != len(gains[1]) else gains[0] - gains[1]
    their_forms = [form._replace(one_plus=np.allclose(excess, 1, atol=1e-5)) for form in theirs]
    our_forms = [form._replace(one_plus=np.allclose(excess, -1, atol=1e-5)) for form in ours]
    found = readings.difference(their_forms, our_forms, _words)
    if found is None:
        return None
    if found.fields == ["epsilon"]:
        return contrast("norm-epsilon", found.source, found.target, "Give it the source's epsilon.", at)
    change = "Compute the norm as the source does" + (
        ", or move the 1 into the weight." if "one_plus" in found.fields else "."
    )
    return contrast("norm-form", found.source, found.target, change, at)
