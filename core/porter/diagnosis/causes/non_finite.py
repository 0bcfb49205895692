"""Where the first NaN or infinity arises."""

import numpy as np

from porter.diagnosis.site import Finding, Site
from porter.running.trace import Call


def _broken(call: Call) -> bool:
    return not all(np.isfinite(values).all() for values in call.outputs)


def explain(site: Site) -> Finding | None:
    for side, call, trace in (
        ("target", site.target, site.pairing.target),
        ("source", site.source, site.pairing.source),
    ):
        if not _broken(call):
            continue
        # Only along an unbroken trail: an attention mask holds infinities that do no harm.
        trail = {one for one in call.ancestors(_broken) if _broken(one)}
        first = next((one for one in trace.calls if one in trail), call)
        weights = [name for name, values in first.weights.items() if not np.isfinite(values).all()]
        weights += [
            f"{name} (negative)" for name, values in first.weights.items() if "var" in name and (values < 0).any()
        ]
        why = f" Check its weights: {weights[0]}." if weights else " Its input is finite." * (first.kind != "input")
        at = site.module_of(first) if side == "target" else None
        return Finding(
            "non-finite", f"the {side}'s first NaN or infinity arises in {first.name} ({first.label}).{why}", at
        )
    return None
