"""Find the layer in which the first NaN or infinity arises."""

import numpy as np

from porter.diagnosis.site import Finding, Site
from porter.proof import views
from porter.running.trace import Call


def _is_non_finite(call: Call) -> bool:
    return not all(np.isfinite(values).all() for values in call.outputs)


def _advice(call: Call) -> str:
    suspects = [name for name, values in call.weights.items() if not np.isfinite(values).all()]
    suspects += [f"{name} (negative)" for name, values in call.weights.items() if "var" in name and (values < 0).any()]
    if suspects:
        return f" Check its weights: {suspects[0]}."
    return "" if call.kind == "input" else " Its input is finite."


def explain(site: Site) -> Finding | None:
    if np.isfinite(views.closest(site.source.outputs, site.target.outputs).error):
        return None  # any infinities are the same on both sides
    for side, call, trace in (
        ("target", site.target, site.pairing.target),
        ("source", site.source, site.pairing.source),
    ):
        if not _is_non_finite(call):
            continue
        # Go back only while the values are non-finite, since an attention mask holds harmless infinities.
        trail = set(filter(_is_non_finite, call.ancestors(_is_non_finite)))
        first = next((step for step in trace.calls if step in trail), call)
        message = f"the {side}'s first NaN or infinity arises in {first.name} ({first.label}).{_advice(first)}"
        return Finding("non-finite", message, site.module_of(first) if side == "target" else None)
    return None
