"""Explain a difference that only a long input shows, by the position at which it begins."""

from collections.abc import Mapping

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.proof import views
from porter.running.survey import Limit
from porter.support.arrays import listed
from porter.verdict.pair import Pair
from porter.verdict.report import Cause


def explain(output: Pair, batch: Batch, limits: Mapping[str, set[Limit]], tolerance: float) -> Cause | None:
    """`limits` are each model's, by its role."""
    expected, actual = output.expected, output.actual
    if expected is None or actual is None or expected.shape != actual.shape:
        return None
    lengths = {length for values in listed(batch.inputs) for length in values.shape[1:]}
    axes = [axis for axis in range(1, expected.ndim) if expected.shape[axis] in lengths]
    if not axes:
        return None
    axis = max(axes, key=lambda axis: expected.shape[axis])
    gaps, sizes = (np.linalg.norm(views.by_channel(values, axis), axis=1) for values in (expected - actual, expected))
    first = int(np.argmax(gaps > np.maximum(tolerance * sizes, gaps.max() / 1000)))
    for role, own in limits.items():
        for limit in sorted(own):
            if 0 <= first - limit.steps + 1 <= 2 + limit.steps // 100:
                message = (
                    f"{output.target} agrees up to position {first - 1:,}, and differs after it. "
                    f"The {role} has a limit of {limit.steps:,} there ({limit.name}). "
                    "Check what the target does past it."
                )
                return Cause("length", message)
    return None
