"""Dropout that is on, or a norm that uses the batch's own statistics."""

from porter.diagnosis.site import Finding, Site
from porter.parity import views

_FIX = "Put the model in inference mode: model.eval(), or training=False."


def explain(site: Site) -> Finding | None:
    sides = zip(
        ("source", "target"), (site.source, site.target), (site.pairing.source, site.pairing.target), strict=True
    )
    for position, (side, call, trace) in enumerate(sides):
        again, upstream = site.runners[position].trace(site.inputs[position]), {call, *call.ancestors()}
        for one in trace.calls:
            second = trace.same_call(one, again) if one in upstream and one not in site.pairing.agreed else None
            if second and views.closest(one.outputs[:1], second.outputs[:1])[0] > site.tolerance:
                message = f"the {side}'s {one.name} ({one.label}) gives other values on each run. {_FIX}"
                return Finding("training-mode", message, site.module_of(one) if position else None)
    if site.target.kind != "batch_norm":
        return None
    if site.target.config.get("training") and site.restored_by():
        return Finding(
            "training-mode", f"{site.target.name} uses the batch's statistics; in inference it agrees. {_FIX}"
        )
    inference = site.rerun(site.source) if site.source.config.get("training") else []
    if views.closest(inference, site.target.outputs)[0] <= site.tolerance:
        return Finding("training-mode", f"the source's {site.source.name} uses the batch's statistics. {_FIX}")
    return None
