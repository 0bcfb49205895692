"""Detect an adapter branch, such as LoRA, that the target has merged into its layer with the wrong scale."""

from collections.abc import Iterator

import numpy as np

from porter.diagnosis.attention.core import factor
from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views
from porter.running.trace import Call
from porter.verdict.measure import relative_error

_FITS = 1e-3


def _branches_added_to(site: Site, base: Call) -> Iterator[Call]:
    for total in site.pairing.consumers[base]:
        for branch in total.parents:
            if branch is not base and branch.outputs[0].shape == base.outputs[0].shape:
                summed = base.outputs[0] + branch.outputs[0]
                if relative_error(summed, total.outputs[0]) <= views.ROUNDING:
                    yield branch


def explain(site: Site) -> Finding | None:
    base, merged = site.source, site.target
    _, expected, actual = views.closest(base.outputs, merged.outputs)
    if expected is None or actual is None or not merged.weights:
        return None
    for branch in _branches_added_to(site, base):
        layer = next((call for call in [branch, *branch.ancestors()] if call.weights), branch)
        scale, error = factor(layer.outputs[0], branch.outputs[0])
        for view in views.layouts(layer.outputs[0].astype(np.float64), actual.shape):
            found, remaining = factor(view, actual - expected)
            if max(error, remaining) <= _FITS and abs(found / scale - 1) > _FITS:
                source, target = f"adds {layer.name} times {scale:.4g}", f"has it merged times {found:.4g}"
                return contrast("weights-differ", source, target, f"Merge it into {merged.name} times {scale:.4g}.")
    return None
