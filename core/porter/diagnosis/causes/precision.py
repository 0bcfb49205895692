"""Detect a layer that computes in 16 bits although its weights are right."""

import numpy as np

from porter.diagnosis import relation
from porter.diagnosis.site import Finding, Site
from porter.proof import views

# bfloat16 keeps 8 bits, and a layer's sums lose a little more.
_LOOSEST = 2e-2


def explain(site: Site) -> Finding | None:
    error, expected, actual = views.closest(site.source.outputs, site.target.outputs)
    if expected is None or actual is None or error > _LOOSEST:
        return None
    their_type = relation.rounded_to(expected, expected)
    our_type = relation.rounded_to(actual, actual)
    if bool(their_type) == bool(our_type) or np.unique(actual).size < 8:
        return None
    side = "source" if their_type else "target"
    kind = their_type or our_type
    if error > _LOOSEST / 8 and kind == "float16" and site.target.kind != "output":
        return None
    message = f"every value that the {side} gives at {site.target.name} fits in {kind}, and the error is of that size."
    return Finding("precision", f"{message} Run it in float32, or add --precision {kind}.")
